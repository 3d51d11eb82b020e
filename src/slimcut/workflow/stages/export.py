"""The end of a run: write the files, confirm the budget on them, and judge the result."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from slimcut.api import save
from slimcut.deploy.int8.distil import Lessons
from slimcut.errors import NothingCutError, UnreachableBudgetError
from slimcut.metric import Metric
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import METRICS, Cost
from slimcut.pruning.pruner import MISSED, PROTECT
from slimcut.pruning.request import CHANNELS
from slimcut.result import Figures, Latency
from slimcut.units import format_duration
from slimcut.workflow.lowering import lessons_from
from slimcut.workflow.measuring import Measured, keep_masks, measure_files, precision_warnings, timed
from slimcut.workflow.rundir.folder import unpruned_beside
from slimcut.workflow.runner import Runner, Stage, State
from slimcut.workflow.settings import Pruning
from slimcut.workflow.stages.conclude import conclude_with_report
from slimcut.workflow.stages.cut import HARMLESS, Cut
from slimcut.workflow.stages.search import overshoot

_LATE = 1.05  # times the limit


@dataclass(frozen=True)
class _Files:
    after: Measured
    before: Figures
    latency: Latency
    budget: Budget  # at the machine's present pace

    @property
    def cost(self) -> Cost:
        return Cost(*(getattr(self.after.figures, key) for key in METRICS))

    @property
    def excess(self) -> str | None:
        if not self.budget or self.budget.load(self.cost) <= 1:
            return None
        return f"The result has {self.budget.describe(self.cost)}, over the budget of {self.budget.describe()}."


@dataclass(frozen=True, kw_only=True)
class Export(Stage):
    """Only the finished file shows which layers must stay in float and how fast it is.

    If that takes it over the budget, one more cut lands on it, with real files for its measure.
    """

    name: str = "export and report"
    settings: Pruning
    budget: Budget
    trim: Cut
    limit: float | None  # the seconds that the user gave
    after_distilling: float | None = None  # the seconds that it needs then; None if it does not distil

    def _lessons(self, state: State, runner: Runner, key: str) -> Lessons | None:
        if self.after_distilling is None or not self.limit:
            return None
        inputs, journal, end = runner.inputs.at(state.model), runner.journal, self.limit - self.after_distilling
        lessons = lessons_from(inputs.training, inputs.validation, inputs.seed, lambda: end - journal.elapsed)
        return replace(lessons, resume=journal.kept(key), keep=partial(journal.keep, key))

    def _measure(self, state: State, runner: Runner, key: str) -> _Files:
        stem = runner.folder.place(runner.folder.root / "model")
        where, lessons = (stem, key, runner.inputs), self._lessons(state, runner, key)
        after = measure_files(state.model, *where, runner.exporter, runner.journal, bool(self.limit), lessons)
        (old, new), latency, drift = timed([*state.measured, after], runner.exporter)
        limits = dict(self.budget.limits)
        if "latency_ms" in self.settings.budget.shares:
            limits["latency_ms"] *= drift
        return _Files(replace(after, figures=new), old, latency, Budget(limits))

    def _trimmed(self, files: _Files, state: State, runner: Runner) -> State | None:
        """A latency is asked for as a share, since another timing might call it met."""
        log.info(f"{files.excess} Trimming it.")
        shares = {key: 0.999 / load for key, load in files.budget.loads(files.cost).items() if key == "latency_ms"}
        ways = [way for way in self.trim.request.ways(has_data=True) if way == CHANNELS]  # the finest, if it may
        request = replace(
            self.trim.request, budget=Budget(files.budget.limits, shares), cut=ways or self.trim.request.cut
        )
        with suppress(NothingCutError, UnreachableBudgetError):
            trimmed = runner.perform(replace(self.trim, request=request), state)
            runner.warnings[:] = [each for each in runner.warnings if not each.startswith(MISSED)]  # outdated
            return runner.record(trimmed)
        return None

    def run(self, state: State, runner: Runner) -> State:
        folder, inputs, kinds = runner.folder, runner.inputs, {stage.kind for stage in state.stages}
        if "cut" in kinds and "finetune" not in kinds:
            save(state.unpruned, folder.place(unpruned_beside(folder.models[".safetensors"])))
        files = self._measure(state, runner, "after_0_trims")
        after, old, new = files.after, files.before, files.after.figures
        state = state.reported_as(new.score if new.fp32_score is None else new.fp32_score)
        # A model that a floor or a drop has chosen would no longer hold it after a further cut.
        own_rule = self.settings.floor is not None or bool(self.settings.points)
        if files.excess and not own_rule and (trimmed := self._trimmed(files, state, runner)):
            state, files = trimmed, self._measure(trimmed, runner, "after_1_trims")
            after, old, new = files.after, files.before, files.after.figures
        if old.trained and inputs.task.metric.fall(old.score, new.score) < HARMLESS:  # training has mended the cut
            runner.warnings[:] = [each for each in runner.warnings if not each.endswith(PROTECT)]
        runner.warn(*precision_warnings(new, inputs))
        judged = (
            overshoot(self.settings.points, old, new, after.counts, inputs)
            if own_rule
            else ruin(old, new, state, inputs.task.metric)
        )
        state = replace(state, failure=" ".join(filter(None, (files.excess, state.failure or judged))) or None)
        if self.limit and (elapsed := runner.journal.elapsed) > _LATE * self.limit:
            runner.warn(
                f"The run took {format_duration(elapsed)}: its checks and exports need more time than was given."
            )
        new = msgspec.structs.replace(new, masks=keep_masks(state.measured[0].model, after.model, inputs))
        figures = {"before": old, "after": new, "budget": dict(files.budget.limits), "latency": files.latency}
        names = [*["model.pt"] * bool(inputs.card.detector), *(f"model{each}" for each in after.suffixes)]
        return conclude_with_report(state, runner, after, names, **figures)


def ruin(before: Figures, after: Figures, state: State, metric: Metric) -> str | None:
    """Why a file that is small enough is still of no use, if it is."""

    def halved(score: float | None) -> bool:
        return metric.higher_is_better and score is not None and score > 0 and after.score < score / 2

    if not after.near_chance and not (before.trained and halved(before.score)):
        return None
    epochs = sum(stage.epochs[-1].epoch for stage in state.stages if stage.epochs and stage.kept is not False)
    if not before.trained or before.near_chance:
        cause = f"The model did not learn these labels in {epochs:.3g} epochs. Give a longer --time, and check them."
        cause = cause if epochs else "The model was not trained on these labels. Give it --time to learn them."
    elif halved(after.fp32_score):
        cause = f"It cannot bear {after.precision}. Name layers with --keep-float, or take another precision."
    else:
        cause = (
            f"The cut is too deep for {'this much' if epochs else 'no'} training. Give a larger budget or more --time."
        )
    worth = "near chance" if after.near_chance else f"under half of the {metric.show(before.score)} before"
    return f"The result scores {metric.show(after.score)}, which is {worth}. {cause}"
