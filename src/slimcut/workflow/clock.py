"""Share a run's time out among its training stages, keeping back what the other work will need."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from slimcut.deploy.measure import torch_timings
from slimcut.graph.layout import fast_copy
from slimcut.progress import log
from slimcut.pruning.costs import count_params
from slimcut.pruning.score.criteria import FROM_DATA
from slimcut.training.loop import seconds_per_epoch
from slimcut.training.schedule import Schedule
from slimcut.units import format_duration
from slimcut.workflow.job import Job

AUTO_LIMIT = 3600.0  # seconds, for time = "auto"
_INFERENCE = 0.4  # at most, of the time that a training step takes on the same images
_SCORING, _REFIT = 1.2, 1.5  # likewise
_UNTIMED = 1.3  # for preparing the model and the batches
_TIMING_SHARE = 0.02  # of the whole time
_CUTS_SHARE, _LEAST_CALIBRATION = 0.3, 128  # of the whole time; images
_MARGIN = 0.01  # of the whole time, for a machine that gets busier
LEAST_SHARE = 0.35  # of the whole time, for the training that a run cannot do without
_CLOSING, _TIMED_CALLS = 2.0, 150  # seconds to time small models; calls to time large ones
_REPORT = 0.6  # of the time that loading the libraries took: both are plain Python, and slow down alike


def epoch_seconds(job: Job, model: nn.Module, schedule: Schedule) -> float:
    """For the whole team, from a few steps on one device."""
    question = f"seconds for an epoch with {count_params(model)} parameters"
    patience = _TIMING_SHARE * (job.recipe.seconds or AUTO_LIMIT)
    timed = partial(seconds_per_epoch, model, job.training, schedule, job.device, patience)
    return job.journal.remember(question, lambda: timed() / job.team.size)


def time_limit(job: Job, epoch: float, estimate: float) -> float | None:
    """The limit for a command that would take `estimate` seconds without one. Says how long it will take."""
    estimate = job.journal.remember("estimated seconds", lambda: estimate)
    limit = AUTO_LIMIT if job.recipe.time == "auto" and estimate > AUTO_LIMIT else job.recipe.seconds
    log.info(f"Estimated time: {format_duration(min(estimate, limit or estimate))}, at about {epoch:.1f} s an epoch.")
    return limit


@dataclass(frozen=True)
class Clock:
    job: Job
    limit: float | None  # seconds for the whole command; None runs the recipe's epochs
    epoch: float  # seconds for one epoch at the starting width
    planning: float  # seconds that planning a cut took in the trial
    export: float  # seconds that one export takes

    @property
    def _step(self) -> float:
        """Seconds for one device to train on one image."""
        return self.epoch * self.job.team.size / len(self.job.training)

    def scoring(self, images: int) -> float:
        return images * self.job.journal.remember("seconds to score an image", self._time_scoring)

    def _time_scoring(self) -> float:
        """A share of the training step would not do: for depthwise layers that is many times slower."""
        job = self.job
        model, (images, _) = fast_copy(job.model, job.example).to(job.device), next(job.validation.in_order())
        [timing] = torch_timings([model], images.to(job.device), rounds=2)
        return min(_INFERENCE * self._step, _UNTIMED * timing.median / 1000 / len(images))

    def _calibrating(self) -> float:
        """Seconds that scoring and recovery take for each calibration image."""
        criterion, recovery = self.job.recipe.prune.first_request().methods(has_data=True)
        return (_SCORING * (criterion in FROM_DATA) + _REFIT * (recovery == "refit")) * self._step

    def ration_calibration(self, cuts: int) -> None:
        """On a short clock, calibrate on fewer images, unless the user has said how many."""
        job = self.job
        if self.limit and self._calibrating() and job.recipe.prune.calibration is None:
            left = job.journal.remember("seconds at the start", lambda: (self.limit or 0) - job.elapsed)
            affordable = int(_CUTS_SHARE * left / (cuts * self._calibrating()))
            job.calibration = min(job.calibration, max(affordable, _LEAST_CALIBRATION))
        job.cut_seconds = 2 * self.planning + self._calibrating() * job.calibration

    def images(self, schedule: Schedule, seconds: float | None) -> float:
        """About how many a training stage will see."""
        epochs = schedule.most_epochs(seconds is not None)
        return len(self.job.training) * (epochs if seconds is None else min(epochs, seconds / self.epoch))

    def overhead(self, rounds: int, exports: int) -> float:
        """The work outside the training loops: this stage's scoring, `rounds` further cuts, and `exports` files."""
        job = self.job
        stage = self.scoring(len(job.reported) + len(job.validation))
        cut = 2 * self.planning + self._calibrating() * job.calibration + stage + self.scoring(2 * len(job.validation))
        lowered = job.recipe.deploy.precision != "fp32"  # it is calibrated, and scored in PyTorch too
        export = (1 + 2 * lowered) * self.export + stage + lowered * (stage + self.scoring(2 * job.exporter.samples))
        closing = _CLOSING + _REPORT * job.loading + self.scoring(_TIMED_CALLS * job.recipe.deploy.latency_batch)
        return closing + stage + rounds * (cut + stage) + exports * export

    def allot(self, share: float, rounds: int, exports: int, needed: bool = False) -> float | None:
        """Seconds for the next stage: its share of what is left for training.

        A run is worthless without a `needed` stage, so that gets some time even if the run then ends late.
        """
        if self.limit is None:
            return None
        left = self.limit * (1 - _MARGIN) - self.job.elapsed - self.overhead(rounds, exports)
        return share * max(left, LEAST_SHARE * self.limit * needed)
