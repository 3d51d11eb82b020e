"""Cut and fine-tune, once or in rounds, until the budget or the accuracy floor is reached."""

from dataclasses import replace

from torch import nn

from slimcut.errors import NothingCutError, NotMetError
from slimcut.pruning.budget import Budget
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.workflow.clock import Clock
from slimcut.workflow.cutting import cut, pruner_for, record_cut
from slimcut.workflow.fitting import finetune_in
from slimcut.workflow.job import Job


def expected_rounds(job: Job, load: float | None, done: int = 0) -> int:
    """How many rounds are still to come. Costs fall roughly with the square of the width."""
    settings = job.recipe.prune
    ratios = settings.round_ratios
    if not ratios:
        return 1 - done
    if load is None:
        return (len(ratios) if settings.floor is None else max(len(ratios), settings.max_rounds)) - done
    count = 0
    while load > 1 and done + count < max(len(ratios), settings.max_rounds):
        load *= (1 - ratios[min(done + count, len(ratios) - 1)]) ** 2
        count += 1
    return count


def run_rounds(job: Job, model: nn.Module, budget: Budget, clock: Clock | None) -> tuple[nn.Module, str | None]:
    """The last model that held the floor, and what went wrong if the first round already fell below it.

    No clock means no fine-tuning.
    """
    settings, teacher = job.recipe.prune, model
    number, more = 0, 1
    while more:
        number += 1
        pruner = pruner_for(job, model)  # each round scores the model afresh
        try:
            request, load = _next_cut(job, pruner, budget, number)
            stage = cut(job, pruner, request, f"cut {number}")
        except NothingCutError as error:
            if number == 1:
                raise NotMetError(
                    f"{error} The trained model is in {job.folder.place(job.folder.root / 'stages')}."
                ) from error
            break
        del pruner  # it holds the calibration images
        more = expected_rounds(job, load, number)
        record_cut(job, stage, number)
        if clock:
            seconds = clock.allot(1 / (more + 1), more, exports=1, needed=not job.card.trained)
            if tuned := finetune_in(job, clock, seconds, stage, f"fine-tune {number}", teacher):
                job.record(stage := tuned, f"round{number}-tuned")
        if settings.floor is not None and stage.val_accuracy < settings.floor:
            fell = (
                f"Round {number} left {stage.val_accuracy:.1%} validation accuracy, "
                f"under the floor of {settings.floor:.1%}"
            )
            if number == 1:
                return stage.model, f"{fell}."
            job.warn(f"{fell}, so the result is round {number - 1}'s model.")
            break
        model = stage.model
    return model, None


def _next_cut(job: Job, pruner: Pruner, budget: Budget, number: int) -> tuple[Request, float | None]:
    """With the load on the budget that it leaves. The round that would pass the budget lands on it instead."""
    settings = job.recipe.prune
    ratios = settings.round_ratios
    request = settings.request(ratio=ratios[min(number, len(ratios)) - 1]) if ratios else settings.request()
    if not budget.limits:
        return request, None
    if ratios and number < max(len(ratios), settings.max_rounds):
        load = job.journal.remember(f"load after round {number}", lambda: _load_after(job, pruner, request, budget))
        if load > 1:
            return request, load
    return settings.request(**budget.as_arguments()), 1


def _load_after(job: Job, pruner: Pruner, request: Request, budget: Budget) -> float:
    try:
        result = pruner.cut(request)
    except NothingCutError:
        return 0
    cost = result.after
    if "bytes" in budget.limits and budget.load(cost) <= 1:  # a cut by ratio has not measured the files
        cost = replace(cost, bytes=job.exporter.size(result.model))
    if "latency_ms" in budget.limits:
        cost = replace(cost, latency_ms=job.exporter.latency(result.model))
    return budget.load(cost)
