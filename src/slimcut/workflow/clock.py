"""Share a run's time out among its training stages, keeping back what the other work will need."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from slimcut.progress import log
from slimcut.pruning.costs import count_params
from slimcut.pruning.criteria import FROM_DATA
from slimcut.training.loop import seconds_per_epoch
from slimcut.training.schedule import Schedule
from slimcut.units import format_duration
from slimcut.workflow.job import Job

AUTO_LIMIT = 3600.0  # seconds, for time = "auto"
_INFERENCE = 0.4  # of the time that a training step takes on the same images
_SCORING, _REFIT = 1.2, 1.5  # likewise
_CUTS_SHARE, _LEAST_CALIBRATION = 0.3, 128  # of the whole time; images
_MARGIN = 0.01  # of the whole time, for a machine that gets busier
_LEAST = 1.0  # seconds that a stage gets, however late the run is
_CLOSING, _TIMED_CALLS = 6.0, 150  # seconds to write the report and time small models; calls to time large ones


def epoch_seconds(job: Job, model: nn.Module, schedule: Schedule) -> float:
    """For the whole team, from a few steps on one device."""
    question = f"seconds for an epoch with {count_params(model)} parameters"
    timed = partial(seconds_per_epoch, model, job.training, schedule, job.device)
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
        return _INFERENCE * self._step * images

    def _calibrating(self) -> float:
        """Seconds that scoring and recovery take for each calibration image."""
        criterion, recovery = self.job.recipe.prune.first_request().methods(has_data=True)
        return (_SCORING * (criterion in FROM_DATA) + _REFIT * (recovery == "refit")) * self._step

    def ration_calibration(self, cuts: int) -> None:
        """On a short clock, calibrate on fewer images, unless the user has said how many."""
        if self.limit and self._calibrating() and self.job.recipe.prune.calibration is None:
            affordable = int(_CUTS_SHARE * self.limit / (cuts * self._calibrating()))
            self.job.calibration = min(self.job.calibration, max(affordable, _LEAST_CALIBRATION))

    def overhead(self, rounds: int, exports: int) -> float:
        """The work outside the training loops: this stage's scoring, `rounds` further cuts, and `exports` files."""
        stage = self.scoring(len(self.job.reported) + len(self.job.validation))
        cut = (
            self.planning
            + self._calibrating() * self.job.calibration
            + stage
            + self.scoring(2 * len(self.job.validation))
        )
        lowered = self.job.recipe.deploy.precision != "fp32"  # it is calibrated, and scored in PyTorch too
        export = 1.5 * self.export + stage + lowered * (stage + self.scoring(self.job.calibration))
        return (
            _CLOSING
            + self.scoring(_TIMED_CALLS * self.job.recipe.deploy.latency_batch)
            + stage
            + rounds * (cut + stage)
            + exports * export
        )

    def allot(self, share: float, rounds: int, exports: int) -> float | None:
        """Seconds for the next stage: its share of what is left for training."""
        if self.limit is None:
            return None
        left = self.limit * (1 - _MARGIN) - self.job.elapsed - self.overhead(rounds, exports)
        if share * left < _LEAST:
            self.job.warn("Loading, checking and measuring leave almost no time for training. Give a longer --time.")
        return max(_LEAST, share * left)
