"""How long work will take, and how a command's time is shared out. Arithmetic only: nothing here reads a clock."""

from dataclasses import dataclass

from slimcut.pruning.budget import Budget
from slimcut.pruning.score.criteria import FROM_DATA
from slimcut.training.schedule import Schedule
from slimcut.workflow.settings import Recipe
from slimcut.workflow.speeds import Speeds

LEAST_SHARE = 0.35  # of the whole time, for the training that a run cannot do without
_MARGIN = 0.01  # of the whole time, for a machine that gets busier
_INFERENCE = 0.4  # at most, of the time that a training step takes on the same images
_SCORING, _REFIT = 0.4, 1.0  # likewise
_PASSES = {"fp32": 0, "fp16": 2, "int8": 10}  # over the calibration images
_CLOSING, _TIMED_CALLS = 2.0, 150  # seconds to time small models; calls to time large ones
_REPORT = 0.6  # of the time that loading the libraries took: both are plain Python, and slow down alike


@dataclass(frozen=True)
class Facts:
    """All that a plan needs to know of the inputs."""

    trained: bool
    training: int  # images
    validation: int
    reported: int
    calibration: int  # images for a cut, unless time is short
    export_samples: int
    processes: int = 1
    taught_alone: bool = False  # whether the labels are too few to teach the model anything
    new_head: bool = False
    begun: frozenset[str] = frozenset()  # the keys of the stages that an earlier attempt has worked on


@dataclass(frozen=True)
class Estimates:
    """Seconds for the work that no time limit can shorten."""

    recipe: Recipe
    facts: Facts
    speeds: Speeds

    @property
    def budget(self) -> Budget:
        return self.recipe.prune.budget.of(self.speeds.trial.whole)

    @property
    def epoch(self) -> float:
        return self.speeds.narrow[1] if self.speeds.narrow else self.speeds.epoch

    @property
    def _step(self) -> float:
        """For one device to train on one image."""
        return self.epoch * self.facts.processes / self.facts.training or (self.speeds.scoring or 0) / _INFERENCE

    def scoring(self, images: int) -> float:
        return images * min(_INFERENCE * self._step, self.speeds.scoring or self._step)

    @property
    def stage(self) -> float:
        """To score any stage's model."""
        return self.scoring(self.facts.reported + self.facts.validation)

    @property
    def refitting(self) -> float:
        """For each image that a cut is refitted on."""
        request = self.recipe.prune.request()
        refits = (1 + len(request.ways(has_data=True))) / 2  # other ways may each be tried as well
        return _REFIT * refits * (request.methods(has_data=True)[1] == "refit") * self._step

    @property
    def calibrating(self) -> float:
        """For each image that a cut is chosen and recovered on."""
        scored = self.recipe.prune.request().methods(has_data=True)[0] in FROM_DATA
        return _SCORING * scored * self._step + self.refitting

    def cut(self, calibration: int) -> float:
        scoring = self.stage + self.scoring(2 * self.facts.validation)
        return 2 * self.speeds.trial.planning + self.calibrating * calibration + scoring

    @property
    def baseline(self) -> float:
        return self.speeds.trial.export + self.stage

    @property
    def export(self) -> float:
        """A lower precision is calibrated, and scored in PyTorch too."""
        precision = self.recipe.deploy.precision
        calibrating = 2 * self.speeds.trial.export + self.scoring(_PASSES[precision] * self.facts.export_samples)
        return self.baseline + (calibrating + self.stage) * (precision != "fp32")

    @property
    def after_distilling(self) -> float:
        """To write an int8 file, judge it, score it and close."""
        return self.baseline + self.stage + self.scoring(2 * self.facts.validation) + self.closing

    @property
    def closing(self) -> float:
        return _CLOSING + _REPORT * self.speeds.loading + self.scoring(_TIMED_CALLS * self.recipe.deploy.latency_batch)


@dataclass(frozen=True)
class Demand:
    """A stage's claim on the time for training."""

    schedule: Schedule
    share: float = 1  # of what is left
    needed: bool = False  # the run is worthless without it, so it gets some time even if the run then ends late
    repeats: int = 1


@dataclass(frozen=True)
class Clock:
    limit: float | None  # seconds for the whole command; None runs the recipe's epochs
    epoch: float  # seconds, at the starting width

    def allot(self, demand: Demand, committed: float) -> float | None:
        """Seconds to train for. `committed` are those that have passed, or that other work will take."""
        if self.limit is None:
            return None
        return demand.share * max(self.limit * (1 - _MARGIN) - committed, LEAST_SHARE * self.limit * demand.needed)

    def epochs(self, schedule: Schedule, seconds: float | None) -> float:
        most = schedule.most_epochs(seconds is not None)
        return most if seconds is None or not self.epoch else min(most, seconds / self.epoch)
