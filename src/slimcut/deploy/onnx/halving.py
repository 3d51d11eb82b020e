"""Lower a graph to float16, but for the layers that cannot bear it."""

import math
from collections.abc import Collection, Sequence

import onnx

from slimcut.deploy.onnx import fp16
from slimcut.deploy.onnx.blame import at_fault
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.layers import layers_of, past_the_layers
from slimcut.deploy.onnx.program import Program
from slimcut.deploy.onnx.ranges import Ranges, observe
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.samples import Samples
from slimcut.errors import SlimcutError
from slimcut.progress import tracked

_TOLERANCE = 0.001  # of the distance, for one sample


def _candidates(graph: onnx.ModelProto, ranges: Ranges) -> dict[str, tuple[str, int]]:
    """For each node that could be lowered, the name of its layer or else its own, and its weights."""
    program = Program.of(graph)
    layers, ending = layers_of(program), past_the_layers(program)
    return {
        node.proto.name: (layer.name, math.prod(program.stored[layer.weight].shape))
        if (layer := layers.get(node))
        else (node.proto.name, 0)
        for node in program.nodes
        if node.kind in fp16.OPERATIONS and node.output in ranges and node not in ending
    }


def overflowing(graph: onnx.ModelProto, samples: Samples) -> list[str]:
    ranges = observe(graph, tracked(samples.batches, "calibrating fp16"))
    unsafe = fp16.out_of_range(graph, ranges)
    return [name for node, (name, _) in _candidates(graph, ranges).items() if node in unsafe]


def halved(
    graph: onnx.ModelProto, keep: Collection[str], example: Inputs, samples: Samples | None, strictness: float
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """With the layers that stay float32 besides those in `keep`, and why. `strictness` divides the tolerance."""
    ranges = observe(graph, tracked(samples.batches, "calibrating fp16") if samples else [example])
    layers, unsafe = _candidates(graph, ranges), fp16.out_of_range(graph, ranges) if samples else set()
    kept = {layers[node][0]: "its values are out of float16's range" for node in layers if node in unsafe}
    sizes = {node: size for node, (name, size) in layers.items() if name not in keep and name not in kept}
    faults: list[str] = []
    if samples and sizes:

        def harm(nodes: Sequence[str]) -> float:
            runtime = OnnxModel(fp16.convert(graph, ranges, set(nodes)).SerializeToString())
            return samples.harm(lambda inputs: runtime(*inputs))

        faults = at_fault(sizes, harm, _TOLERANCE / strictness)
    kept |= {layers[node][0]: "in fp16 it changes the outputs too much" for node in sizes if node in faults}
    lowered = sizes.keys() - set(faults)
    if not any(sizes[node] for node in lowered):
        raise SlimcutError("No layer with weights can be fp16: all are kept in fp32. Export as fp32.")
    return fp16.convert(graph, ranges, lowered), kept
