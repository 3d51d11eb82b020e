"""Cut and fine-tune, once or in rounds, until the budget or the accuracy floor is reached."""

from dataclasses import replace

from torch import nn

from slimcut.errors import NothingCutError, NotMetError
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost
from slimcut.pruning.prune import PruneResult
from slimcut.workflow.clock import Clock
from slimcut.workflow.job import Job
from slimcut.workflow.store import file_size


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


def run_rounds(job: Job, model: nn.Module, budget: Budget, clock: Clock) -> tuple[nn.Module, str | None]:
    """The last model that held the floor, and what went wrong if the first round already fell below it."""
    settings, schedule = job.recipe.prune, job.recipe.finetune
    number, more = 0, 1
    while more:
        number += 1
        try:
            result = _next_cut(job, model, budget, number)
        except NothingCutError as error:
            if number == 1:
                raise NotMetError(f"{error} The trained model is in {job.folder.root / 'stages'}.") from error
            break
        load = budget.load(_cost(job, result, budget)) if budget.limits else None
        more = expected_rounds(job, load, number)
        stage = job.cut(result, number)
        if schedule.epochs and clock.limit != 0:
            seconds = clock.allot(1 / (more + 1), more, exports=1)
            stage = job.fit(result.model, schedule, seconds, f"fine-tune {number}", f"round{number}-tuned")
        if settings.floor is not None and stage["val_accuracy"] < settings.floor:
            fell = (
                f"Round {number} left {stage['val_accuracy']:.1%} validation accuracy, "
                f"under the floor of {settings.floor:.1%}"
            )
            if number == 1:
                return result.model, f"{fell}."
            job.warn(f"{fell}, so the result is round {number - 1}'s model.")
            break
        model = result.model
    return model, None


def _next_cut(job: Job, model: nn.Module, budget: Budget, number: int) -> PruneResult:
    """Each round scores the model afresh. The round that would pass the budget lands on it instead."""
    settings = job.recipe.prune
    ratios = settings.round_ratios
    if not ratios and not budget.limits:
        return job.plan(model, settings.request())
    last = bool(budget.limits) and number >= max(len(ratios), settings.max_rounds)
    if ratios and not last:
        try:
            result = job.plan(model, settings.request(ratio=ratios[min(number, len(ratios)) - 1]))
            if not budget.limits or budget.load(_cost(job, result, budget)) > 1:
                return result
        except NothingCutError:
            if not budget.limits:
                raise
    return job.plan(model, settings.request(**budget.as_arguments()))


def _cost(job: Job, result: PruneResult, budget: Budget) -> Cost:
    """With the files' real size, which a cut by ratio has not measured."""
    if "bytes" not in budget.limits or budget.load(result.after) > 1:
        return result.after
    return replace(result.after, bytes=file_size(result.model, job.example))
