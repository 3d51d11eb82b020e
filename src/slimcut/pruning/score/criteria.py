"""The ways to score channels. The lowest scores go first."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.gates import Scores, channel_gates
from slimcut.graph.layout import fast_copy
from slimcut.graph.record import watch
from slimcut.graph.state import stored_tensors
from slimcut.progress import tracked
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.score.gamma import channel_scores, per_channel, squared_norms, telling_axes, with_heads
from slimcut.pruning.score.reconstruction import reconstruction_errors
from slimcut.pruning.score.taps import gradients_of

_TAYLOR_BATCHES, _TAYLOR_PARTS = 32, 4


def _gamma(model: nn.Module, graph: ChannelGraph) -> Scores:
    tensors = stored_tensors(model)
    return channel_scores(graph, tensors, channel_gates(graph, tensors))


def _norm(model: nn.Module, graph: ChannelGraph) -> Scores:
    """The norm of the weights that make a channel (Li et al., 2017), against the mean of its group."""
    scores: Scores = np.sqrt(squared_norms(graph, stored_tensors(model)))
    for group in graph.groups:
        scores[group.ids] /= scores[group.ids].mean() + 1e-30
    return with_heads(graph, stored_tensors(model), scores)


def _taylor(model: nn.Module, example: Any, graph: ChannelGraph, calibration: Calibration) -> Scores:
    """The squared first-order change of the outputs when a channel's consumers lose it (Molchanov et al., 2019)."""
    model = fast_copy(model, example)
    parameters = dict(model.named_parameters())
    axes = [(name, axis) for name, axis in telling_axes(graph, graph.traces[:1]) if name in parameters]
    scores = np.zeros(len(graph.pin_of))
    reached = set()
    generator = torch.Generator().manual_seed(0)
    for batch in tracked(calibration.head[:_TAYLOR_BATCHES], "gradients"):
        for part in batch.chunk(_TAYLOR_PARTS) if isinstance(batch, torch.Tensor) else [batch]:
            total = calibration.distance.probe(watch(model, part, gradients=True), generator)
            changes = np.zeros(len(scores))
            gradients = gradients_of(total, [parameters[name] for name, _ in axes])
            for (name, axis), gradient in zip(axes, gradients, strict=True):
                if gradient is not None:
                    reached.add(name)
                    changes += sum(
                        per_channel(each, name, axis, gradient * parameters[name]) for each in graph.readings
                    )
            scores += changes**2
    for key in (key for key in axes if key[0] not in reached):
        for reading in graph.readings:
            scores[reading.stored[key].ids] = np.inf
    return scores


FROM_WEIGHTS: dict[str, Callable[[nn.Module, ChannelGraph], Scores]] = {"gamma": _gamma, "norm": _norm}

FROM_DATA: dict[str, Callable[[nn.Module, Any, ChannelGraph, Calibration], Scores]] = {
    "reconstruction": reconstruction_errors,
    "taylor": _taylor,
}
"""These estimate harm to the outputs, so a budget can weigh them against what each channel costs."""
