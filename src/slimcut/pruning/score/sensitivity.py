"""Measure how much the model's outputs feel an error in each layer, for all layers in one backward pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import batch_size
from slimcut.graph.flow import Layout
from slimcut.graph.gates import Scores
from slimcut.graph.layers import LayerCall, applied, layer_call
from slimcut.graph.trace import Op, Site
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.linear.unfolding import rows_at, sample_places
from slimcut.pruning.score.blends import BLENDS
from slimcut.pruning.score.taps import Tap
from slimcut.pruning.verify.reference import blended_argument, blended_axes

_PLACES = 16  # a sample


@dataclass(frozen=True)
class Trial:
    """How a trial cut of its inputs changes a layer."""

    weight: torch.Tensor
    shift: torch.Tensor  # of its outputs, to keep their mean
    errors: torch.Tensor  # their expected covariance, as (groups, outputs, outputs)


@dataclass
class Sensitivity:
    gradients: torch.Tensor  # their covariance, as (groups, outputs, outputs): which errors matter, up to a factor
    harm: float  # how far the trial cut moves the model's outputs, for one sample


def measure_sensitivities(
    model: nn.Module, graph: ChannelGraph, trials: Mapping[str, Trial], batches: Iterable[Any], calibration: Calibration
) -> tuple[dict[str, Sensitivity], Scores]:
    """By layer, without those that no gradient reaches; and each channel's harm where it is blended with others.

    A trial's error meets the gradient over the whole map before it is squared, so errors that add up under global
    pooling count in full.
    """
    found: dict[str, Sensitivity] = {}
    harms, blends = np.zeros(len(graph.pin_of)), _blends(graph)
    generator = torch.Generator().manual_seed(0)
    samples = 0

    def of_layer(call: LayerCall, error: torch.Tensor, gradient: torch.Tensor) -> None:
        moves = _by_sample((gradient * error).sum(tuple(range(1, error.ndim)), dtype=torch.float32), count)
        most = gradient.numel() if calibration.distance.is_sparse else _PLACES * count
        rows = rows_at(gradient, sample_places(gradient, most, seed))
        rows = rows.unflatten(1, (call.groups, -1)).transpose(0, 1)
        layer = found.setdefault(call.key, Sensitivity(rows.new_zeros(()), 0))
        layer.gradients = layer.gradients + rows.mT @ rows
        layer.harm += float(moves.square().sum())

    @torch.no_grad()
    def of_blend(op: Op, args: dict[str, Any], layout: Layout, gradient: torch.Tensor) -> None:
        moves = _by_sample(BLENDS[op.name](op, args, gradient, layout.axis), count).cpu()
        ids, inverse = np.unique(layout.ids, return_inverse=True)
        harms[ids] += (
            torch.zeros(len(moves), len(ids)).index_add_(1, torch.from_numpy(inverse), moves).square().sum(0).numpy()
        )

    def note(op: Op, args: dict[str, Any], run: Callable[..., Any], output: torch.Tensor) -> Callable[..., None] | None:
        if (call := layer_call(op)) and (trial := trials.get(call.key)):
            error = applied(call, args, run, trial.weight).add_(trial.shift.view(-1, *[1] * (output.ndim - 2)))
            return partial(of_layer, call, error)
        if layouts := blends.get(op.site):
            layout = layouts[visits[op.site] % len(layouts)]
            visits[op.site] += 1
            if layout and args[blended_argument(op)].shape[layout.axis :][:1] == layout.ids.shape:
                return partial(of_blend, op, args, layout)
        return None

    for seed, batch in enumerate(batches):  # noqa: B007 (the functions above read it)
        count, visits, tap = batch_size(batch), Counter[Site](), Tap(note)
        samples += count
        try:
            total = calibration.distance.probe(calibration.run(model, batch, tap, gradients=True), generator)
        except SlimcutError:  # it runs only without gradients, as when it calls numpy()
            break
        for add, gradient in tap.with_gradients(total):
            add(gradient)
    for layer in found.values():
        layer.harm /= samples
    if not harms[graph.contracted].any():  # nothing else speaks for queries and keys
        harms[graph.contracted] = np.inf
    return found, harms / max(1, samples)


def _by_sample(moves: torch.Tensor, count: int) -> torch.Tensor:
    return torch.unflatten(moves, 0, (count if len(moves) % count == 0 else 1, -1)).sum(1)


def _blends(graph: ChannelGraph) -> dict[Site, list[Layout | None]]:
    """For each call from a line, in order, where it blends channels that can be cut."""
    found = defaultdict(list)
    for op in (op for op in graph.traces[0].ops if op.name in BLENDS):
        layout = graph.layouts[0].get(op.args[blended_argument(op)].id)
        counts = layout and layout.axis in blended_axes(op) and not graph.pinned[layout.ids].all()
        found[op.site].append(layout if counts else None)
    return dict(found)
