"""Choose the widths at which an untrained network starts.

On a short clock, a wide network gets too few epochs to learn. So it is narrowed until the time buys enough of them,
but never so far that training has no channels left to choose among.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from slimcut.errors import NothingCutError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.gates import Scores
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost, count_params
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.select.choose import Steering
from slimcut.training.importance import scarcer
from slimcut.units import format_count, format_duration
from slimcut.workflow.clock import AUTO_LIMIT, LEAST_SHARE, epoch_seconds
from slimcut.workflow.job import Job

_ENOUGH_EPOCHS = 60
_HEADROOM = 1.5  # times the budget
_WORTH_IT = 0.8
_CUTS, _CUTS_SHARE = 4, 0.2  # that shrinking makes at the least, and the share of the time that they may take
_RESERVE = 64  # bytes
_EVEN_EPOCHS, _MOST_MACS_WEIGHT = 30, 4.0  # with this many epochs in reach, a channel's MACs count as much as its size


@dataclass(frozen=True)
class Start:
    model: nn.Module  # the job's own, or a narrower copy
    epoch: float  # seconds
    macs_weight: float  # how much a channel's share of the MACs counts, beside its share of the budget
    fits: bool = False  # whether it is within the budget already


def choose_start(job: Job, whole: Cost, budget: Budget, planning: float) -> Start:
    """`planning` is the seconds that a cut takes."""
    recipe = job.recipe
    epoch = epoch_seconds(job, job.model, recipe.train)
    limit = recipe.seconds or AUTO_LIMIT
    left = job.journal.remember("seconds for training", lambda: max(limit - job.elapsed, LEAST_SHARE * limit))
    in_time = math.inf if recipe.time == "none" else left / epoch
    wanted = min(_ENOUGH_EPOCHS, recipe.train.most_epochs(True) + recipe.finetune.epochs)
    fixed = job.card.trained or recipe.start_width == "full" or recipe.prune.points or not recipe.train.epochs
    if not budget.limits or in_time > _WORTH_IT * wanted:
        return Start(job.model, epoch, 0)
    macs_weight = min(_MOST_MACS_WEIGHT, _EVEN_EPOCHS / (in_time * budget.load(whole)))
    share = max(in_time / wanted, _HEADROOM / budget.load(whole))
    hurried = job.journal.remember("no time to shrink", lambda: _CUTS * planning > _CUTS_SHARE * left)
    if fits := hurried and recipe.shrinks and not fixed and 1 < budget.load(whole) < wanted / in_time:
        # Cutting as it learns would take the time for learning, so it starts at the budget.
        pruner = Pruner(
            job.model, job.example, gauge=job.exporter.gauge, steering=Steering(_before_training, macs_weight)
        )
        request = recipe.prune.request(**budget.as_arguments())
        narrow: nn.Module | None = pruner.cut(request, fold=False, reserve=_RESERVE).model
    else:
        narrow = None if fixed or share > _WORTH_IT else _narrowed(job, whole, budget, share, macs_weight)
    if narrow is None:
        return Start(job.model, epoch, macs_weight)
    log.info(
        f"An epoch at full width takes {format_duration(epoch)}, too long for this run, so training starts from "
        f"a narrower network of {format_count(count_params(narrow))} parameters."
    )
    return Start(narrow, epoch_seconds(job, narrow, recipe.train), macs_weight, fits)


def _narrowed(job: Job, whole: Cost, budget: Budget, share: float, macs_weight: float) -> nn.Module | None:
    limit = "max_macs" if budget.limits.keys() <= {"macs", "latency_ms"} else "max_params"
    request = job.recipe.prune.request(**{limit: f"{share:.4%}"}, criterion=None, recovery=None)
    try:
        steering = Steering(_before_training, macs_weight)
        narrow = Pruner(job.model, job.example, gauge=job.exporter.gauge, steering=steering).cut(request, fold=False)
    except NothingCutError:
        return None
    cost = replace(narrow.after, latency_ms=whole.latency_ms * narrow.after.macs / whole.macs)
    return narrow.model if budget.load(cost) > 1.1 else None


def _before_training(graph: ChannelGraph) -> Scores:
    """With nothing learnt yet, halving any layer is taken to hurt alike. So costly layers end up narrow."""
    scores = np.zeros(len(graph.pin_of))
    for ids in graph.producers.values():
        scores[ids] += 1 / len(ids)
    return scarcer(graph, scores)
