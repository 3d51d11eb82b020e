"""Choose the widths at which an untrained network starts.

On a short clock, a wide network gets too few epochs to learn. So it is narrowed until the time buys enough of them.
It keeps some channels for training to choose among, unless even a network of the budget's size is short of epochs.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from slimcut.errors import NothingCutError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.gates import Scores
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost, Gauge
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.pruning.select.choose import Steering
from slimcut.training.importance import scarcer
from slimcut.workflow.clock import LEAST_SHARE
from slimcut.workflow.settings import Recipe
from slimcut.workflow.speeds import AUTO_LIMIT, Speeds

_ENOUGH_EPOCHS = 60
_HEADROOM = 1.5  # times the budget
_WORTH_IT = 0.8
_PLANNING_SHARE = 0.05  # of the time, from which rule 1 starts at the budget
_RESERVE = 64  # bytes
_EVEN_EPOCHS, _MOST_MACS_WEIGHT = 30, 4.0  # with this many epochs in reach, a channel's MACs count as much as its size
_VALUE_MACS = 300  # a value that a layer writes costs a training step as much time, by a fit to VGGs on a CPU


@dataclass(frozen=True)
class Start:
    macs_weight: float = 0  # how much a channel's share of the MACs counts, beside its share of the budget
    narrowing: Request | None = None
    at_budget: bool = False  # whether that leaves nothing more to cut
    value_macs: float = 0  # as how many MACs a value in a feature map counts


def choose_start(recipe: Recipe, trained: bool, speeds: Speeds) -> Start:
    whole, limit = speeds.trial.whole, recipe.seconds or AUTO_LIMIT
    budget, left = recipe.prune.budget.of(whole), max(limit - speeds.elapsed, LEAST_SHARE * limit)
    in_time = math.inf if recipe.time == "none" or not speeds.epoch else left / speeds.epoch
    wanted = min(_ENOUGH_EPOCHS, recipe.train.most_epochs(True) + recipe.finetune.epochs)
    if not budget or in_time > _WORTH_IT * wanted:
        return Start()
    load = budget.load(whole)
    macs_weight = min(_MOST_MACS_WEIGHT, _EVEN_EPOCHS / (in_time * load))
    share = max(in_time / wanted, _HEADROOM / load)
    if trained or recipe.start_width == "full" or recipe.prune.points or not recipe.train.epochs:
        return Start(macs_weight)
    # A stored run's checkpoint fits only the widths that it began with.
    may_land = speeds.start_rule > 1 or speeds.trial.planning > _PLANNING_SHARE * left
    if recipe.shrinks and may_land and 1 < load < wanted / in_time:
        return Start(macs_weight, recipe.prune.request(budget=budget), True, _VALUE_MACS * (speeds.start_rule > 2))
    if share > _WORTH_IT:
        return Start(macs_weight)
    key = "macs" if budget.limits.keys() <= {"macs", "latency_ms"} else "params"
    request = recipe.prune.request(budget=Budget(shares={key: round(share, 6)}))
    return Start(macs_weight, replace(request, criterion=None, recovery=None, cut=None))


def narrowed(
    start: Start, model: nn.Module, example: torch.Tensor, gauge: Gauge, budget: Budget, whole: Cost
) -> nn.Module | None:
    """A narrower copy, if the start asks for one and it is of use."""
    if not start.narrowing:
        return None
    steering = Steering(_before_training, start.macs_weight, start.value_macs)
    pruner = Pruner(model, example, gauge=gauge, steering=steering)
    try:
        narrow = pruner.cut(start.narrowing, fold=False, reserve=_RESERVE * start.at_budget)
    except NothingCutError:
        return None
    cost = replace(narrow.after, latency_ms=whole.latency_ms * narrow.after.macs / whole.macs)
    return narrow.model if start.at_budget or budget.of(whole).load(cost) > 1.1 else None


def _before_training(graph: ChannelGraph) -> Scores:
    """With nothing learnt yet, halving any layer is taken to hurt alike. So costly layers end up narrow."""
    scores = np.zeros(len(graph.pin_of))
    for ids in (ids for each in graph.readings for ids in each.producers.values()):
        np.add.at(scores, ids, 1 / len(ids))
    return scarcer(graph, scores)
