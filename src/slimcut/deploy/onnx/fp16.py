"""Convert an ONNX graph to float16, node by node, with a cast only where the type changes.

ONNX Runtime's converter clamps large weights, and casts down and up again between two nodes that stay float32, where
the very values that they were kept for would overflow.
"""

import copy
from collections.abc import Collection

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from slimcut.deploy.onnx.ranges import Ranges

# All float inputs and outputs of these share one type. Sums over a map, normalisation and the rest stay float32.
OPERATIONS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "MaxPool"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"),
    *("Concat", "Split", "Slice", "Pad", "Reshape", "Flatten", "Transpose"),
}
_LARGEST = 65504 / 4  # with room for images that give larger values than those seen
_SMALLEST = 1e-4  # under this, float16 starts to lose digits
_ROUNDING = 1e-3  # relative; ordinary weights move by a quarter of it


def fits(values: torch.Tensor) -> bool:
    """Whether float16 holds these stored numbers: none overflows, and they are not so small as to lose digits."""
    values = values.detach().cpu()
    return bool((values.half().double() - values).norm() <= _ROUNDING * values.double().norm())


def out_of_range(graph: onnx.ModelProto, ranges: Ranges) -> set[str]:
    """The nodes whose weights, inputs or outputs float16 cannot hold.

    This cannot be left to a comparison: on a CPU, ONNX Runtime computes most float16 nodes in float32.
    """
    peaks = {name: max(-low, high) for name, (low, high) in ranges.items()}
    unfit = {name for name, peak in peaks.items() if peak > _LARGEST or 0 < peak < _SMALLEST}
    for stored in graph.graph.initializer:
        if stored.data_type == TensorProto.FLOAT and not fits(torch.tensor(numpy_helper.to_array(stored))):
            unfit.add(stored.name)
    return {node.name for node in graph.graph.node if not unfit.isdisjoint((*node.input, *node.output))}


def convert(graph: onnx.ModelProto, ranges: Ranges, nodes: Collection[str]) -> onnx.ModelProto:
    """A copy in which these nodes work in float16. The graph still takes and gives float32."""
    result = copy.deepcopy(graph)
    stored = {each.name: each for each in graph.graph.initializer if each.data_type == TensorProto.FLOAT}
    floats = {*ranges, *stored}
    lowered: set[str] = set()  # tensors that exist in float16
    raised = {*stored, *(each.name for each in graph.graph.input)}  # and in float32
    written: list[onnx.NodeProto] = []

    def as_half(name: str) -> str:
        if name not in lowered and name in stored:
            values = numpy_helper.to_array(stored[name]).astype(np.float16)
            result.graph.initializer.append(numpy_helper.from_array(values, f"{name}.h"))
        elif name not in lowered:
            written.append(helper.make_node("Cast", [name], [f"{name}.h"], to=TensorProto.FLOAT16))
        lowered.add(name)
        return f"{name}.h"

    def as_full(name: str) -> str:
        if name in lowered and name not in raised:
            written.append(helper.make_node("Cast", [f"{name}.h"], [name], to=TensorProto.FLOAT))
        raised.add(name)
        return name

    for node in map(copy.deepcopy, graph.graph.node):
        if node.name in nodes and node.output[0] in floats:
            node.input[:] = [as_half(name) if name in floats else name for name in node.input]
            lowered.update(floats.intersection(node.output))
            node.output[:] = [f"{name}.h" if name in floats else name for name in node.output]
        else:
            node.input[:] = [as_full(name) for name in node.input]
        written.append(node)
    for output in graph.graph.output:
        as_full(output.name)
    result.graph.ClearField("node")
    result.graph.node.extend(written)
    read = {name for node in written for name in node.input}
    for index in reversed(range(len(graph.graph.initializer))):
        name = graph.graph.initializer[index].name
        if name in lowered and name not in read:
            del result.graph.initializer[index]
    return result
