"""`--max-drop`: bisect for the smallest model that stays within so many accuracy points of the uncut one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from slimcut.errors import NothingCutError, NotMetError, UnreachableBudgetError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import count_params
from slimcut.workflow.clock import Clock
from slimcut.workflow.cutting import cut, pruner_for, record_cut
from slimcut.workflow.fitting import finetune_in
from slimcut.workflow.job import Job, Stage
from slimcut.workflow.noise import drop_bound

PLAIN_TRIALS, TUNED_TRIALS = 7, 3
_CLOSE = 0.97  # the search ends when a failed size is this near to a passed one
_RARE, _WATCHED = 0.5, 32  # of the mean class's images; how many of such a class are watched
_FEWEST_RIGHT, _KEPT_IN_SEARCH, _KEPT_AT_LEAST = 4, 0.6, 0.25


@dataclass(frozen=True)
class _Trial:
    share: float  # of the budget, or else of the parameters
    cut: Stage
    tuned: Stage | None
    drop: float
    bound: float
    given_up: str | None  # a class


class _Search:
    def __init__(self, job: Job, given: nn.Module, model: nn.Module, budget: Budget) -> None:
        self._job, self._teacher, self._has_budget = job, model, bool(budget.limits)
        self._budget = budget if budget.limits else Budget({"params": count_params(model)})
        self._pruner = pruner_for(job, model)
        # A rare class has too few validation images to show its loss, so training images speak for it too.
        known, decided = (
            each.images.labels.bincount(minlength=len(job.by_class())) for each in (job.training, job.validation)
        )
        rare = known < _RARE * known.float().mean()
        self._extra = job.training.subset(job.training.images.by_class((_WATCHED - decided).clamp_min(0) * rare))
        self._before = self._hits(given)
        self.allowed = job.recipe.prune.points or 0
        self.best: _Trial | None = None
        self.last: _Trial | None = None
        self.log: list[dict[str, Any]] = []

    def _hits(self, model: nn.Module) -> tuple[torch.Tensor, list[int]]:
        """Which validation images it gets right, and how many of each class's watched images."""
        parts = [(each.images.labels, self._job.hits(model, each)) for each in (self._job.validation, self._extra)]
        counts = torch.cat([labels[right] for labels, right in parts]).bincount(minlength=len(self._job.by_class()))
        return parts[0][1], counts.tolist()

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
            if trial.bound <= self.allowed and not trial.given_up:
                self.best = trial
            else:
                low = share

    def _try(self, share: float, clock: Clock | None, left: int) -> _Trial:
        job, name = self._job, f"trial {len(self.log) + 1}"
        stage = cut(job, self._pruner, job.recipe.prune.request(**self._budget.scaled(share).as_arguments()), name)
        tuned = None
        if clock:
            seconds = clock.allot(1 / (left + 1), left, exports=1)
            tuned = finetune_in(job, clock, seconds, stage, f"{name} fine-tune", self._teacher)
        right, counts = self._hits((tuned or stage).model)
        drop, bound = drop_bound(self._before[0], right)
        given_up = _given_up(job, self._before[1], counts, _KEPT_IN_SEARCH)
        verdict = "within" if bound <= self.allowed else "over"
        log.info(
            f"{name} loses {drop:.2f} points, or up to {bound:.2f} allowing for noise: {verdict} {self.allowed:g}."
            + f" It gives up the class {given_up!r}." * bool(given_up)
        )
        self.log.append({"params": count_params(stage.model), "fine_tuned": bool(tuned), "drop": drop, "bound": bound})
        self.log[-1]["class_given_up"] = given_up
        return _Trial(share, stage, tuned, drop, bound, given_up)


def _given_up(job: Job, before: Sequence[int], after: Sequence[int], kept: float) -> str | None:
    """A class of whose right answers under that share remain. The sum over all classes hardly shows a rare one."""
    rows = zip(job.card.classes or (), before, after, strict=True)
    return next((name for name, old, new in rows if old >= _FEWEST_RIGHT and new < kept * old), None)


def smallest_within(
    job: Job, given: nn.Module, model: nn.Module, budget: Budget, clock: Clock | None
) -> tuple[nn.Module, str | None]:
    """The model, and what went wrong if the budget itself already loses too much. No clock means no fine-tuning.

    `model` is cut, and the drop counts from the model as `given`.
    """
    search = _Search(job, given, model, budget)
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
        failure += f" It gives up the class {trial.given_up!r}." if trial and trial.given_up else ""
        if not trial or not budget.limits:
            raise NotMetError(failure)
    job.figures["max_drop"] = {"points": search.allowed, "images": images, "trials": search.log}
    job.figures["max_drop"] |= {"drop": trial.drop, "bound": trial.bound}
    record_cut(job, trial.cut, 1)
    if trial.tuned:
        job.record(trial.tuned, "round1-tuned")
    return (trial.tuned or trial.cut).model, failure


def overshoot(job: Job, before: Sequence[int], after: Sequence[int]) -> str | None:
    """From the right answers by class. The reported images decide nothing, but may deny that a result is met."""
    allowed, lost = job.recipe.prune.points, 100 * (sum(before) - sum(after)) / len(job.reported)
    if allowed is None:
        return None
    if lost > allowed + 1e-9:
        return f"The result loses {lost:.2f} points on the {job.split} images, over the {allowed:g} allowed."
    given_up = _given_up(job, before, after, _KEPT_AT_LEAST)
    return given_up and f"The result gives up the class {given_up!r} on the {job.split} images."
