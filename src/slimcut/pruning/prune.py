"""Prune a model: choose, check, cut, recover and measure, again until the result is both right and in budget."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.errors import NothingCutError, SlimcutError, UnreachableBudgetError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores, channel_gates
from slimcut.graph.state import gammas, stored_tensors
from slimcut.pruning.analysis import Analysis
from slimcut.pruning.budget import TOLERANCE, Budget, land
from slimcut.pruning.costs import METRICS, Cost, CostModel, count_params, tensor_bytes
from slimcut.pruning.fold import cut_and_fold
from slimcut.pruning.plan import Plan
from slimcut.pruning.recalibrate import calibration_batches, recalibrate
from slimcut.pruning.request import Request
from slimcut.pruning.scores import channel_scores, gamma_channels
from slimcut.pruning.selectors import by_ratios, by_threshold, named_shares, protected
from slimcut.pruning.steps import order_steps

_MULTIPLES = (8, 4, 2, 1)  # a budget takes the first that lands close enough; 8 floats fill an AVX2 register
_CORRECTIONS = 4
_COLLAPSE = 0.9


@dataclass(frozen=True)
class PruneResult:
    model: nn.Module = field(repr=False)
    plan: Plan
    graph: ChannelGraph = field(repr=False)
    before: Cost
    after: Cost
    widths: Mapping[str, tuple[int, int]] = field(repr=False)  # output channels of each layer, before and after
    warnings: tuple[str, ...]


@torch.inference_mode(False)
def prune(
    model: nn.Module,
    example: Any,
    request: Request,
    data: Iterable[Any] | None = None,
    unused: Collection[str] = (),
    file_size: Callable[[nn.Module], int] = tensor_bytes,
    fold: bool = True,
) -> PruneResult:
    """`file_size` measures a model as it will be written. It is called only under a size budget.

    Turn `fold` off for an untrained model, whose removed channels emit nothing worth keeping.
    """
    analysis = Analysis(model, example, unused)
    batches = None if data is None else calibration_batches(data, example)
    size_of = tensor_bytes if request.max_size is None else file_size
    everything = np.ones(len(analysis.graph.pin_of), bool)
    before = Cost(count_params(model), CostModel(model, example, analysis.graph)(everything).macs, size_of(model))
    budget = Budget.parse(before, request.max_size, request.max_params, request.max_macs)
    if request.has_budget and budget.load(before) <= 1:
        raise NothingCutError(
            f"Nothing to cut: at {budget.describe(before)} the model is already within {budget.describe()}."
        )

    # File headers and folded biases cost what the prediction does not know of: measure them, and plan again.
    unforeseen = dict.fromkeys(METRICS, 0)
    corrections = 0
    while True:
        graph = analysis.graph
        predict = CostModel(model, example, graph)
        gates, scores = _rank(model, graph, request)
        if request.has_budget:
            room = Budget({key: limit - unforeseen[key] for key, limit in budget.limits.items()})
            keep = _by_budget(graph, scores, request, room, predict)
        else:
            keep = _by_selector(graph, gates, scores, request)
        if not analysis.accepts(keep):
            continue
        smaller, plan = cut_and_fold(model, example, graph, keep, gates if fold else np.full_like(gates, np.inf))
        predicted = predict(keep)
        after = Cost(count_params(smaller), predicted.macs, size_of(smaller))
        if not request.has_budget:
            break
        load = budget.load(after)
        found = {key: after.as_dict()[key] - predicted.as_dict()[key] for key in METRICS}
        if load > 1 and room.load(predicted) > 1:
            raise UnreachableBudgetError(
                f"The budget of {budget.describe()} is out of reach. The smallest reachable is "
                f"{budget.describe(after)}.{_obstacles(graph)}"
            )
        corrections += 1
        if load <= 1 and (load >= 1 - TOLERANCE or found == unforeseen or corrections >= _CORRECTIONS):
            break
        unforeseen = (
            found if corrections == 1 or load <= 1 else {key: max(found[key], unforeseen[key]) for key in found}
        )

    if keep.all():
        raise NothingCutError(f"The cut removes no channel. {_why_nothing(graph, gates, request)}")
    if batches:
        recalibrate(smaller, batches)
    widths = {name: (len(ids), int(keep[ids].sum())) for name, ids in graph.producers.items()}
    warnings = [
        f"{name} loses over {_COLLAPSE:.0%} of its channels: {new} of {old} remain. Protect it if accuracy suffers."
        for name, (old, new) in widths.items()
        if old - new > _COLLAPSE * old
    ]
    if request.has_budget and budget.load(after) < 1 - TOLERANCE:
        warnings.append(f"No cut lands closer to {budget.describe()} than {budget.describe(after)}.")
    if obstacles := _obstacles(graph):
        warnings.append(f"Some channels cannot be cut.{obstacles}")
    return PruneResult(smaller, plan, graph, before, after, widths, tuple(warnings))


def _rank(model: nn.Module, graph: ChannelGraph, request: Request) -> tuple[Scores, Scores]:
    """Gates and scores, infinite for protected channels."""
    tensors = stored_tensors(model)
    for name in {name for name, _ in graph.stored} & {name for name, _ in model.named_parameters()}:
        if tensors[name].isnan().any():
            raise SlimcutError(f"{name} holds NaN, so channels cannot be ranked. Did training diverge?")
    if request.threshold is not None and not (gammas(model) and gamma_channels(graph)):
        raise SlimcutError(
            "A threshold compares BatchNorm scales (gamma), but the model has no BatchNorm with a scale. If it was "
            "fused, prune the unfused model; or use a ratio or a budget, which fall back on weight norms."
        )
    gates = channel_gates(graph, tensors, exact=request.threshold is not None)
    scores = channel_scores(graph, tensors, gates)
    spared = protected(graph, request.protect)
    return np.where(spared, np.inf, gates), np.where(spared, np.inf, scores)


def _by_budget(graph: ChannelGraph, scores: Scores, request: Request, room: Budget, predict: CostModel) -> Mask:
    for multiple in (request.round_to,) if request.round_to else _MULTIPLES:
        steps = order_steps(graph, scores, multiple, adaptive=not request.round_to, even=request.scope == "layer")
        keep = land(steps, lambda trial: room.load(predict(trial)))
        if 1 - TOLERANCE * 2 / 3 <= room.load(predict(keep)) <= 1:
            break
    return keep


def _by_selector(graph: ChannelGraph, gates: Scores, scores: Scores, request: Request) -> Mask:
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


def _obstacles(graph: ChannelGraph) -> str:
    """The pins that hold the most channels, other than the outputs', as sentences to append to a message."""
    held = [
        (count, line)
        for group in graph.groups
        for (pin, count), line in zip(group.pins.items(), group.describe_pins(), strict=True)
        if group.consumers or pin.operation
    ]
    return "".join(f" {line}." for _, line in sorted(held, key=lambda item: -item[0])[:3])


def _why_nothing(graph: ChannelGraph, gates: Scores, request: Request) -> str:
    if graph.pinned.all():
        return f"Every channel is pinned.{_obstacles(graph)}"
    if request.threshold is not None and gates.min() >= request.threshold:
        return (
            f"No channel has |gamma| under {request.threshold:g} on all its paths; the lowest has {gates.min():.3g}. "
            f"Train with a stronger L1 penalty, or use a ratio or a budget.{_obstacles(graph)}"
        )
    return f"Ask for more, protect fewer layers or round to a smaller multiple.{_obstacles(graph)}"
