"""The convolutions and linear layers of a program."""

from dataclasses import dataclass, replace

import torch

from slimcut.deploy.onnx.program import Node, Program

WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


@dataclass(frozen=True)
class Layer:
    node: Node
    bias: str | None
    shared: bool  # whether other nodes read its weight too

    @property
    def weight(self) -> str:
        return self.node.inputs[1]

    @property
    def name(self) -> str:
        """That of its module, or else of its node."""
        named = self.weight.startswith("model.") and self.weight.endswith(".weight")
        return self.weight.removeprefix("model.").removesuffix(".weight") if named else self.node.proto.name

    @property
    def groups(self) -> int:
        return int(self.node.settings.get("group", 1))

    @property
    def axis(self) -> int | None:
        """The weight's that runs over the outputs. A grouped transposed convolution has none."""
        if self.node.kind == "ConvTranspose":
            return 1 if self.groups == 1 else None
        return 0 if self.node.kind == "Conv" or self.node.settings.get("transB") else 1

    @property
    def channels(self) -> int:
        """Their axis in its input and its output."""
        return -1 if self.node.kind == "MatMul" else 1

    @property
    def has_rows(self) -> bool:
        """Whether each output is one row of the weight times a patch of the input."""
        return self.node.kind != "ConvTranspose" and not self.shared

    def rows(self, weight: torch.Tensor) -> torch.Tensor:
        """A view with the outputs first, which is its own inverse."""
        return weight.transpose(0, 1) if self.axis else weight

    def peaks(self, weight: torch.Tensor) -> torch.Tensor:
        """The largest magnitude for each output, in a shape that divides the weight."""
        return weight.abs().amax([axis for axis in range(weight.ndim) if axis != self.axis], True)


def layers_of(program: Program) -> dict[Node, Layer]:
    layers = {}
    for node in (node for node in program.nodes if node.kind in WEIGHTED):
        weight, bias = (program.stored.get(name) for name in (*node.inputs, "")[1:3])
        if (
            torch.is_tensor(weight)
            and (weight.ndim == 2 or node.kind.startswith("Conv"))
            and not _averages(node, program)
        ):
            own = torch.is_tensor(bias) and bias.ndim == 1 and len(program.readers[node.inputs[2]]) == 1
            layers[node] = Layer(node, node.inputs[2] if own else None, len(program.readers[node.inputs[1]]) > 1)
    return layers


def _averages(node: Node, program: Program) -> bool:
    """Whether it only takes the mean of a distribution over bins, as a detector does to decode a distance."""
    maker = program.makers.get(node.inputs[0])
    while maker and maker.kind in ("Transpose", "Reshape"):
        maker = program.makers.get(maker.inputs[0])
    return node.kind == "Conv" and len(program.stored[node.inputs[1]]) == 1 and bool(maker and maker.kind == "Softmax")


def with_own_biases(program: Program) -> Program:
    """Each layer that can take a bias gets one that is its alone. An export shares equal ones, and drops zeros."""
    layers, stored, nodes = layers_of(program), dict(program.stored), []
    for node in program.nodes:
        layer, given = layers.get(node), (*node.inputs, "")[2] if node in layers else ""
        if layer and not layer.bias and node.kind != "MatMul" and (not given or given in stored):
            weight = stored[layer.weight]
            width = weight.shape[1] * layer.groups if node.kind == "ConvTranspose" else len(layer.rows(weight))
            bias = torch.zeros(width) + stored.get(given, 0)
            if bias.numel() == width:
                stored[f"{node.output}.bias"] = bias.flatten()
                node = node.reading([*node.inputs[:2], f"{node.output}.bias"])
        nodes.append(node)
    return replace(program, nodes=nodes, stored=stored)


def past_the_layers(program: Program) -> set[Node]:
    """The nodes that no layer follows. They turn scores into boxes or probabilities, and their errors are final."""
    layers, needed, ending = layers_of(program), set[str](), set()
    for node in reversed(program.nodes):
        if node in layers or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
        else:
            ending.add(node)
    return ending
