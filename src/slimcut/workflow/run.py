"""The whole workflow: train to the budget, or in stages around a cut; then a before and after, on the files."""

import math
from typing import Any

from torch import nn

from slimcut.errors import SlimcutError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost, count_params
from slimcut.training.loop import Task
from slimcut.units import format_duration
from slimcut.workflow.accept import measure_before
from slimcut.workflow.api import save
from slimcut.workflow.clock import Clock, time_limit
from slimcut.workflow.drop import PLAIN_TRIALS, TUNED_TRIALS, overshoot, smallest_within
from slimcut.workflow.finishing import conclude_with_report, deliver
from slimcut.workflow.fitting import fit
from slimcut.workflow.folder import unpruned_beside
from slimcut.workflow.job import Job
from slimcut.workflow.opening import begin
from slimcut.workflow.rehearsal import rehearse
from slimcut.workflow.rounds import expected_rounds, run_rounds
from slimcut.workflow.start import Start, choose_start
from slimcut.workflow.straight import train_to_budget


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
        model = _sparsified(job, model, whole, budget, clock, cuts, 1 + deferred) if trains else model
        before = before or measure_before(job, model)
        model, failure = _cut_and_tuned(job, model, budget, clock)
    assert before is not None

    # A model that a floor or a drop has chosen would no longer hold it after a further cut.
    outcome = deliver(job, before, model, budget, may_trim=settings.floor is None and not settings.points)
    outcome["before"] |= {"trained": job.card.trained or deferred, "sparsified": deferred}
    accuracies = (outcome[side]["accuracy"] for side in ("before", "after"))
    outcome["failure"] = outcome["failure"] or failure or overshoot(job, *accuracies)
    if job.near_chance(accuracy := outcome["after"]["accuracy"]):
        job.warn(f"The result scores {accuracy:.1%}, which is near chance. Give a longer --time or a larger budget.")
    if clock.limit and job.elapsed > clock.limit:
        job.warn(f"The run took {format_duration(job.elapsed)}: checking and export need more time than was given.")
    return conclude_with_report(job, ["model.safetensors", "model.onnx"], **outcome)


def _schedule(job: Job, whole: Cost, budget: Budget, export: float, planning: float) -> tuple[Start, Clock, int]:
    """Choose the starting width and the time limit, and say how long the run will take. Also counts its cuts."""
    recipe = job.recipe
    limit = recipe.seconds
    if limit == 0 or not recipe.train.epochs + recipe.finetune.epochs:
        if not job.card.trained:
            job.warn("The model is untrained and will not be trained, so it will guess at random.")
        return Start(job.model, 0, 0), Clock(job, 0, 0, planning, export), 0
    start = choose_start(job, whole, budget)
    epoch, narrowed = start.epoch, count_params(start.model) / whole.params
    rounds = max(1, expected_rounds(job, budget.load(whole) * narrowed if budget.limits else None))
    rounds, cuts = (TUNED_TRIALS, PLAIN_TRIALS + TUNED_TRIALS) if recipe.prune.points else (rounds, rounds)
    stages = (recipe.train, *[recipe.finetune] * rounds)
    epochs = sum(stage.most_epochs(bool(limit)) for stage in stages)
    estimate = job.elapsed + epochs * epoch + Clock(job, None, epoch, planning, export).overhead(cuts, exports=2)
    clock = Clock(job, time_limit(job, epoch, estimate), epoch, planning, export)
    clock.ration_calibration(cuts)
    return start, clock, cuts


def _sparsified(
    job: Job, model: nn.Module, whole: Cost, budget: Budget, clock: Clock, cuts: int, exports: int
) -> nn.Module:
    recipe = job.recipe
    if _too_short_to_sparsify(job, clock):
        log.info("There is too little time for sparse training to help a trained model, so fine-tuning gets all of it.")
        return model
    seconds = clock.allot(recipe.time_share if recipe.finetune.epochs else 1, cuts, exports)
    task = Task(recipe.train, "sparse training", seconds, sparsity=_share_to_cut(job, model, whole, budget))
    job.record(stage := fit(job, model, task), "sparse")
    return stage.model


def _cut_and_tuned(job: Job, unpruned: nn.Module, budget: Budget, clock: Clock) -> tuple[nn.Module, str | None]:
    tunes = clock.limit != 0 and job.recipe.finetune.epochs > 0
    search = smallest_within if job.recipe.prune.points else run_rounds
    outcome = search(job, unpruned, budget, clock if tunes else None)
    if not tunes:
        save(unpruned, unpruned_beside(job.folder.models[".safetensors"]))
    return outcome


def _too_short_to_sparsify(job: Job, clock: Clock) -> bool:
    """A penalty strong enough to work in a few epochs undoes more of a trained model than it prepares."""
    recipe = job.recipe
    optional = job.card.trained and not job.new_head and recipe.train.l1 == "auto" and recipe.prune.threshold is None
    # Only the gamma criterion depends on it, so for the others it must fit whole.
    needed = min(3, recipe.train.epochs) if recipe.prune.criterion == "gamma" else recipe.train.epochs
    hurried = clock.limit is not None and clock.limit * recipe.time_share < needed * clock.epoch
    return optional and hurried and recipe.finetune.epochs > 0


def _share_to_cut(job: Job, model: nn.Module, whole: Cost, budget: Budget) -> float:
    """About what share of channels will go. Costs fall roughly with the square of the width."""
    settings = job.recipe.prune
    if budget.limits:
        return 1 - math.sqrt(whole.params / count_params(model) / budget.load(whole))
    if settings.points:
        return 0.3
    shares = settings.round_ratios[0] if settings.rounds else settings.request().shares()
    return shares if isinstance(shares, float) else 0.5
