"""`--max-drop`: bisect for the smallest model that stays within so many points of the model as given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from slimcut.deploy.exporter import Exporter
from slimcut.deploy.runnable import Runnable
from slimcut.errors import NothingCutError, NotMetError, UnreachableBudgetError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import count_params
from slimcut.result import DropSearch, Scores, Trial
from slimcut.tasks.evaluation import Evaluation, evaluate
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.measuring import lowered
from slimcut.workflow.runner import Runner, Stage, State
from slimcut.workflow.settings import Pruning
from slimcut.workflow.stages.cut import Cut
from slimcut.workflow.stages.finetune import Finetune

PLAIN_TRIALS, TUNED_TRIALS = 7, 3
_CLOSE = 0.97  # the search ends when a failed size is this near to a passed one
_FEWEST_RIGHT, _KEPT_IN_SEARCH, _KEPT_AT_LEAST = 4, 0.6, 0.25


@dataclass(frozen=True)
class _Tried:
    share: float  # of the budget, or else of the parameters
    cut: State
    tuned: State  # the same, if it was not fine-tuned
    trial: Trial


@dataclass(frozen=True, kw_only=True)
class Search(Stage):
    points: float
    budget: Budget
    cut: Cut
    finetune: Finetune | None

    @classmethod
    def of(cls, settings: Pruning, budget: Budget, cut: Cut, finetune: Finetune | None) -> "Search":
        demand = replace(finetune.demand, needed=False, repeats=TUNED_TRIALS) if finetune and finetune.demand else None
        finetune = finetune and replace(finetune, demand=demand)
        trials = PLAIN_TRIALS + TUNED_TRIALS * bool(finetune)
        name, overhead, points = f"a search of up to {trials} cuts", trials * cut.overhead, settings.points or 0
        return cls(
            name=name, overhead=overhead, demand=demand, points=points, budget=budget, cut=cut, finetune=finetune
        )

    def run(self, state: State, runner: Runner) -> State:
        inputs = runner.inputs
        state = replace(state, scored=(self.cut.mixer(state.model, inputs, runner.exporter), 0))
        before = _watched(inputs.model if inputs.card.trained else state.model, inputs)
        best, last, trials = None, None, list[Trial]()
        phases = [(PLAIN_TRIALS, None, 0.5), (TUNED_TRIALS, self.finetune, 0.9)]
        for count, finetune, deadline in phases[: 1 + bool(self.finetune)]:
            low = 0.0
            for left in reversed(range(count)):
                high = best.share if best else 1.0
                if low > _CLOSE * high or (best and runner.is_late(f"trials_{count}_{left}", deadline)):
                    break
                share = 1.0 if self.budget and not best else (low + high) / 2
                try:
                    last = self._try(share, len(trials) + 1, finetune, left, state, before, runner)
                except (UnreachableBudgetError, NothingCutError):
                    if share == 1:
                        raise
                    low = share
                    continue
                trials.append(last.trial)
                if last.trial.bound <= self.points and not last.trial.class_given_up:
                    best = last
                else:
                    low = share
        return self._chosen(best, last, trials, inputs, runner)

    def _try(
        self,
        share: float,
        number: int,
        finetune: Finetune | None,
        left: int,
        state: State,
        before: Evaluation,
        runner: Runner,
    ) -> _Tried:
        inputs, name, key = runner.inputs, f"trial {number}", f"trial_{number}"
        budget = (self.budget or Budget({"params": count_params(state.model)})).scaled(share)
        request = replace(self.cut.request, ratio=None, budget=budget)
        cut = tuned = runner.perform(replace(self.cut, name=name, key=key, request=request), state)
        if finetune:
            step = replace(finetune.with_share(1 / (left + 1)), name=f"{name} fine-tune", key=f"{key}_finetune")
            tuned = runner.perform(step, cut, left * (self.cut.overhead + step.overhead))
        after, decided, show = _watched(tuned.model, inputs), len(inputs.validation), inputs.task.metric.show_points
        drop, bound = inputs.task.drop(before.rows[:decided], after.rows[:decided])
        if bound <= self.points and runner.exporter.target.precision == "int8":
            images = inputs.at(tuned.model).validation.at_one_size()
            as_file = evaluate(inputs.task, _as_int8(tuned.model, inputs, runner.exporter), images)
            drop, bound = inputs.task.drop(before.rows[:decided], as_file.rows)
        given_up = _given_up(before.by_class, after.by_class, before.counts, _KEPT_IN_SEARCH, inputs)
        verdict = f"{'within' if bound <= self.points else 'over'} {self.points:g}."
        verdict += f" It gives up the class {given_up!r}." * bool(given_up)
        log.info(f"{name} loses {show(drop)}, or up to {show(bound)} allowing for noise: {verdict}")
        return _Tried(share, cut, tuned, Trial(count_params(cut.model), tuned is not cut, drop, bound, given_up))

    def _chosen(
        self, best: _Tried | None, last: _Tried | None, trials: list[Trial], inputs: Inputs, runner: Runner
    ) -> State:
        """With no trial within the points, the one at the budget, if there is a budget."""
        tried, images, show = best or last, len(inputs.validation), inputs.task.metric.show_points
        failure = f"No cut can be shown to lose at most {show(self.points).replace('.00 ', ' ')} on {images:,} images."
        if not tried:
            raise NotMetError(failure)
        trial = tried.trial
        if trial.bound - max(trial.drop, 0) > self.points / 2:
            runner.warn(
                f"{images:,} images are too few to decide closely: noise takes {show(trial.bound - trial.drop)} "
                f"of the {self.points:g} allowed. With more images in val/, a smaller model may pass."
            )
        failure += f" The lightest tried loses {show(trial.drop)}, or up to {show(trial.bound)}."
        failure += f" It gives up the class {trial.class_given_up!r}." * bool(trial.class_given_up)
        if not best and not self.budget:
            raise NotMetError(failure)
        state = runner.record(tried.cut)
        if tried.tuned is not tried.cut:
            state = runner.record(replace(tried.tuned, stages=state.stages))
        search = DropSearch(self.points, images, trials, trial.drop, trial.bound)
        return replace(state, scored=None, search=search, failure=None if best else failure)


def _as_int8(model: nn.Module, inputs: Inputs, exporter: Exporter) -> Runnable:
    """What it keeps in float is forgotten again."""
    kept, export = dict(exporter.kept), lowered(model, inputs, exporter, hurried=True)
    exporter.kept = kept
    return exporter.opened(export)


def _watched(model: nn.Module, inputs: Inputs) -> Evaluation:
    """On the validation images, and after them on training images of any class that is too rare to show its loss."""
    inputs = inputs.at(model)
    found, extra = inputs.validate(model), inputs.task.watched(inputs.training, inputs.validation)
    extra = extra if inputs.labelled else extra[:0]
    rows = [evaluate(inputs.task, model, inputs.training.subset(extra)).rows] if len(extra) else []
    return replace(found, rows=torch.cat([found.rows, *rows]))


def _given_up(
    before: Sequence[float | None], after: Sequence[float | None], counts: Sequence[int], kept: float, inputs: Inputs
) -> str | None:
    """A class that keeps under that share of its score. The whole hardly shows a rare one."""
    rows = zip(inputs.card.classes or (), before, after, counts, strict=False) if inputs.task.metric.is_share else ()
    for name, old, new, count in rows:
        if old and round(old * count, 6) >= _FEWEST_RIGHT and (new or 0) < kept * old:
            return name
    return None


def overshoot(points: float | None, before: Scores, after: Scores, counts: Sequence[int], inputs: Inputs) -> str | None:
    """The reported images decide nothing, but may deny that a result is met."""
    if points is None:
        return None
    if (lost := inputs.task.metric.lost(before.score, after.score)) > points + 1e-9:
        amount = inputs.task.metric.show_points(lost)
        return f"The result loses {amount} on the {inputs.split} images, over the {points:g} allowed."
    given_up = _given_up(before.by_class, after.by_class, counts, _KEPT_AT_LEAST, inputs)
    return given_up and f"The result gives up the class {given_up!r} on the {inputs.split} images."
