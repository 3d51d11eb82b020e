"""Rewrite an exported graph in the forms that old runtimes read correctly.

Devices keep a runtime for years. OpenCV 4.8 gives wrong values for most reductions, and for a map times a
HardSigmoid gate unless the gate comes first. ONNX Runtime up to 1.17 refuses IR version 10.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

EXPORTED_OPSET = 18  # the exporter's oldest
_OPSET, IR_VERSION = 17, 8
_POOLS = {"ReduceMean": "AveragePool", "ReduceMax": "MaxPool"}
_RESIZE_DEFAULTS = {"antialias": 0, "keep_aspect_ratio_policy": b"stretch"}

Shape = list[int | str]
_Stored = dict[str, onnx.TensorProto]


def shapes_in(graph: onnx.GraphProto) -> dict[str, Shape]:
    """As far as the graph notes them. A free size goes by its name, which is empty if it has none."""
    return {
        each.name: [dim.dim_value or dim.dim_param for dim in each.type.tensor_type.shape.dim]
        for each in (*graph.input, *graph.value_info, *graph.output)
        if each.type.tensor_type.HasField("shape")
    }


def set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Also drops the stored tensors that no node reads any more."""
    graph.ClearField("node")
    graph.node.extend(nodes)
    read = {name for node in nodes for name in node.input} | {each.name for each in graph.output}
    for index in () if _has_subgraphs(graph) else reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]


def _has_subgraphs(graph: onnx.GraphProto) -> bool:
    return any(each.HasField("g") for node in graph.node for each in node.attribute)


def make_portable(model: onnx.ModelProto) -> None:
    """In place: pooling for reductions, and opset 17 unless an operation has no form in it."""
    graph = model.graph
    stored, shapes = {each.name: each for each in graph.initializer}, shapes_in(graph)
    nodes = [new for node in graph.node for new in _pooled(node, stored, shapes)]
    graph.initializer.extend(list(stored.values())[len(graph.initializer) :])
    gates = {node.output[0] for node in nodes if node.op_type == "HardSigmoid"}
    for node in (node for node in nodes if node.op_type == "Mul" and node.input[1] in gates):
        node.input.reverse()
    for node in (node for node in nodes if node.op_type.startswith("Conv") and node.input[1] in stored):
        if "kernel_shape" not in _settings(node):  # optional, but OpenCV needs it and some exporters leave it out
            node.attribute.append(helper.make_attribute("kernel_shape", stored[node.input[1]].dims[2:]))
    older = [_in_opset_17(node, stored, shapes) for node in nodes]
    if None not in older and not _has_subgraphs(graph) and not model.functions:
        nodes = [node for node in older if node]
        next(each for each in model.opset_import if not each.domain).version = _OPSET
    set_nodes(graph, nodes)
    counts = Counter[str]()
    for node in graph.node:  # the same network then has the same names at any width
        counts[node.op_type] += 1
        node.name = f"node_{node.op_type}_{counts[node.op_type]}"


def _settings(node: onnx.NodeProto) -> dict[str, object]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _axes(node: onnx.NodeProto, stored: _Stored) -> list[int] | None:
    given = node.input[1] if len(node.input) > 1 else ""
    return np.ravel(numpy_helper.to_array(stored[given])).tolist() if given in stored else None if given else []


def _pooled(node: onnx.NodeProto, stored: _Stored, shapes: Mapping[str, Shape]) -> list[onnx.NodeProto]:
    """A mean or maximum over a map's positions or its channels, as pooling."""
    shape = shapes.get(node.input[0], []) if node.op_type in _POOLS else []
    axes = {axis % len(shape) for axis in _axes(node, stored) or ()} if len(shape) > 2 else set()
    steps: list[tuple[str, dict[str, Any]]]
    if axes and axes == set(range(2, len(shape))):
        steps = [(f"Global{_POOLS[node.op_type]}", {})]
    elif len(shape) == 4 and axes in ({1}, {2}, {3}) and isinstance(size := shape[min(axes)], int):
        turn = [("Transpose", {"perm": [0, 2, 1, 3]})] * (axes == {1})
        steps = [*turn, (_POOLS[node.op_type], {"kernel_shape": [1, size] if axes == {3} else [size, 1]}), *turn]
    else:
        return [node]
    names = [node.input[0], *(f"{node.output[0]}.{number}" for number in range(len(steps) + 1))]
    nodes = [helper.make_node(kind, [names[at]], [names[at + 1]], **how) for at, (kind, how) in enumerate(steps)]
    if not _settings(node).get("keepdims", 1):
        if len(shape) - len(axes) == 2:
            nodes.append(helper.make_node("Flatten", nodes[-1].output, names[-1:]))
        else:
            stored[f"{names[-1]}.axes"] = numpy_helper.from_array(np.array([*axes], np.int64), f"{names[-1]}.axes")
            nodes.append(helper.make_node("Squeeze", [nodes[-1].output[0], f"{names[-1]}.axes"], names[-1:]))
    nodes[-1].output[0] = node.output[0]
    return nodes


def _in_opset_17(node: onnx.NodeProto, stored: _Stored, shapes: Mapping[str, Shape]) -> onnx.NodeProto | None:
    if node.domain or onnx.defs.get_schema(node.op_type, EXPORTED_OPSET).since_version <= _OPSET:
        return node
    settings, inputs = _settings(node), list(node.input)
    if node.op_type.startswith("Reduce"):
        axes, inputs = _axes(node, stored), inputs[:1]
        if axes is None or (settings.pop("noop_with_empty_axes", 0) and not axes):
            return None
        settings |= {"axes": axes} if axes else {}
    elif node.op_type == "Split":
        if settings.pop("num_outputs", None):  # opset 17 divides only evenly
            first, last = (shapes.get(name) for name in (node.output[0], node.output[-1]))
            if not first or first != last:
                return None
    elif node.op_type == "Resize":
        if "axes" in settings or any(settings.pop(key, usual) != usual for key, usual in _RESIZE_DEFAULTS.items()):
            return None
    elif node.op_type != "Pad" or any(inputs[3:]):
        return None
    return helper.make_node(node.op_type, inputs, node.output, **settings)  # type: ignore[arg-type]


def shorten_names(model: onnx.ModelProto) -> None:
    """In place, for all but weights, inputs and outputs. In a small int8 file, the names would take a tenth."""
    graph = model.graph
    if _has_subgraphs(graph):
        return
    weights = (each for each in graph.initializer if len(each.dims) > 1 and each.name.startswith("model."))
    kept: list[Any] = [*graph.input, *graph.output, *weights]
    names = {"": "", **{each.name: each.name for each in kept}}
    for node in graph.node:
        node.input[:] = [names.setdefault(name, f"_{len(names)}") for name in node.input]
        node.output[:] = [names.setdefault(name, f"_{len(names)}") for name in node.output]
        if node.op_type.endswith("uantizeLinear"):
            node.name = node.output[0]
    for stored in graph.initializer:
        stored.name = names.setdefault(stored.name, f"_{len(names)}")
