"""Time each layer of a network on its own in ONNX Runtime, at full and at half width, to price channels by latency."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from slimcut.deploy.measure import timings
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.graph.layers import LayerCall, layer_call
from slimcut.graph.trace import Op, Trace
from slimcut.progress import tracked
from slimcut.pruning.costs import LayerTime

_COPIES, _MOST_WEIGHTS = 4, 10_000_000
_ROUNDS, _SECONDS = 5, 0.004
_LEAST_EXPONENT = 0.3


@dataclass(frozen=True)
class _Shape:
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

    def halved(self) -> "_Shape":
        if self.groups == self.inputs > 1:
            groups = _half(self.groups, 1)
            return replace(self, inputs=groups, outputs=self.outputs // self.groups * groups, groups=groups)
        return replace(self, inputs=_half(self.inputs, self.groups), outputs=_half(self.outputs, self.groups))


def _half(width: int, groups: int) -> int:
    """Aligned, as a cut would leave it."""
    step = math.lcm(8, groups)
    return min(width, step * math.ceil(width / 2 / step))


def _shape(op: Op, call: LayerCall, samples: int) -> _Shape:
    given, made = op.args[call.input_arg].shape, op.outputs[0].shape
    if op.name != "convolution":
        return _Shape(given[1], made[1], 1, (max(1, given[0] // samples),))
    kernel = op.args["weight"].shape[2:]
    stride, padding, dilation = (
        tuple(np.broadcast_to(op.args[key], len(kernel)).tolist()) for key in ("stride", "padding", "dilation")
    )
    return _Shape(given[1], made[1], call.groups, given[2:], kernel, stride, padding, dilation, op.args["transposed"])


def _runnable(shape: _Shape, batch: int, threads: int) -> tuple[partial[list[torch.Tensor]], int]:
    """Several copies read one input and are summed and pooled, so that changes of memory layout count for little."""
    copies = max(1, min(_COPIES, _MOST_WEIGHTS // math.prod(shape.weight)))
    rng = np.random.default_rng(0)
    weights = [numpy_helper.from_array(rng.random(shape.weight, np.float32), f"w{each}") for each in range(copies)]
    layer = partial(
        helper.make_node,
        "ConvTranspose" if shape.transposed else "Conv",
        group=shape.groups,
        strides=shape.stride,
        pads=2 * shape.padding,
        dilations=shape.dilation,
    )
    nodes = [layer(["x", "w0"], ["sum0"])]
    for each in range(1, copies):
        nodes.append(layer(["x", f"w{each}"], [f"y{each}"]))
        nodes.append(helper.make_node("Add", [f"sum{each - 1}", f"y{each}"], [f"sum{each}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [f"sum{copies - 1}"], ["y"]))
    sample = torch.ones(batch, shape.inputs, *shape.places)
    given, made = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)
        for name, sizes in (("x", sample.shape), ("y", None))
    )
    graph = helper.make_graph(nodes, "layer", [given], [made], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    return partial(OnnxModel(model.SerializeToString(), threads), sample), copies


@cache
def _time(shape: _Shape, batch: int, threads: int) -> LayerTime:
    narrow = shape.halved()
    calls, copies = zip(*(_runnable(each, batch, threads) for each in (shape, narrow)), strict=True)
    full, half = (each.median / count for each, count in zip(timings(calls, _ROUNDS, _SECONDS), copies, strict=True))
    share = math.prod(narrow.weight) / math.prod(shape.weight)
    return LayerTime(full, min(1, max(_LEAST_EXPONENT, math.log(half / full, share))) if share < 1 else 1)


def layer_times(trace: Trace, samples: int, batch: int, threads: int) -> dict[str, LayerTime]:
    """By the name of the weight. `samples` is how many the trace was recorded on. Each shape is timed once."""
    times: dict[str, LayerTime] = {}
    for op in tracked(trace.ops, "timing the layers"):
        if op.outputs and (call := layer_call(op)):
            time, earlier = _time(_shape(op, call, samples), batch, threads), times.get(call.weight)
            times[call.weight] = replace(time, ms=time.ms + earlier.ms) if earlier else time
    return times
