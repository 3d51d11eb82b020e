"""The gamma criterion: |gamma| as in Network Slimming (Liu et al., 2017), or weight norm without one."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Ids
from slimcut.graph.gates import Scores, gamma_name, magnitudes
from slimcut.graph.layers import layer_call
from slimcut.graph.trace import Trace


def gamma_channels(graph: ChannelGraph) -> dict[str, Ids]:
    """The channels that each BatchNorm scale multiplies."""
    names = (gamma_name(op) for trace in graph.traces for op in trace.ops if op.outputs)
    return {name: graph.stored[name, 0].ids for name in names if name}


def channel_scores(graph: ChannelGraph, tensors: Mapping[str, torch.Tensor], gates: Scores) -> Scores:
    """The mean |gamma| over a channel's BatchNorms, or its gate if that is lower.

    A channel with no BatchNorm is ranked by weight norm within its group and given the score that has the same rank
    among all gammas, so that a global cut takes the same share of its group as of the rest of the network.
    """
    total, count = np.zeros((2, len(gates)))
    for name, ids in gamma_channels(graph).items():
        np.add.at(total, ids, magnitudes(tensors[name]))
        np.add.at(count, ids, 1)
    scores: Scores = np.minimum(total / np.maximum(count, 1), gates)
    bare = (count == 0) & ~graph.pinned & ~graph.is_head
    if bare.any():
        norms = squared_norms(graph, tensors)
        known = np.sort(scores[(count > 0) & ~graph.pinned])
        for group in graph.groups:
            ids = group.ids[bare[group.ids]]
            ranks = (np.arange(len(ids)) + 0.5) / max(len(ids), 1)
            ranked = known[(ranks * len(known)).astype(int)] if len(known) else ranks
            scores[ids[np.argsort(norms[ids], kind="stable")]] = ranked + 1e-12 * ranks  # tied gammas keep the order
    return with_heads(graph, tensors, scores)


def with_heads(graph: ChannelGraph, tensors: Mapping[str, torch.Tensor], scores: Scores) -> Scores:
    """Heads are ranked by weight norm, and go last. If they cannot be narrowed, they lose the share that all do."""
    if graph.by_heads:
        norms, known = squared_norms(graph.by_heads, tensors), np.sort(scores[~graph.pinned & ~graph.is_head])
        for ids, narrows in graph.head_sets():
            ranks = (np.arange(len(ids)) + 1) / (len(ids) + 1)
            ranked = known[(ranks * len(known)).astype(int)] if len(known) else ranks
            scores[ids[np.argsort(norms[ids], kind="stable")]] = known[-1] + ranks if narrows else ranked
    return scores


def squared_norms(graph: ChannelGraph, tensors: Mapping[str, torch.Tensor]) -> Scores:
    """The squared norm of the weights that make each channel."""
    norms = np.zeros(len(graph.pin_of))
    calls = (layer_call(op) for trace in graph.traces for op in trace.ops if op.outputs)
    for name, axis in sorted({(call.weight, call.out_axis) for call in calls if call and not call.depthwise}):
        norms += per_channel(graph, name, axis, tensors[name].float().square())
    return norms


def telling_axes(graph: ChannelGraph, traces: Iterable[Trace]) -> list[tuple[str, int]]:
    """The weights and axes at which a channel's loss shows: where a layer reads it, or makes it for attention alone."""
    calls = (layer_call(op) for trace in traces for op in trace.ops if op.outputs)
    mixing = {call.weight: call for call in calls if call and not call.depthwise}.values()
    unread = np.setdiff1d(graph.contracted, np.concatenate([graph.contracted[:0], *graph.consumers.values()]))
    making = [call for call in mixing if np.isin(graph.stored[call.weight, call.out_axis].ids, unread).any()]
    return [*((call.weight, call.in_axis) for call in mixing), *((call.weight, call.out_axis) for call in making)]


def per_channel(graph: ChannelGraph, weight: str, axis: int, values: torch.Tensor) -> Scores:
    """Sum values that are shaped like a weight, by the channel that they belong to on this axis."""
    ids, groups = graph.stored[weight, axis]
    return np.bincount(ids, sums_along(values, axis, groups).cpu().numpy(), len(graph.pin_of)).astype(float)


def sums_along(values: torch.Tensor, axis: int, groups: int) -> torch.Tensor:
    """One sum for each position on this axis of a weight, through all groups of a grouped convolution."""
    others = [each for each in range(values.ndim) if each != axis]
    if groups == 1:
        return values.detach().sum(others, dtype=torch.float32)
    return torch.cat([block.sum(others) for block in values.detach().float().chunk(groups)])
