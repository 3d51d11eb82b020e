"""Share a run's time out among its training stages, keeping back what the other work will need."""

from dataclasses import dataclass

from slimcut.workflow.job import Job

AUTO_LIMIT = 3600.0  # seconds, for time = "auto"
_INFERENCE = 0.4  # of the time that a training step takes on the same images
_MARGIN = 0.01  # of the whole time, for a machine that gets busier
_LEAST = 1.0  # seconds that a stage gets, however late the run is
_CLOSING = 3.0  # seconds to time the models and write the result


@dataclass(frozen=True)
class Clock:
    job: Job
    limit: float | None  # seconds for the whole command; None runs the recipe's epochs
    epoch: float  # seconds for one epoch at the starting width
    planning: float  # seconds that planning a cut took in the trial
    export: float  # seconds that one export takes

    def scoring(self, images: int) -> float:
        return _INFERENCE * self.epoch * images / len(self.job.training)

    def overhead(self, rounds: int, exports: int) -> float:
        """The work outside the training loops: this stage's scoring, `rounds` further cuts, and `exports` files."""
        stage = self.scoring(len(self.job.reported) + len(self.job.validation))
        cut = self.planning + stage + self.scoring(2 * len(self.job.validation))
        return _CLOSING + stage + rounds * (cut + stage) + exports * (1.5 * self.export + stage)

    def allot(self, share: float, rounds: int, exports: int) -> float | None:
        """Seconds for the next stage: its share of what is left for training."""
        if self.limit is None:
            return None
        left = self.limit * (1 - _MARGIN) - self.job.elapsed - self.overhead(rounds, exports)
        if share * left < _LEAST:
            self.job.warn("Loading, checking and measuring leave almost no time for training. Give a longer --time.")
        return max(_LEAST, share * left)
