"""Write Hardswish and its gate as adds and products.

LiteRT's fast kernels have those in 8 bits. Its own Hardswish made MobileNetV3 over twice as slow.
"""

from dataclasses import replace

import numpy as np
import torch

from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.program import Node, Program


def with_plain_gates(program: Program, inputs: Inputs) -> Program:
    """relu6(x + 3) / 6. The constants have as many axes as x, which spares the converter a change of layout."""
    stored, nodes, shapes = dict(program.stored), list[Node](), program.shapes(inputs)
    for node in program.nodes:
        usual = node.kind == "HardSigmoid" and np.isclose(node.settings.get("alpha", 0.2), 1 / 6)
        if node.kind != "HardSwish" and not (usual and node.settings.get("beta", 0.5) == 0.5):
            nodes.append(node)
            continue
        name, given, axes = node.output, node.inputs[0], len(shapes[node.output])
        stored |= {f"{name}.{key}": torch.full([1] * axes, value) for key, value in (("three", 3.0), ("sixth", 1 / 6))}
        stored |= {f"{name}.{key}": np.array(value, np.float32) for key, value in (("low", 0), ("high", 6))}
        nodes += [
            Node.of("Add", [given, f"{name}.three"], f"{name}.shifted"),
            Node.of("Clip", [f"{name}.shifted", f"{name}.low", f"{name}.high"], f"{name}.clipped"),
            Node.of("Mul", [f"{name}.clipped", f"{name}.sixth"], name if usual else f"{name}.open"),
            *[Node.of("Mul", [f"{name}.open", given], name)] * (not usual),
        ]
    return replace(program, nodes=nodes, stored=stored)
