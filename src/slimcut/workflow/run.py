"""The whole workflow: sparse training, cut, fine-tuning, and a before and after measured on the files."""

import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from slimcut.errors import NothingCutError, SlimcutError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import METRICS, Cost, count_params, macs_on
from slimcut.training.freezing import first_blocks
from slimcut.training.loop import seconds_per_epoch
from slimcut.units import format_count, format_duration
from slimcut.workflow.accept import Accepted, accept, with_latencies
from slimcut.workflow.clock import AUTO_LIMIT, Clock
from slimcut.workflow.job import Job
from slimcut.workflow.rounds import expected_rounds, run_rounds
from slimcut.workflow.start import starting_model
from slimcut.workflow.store import file_size


def run(job: Job) -> dict[str, Any]:
    recipe = job.recipe
    trains = recipe.seconds != 0 and recipe.train.epochs > 0
    if not trains:
        job.require_head()
    whole, budget, export, planning = _rehearse(job, trains)
    model, clock, rounds = _schedule(job, whole, budget, export, planning)
    if trains and _too_short_to_sparsify(job, clock):
        log.info("There is too little time for sparse training to help a trained model, so fine-tuning gets all of it.")
        trains = False
    job.begin()

    # `before` is the model as given. If that cannot classify yet, it is the same network after sparse training.
    deferred = trains and model is job.model and (job.new_head or not job.card.trained)
    before = None if deferred else _measure_before(job, job.model)
    if trains:
        seconds = clock.allot(recipe.time_share if recipe.finetune.epochs else 1, rounds, exports=1 + deferred)
        job.fit(model, recipe.train, seconds, "sparse training", "sparse", _share_to_cut(job, model, whole, budget))
    before = before or _measure_before(job, model)
    model, failure = run_rounds(job, model, budget, clock)

    after = accept(model, job.uncut, job.folder.models[".safetensors"], job.folder.models[".onnx"], job.reported)
    figures = with_latencies([before, after], job.example[:1])
    figures[0]["trained"] = (job.card.trained and not job.new_head) or deferred
    cost = Cost(*(figures[1][key] for key in METRICS))
    if budget.limits and budget.load(cost) > 1:
        failure = f"The result has {budget.describe(cost)}, over the budget of {budget.describe()}."
    if clock.limit and job.elapsed > clock.limit:
        job.warn(f"The run took {format_duration(job.elapsed)}: checking and export need more time than was given.")
    return job.conclude(before=figures[0], after=figures[1], budget=budget.limits, failure=failure)


def _rehearse(job: Job, trains: bool) -> tuple[Cost, Budget, float, float]:
    """Export and cut the model as it is, so that whatever would fail after training fails now, and time both."""
    settings = job.recipe.prune
    if not settings.selector and not settings.rounds:
        raise SlimcutError("Say how small the model must be, as in --max-size 3MB, --max-params 50% or --ratio 0.7.")
    Budget.parse(Cost(1, 1, 1), settings.max_size, settings.max_params, settings.max_macs)
    for schedule in (job.recipe.train, job.recipe.finetune):
        first_blocks(job.model, job.example, schedule.freeze)
    log.info("Checking that the model can be cut and exported...")
    start = time.monotonic()
    whole = Cost(count_params(job.model), macs_on(job.model, job.example), file_size(job.model, job.example))
    exported = time.monotonic()
    budget = Budget.parse(whole, settings.max_size, settings.max_params, settings.max_macs)
    try:
        job.plan(job.model, settings.request() if settings.selector else settings.request(ratio=settings.rounds[0]))
    except NothingCutError:
        if settings.threshold is None or not trains:  # gammas only fall under a threshold in training
            raise
    return whole, budget, exported - start, time.monotonic() - exported


def _schedule(job: Job, whole: Cost, budget: Budget, export: float, planning: float) -> tuple[nn.Module, Clock, int]:
    """Choose the starting width and the time limit, and say how long the run will take."""
    recipe = job.recipe
    limit = recipe.seconds
    if limit == 0 or not recipe.train.epochs + recipe.finetune.epochs:
        if not job.card.trained:
            job.warn("The model is untrained and will not be trained, so it will guess at random.")
        return job.model, Clock(job, 0, 0, planning, export), 0
    model = job.model
    epoch = seconds_per_epoch(model, job.training, recipe.train, job.device)
    if recipe.time != "none" and recipe.train.epochs:
        model = starting_model(job, whole, budget, (limit or AUTO_LIMIT) / epoch)
    if model is not job.model:
        log.info(
            f"An epoch at full width takes {format_duration(epoch)}, too long for this run, so training starts from "
            f"an evenly narrowed network of {format_count(count_params(model))} parameters."
        )
        epoch = seconds_per_epoch(model, job.training, recipe.train, job.device)
    narrowed = count_params(model) / whole.params
    rounds = max(1, expected_rounds(job, budget.load(whole) * narrowed if budget.limits else None))
    stages = (recipe.train, *[recipe.finetune] * rounds)
    epochs = sum(max(stage.epochs, stage.max_epochs if limit else 0) for stage in stages)
    estimate = job.elapsed + epochs * epoch + Clock(job, None, epoch, planning, export).overhead(rounds, exports=2)
    if recipe.time == "auto" and estimate > AUTO_LIMIT:
        limit = AUTO_LIMIT
    log.info(
        f"Estimated time: {format_duration(min(estimate, limit or estimate))} at most, at about "
        f"{epoch:.1f} s an epoch before the cut."
    )
    return model, Clock(job, limit, epoch, planning, export), rounds


def _too_short_to_sparsify(job: Job, clock: Clock) -> bool:
    """A penalty strong enough to work in an epoch or two undoes more of a trained model than it prepares."""
    recipe = job.recipe
    optional = job.card.trained and not job.new_head and recipe.train.l1 == "auto" and recipe.prune.threshold is None
    hurried = clock.limit is not None and clock.limit * recipe.time_share < min(3, recipe.train.epochs) * clock.epoch
    return optional and hurried and recipe.finetune.epochs > 0


def _share_to_cut(job: Job, model: nn.Module, whole: Cost, budget: Budget) -> float:
    """About what share of channels will go. Costs fall roughly with the square of the width."""
    settings = job.recipe.prune
    if budget.limits:
        return 1 - math.sqrt(whole.params / count_params(model) / budget.load(whole))
    shares = settings.round_ratios[0] if settings.rounds else settings.request().shares()
    return shares if isinstance(shares, float) else 0.5


def _measure_before(job: Job, model: nn.Module) -> Accepted:
    with TemporaryDirectory() as folder:
        before = accept(model, job.uncut, Path(folder, "model.safetensors"), Path(folder, "model.onnx"), job.reported)
    chance = 1 / len(job.card.classes or "?")
    if job.card.trained and not job.new_head and before.figures["accuracy"] < chance + 0.05 * (1 - chance):
        job.warn(
            f"The model scores {before.figures['accuracy']:.1%} before any cut, which is near chance. "
            f"Check --mean, --std, --image-size and the order of the classes."
        )
    return before
