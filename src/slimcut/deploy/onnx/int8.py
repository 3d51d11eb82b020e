"""Quantise an ONNX graph with ONNX Runtime: static, with a scale for each output channel, in QDQ form."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from slimcut.deploy.onnx.file import quiet
from slimcut.deploy.onnx.portable import set_nodes
from slimcut.deploy.onnx.ranges import Ranges

WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
OPERATIONS = {*WEIGHTED, "Add"}
_FOLLOWERS = {"Relu", "Clip", "MaxPool"}  # quantised only where their input is


def past_the_layers(graph: onnx.ModelProto) -> set[str]:
    """The nodes that no layer follows. They turn scores into boxes or probabilities, and their errors are final."""
    stored = {each.name for each in graph.graph.initializer}
    needed, ending = set[str](), set()
    for node in reversed(graph.graph.node):
        if (node.op_type in WEIGHTED and not stored.isdisjoint(node.input[:2])) or not needed.isdisjoint(node.output):
            needed.update(node.input)
        else:
            ending.add(node.name)
    return ending


def convert(graph: onnx.ModelProto, ranges: Ranges, nodes: Collection[str], symmetric: bool) -> onnx.ModelProto:
    """A copy in which these nodes work in 8 bits.

    Weights are signed and use 7 of the bits. With all 8, products saturate on x86 CPUs that lack VNNI, and unsigned
    weights, which avoid that too, run no faster than float32 there.
    In the symmetric form every zero point is 0, only weighted layers' inputs are quantised, and biases stay float.
    """
    typed = onnx.shape_inference.infer_shapes(graph)
    add_infer_metadata(typed)
    ending = past_the_layers(graph)
    followers = [] if symmetric else [node.name for node in graph.graph.node if node.op_type in _FOLLOWERS]
    # A grouped transposed convolution's weight has no axis that runs over all its output channels.
    grouped = [
        node.input[1]
        for node in graph.graph.node
        if node.op_type == "ConvTranspose" and any(each.name == "group" and each.i > 1 for each in node.attribute)
    ]
    ends = {name: tuple(np.array(end, np.float32) for end in both) for name, both in ranges.items()}
    options = {
        "ActivationSymmetric": symmetric,
        "QuantizeBias": not symmetric,
        "DedicatedQDQPair": symmetric,
        "MatMulConstBOnly": True,
        "TensorQuantOverrides": {name: [{"quant_type": QuantType.QInt8, "symmetric": True}] for name in grouped},
        # Rounded class scores would tie.
        "OpTypesToExcludeOutputQuantization": sorted(WEIGHTED) if symmetric else ["Gemm"],
    }
    with quiet():
        quantiser = QDQQuantizer(
            typed,
            per_channel=True,
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
            nodes_to_quantize=[*{*nodes, *followers} - ending, ""],  # an empty list would mean all
            nodes_to_exclude=[],
            op_types_to_quantize=sorted(OPERATIONS | _FOLLOWERS),
            extra_options=options,
        )
        quantiser.quantize_model()
        quantiser.model.topological_sort()
    result: onnx.ModelProto = quantiser.model.model
    _unround(result.graph, ending)
    return result


def _unround(graph: onnx.GraphProto, ending: Collection[str]) -> None:
    """Hand the `ending` nodes and the graph's outputs their values as they were before any rounding."""
    makers = {name: node for node in graph.node for name in node.output}
    exact = {
        node.output[0]: makers[node.input[0]].input[0]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in makers
    }
    outputs = {each.name for each in graph.output}
    for name in outputs & exact.keys():
        for node in graph.node:
            node.input[:] = [f"{name}.rounded" if each == name else each for each in node.input]
        makers[name].output[0], exact[f"{name}.rounded"] = f"{name}.rounded", exact[name]
    finals = [helper.make_node("Identity", [exact[name]], [name]) for name in sorted(outputs & exact.keys())]
    nodes: list[onnx.NodeProto] = []
    for node in reversed([*graph.node, *finals]):
        if node.name in ending:
            node.input[:] = [exact.get(name, name) for name in node.input]
        if not node.op_type.endswith("uantizeLinear") or not outputs.isdisjoint(node.output):
            outputs.update(node.input)
            nodes.append(node)
    set_nodes(graph, nodes[::-1])
