"""The end of a run: write the files, confirm the budget on them, and judge the result."""

from dataclasses import dataclass, replace

import msgspec

from slimcut.api import save
from slimcut.errors import NothingCutError, UnreachableBudgetError
from slimcut.metric import Metric
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import METRICS, Cost
from slimcut.pruning.pruner import MISSED
from slimcut.result import Figures
from slimcut.units import format_duration
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.measuring import keep_masks, measure_files, precision_warnings, timed
from slimcut.workflow.rundir.folder import unpruned_beside
from slimcut.workflow.runner import Runner, Stage, State
from slimcut.workflow.settings import Pruning
from slimcut.workflow.stages.conclude import conclude_with_report
from slimcut.workflow.stages.cut import Cut
from slimcut.workflow.stages.search import overshoot

_TRIMS = 2
_LATE = 1.05  # times the limit


@dataclass(frozen=True, kw_only=True)
class Export(Stage):
    """Only the finished file shows which layers must stay in float and how fast it is.

    If that takes it over the budget, it is cut a little further and refitted.
    """

    name: str = "export and report"
    settings: Pruning
    budget: Budget
    trim: Cut
    limit: float | None  # the seconds that the user gave

    def run(self, state: State, inputs: Inputs, runner: Runner) -> State:
        folder, [before], kinds = runner.folder, state.measured, {stage.kind for stage in state.stages}
        if "cut" in kinds and "finetune" not in kinds:
            save(state.unpruned, folder.place(unpruned_beside(folder.models[".safetensors"])))
        # A model that a floor or a drop has chosen would no longer hold it after a further cut.
        own_rule = self.settings.floor is not None or bool(self.settings.points)
        for trims in range(_TRIMS + 1):
            where = folder.place(folder.root / "model"), f"after_{trims}_trims"
            after = measure_files(state.model, *where, inputs, runner.exporter, runner.journal, bool(self.limit))
            (old, new), latency, drift = timed([before, after], runner.exporter)
            limits, cost = dict(self.budget.limits), Cost(*(getattr(new, key) for key in METRICS))
            if "latency_ms" in self.settings.budget.shares:
                limits["latency_ms"] *= drift
            budget = Budget(limits)
            over = budget and budget.load(cost) > 1
            failure = (
                f"The result has {budget.describe(cost)}, over the budget of {budget.describe()}." if over else None
            )
            if not over or own_rule or trims == _TRIMS:
                break
            log.info(f"{failure} Trimming it.")
            try:
                trimmed = runner.perform(self._trim(trims + 1, budget, cost), state)
            except (NothingCutError, UnreachableBudgetError):
                break
            runner.warnings[:] = [each for each in runner.warnings if not each.startswith(MISSED)]  # outdated
            state = runner.record(trimmed)
        runner.warn(*precision_warnings(new, inputs))
        judged = (
            overshoot(self.settings.points, old, new, after.counts, inputs)
            if own_rule
            else ruin(old, new, state, inputs.task.metric)
        )
        state = replace(state, failure=" ".join(filter(None, (failure, state.failure or judged))) or None)
        if self.limit and (elapsed := runner.journal.elapsed) > _LATE * self.limit:
            runner.warn(
                f"The run took {format_duration(elapsed)}: its checks and exports need more time than was given."
            )
        new = msgspec.structs.replace(new, masks=keep_masks(before.model, after.model, inputs))
        files = ["model.safetensors", "model.onnx"]
        return conclude_with_report(state, runner, after, files, before=old, after=new, budget=limits, latency=latency)

    def _trim(self, number: int, budget: Budget, cost: Cost) -> Cut:
        """A latency is given as a share, since another timing might call it met."""
        shares = {key: 0.999 / load for key, load in budget.loads(cost).items() if key == "latency_ms"}
        request = replace(self.trim.request, budget=Budget(budget.limits, shares))
        return replace(self.trim, name=f"trim {number}", key=f"trim_{number}", kind="trim", file=None, request=request)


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
