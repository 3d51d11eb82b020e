"""What a converter is given. It takes the form of the model that its maker's tool reads best."""

import copy
from dataclasses import dataclass

import onnx

from slimcut.deploy.int8.simulation import Simulation
from slimcut.deploy.onnx.file import Flat, Inputs, quiet


@dataclass(frozen=True)
class Source:
    flat: Flat
    inputs: Inputs  # one sample
    graph: onnx.ModelProto  # in float32, or in QDQ form
    precision: str
    simulation: Simulation | None  # of int8


def for_inputs(graph: onnx.ModelProto, inputs: Inputs) -> onnx.ModelProto:
    """A float graph with these inputs' sizes, and with what follows from them worked out."""
    from onnxscript.optimizer import optimize  # slow to import

    graph = copy.deepcopy(graph)
    for each, given in zip(graph.graph.input, inputs, strict=True):
        for dim, size in zip(each.type.tensor_type.shape.dim, given.shape, strict=True):
            dim.dim_value = size
    for each in graph.graph.output:
        each.type.tensor_type.ClearField("shape")
    with quiet():
        fixed: onnx.ModelProto = optimize(onnx.shape_inference.infer_shapes(graph, data_prop=True))
    return fixed
