"""Measure how much the model's outputs feel an error in each layer, for all layers in one backward pass."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from slimcut.errors import SlimcutError, raise_if_out_of_memory
from slimcut.graph.example import batch_size
from slimcut.graph.layers import LayerCall, applied, layer_call
from slimcut.graph.trace import Op
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.linear.unfolding import rows_at, sample_places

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
    model: nn.Module, trials: Mapping[str, Trial], batches: Iterable[Any], calibration: Calibration
) -> dict[str, Sensitivity]:
    """By weight name, leaving out the layers that no gradient reaches.

    A trial's error meets the gradient over the whole map before it is squared, so errors that add up under global
    pooling count in full.
    """
    found: dict[str, Sensitivity] = {}
    generator = torch.Generator().manual_seed(0)
    samples = 0
    for seed, batch in enumerate(batches):
        count = batch_size(batch)
        samples += count
        tap = _Tap(trials)
        try:
            total = calibration.distance.probe(calibration.run(model, batch, tap, gradients=True), generator)
        except SlimcutError:  # it runs only without gradients, as when it calls numpy()
            return {}
        for (call, error), gradient in zip(tap.errors, tap.gradients(total), strict=True):
            if gradient is None or not 0 < gradient.abs().amax() < torch.inf:
                continue
            moves = (gradient * error).sum(tuple(range(1, error.ndim)), dtype=torch.float32)
            moves = moves.view(count, -1).sum(1) if len(moves) % count == 0 else moves.sum()
            rows = rows_at(gradient, sample_places(gradient, _PLACES * count, seed))
            rows = rows.unflatten(1, (call.groups, -1)).transpose(0, 1)
            layer = found.setdefault(call.weight, Sensitivity(rows.new_zeros(()), 0))
            layer.gradients = layer.gradients + rows.mT @ rows
            layer.harm += float(moves.square().sum())
    for layer in found.values():
        layer.harm /= samples
    return found


def gradients_of(total: torch.Tensor | None, inputs: list[Any]) -> tuple[torch.Tensor | None, ...]:
    """None wherever there is no gradient, as in a model that was written for inference alone."""
    try:
        return torch.autograd.grad(total, inputs, allow_unused=True) if total is not None else (None,) * len(inputs)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        return (None,) * len(inputs)


class _Tap:
    """Notes each layer's trial error, and the place in the autograd graph where its gradient will pass."""

    def __init__(self, trials: Mapping[str, Trial]) -> None:
        self._trials = trials
        self.errors: list[tuple[LayerCall, torch.Tensor]] = []
        self._edges: list[GradientEdge] = []
        self._last: tuple[LayerCall, torch.Tensor, torch.Tensor] | None = None

    def _settle(self) -> None:
        """An output joins the graph once its operation returns, and the next may already overwrite it."""
        if self._last and self._last[2].grad_fn:
            self.errors.append(self._last[:2])
            self._edges.append(get_gradient_edge(self._last[2]))
        self._last = None

    def __call__(self, op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
        self._settle()
        output, call = run(), layer_call(op)
        if call and (trial := self._trials.get(call.weight)) and output.numel():
            error = applied(call, args, run, trial.weight).add_(trial.shift.view(-1, *[1] * (output.ndim - 2)))
            self._last = call, error, output
        return output

    def gradients(self, total: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        self._settle()
        return gradients_of(total, self._edges)
