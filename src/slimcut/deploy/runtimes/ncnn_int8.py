"""Put a simulation's whole numbers and steps into ncnn's float files, in the form that its ncnn2int8 gives.

That tool is not in ncnn's Python package, and it would round the weights anew.
"""

import struct

import torch

from slimcut.deploy.int8.simulation import Simulation
from slimcut.deploy.onnx.layers import Layer, layers_of
from slimcut.errors import ExportError

_FLOAT, _INT8 = struct.pack("<I", 0), struct.pack("<I", 0x000D4B38)  # what a weight starts with
# The settings that hold the number of weights, and whether a bias follows them.
_KEYS = {"Convolution": ("6", "5"), "ConvolutionDepthWise": ("6", "5"), "InnerProduct": ("2", "1")}
_SCALED, _ROUNDS_OUTPUT = 1, 100  # in setting 8


def lacks(layer: Layer, weight: torch.Tensor) -> bool:
    """A grouped convolution has one step for each group, where we have one for each output."""
    return layer.node.kind not in ("Conv", "Gemm") or weight.ndim not in (2, 4) or layer.groups not in (1, len(weight))


def in_8_bits(layers: bytes, weights: bytes, simulation: Simulation) -> tuple[bytes, bytes]:
    """The weights lie in the order of the lines, and each is found by its content."""
    head, lines = layers.decode().splitlines()[:2], [line.split() for line in layers.decode().splitlines()[2:]]
    stored, every = simulation.program.stored, simulation.placement.layers.values()
    waiting = {layer: _FLOAT + _content(layer.rows(stored[layer.weight])) for layer in every}
    others = (each for node, each in layers_of(simulation.program).items() if node not in simulation.placement.layers)
    floats = [_FLOAT + _content(layer.rows(stored[layer.weight])) for layer in others]
    found, end = list[tuple[list[str], Layer, int, int, int]](), 0
    for line in (line for line in lines if line[0] in _KEYS):
        settings = dict(word.split("=") for word in line if "=" in word)
        size, outputs = 4 + 4 * int(settings.get(_KEYS[line[0]][0], 0)), int(settings["0"])
        places = {layer: weights.find(content, end) for layer, content in waiting.items() if len(content) == size}
        layer = min((each for each in places if places[each] >= 0), key=places.__getitem__, default=None)
        skipped = [weights.find(each, end) for each in floats if len(each) == size]
        if (own := min((each for each in skipped if each >= 0), default=None)) is not None and (
            not layer or own < places[layer]
        ):
            end = own + size
        elif layer:
            end = places[layer] + size + 4 * outputs * (settings.get(_KEYS[line[0]][1]) == "1")
            found.append((line, layer, places[layer], places[layer] + size, end))
            del waiting[layer]
    for layer in waiting:
        raise ExportError(f"ncnn has no int8 form for {layer.name} as pnnx writes it. Name it with --keep-float.")
    scales = {id(line): 1 / simulation.grid(layer.node.inputs[0]).step for line, layer, *_ in found}
    readers = {line[4]: scales[id(line)] for line, *_ in found if line[0] != "InnerProduct"}
    parts, end = [], 0
    for line, layer, start, bias, last in found:
        whole = _content(layer.rows(stored[layer.weight] / simulation.steps[layer.weight]).round().to(torch.int8))
        onward = readers.get(line[5]) if line[0] != "InnerProduct" else None  # a blob has one reader
        ends = torch.tensor([scales[id(line)], *[onward] * bool(onward)])
        parts += [weights[end:start], _INT8, whole, bytes(-len(whole) % 4), weights[bias:last]]
        parts += [_content(1 / simulation.steps[layer.weight]), _content(ends)]
        line.append(f"8={_SCALED + _ROUNDS_OUTPUT * bool(onward)}")
        end = last
    return "\n".join([*head, *map(" ".join, lines), ""]).encode(), b"".join([*parts, weights[end:]])


def _content(values: torch.Tensor) -> bytes:
    return values.contiguous().numpy().tobytes()
