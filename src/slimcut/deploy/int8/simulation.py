"""Run a program as it will be in 8 bits, in floating point, with gradients that pass straight through the rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from slimcut.deploy.int8.placement import Placement
from slimcut.deploy.onnx.layers import Layer
from slimcut.deploy.onnx.program import Node, Program, Step, Value

_NARROWEST = 1e-6
_MOST_BIAS = 2**25  # steps: int32 holds it with the sum, also once it has been corrected


@dataclass(frozen=True)
class Grid:
    """The values `step * k`, for 256 whole numbers k from `first` up."""

    step: float
    first: int

    @classmethod
    def over(cls, low: float, high: float, symmetric: bool) -> "Grid":
        if symmetric:
            return cls(max(-low, high, _NARROWEST) / 127, -128)
        step = max(max(high, 0) - min(low, 0), _NARROWEST) / 255
        return cls(step, round(min(low, 0) / step))

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        clipped = F.hardtanh(values, self.step * (self.first - 0.499), self.step * (self.first + 255.499))
        clipped.data.mul_(1 / self.step).round_().mul_(self.step)  # unseen by the gradient
        return clipped


GATE = Grid(1 / 256, 0)  # LiteRT allows a sigmoid no other


@dataclass(frozen=True, eq=False)
class Simulation:
    program: Program  # whose quantised layers have weights that are whole numbers of their steps
    placement: Placement
    grids: Mapping[str, Grid]
    steps: Mapping[str, torch.Tensor]  # by weight

    def grid(self, name: str) -> Grid:
        return self.grids[self.placement.grids[name]]

    def stepper(self) -> Step:
        """For one pass, in which a tensor is rounded once for all its readers."""
        last: dict[str, tuple[Value, Value]] = {}

        def rounded(name: str, value: Value) -> Value:
            if name not in last or last[name][0] is not value:
                last.clear()
                last[name] = value, self.grid(name)(value)
            return last[name][1]

        def step(node: Node, given: list[Value]) -> Sequence[Value]:
            names = self.placement.reads.get(node, ())
            pairs = zip(node.inputs, given, strict=True)
            return self.program.apply(node, [rounded(name, each) if name in names else each for name, each in pairs])

        return step

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(self.program.outputs, self.program(inputs, self.stepper()), strict=True)
        rounds = self.placement.scheme.outputs
        return [self.grid(name)(each) if rounds and name in self.placement.grids else each for name, each in pairs]


def weight_steps(layer: Layer, weight: torch.Tensor, bias: torch.Tensor | None, limit: int, grid: Grid) -> torch.Tensor:
    """A nearly dead channel gets a coarser step than its weights need, or its bias would not fit."""
    steps = (layer.peaks(weight) / limit).clamp_min(_NARROWEST**2)
    if bias is None:
        return steps
    least = bias.abs() / (grid.step * _MOST_BIAS)
    return steps.maximum(least.max() if layer.axis is None else least.view_as(steps))
