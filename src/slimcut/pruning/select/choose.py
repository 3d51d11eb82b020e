"""Turn scores into the set of channels that stay, for a budget or a classic selector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores
from slimcut.pruning.budget import TOLERANCE, Budget, land
from slimcut.pruning.costs import CostModel
from slimcut.pruning.request import Request
from slimcut.pruning.select.selectors import by_ratios, by_threshold, named_shares
from slimcut.pruning.select.steps import Steps, order_steps

# A cut takes the first that lands close enough. ONNX Runtime works on blocks of 8 channels under AVX2, and leaves its
# fast layout for widths that are no multiple of 4.
_MULTIPLES = (8, 4, 2, 1)
_REPRICINGS = 4
_CAREFUL = 2.0  # times the worth of the step that would overshoot


@dataclass(frozen=True)
class Steering:
    """For a cut that is one of several, made with harms that the caller has measured.

    Landing closely can take valuable channels only because they come in small steps, and over several cuts that
    empties narrow layers. So such a cut tries finer steps first, and one that is `rough` simply overshoots.
    """

    importance: Callable[[ChannelGraph], Scores]
    macs_weight: float = 0  # how much a channel's share of the MACs counts, beside its share of the budget
    value_macs: float = 0  # as how many MACs each value that it holds counts in that
    rough: bool = False


def for_budget(
    graph: ChannelGraph,
    scores: Scores,
    request: Request,
    room: Budget,
    predict: CostModel,
    priced: bool,
    steering: Steering | None,
) -> Mask:
    """With `priced`, scores are harms, and the channels that do least harm for what they cost go first."""

    # What runs only in training takes no MACs and no time, so cutting it would gain nothing under those budgets.
    weighed = not room.limits.keys().isdisjoint(("params", "bytes"))
    scores = scores if weighed else np.where(graph.train_only, np.inf, scores)

    def fill(worth: Scores, multiple: int, reach: float) -> Mask:
        worth = _in_step(graph, worth)
        steps = order_steps(graph, worth, multiple, adaptive=not request.round_to, even=request.scope == "layer")
        return land(steps, lambda trial: room.load(predict(trial)), reach)

    multiples = _multiples(request, room, predict)
    tries = [(multiple, _CAREFUL if steering else math.inf) for multiple in multiples]
    if steering:
        tries = [(multiples[0], 1)] if steering.rough else [*tries, (multiples[-1], math.inf)]
    if (priced or steering) and request.scope == "global":
        first = partial(fill, multiple=tries[0][0], reach=tries[0][1])
        scores = scores / _prices(scores, room, predict, first, steering)
    for multiple, reach in tries:
        keep = fill(scores, multiple, reach)
        if 1 - TOLERANCE * 2 / 3 <= room.load(predict(keep)) <= 1:
            break
    return keep


def _multiples(request: Request, room: Budget, predict: CostModel) -> tuple[int, ...]:
    """Only a latency budget says which CPU the model is for."""
    return (request.round_to,) if request.round_to else (predict.multiple,) if "latency_ms" in room else _MULTIPLES


def priced_steps(graph: ChannelGraph, scores: Scores, request: Request, room: Budget, predict: CostModel) -> Steps:
    """In about the order that a cut for this room would take them."""

    def steps(worth: Scores) -> Steps:
        return order_steps(graph, worth, _multiples(request, room, predict)[0], adaptive=not request.round_to)

    def fill(worth: Scores) -> Mask:
        return land(steps(worth), lambda trial: room.load(predict(trial)), 1)

    return steps(scores / _prices(scores, room, predict, fill, None))


def _in_step(graph: ChannelGraph, worth: Scores) -> Scores:
    """A head that runs only in training loses the same share as the rest: no output shows what it is worth."""
    free = np.isfinite(worth) & ~graph.pinned
    deployed, worth = np.sort(worth[free & ~graph.train_only]), worth.copy()
    for group in graph.groups if len(deployed) else ():
        ids = group.ids[(free & graph.train_only)[group.ids]]
        ranks = (np.arange(len(ids)) + 0.5) / max(len(ids), 1)
        worth[ids[np.argsort(worth[ids], kind="stable")]] = deployed[(ranks * len(deployed)).astype(int)]
    return worth


def _prices(
    scores: Scores, room: Budget, predict: CostModel, fill: Callable[[Scores], Mask], steering: Steering | None
) -> Scores:
    """A channel's cost depends on how wide its neighbours stay, and on which limit binds. So cut, and price again."""
    keep, prices = np.ones(len(scores), bool), np.full(len(scores), 1e-30)
    traffic = steering.value_macs * predict.values() if steering and steering.value_macs else np.zeros(len(scores))
    for turn in range(1, _REPRICINGS + 1):
        keep = fill(scores / prices) if turn > 1 else keep
        cost = predict(keep)
        loads = room.loads(cost)
        metric = max(loads, key=lambda key: loads[key])
        prices += turn * predict.prices(keep, metric) / (cost.as_dict()[metric] or 1)
        if steering:
            work = predict.prices(keep, "macs") + traffic
            prices += turn * steering.macs_weight * work / (cost.macs + traffic[keep].sum() or 1)
    return prices


def for_selector(graph: ChannelGraph, gates: Scores, scores: Scores, request: Request) -> Mask:
    """Unless the request names a multiple, widths are aligned as far as the selector's meaning allows."""
    shares, free = request.shares(), np.isfinite(scores) & ~graph.pinned & ~graph.is_head
    if isinstance(shares, dict):  # these spell the widths out
        return by_ratios(graph, scores, named_shares(graph, shares), request.round_to or 1, False)
    if shares is None:
        select = partial(by_threshold, graph, gates, request.threshold or 0)
    else:
        groups = [group.ids[free[group.ids]] for group in graph.groups]
        asked = [(ids, shares) for ids in (groups if request.scope == "layer" else [np.flatnonzero(free)])]
        asked += [(ids, shares) for ids, narrows in graph.head_sets() if not narrows and np.isfinite(scores[ids]).all()]
        select = partial(by_ratios, graph, _in_step(graph, scores), asked)
    exact = select(request.round_to or 1, False)
    for multiple in () if request.round_to else _MULTIPLES[:-1]:
        keep = select(multiple, True)
        off = 0 if shares is None else sum(abs(int(keep[ids].sum() - exact[ids].sum())) for ids, _ in asked)
        near = shares is None or off <= TOLERANCE * sum(len(ids) for ids, _ in asked)
        if near and 2 * (~keep).sum() >= (~exact).sum():
            return keep
    return exact
