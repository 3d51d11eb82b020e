"""Write a simulation as an ONNX graph in QDQ form: a quantiser and a dequantiser wherever it rounds."""

from dataclasses import replace

import numpy as np
import onnx
import torch

from slimcut.deploy.int8.simulation import Simulation
from slimcut.deploy.onnx.layers import layers_of
from slimcut.deploy.onnx.program import Node, Value

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"


def as_qdq(simulation: Simulation) -> onnx.ModelProto:
    """Its size depends on the placement alone. In the symmetric form each reader has its own pair, as TensorRT asks."""
    program, placement = simulation.program, simulation.placement
    symmetric, stored, nodes = placement.scheme.symmetric, dict[str, Value](program.stored), list[Node]()
    made, every = set[str](), layers_of(program)

    def dequantised(name: str, whole: Value, steps: Value, zero: Value, **axis: int) -> str:
        stored.update({f"{name}_quantized": whole, f"{name}.step": steps})
        stored.update({} if zero is None else {f"{name}.zero": zero})
        inputs = [f"{name}_quantized", f"{name}.step", *[f"{name}.zero"] * (zero is not None)]
        if name not in made:
            nodes.append(Node.of(DEQUANTISE, inputs, f"{name}.rounded", **axis))
        made.add(name)
        return f"{name}.rounded"

    def rounded(name: str, reader: Node) -> str:
        grid, root = simulation.grid(name), placement.grids[name]
        step, zero = (
            np.array(grid.step, np.float32),
            np.array(0, np.int8) if symmetric else np.array(-grid.first, np.uint8),
        )
        if name in program.stored:
            return dequantised(
                name, ((grid(stored[name]) / grid.step).round() + int(zero)).numpy().astype(zero.dtype), step, zero
            )
        own, settings = f"{name}.{reader.output}" if symmetric else name, [f"{root}.step", f"{root}.zero"]
        stored.update(zip(settings, (step, zero), strict=True))
        if own not in made:
            nodes.append(Node.of(QUANTISE, [name, *settings], f"{own}.whole"))
            nodes.append(Node.of(DEQUANTISE, [f"{own}.whole", *settings], f"{own}.rounded"))
        made.add(own)
        return f"{own}.rounded"

    for node in program.nodes:
        reads = placement.reads.get(node, ())
        inputs = [rounded(name, node) if name in reads else name for name in node.proto.input]
        if layer := placement.layers.get(node):
            steps = simulation.steps[layer.weight]
            whole = (stored[layer.weight] / steps).round().to(torch.int8).numpy()
            steps = steps.reshape(() if layer.axis is None else -1)
            axis = {} if layer.axis is None else {"axis": layer.axis}
            inputs[1] = dequantised(layer.weight, whole, steps, np.zeros(steps.shape, np.int8), **axis)
            if layer.bias and not placement.scheme.float_bias:
                steps = steps * simulation.grid(node.inputs[0]).step
                whole = (stored[layer.bias].double() / steps).round().clamp(-(2**30), 2**30).int().numpy()
                inputs[2] = dequantised(layer.bias, whole, steps, None, **{"axis": 0} if axis else {})
        elif node in every and node.inputs[0] in reads:
            # ONNX Runtime would quantise a float layer that lies right between a dequantiser and a quantiser.
            stored["lowest"] = np.array(np.finfo(np.float32).min)
            nodes.append(Node.of("Max", [inputs[0], "lowest"], f"{node.output}.float"))
            inputs[0] = nodes[-1].output
        nodes.append(node.reading(inputs))
    model = replace(program, nodes=nodes, stored=stored)
    for name in program.outputs if placement.scheme.outputs else ():
        if name in placement.grids and name in program.makers:
            exact = f"{name}.exact"
            rounded(name, program.makers[name])
            for each in nodes:
                each.proto.input[:] = [{name: exact, f"{name}.rounded": name}.get(one, one) for one in each.proto.input]
                each.proto.output[:] = [
                    {name: exact, f"{name}.rounded": name}.get(one, one) for one in each.proto.output
                ]
    return model.as_onnx()
