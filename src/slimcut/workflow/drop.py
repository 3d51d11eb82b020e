"""`--max-drop`: bisect for the smallest model that stays within so many accuracy points of the uncut one."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from slimcut.errors import NothingCutError, NotMetError, UnreachableBudgetError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import count_params
from slimcut.workflow.clock import Clock
from slimcut.workflow.cutting import cut, pruner_for, record_cut
from slimcut.workflow.fitting import finetune
from slimcut.workflow.job import Job, Stage, hits
from slimcut.workflow.noise import drop_bound

PLAIN_TRIALS, TUNED_TRIALS = 7, 3
_CLOSE = 0.97  # the search ends when a failed size is this near to a passed one


@dataclass(frozen=True)
class _Trial:
    share: float  # of the budget, or else of the parameters
    cut: Stage
    tuned: Stage | None
    drop: float
    bound: float


class _Search:
    def __init__(self, job: Job, model: nn.Module, budget: Budget) -> None:
        self._job, self._teacher, self._has_budget = job, model, bool(budget.limits)
        self._budget = budget if budget.limits else Budget({"params": count_params(model)})
        self._pruner = pruner_for(job, model)
        self._before = hits(model, job.validation.in_order(), job.device)
        self.allowed = job.recipe.prune.points or 0
        self.best: _Trial | None = None
        self.last: _Trial | None = None
        self.log: list[dict[str, Any]] = []

    def bisect(self, trials: int, clock: Clock | None, deadline: float) -> None:
        """Between nothing and the best so far. With a clock, each trial is fine-tuned."""
        low, job = 0.0, self._job
        for left in reversed(range(trials)):
            high = self.best.share if self.best else 1.0
            late = job.journal.remember(f"late with {left} of {trials} trials left", lambda: job.elapsed > deadline)
            if low > _CLOSE * high or (self.best and late):
                return
            share = 1.0 if self._has_budget and not self.best else (low + high) / 2
            try:
                self.last = trial = self._try(share, clock, left)
            except (UnreachableBudgetError, NothingCutError):
                if share == 1:
                    raise
                low = share
                continue
            if trial.bound <= self.allowed:
                self.best = trial
            else:
                low = share

    def _try(self, share: float, clock: Clock | None, left: int) -> _Trial:
        job, name = self._job, f"trial {len(self.log) + 1}"
        stage = cut(job, self._pruner, job.recipe.prune.request(**self._budget.scaled(share).as_arguments()), name)
        tuned = None
        if clock:
            seconds = clock.allot(1 / (left + 1), left, exports=1)
            tuned = finetune(job, stage.model, seconds, f"{name} fine-tune", self._teacher, stage.val_accuracy)
        drop, bound = drop_bound(self._before, hits((tuned or stage).model, job.validation.in_order(), job.device))
        verdict = "within" if bound <= self.allowed else "over"
        log.info(
            f"{name} loses {drop:.2f} points, or up to {bound:.2f} allowing for noise: {verdict} {self.allowed:g}."
        )
        self.log.append({"params": count_params(stage.model), "fine_tuned": bool(tuned), "drop": drop, "bound": bound})
        return _Trial(share, stage, tuned, drop, bound)


def smallest_within(job: Job, model: nn.Module, budget: Budget, clock: Clock | None) -> tuple[nn.Module, str | None]:
    """The model, and what went wrong if the budget itself already loses too much. No clock means no fine-tuning."""
    search = _Search(job, model, budget)
    limit = (clock.limit if clock else job.recipe.seconds) or math.inf
    search.bisect(PLAIN_TRIALS, None, limit / 2)
    if clock:
        search.bisect(TUNED_TRIALS, clock, 0.9 * limit)
    trial, images = search.best or search.last, len(job.validation)
    if trial and trial.bound - max(trial.drop, 0) > search.allowed / 2:
        job.warn(
            f"{images:,} images are too few to decide closely: sampling noise takes {trial.bound - trial.drop:.2f} of "
            f"the {search.allowed:g} points. With more images in val/, a smaller model may pass."
        )
    failure = None
    if not trial or not search.best:
        failure = f"No cut can be shown to lose at most {search.allowed:g} points on {images:,} images."
        failure += f" The lightest tried loses {trial.drop:.2f}, or up to {trial.bound:.2f}." if trial else ""
        if not trial or not budget.limits:
            raise NotMetError(failure)
    job.figures["max_drop"] = {"points": search.allowed, "images": images, "trials": search.log}
    job.figures["max_drop"] |= {"drop": trial.drop, "bound": trial.bound}
    record_cut(job, trial.cut, 1)
    if trial.tuned:
        job.record(trial.tuned, "round1-tuned")
    return (trial.tuned or trial.cut).model, failure


def overshoot(job: Job, before: float, after: float) -> str | None:
    """The reported images decide nothing, but a result that they contradict is not called met."""
    allowed, lost = job.recipe.prune.points, 100 * (before - after)
    if allowed is None or lost <= allowed + 1e-9:
        return None
    return f"The result loses {lost:.2f} points on the {job.split} images, over the {allowed:g} allowed."
