"""The whole workflow: train to the budget, or in stages around a cut; then a before and after, on the files."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from slimcut.api import save
from slimcut.errors import SlimcutError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost, count_params
from slimcut.units import format_duration
from slimcut.workflow.accept import measure_before
from slimcut.workflow.clock import Clock, time_limit
from slimcut.workflow.drop import PLAIN_TRIALS, TUNED_TRIALS, overshoot, smallest_within
from slimcut.workflow.finishing import conclude_with_report, deliver
from slimcut.workflow.folder import unpruned_beside
from slimcut.workflow.job import Job
from slimcut.workflow.opening import begin
from slimcut.workflow.rehearsal import rehearse
from slimcut.workflow.rounds import expected_rounds, run_rounds
from slimcut.workflow.scoring import near_chance
from slimcut.workflow.sparsifying import sparsified
from slimcut.workflow.start import Start, choose_start
from slimcut.workflow.straight import train_to_budget

_LATE = 1.05  # times the limit


def run(job: Job) -> dict[str, Any]:
    recipe = job.recipe
    trains = recipe.seconds != 0 and recipe.train.epochs > 0
    settings = recipe.prune
    if not settings.selector and not settings.rounds and not settings.points:
        raise SlimcutError(
            "Say how small the model must be, as in --max-size 3MB, --max-latency 50% or --max-drop 1.0. "
            "To change only its precision, use `slimcut export`."
        )
    trial = rehearse(job, [settings.first_request()], trains)
    whole, budget = trial.whole, settings.first_request().budget(trial.whole)
    fits = bool(budget.limits) and budget.load(whole) <= 1 and not settings.points
    if fits:
        log.info(f"In {recipe.deploy.precision} the model is within {budget.describe()}, so no channel has to go.")
    start, clock, cuts = _schedule(job, whole, budget, trial.export, trial.planning)
    begin(job)

    # `before` is the model as given. If that cannot classify yet, it is the same network after sparse training.
    straight = recipe.shrinks or (fits and trains and not job.card.trained)
    deferred = trains and not straight and start.model is job.model and not job.card.trained
    before = None if deferred else measure_before(job, job.model)
    model, failure = start.model, None
    if straight:
        model = train_to_budget(job, start, budget, clock, shrinks=not fits)
    elif not fits:
        model = sparsified(job, model, whole, budget, clock, cuts, 1 + deferred) if trains else model
        before = before or measure_before(job, model)
        model, failure = _cut_and_tuned(job, model, budget, clock)
    assert before is not None

    # A model that a floor or a drop has chosen would no longer hold it after a further cut.
    own_rule = settings.floor is not None or bool(settings.points)
    outcome = deliver(job, before, model, budget, may_trim=not own_rule)
    outcome["before"] |= {"trained": job.card.trained or deferred, "sparsified": deferred}
    old, new = outcome["before"], outcome["after"]
    judged = overshoot(job, old["right_by_class"], new["right_by_class"]) if own_rule else _ruin(job, old, new)
    outcome["failure"] = " ".join(filter(None, (outcome["failure"], failure or judged))) or None
    if recipe.seconds and job.elapsed > _LATE * recipe.seconds:
        job.warn(f"The run took {format_duration(job.elapsed)}: its checks and exports need more time than was given.")
    return conclude_with_report(job, ["model.safetensors", "model.onnx"], **outcome)


def _ruin(job: Job, before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """Why a file that is small enough is still of no use, if it is."""
    images = torch.tensor(job.by_class())
    guesses = near_chance(torch.tensor(after["right_by_class"]), images)
    if not guesses and not (before["trained"] and after["accuracy"] < before["accuracy"] / 2):
        return None
    epochs = sum(stage["epochs"][-1]["epoch"] for stage in job.stages if "epochs" in stage and stage.get("kept", True))
    if not before["trained"] or near_chance(torch.tensor(before["right_by_class"]), images):
        cause = (
            f"The model did not learn these classes in {epochs:.3g} epochs. Give a longer --time, and check the labels."
        )
        cause = cause if epochs else "The model was not trained on these classes. Give it --time to learn them."
    elif after["accuracy"] < after.get("fp32_accuracy", 0) / 2:
        cause = f"It cannot bear {after['precision']}. Name layers with --keep-float, or take another precision."
    else:
        cause = (
            f"The cut is too deep for {'this much' if epochs else 'no'} training. Give a larger budget or more --time."
        )
    worth = "near chance" if guesses else f"under half of the {before['accuracy']:.1%} before"
    return f"The result scores {after['accuracy']:.1%}, which is {worth}. {cause}"


def _schedule(job: Job, whole: Cost, budget: Budget, export: float, planning: float) -> tuple[Start, Clock, int]:
    """Choose the starting width and the time limit, and say how long the run will take. Also counts its cuts."""
    recipe = job.recipe
    limit = recipe.seconds
    if limit == 0 or not recipe.train.epochs + recipe.finetune.epochs:
        if not job.card.trained:
            job.warn("The model is untrained and will not be trained, so it will guess at random.")
        return Start(job.model, 0, 0), Clock(job, 0, 0, planning, export), 0
    start = choose_start(job, whole, budget, planning)
    epoch, narrowed = start.epoch, count_params(start.model) / whole.params
    rounds = max(1, expected_rounds(job, budget.load(whole) * narrowed if budget.limits else None))
    rounds, cuts = (TUNED_TRIALS, PLAIN_TRIALS + TUNED_TRIALS) if recipe.prune.points else (rounds, rounds)
    stages = (recipe.train, *[recipe.finetune] * rounds)
    epochs = sum(stage.most_epochs(bool(limit)) for stage in stages)
    estimate = job.elapsed + epochs * epoch + Clock(job, None, epoch, planning, export).overhead(cuts, exports=2)
    clock = Clock(job, time_limit(job, epoch, estimate), epoch, planning, export)
    clock.ration_calibration(cuts)
    return start, clock, cuts


def _cut_and_tuned(job: Job, unpruned: nn.Module, budget: Budget, clock: Clock) -> tuple[nn.Module, str | None]:
    tuning = clock if clock.limit != 0 and job.recipe.finetune.epochs > 0 else None
    if job.recipe.prune.points:
        outcome = smallest_within(job, job.model if job.card.trained else unpruned, unpruned, budget, tuning)
    else:
        outcome = run_rounds(job, unpruned, budget, tuning)
    if not any("distilled" in stage for stage in job.stages):
        save(unpruned, job.folder.place(unpruned_beside(job.folder.models[".safetensors"])))
    return outcome
