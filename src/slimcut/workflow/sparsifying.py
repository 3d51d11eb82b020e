"""The sparse training ahead of a cut. For a trained model it is skipped, or dropped, unless it helps."""

import math
from dataclasses import replace

from torch import nn

from slimcut.graph.state import copy_with
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost, count_params
from slimcut.training.loop import Task
from slimcut.workflow.clock import Clock
from slimcut.workflow.cutting import cut, pruner_for
from slimcut.workflow.fitting import fit, unless_worse
from slimcut.workflow.job import Job
from slimcut.workflow.scoring import score

_GENTLE_STEPS = 2000


def sparsified(
    job: Job, model: nn.Module, whole: Cost, budget: Budget, clock: Clock, cuts: int, exports: int
) -> nn.Module:
    recipe = job.recipe
    if _too_short_to_sparsify(job, clock):
        log.info("So short a sparse training would only harm a trained model, so fine-tuning gets all the time.")
        return model
    settings = recipe.prune
    seconds = clock.allot(recipe.time_share if recipe.finetune.epochs else 1, cuts, exports, needed=True)
    by_gamma = settings.first_request().methods(has_data=True)[0] == "gamma"
    task = Task(recipe.train, "sparse training", seconds, sparsity=_share_to_cut(job, model, whole, budget))
    stage = fit(job, copy_with(model, {}), replace(task, needs_sparsity=by_gamma or recipe.train.l1 != "auto"), clock)
    if job.card.trained and settings.threshold is None:
        start = job.journal.remember("validation accuracy as given", lambda: score(model, job.validation, job.device))
        if not (by_gamma and stage.val_accuracy < start and _cuts_better(job, stage.model, model)):
            stage = unless_worse(job, model, start, stage)
    job.record(stage, "sparse")
    return stage.model


def _cuts_better(job: Job, sparse: nn.Module, given: nn.Module) -> bool:
    """Sparse gammas can be worth the accuracy that they cost, so the first cut is tried on both."""
    request, models = job.recipe.prune.first_request(), {"sparse": sparse, "given": given}
    ours, theirs = (
        cut(job, pruner_for(job, each), request, f"trial on the {name} model") for name, each in models.items()
    )
    return ours.val_accuracy > theirs.val_accuracy


def _too_short_to_sparsify(job: Job, clock: Clock) -> bool:
    """A penalty strong enough to work in a few epochs or steps undoes more of a trained model than it prepares."""
    recipe, train = job.recipe, job.recipe.train
    if not job.card.trained or train.l1 != "auto" or recipe.prune.threshold is not None or not recipe.finetune.epochs:
        return False
    seconds = clock.limit and clock.limit * recipe.time_share
    images = clock.images(train, seconds)
    if recipe.prune.criterion == "gamma":  # the only one that depends on it
        return images < min(3, train.epochs) * len(job.training)
    asked = train.epochs == train.max_epochs  # as --epochs sets them
    return images < max(train.epochs * len(job.training), 0 if asked else _GENTLE_STEPS * train.batch_size)


def _share_to_cut(job: Job, model: nn.Module, whole: Cost, budget: Budget) -> float:
    """About what share of channels will go. Costs fall roughly with the square of the width."""
    settings = job.recipe.prune
    if budget.limits:
        return 1 - math.sqrt(whole.params / count_params(model) / budget.load(whole))
    if settings.points:
        return 0.3
    shares = settings.round_ratios[0] if settings.rounds else settings.request().shares()
    return shares if isinstance(shares, float) else 0.5
