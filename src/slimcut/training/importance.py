"""What the loss would suffer without each channel, from the gradients that training computes anyway.

It is the squared first-order change when a layer loses that input (Molchanov et al., 2019). Gamma alone would not do:
the next BatchNorm undoes any common scale, so gammas of different layers do not compare.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.gates import Scores
from slimcut.graph.layers import LayerCall, layer_call
from slimcut.graph.state import stored_tensors
from slimcut.pruning.plan import Plan
from slimcut.pruning.score.gamma import sums_along, telling_axes

_MEMORY = 0.99  # for each step


def readers(graph: ChannelGraph) -> dict[str, LayerCall]:
    """The layers that mix channels, by the name of their weight."""
    calls = (layer_call(op) for trace in graph.traces for op in trace.ops if op.outputs)
    return {call.weight: call for call in calls if call and not call.depthwise}


def trained_by(optimisers: Sequence[Optimizer]) -> set[torch.Tensor]:
    groups = (group for optimiser in optimisers for group in optimiser.param_groups)
    return {each for group in groups for each in group["params"] if each.requires_grad}


def scarcer(graph: ChannelGraph, scores: Scores) -> Scores:
    """As a layer narrows, each channel that is left carries more. This also keeps one cut from emptying a layer."""
    scores = scores.copy()
    for ids in (*(group.ids for group in graph.groups), *(heads for heads, _ in graph.head_sets())):
        ranked = ids[np.argsort(scores[ids], kind="stable")]
        scores[ranked] *= len(ranked) / np.arange(len(ranked), 0, -1)
    return scores


class Importance:
    """Looks at the gradients as each optimiser steps, so after any accumulation, unscaling and clipping."""

    def __init__(self, model: nn.Module, graph: ChannelGraph, optimisers: Sequence[Optimizer]) -> None:
        self._tensors, self._calls, self._optimisers = stored_tensors(model), readers(graph), optimisers
        self._axes = {
            name if axis == self._calls[name].in_axis else f"{name}:outputs": (name, axis)
            for name, axis in telling_axes(graph, graph.traces)
        }
        self._seen: dict[str, torch.Tensor] = {}
        self.means: dict[str, torch.Tensor] = {}  # along each of those axes
        self._hooks = [each.register_step_pre_hook(self._look) for each in optimisers]

    @torch.no_grad()
    def _look(self, optimiser: Optimizer, *_: Any) -> None:
        own = trained_by([optimiser])
        scale = getattr(optimiser, "grad_scale", None)  # a fused optimiser gets its gradients still scaled
        for key, (name, axis) in self._axes.items():
            if (weight := self._tensors[name]) in own and weight.grad is not None:
                change = sums_along(weight * weight.grad, axis, self._calls[name].groups if axis else 1)
                self._seen[key] = change if scale is None else change / scale

    def settle(self) -> None:
        """End a step. Every step counts alike, however large its gradients, and one that overflowed not at all."""
        seen, self._seen = self._seen, {}
        if seen:  # all layers at once, since on a GPU each call costs more than its arithmetic
            squares = torch.cat([*seen.values()]).square()
            old = [self.means[name] if name in self.means else torch.zeros_like(each) for name, each in seen.items()]
            means = torch.cat([each.to(squares.device) for each in old]) * _MEMORY
            means += (squares / squares.sum()).nan_to_num_(0, 0)
            self.means.update(zip(seen, means.split([len(each) for each in old]), strict=True))

    def follow(self, plan: Plan) -> None:
        for name, means in self.means.items():
            if columns := plan.axis(*self._axes[name]):
                self.means[name] = means[list(columns.keep)]

    def of_channels(self, graph: ChannelGraph) -> Scores:
        """Infinite for a channel that a frozen layer reads, since that layer could not learn to do without it."""
        scores = np.full(len(graph.pin_of), 1e-20)
        trained = trained_by(self._optimisers)
        for (key, (name, axis)), reading in product(self._axes.items(), graph.readings):
            ids = reading.stored[name, axis].ids
            if self._tensors[name] not in trained:
                scores[ids] = np.inf
            elif key in self.means:
                np.add.at(scores, ids, self.means[key].cpu().numpy())
        return scarcer(graph, scores)

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
