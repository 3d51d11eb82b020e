"""Turn scores into the set of channels that stay, for a budget or a classic selector."""

from collections.abc import Callable
from functools import partial

import numpy as np

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores
from slimcut.pruning.budget import TOLERANCE, Budget, land
from slimcut.pruning.costs import CostModel
from slimcut.pruning.request import Request
from slimcut.pruning.selectors import by_ratios, by_threshold, named_shares
from slimcut.pruning.steps import order_steps

_MULTIPLES = (8, 4, 2, 1)  # a budget takes the first that lands close enough; 8 floats fill an AVX2 register
_REPRICINGS = 4


def for_budget(
    graph: ChannelGraph, scores: Scores, request: Request, room: Budget, predict: CostModel, priced: bool
) -> Mask:
    """With `priced`, scores are harms, and the channels that do least harm for what they cost go first."""

    def fill(worth: Scores, multiple: int) -> Mask:
        steps = order_steps(graph, worth, multiple, adaptive=not request.round_to, even=request.scope == "layer")
        return land(steps, lambda trial: room.load(predict(trial)))

    multiples = (request.round_to,) if request.round_to else _MULTIPLES
    if priced and request.scope == "global":
        scores = scores / _prices(scores, room, predict, partial(fill, multiple=multiples[0]))
    for multiple in multiples:
        keep = fill(scores, multiple)
        if 1 - TOLERANCE * 2 / 3 <= room.load(predict(keep)) <= 1:
            break
    return keep


def _prices(scores: Scores, room: Budget, predict: CostModel, fill: Callable[[Scores], Mask]) -> Scores:
    """A channel's cost depends on how wide its neighbours stay, and on which limit binds. So cut, and price again."""
    keep, prices = np.ones(len(scores), bool), np.full(len(scores), 1e-30)
    for turn in range(1, _REPRICINGS + 1):
        keep = fill(scores / prices) if turn > 1 else keep
        cost = predict(keep).as_dict()
        metric = max(room.limits, key=lambda key: cost[key] / max(room.limits[key], 1))
        prices += turn * predict.prices(keep, metric) / max(cost[metric], 1)
    return prices


def for_selector(graph: ChannelGraph, gates: Scores, scores: Scores, request: Request) -> Mask:
    round_to = request.round_to or 1
    shares = request.shares()
    if shares is None:
        return by_threshold(graph, gates, request.threshold or 0, round_to)
    if isinstance(shares, dict):
        return by_ratios(graph, scores, named_shares(graph, shares), round_to)
    free = np.isfinite(scores) & ~graph.pinned
    sets = (
        [group.ids[free[group.ids]] for group in graph.groups] if request.scope == "layer" else [np.flatnonzero(free)]
    )
    return by_ratios(graph, scores, [(ids, shares) for ids in sets], round_to)
