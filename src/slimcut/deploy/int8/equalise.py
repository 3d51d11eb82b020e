"""Scale channels so that those which share a grid fill it alike (Nagel et al., 2019), and undo it in the next layers.

A tensor has one step for all its channels, so a few large ones would drown the others. Scales pass through ReLU,
pooling, adds and gates. They do not pass x * gate(x), as in Hardswish and SiLU, so that takes one more multiplication.
If the runtime computes it in float, its result is scaled. If not, the gate is handed its old input, which needs no wide
grid since the gate saturates.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from slimcut.deploy.int8.placement import Placement
from slimcut.deploy.int8.survey import Channels, survey_channels
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.layers import Layer, layers_of
from slimcut.deploy.onnx.program import Node, Program
from slimcut.pruning.distance import Distance

_PASSING = {"Relu", "LeakyRelu", "Identity", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize"}
_FLATTENING = {"Flatten", "Reshape"}  # which count only if the widths then agree
_SATURATION = {"HardSwish": -3.0, "HardSigmoid": -3.0, "Sigmoid": -9.0}  # under which a swish gives nothing
_NORM, _STEPS, _RATE = 6, 40, 0.4
_MOST, _HEADROOM = 255, 1.5  # a scale; for images that take a channel further than those seen
_MENDED = 0.5  # the share of the weights' rounding error that the refit leaves
_WORTH_A_NODE = 2e-4  # of the distance
_NODE_BYTES, _ALLOWED_SHARE, _ALLOWED_NODES = 400, 0.02, 2  # what it adds; of the weights; however few those are


@dataclass
class _Group:
    """Tensors whose channels can only be scaled together."""

    tensors: list[str] = field(default_factory=list)
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Layer] = field(default_factory=list)
    swishes: list[Node] = field(default_factory=list)  # that need a multiplication before or after them
    free: bool = True

    @property
    def name(self) -> str:
        """The same in every cut of the network."""
        return self.consumers[0].name

    def width(self, program: Program) -> int:
        reader = self.consumers[0]
        return reader.groups * int(reader.rows(program.stored[reader.weight]).shape[1])

    def added_bytes(self, program: Program) -> int:
        return len(self.swishes) * (_NODE_BYTES + 4 * self.width(program))


def _gated(node: Node, program: Program) -> tuple[str, Node] | None:
    """For a product with a gate, its other factor and the gate."""
    for factor, other in (node.inputs, node.inputs[::-1]) if node.kind == "Mul" else ():
        if (gate := program.makers.get(other)) and gate.kind in ("Sigmoid", "HardSigmoid"):
            return factor, gate
    return None


def _is_swish(node: Node, program: Program) -> bool:
    products = [_gated(each, program) for each in program.readers.get(node.output, ())]
    return node.kind == "HardSwish" or products == [(node.inputs[0], node)]


def _passed(node: Node, program: Program) -> Sequence[str]:
    """The inputs whose scales its output takes on."""
    if node.kind == "Clip":  # as ReLU6: a channel that reaches the top is the largest, and keeps its scale
        return node.inputs[:1] if program.stored.get((*node.inputs, "")[1], 1) == 0 else ()
    if node.kind == "Pad":
        pads, value = (program.stored.get(name) if name else 0 for name in (*node.inputs, "")[1:3])
        return node.inputs[:1] if pads is not None and not np.reshape(pads, (2, -1))[:, :2].any() and value == 0 else ()
    if gated := _gated(node, program):
        return gated[:1]
    return node.inputs if node.kind == "Add" else node.inputs[: node.kind in _PASSING | _FLATTENING | {"HardSwish"}]


def _ends_a_swish(node: Node, program: Program) -> bool:
    return node.kind == "HardSwish" or bool((gated := _gated(node, program)) and _is_swish(gated[1], program))


def _groups(program: Program, between: bool) -> list[_Group]:
    layers, groups = layers_of(program), dict[str, _Group]()
    for node in program.nodes:
        scaled = not between and _ends_a_swish(node, program)
        layer, passed = layers.get(node), () if scaled else _passed(node, program)
        layer = layer if layer and layer.has_rows and layer.bias and layer.channels == 1 else None
        for name in (name for name in (*node.inputs, *node.outputs) if name not in groups):
            groups[name] = _Group([name], free=name in node.outputs and bool(layer or passed or scaled))
        for name in passed:
            if (ours := groups[node.output]) is not (theirs := groups[name]):
                for key in ("tensors", "producers", "consumers", "swishes"):
                    getattr(theirs, key).extend(getattr(ours, key))
                theirs.free &= ours.free
                groups |= dict.fromkeys(ours.tensors, theirs)
        if scaled:
            groups[node.output].swishes.append(node)
        if layer:
            groups[node.inputs[0]].consumers.append(layer)
            groups[node.output].producers.append(layer)
        elif between and node.kind in _SATURATION and _is_swish(node, program):
            groups[node.inputs[0]].swishes.append(node)
        elif node.kind != "Shape":
            for name in set(node.inputs) - set(passed):
                groups[name].free = False
    unique = {id(each): each for each in groups.values()}.values()
    return [each for each in unique if each.free and each.consumers and set(each.tensors).isdisjoint(program.outputs)]


def allowance(program: Program, between: bool) -> int:
    """The bytes that equalising may add to the file, so that its size can be planned without data."""
    sizes = [each.added_bytes(program) for each in _groups(program, between) if each.swishes]
    weights = sum(program.stored[layer.weight].numel() for layer in layers_of(program).values())
    return min(sum(sizes), max(sum(sizes[:_ALLOWED_NODES]), int(_ALLOWED_SHARE * weights)))


def _by_input(layer: Layer, weight: torch.Tensor) -> torch.Tensor:
    """A view as (groups, outputs of a group, inputs of a group, ...)."""
    return torch.unflatten(layer.rows(weight), 0, (layer.groups, -1))


def _divided(layer: Layer, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    grouped = _by_input(layer, weight)
    return layer.rows((grouped / scales.view(layer.groups, 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1))


def _harm(
    group: _Group, scales: torch.Tensor, seen: Mapping[str, Channels], program: Program, placement: Placement
) -> torch.Tensor:
    """Of rounding the group's tensors and the weights that read them. A high norm stands for each maximum."""
    harm = torch.zeros(())
    for each in (seen[name] for name in group.tensors if name in placement.grids):
        ends = (each.high.maximum(-each.low),) * 2 if placement.scheme.symmetric else (-each.low, each.high)
        step = sum(_peak(scales * end) for end in ends) / 255
        harm = harm + step**2 * (each.information / scales**2).sum()
    for layer in (each for each in group.consumers if each.node in placement.layers):
        weight = program.stored[layer.weight]
        spread = (seen[layer.node.inputs[0]].variance * scales**2).view(layer.groups, -1).sum(1, True)
        peaks = _by_input(layer, weight).abs().unsqueeze(-1).flatten(3).amax(3)
        squares = (peaks / peaks.max().clamp_min(1e-30)) ** _NORM @ scales.view(layer.groups, -1, 1) ** -_NORM
        steps = peaks.max() * (squares[..., 0] + 1e-37) ** (1 / _NORM) / placement.limit(layer, weight)
        information = seen[layer.node.output].information.view_as(steps)
        harm = harm + _MENDED * weight.shape[2:].numel() * (steps**2 * spread * information).sum()
    return harm / 12


def _peak(values: torch.Tensor) -> torch.Tensor:
    top = values.detach().max().clamp_min(1e-30)
    return top * ((values / top) ** _NORM).sum().clamp_min(1e-30) ** (1 / _NORM)


def _best(
    group: _Group, seen: Mapping[str, Channels], program: Program, placement: Placement
) -> tuple[float, torch.Tensor] | None:
    """How much less harm the best scales leave, and those. The harm is convex in their logarithms."""
    if not seen.keys() >= set(group.tensors) or len(widths := {len(seen[name].low) for name in group.tensors}) > 1:
        return None
    harm, logs = partial(_harm, group, seen=seen, program=program, placement=placement), torch.zeros(*widths)
    most = torch.full_like(logs, math.log(_MOST))
    if (start := float(harm(logs.exp()))) < _WORTH_A_NODE:
        return None
    for node in (node for name in group.tensors if (node := program.makers[name]).kind == "Clip"):
        top = float(program.stored.get((*node.inputs, "")[2], math.inf))
        most = most.minimum((top / _HEADROOM / (seen[node.output].high + 1e-30)).clamp_min(1).log())
    optimiser = torch.optim.Adam([logs.requires_grad_()], _RATE, (0.7, 0.9), eps=1e-2 / len(logs))
    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        with torch.enable_grad():
            [logs.grad] = torch.autograd.grad(harm(logs.exp()).log(), logs)
        optimiser.step()
        logs.data = logs.data.nan_to_num(0).clamp_min(0).minimum(most)
    scales = logs.detach().exp()
    # Where a gate's factors are rounded too, they must lie on their grid.
    scales = 255 / (255 * scales.min() / scales).ceil() if group.swishes and placement.scheme.between else scales
    gain = start - float(harm(scales))
    return (gain, scales) if gain > _WORTH_A_NODE * len(group.swishes) else None


def equalised(
    program: Program,
    placement: Placement,
    batches: Sequence[Inputs],
    distance: Distance,
    planned: Collection[str] | None = None,
) -> tuple[Program, list[str]]:
    """The same function, but for values that a ReLU6 now clips and did not on these batches.

    With it come the names of the groups that took a multiplication. If some were `planned`, only those may.
    """
    every = _groups(program, between := placement.scheme.between)
    groups = [each for each in every if planned is None or not each.swishes or each.name in planned]
    names = {name for each in groups for name in (*each.tensors, *(layer.node.output for layer in each.consumers))}
    seen = survey_channels(program, names, batches, distance)
    for node in (node for each in groups for node in each.swishes if between):
        seen[node.inputs[0]].low.clamp_(min=_SATURATION[node.kind])
    found = [(*best, each) for each in groups if (best := _best(each, seen, program, placement))]
    chosen, room = [], allowance(program, between) if planned is None else math.inf
    for _, scales, group in sorted(found, key=lambda each: -each[0]):
        if (size := group.added_bytes(program)) <= room:
            room -= size
            chosen.append((group, scales))
    return _scaled(program, chosen, between, batches[0]), [group.name for group, _ in chosen if group.swishes]


def as_if_equalised(program: Program, between: bool, planned: Collection[str], inputs: Inputs) -> Program:
    """With the multiplications of those groups, and scales of no use that no converter can fold away."""
    groups, chance = (
        (each for each in _groups(program, between) if each.swishes and each.name in planned),
        torch.Generator().manual_seed(0),
    )
    return _scaled(
        program, [(each, 1 + torch.rand(each.width(program), generator=chance)) for each in groups], between, inputs
    )


def _scaled(program: Program, chosen: Sequence[tuple[_Group, torch.Tensor]], between: bool, inputs: Inputs) -> Program:
    stored, replaced, shapes = dict(program.stored), dict[Node, list[Node]](), program.shapes(inputs) if chosen else {}
    for group, scales in chosen:
        for layer in group.consumers:
            stored[layer.weight] = _divided(layer, stored[layer.weight], scales)
        for layer in group.producers:
            stored[layer.weight] = stored[layer.weight] * scales.view_as(layer.peaks(stored[layer.weight]))
            stored[str(layer.bias)] = stored[str(layer.bias)] * scales
        for node in group.swishes:
            sides = [1] * (len(shapes[node.output]) - 2)
            stored[f"{node.output}.by"] = (1 / scales if between else scales).view(1, -1, *sides)
            replaced[node] = (_with_old_input if between else _with_scaled_output)(node)
    return replace(program, nodes=[new for node in program.nodes for new in replaced.get(node, [node])], stored=stored)


def _with_old_input(swish: Node) -> list[Node]:
    name, given = swish.output, swish.inputs[0]
    back = Node.of("Mul", [given, f"{name}.by"], f"{name}.old")
    if swish.kind != "HardSwish":
        return [back, swish.reading([back.output])]
    gate = Node.of("HardSigmoid", [back.output], f"{name}.gate", alpha=1 / 6, beta=0.5)
    return [back, gate, Node.of("Mul", [gate.output, given], name)]


def _with_scaled_output(swish: Node) -> list[Node]:
    name = swish.output
    return [Node.of(swish.kind, swish.inputs, f"{name}.old"), Node.of("Mul", [f"{name}.old", f"{name}.by"], name)]
