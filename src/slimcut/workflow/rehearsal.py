"""Measure the speeds that a plan is made from, and narrow the start if they call for it."""

from msgspec.structs import replace
from torch import nn

from slimcut.deploy.exporter import Exporter
from slimcut.pruning.costs import Cost, count_params
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.planner import Needs
from slimcut.workflow.rundir.journal import Journal
from slimcut.workflow.settings import Recipe
from slimcut.workflow.speeds import Speeds, Trial, time_epoch, time_scoring, try_cuts
from slimcut.workflow.start import Start, choose_start, narrowed


def rehearse(
    needs: Needs, recipe: Recipe, inputs: Inputs, exporter: Exporter, journal: Journal, processes: int
) -> tuple[nn.Module, Speeds]:
    """With the model to start from. A resumed command measures nothing anew."""
    model, speeds = inputs.model, journal.record.speeds

    def epoch(model: nn.Module) -> float:
        return time_epoch(model, inputs, needs.schedule, recipe.seconds, processes) if needs.schedule else 0

    if speeds is None:
        trial, trains = Trial(Cost(count_params(model), 0, 0)), bool(needs.schedule) and recipe.trains(recipe.train)
        trial = try_cuts(inputs, exporter, needs.cuts, trains, needs.exports) if needs.cuts or needs.exports else trial
        scoring, seconds = time_scoring(inputs), epoch(model)
        speeds = Speeds(trial, journal.loading, journal.elapsed, scoring, seconds)
    whole = speeds.trial.whole
    exporter.kept |= speeds.trial.kept
    exporter.planned = speeds.trial.planned
    if whole.latency_ms and not exporter.uncut:
        exporter.anchor(model)
        exporter.uncut_ms = whole.latency_ms
    start = choose_start(recipe, inputs.card.trained, speeds) if needs.may_narrow else Start()
    narrow = narrowed(start, model, inputs.example, exporter.gauge, recipe.prune.budget, whole)
    if narrow is not None:
        model, speeds = narrow, replace(speeds, narrow=speeds.narrow or (count_params(narrow), epoch(narrow)))
    journal.record.speeds = speeds
    return model, speeds
