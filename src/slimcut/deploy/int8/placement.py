"""Decide which layers and tensors of a program are in 8 bits, as each runtime wants it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from slimcut.deploy.onnx.layers import Layer, layers_of, past_the_layers
from slimcut.deploy.onnx.program import Node, Program

CLAMPS = {"Relu", "Clip"}  # a runtime fuses them into the node before
_MOVES = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "Slice", "Split", "Pad", "MaxPool"}
_MOVES |= {"Resize"}  # all of which keep their input's grid
_PAIRS = {"Add", "Mul", "Concat"}
_SINGLES = {*CLAMPS, "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "AveragePool", "GlobalAveragePool"}


@dataclass(frozen=True)
class Scheme:
    """The inputs and weights of layers are always quantised.

    Dense layers' weights take 7 bits unless told otherwise: on x86 CPUs that lack VNNI, sums of two products of a
    full weight and an unsigned input saturate.
    """

    between: bool = False  # also what lies between the layers, so that the network runs on integers throughout
    shortcuts: bool = False  # also the shortcut of each residual add
    outputs: bool = False  # also what any layer gives, the last included
    symmetric: bool = False  # activations are signed, with no zero point
    float_bias: bool = False
    dense_limit: int = 63
    plain_gates: bool = False  # Hardswish and its gate are written as adds and products
    lacks: Callable[[Layer, torch.Tensor], bool] = lambda layer, weight: False  # a form for this layer in 8 bits


@dataclass(frozen=True)
class Placement:
    scheme: Scheme
    layers: Mapping[Node, Layer]  # that are quantised
    reads: Mapping[Node, Collection[str]]  # the inputs that each node gets rounded
    grids: Mapping[str, str]  # for each rounded tensor, the one whose grid it takes
    gates: Collection[str]  # those whose grid is fixed, from 0 to 1

    def limit(self, layer: Layer, weight: torch.Tensor) -> int:
        """The largest whole number in its weight. Depthwise layers are summed in 32 bits on every CPU."""
        return 127 if layer.groups == len(weight) > 1 and weight.shape[1] == 1 else self.scheme.dense_limit


def place(program: Program, scheme: Scheme, keep: Collection[str] = ()) -> Placement:
    """`keep` names the layers that stay float."""
    every, ending = layers_of(program), past_the_layers(program)
    layers = {node: layer for node, layer in every.items() if layer.name not in keep}
    reads = {node: {node.inputs[0]} for node in layers}
    grids = {node.inputs[0]: node.inputs[0] for node in layers}
    gates = set()

    def give(node: Node, integer: set[str]) -> None:
        for name in node.outputs[: 1 if node.kind == "MaxPool" else None]:  # its second holds places
            readers = program.readers.get(name, [])
            alone = len(readers) == 1 and node.kind not in _MOVES and name not in program.outputs
            if alone and readers[0] not in ending and _is_fused(readers[0], program):
                name, readers = readers[0].output, program.readers.get(readers[0].output, [])
            takers = [each for each in readers if each.kind != "Shape" and (scheme.outputs or each not in ending)]
            for each in takers:
                reads.setdefault(each, set()).add(name)
            if takers or scheme.outputs:
                integer.add(name)
                grids[name] = grids[node.inputs[0]] if node.kind in _MOVES else name
                gates.update([name] * (node.kind == "Sigmoid"))

    integer, depths = set[str](), dict[str, int]()
    for node in program.nodes:
        depths |= dict.fromkeys(
            node.outputs, max((depths.get(name, 0) for name in node.inputs), default=0) + (node in every)
        )
        data = node.inputs if node.kind in _PAIRS else node.inputs[:1]
        computed = [name for name in data if name not in program.stored]
        if node in layers:
            if scheme.outputs or (scheme.between and node.kind != "MatMul"):  # tokens go on to a float norm or GELU
                give(node, integer)
        elif node in ending or not computed:
            continue
        elif scheme.between and node.kind in _MOVES | _PAIRS | _SINGLES and integer.issuperset(computed):
            reads[node].update(data)
            grids |= {name: name for name in data if name in program.stored}
            give(node, integer)
        elif scheme.shortcuts and node.kind == "Add" and len(set(computed)) == 2:
            shortcut, branch = sorted(computed, key=lambda name: depths.get(name, 0))
            if _made_by(branch, program) in layers:
                reads[node], grids[shortcut] = {shortcut}, shortcut
    return Placement(scheme, layers, reads, grids, gates)


def _is_fused(clamp: Node, program: Program) -> bool:
    """Every grid holds zero, so it can stand only for a clamp that does."""
    if clamp.kind not in CLAMPS:
        return False
    low, high = (program.stored.get(name, float("nan")) if name else 0 for name in (*clamp.inputs, "", "")[1:3])
    return bool(low <= 0 <= high)


def _made_by(name: str, program: Program) -> Node | None:
    """The convolution that gave this map, perhaps through its activation or a gate."""
    node = program.makers.get(name)
    while node and node.kind in {*CLAMPS, "LeakyRelu", "HardSwish", "HardSigmoid", "Sigmoid", "Mul"}:
        node = next((program.makers[each] for each in node.inputs if each in program.makers), None)
    return node if node and node.kind != "MatMul" else None
