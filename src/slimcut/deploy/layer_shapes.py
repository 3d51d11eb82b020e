"""All of a layer that decides how long it takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from slimcut.graph.layers import LayerCall, layer_call
from slimcut.graph.trace import Op, Trace
from slimcut.progress import tracked
from slimcut.pruning.costs import LayerTime

_LEAST_EXPONENT = 0.3


@dataclass(frozen=True)
class LayerShape:
    """A convolution. A linear layer counts as one with a kernel of 1, over the rows of a sample."""

    inputs: int
    outputs: int
    groups: int
    places: tuple[int, ...]
    kernel: tuple[int, ...] = (1,)
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    transposed: bool = False

    @property
    def weight(self) -> tuple[int, ...]:
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return first, second // self.groups, *self.kernel

    def halved(self) -> "LayerShape":
        if self.groups == self.inputs > 1:
            groups = _half(self.groups, 1)
            return replace(self, inputs=groups, outputs=self.outputs // self.groups * groups, groups=groups)
        return replace(self, inputs=_half(self.inputs, self.groups), outputs=_half(self.outputs, self.groups))


def _half(width: int, groups: int) -> int:
    """Aligned, as a cut would leave it."""
    step = math.lcm(8, groups)
    return min(width, step * math.ceil(width / 2 / step))


def shape_of(op: Op, call: LayerCall, samples: int) -> LayerShape:
    given, made = op.args[call.input_arg].shape, op.outputs[0].shape
    if op.name != "convolution":
        return LayerShape(given[1], made[1], 1, (max(1, given[0] // samples),))
    kernel = op.args["weight"].shape[2:]
    stride, padding, dilation = (
        tuple(np.broadcast_to(op.args[key], len(kernel)).tolist()) for key in ("stride", "padding", "dilation")
    )
    return LayerShape(
        given[1], made[1], call.groups, given[2:], kernel, stride, padding, dilation, op.args["transposed"]
    )


def time_between(shape: LayerShape, full: float, half: float) -> LayerTime:
    """From its milliseconds as it is and `halved`."""
    share = math.prod(shape.halved().weight) / math.prod(shape.weight)
    return LayerTime(full, min(1, max(_LEAST_EXPONENT, math.log(half / full, share))) if share < 1 and half else 1)


def by_weight(trace: Trace, samples: int, time_of: Callable[[LayerShape], LayerTime]) -> dict[str, LayerTime]:
    """`samples` is how many the trace was recorded on."""
    times: dict[str, LayerTime] = {}
    for op in tracked(trace.ops, "timing the layers"):
        if op.outputs and (call := layer_call(op)):
            time, earlier = time_of(shape_of(op, call, samples)), times.get(call.weight)
            times[call.weight] = replace(time, ms=time.ms + earlier.ms) if earlier else time
    return times
