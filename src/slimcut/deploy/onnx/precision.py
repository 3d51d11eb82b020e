"""Export a model at the precision asked for, keeping in float32 the layers that cannot bear it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
from torch import nn

from slimcut.card import card_of
from slimcut.deploy.onnx import fp16, int8
from slimcut.deploy.onnx.blame import at_fault
from slimcut.deploy.onnx.file import Flat, as_file, inputs_of, outputs_of
from slimcut.deploy.onnx.ranges import observe
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.onnx.tracing import Tracer
from slimcut.deploy.target import Target
from slimcut.errors import ExportError, SlimcutError, first_line
from slimcut.graph.activation import final_activation
from slimcut.progress import tracked
from slimcut.pruning.calibration import Calibration

_TOLERANCES = {"fp16": 0.001, "int8": 0.015}  # of `distance`, for one sample


@dataclass(frozen=True)
class Export:
    content: bytes
    kept: Mapping[str, str]  # the layers that stay float32, with the reason


def export(
    model: nn.Module,
    example: Any,
    target: Target,
    keep: Collection[str],
    data: Calibration | None,
    tracer: Tracer,
    strictness: float = 1,
) -> Export:
    """The layers in `keep` stay float32. The result is compared with the model on samples that did not calibrate it.

    Without `data`, a lower precision is neither calibrated nor compared: such a file is good only for measuring.
    `strictness` divides the tolerance.
    """
    flat = Flat(model, example)
    card = replace(card_of(model), activation=final_activation(flat, tuple(inputs_of(model, example))))
    checks = data and (data.held_out or data.head)
    graph = tracer.graph(flat, checks[0] if checks else example)
    if target.precision == "fp32":
        return Export(as_file(graph, card), {})

    batches = [inputs_of(model, each) for each in (data.head if data else [example])]
    ranges = observe(graph, tracked(batches, f"calibrating {target.precision}") if data else batches)
    halves = target.precision == "fp16"
    operations = fp16.OPERATIONS if halves else int8.WEIGHTED if target.symmetric else int8.OPERATIONS
    ending = int8.past_the_layers(graph)
    layers = {node: each for node, each in _layers(graph, operations, ranges.keys()).items() if node not in ending}
    unsafe = fp16.out_of_range(graph, ranges) if halves and data else set()
    kept = {layers[node][0]: "its values are out of float16's range" for node in layers if node in unsafe}
    sizes = {node: size for node, (name, size) in layers.items() if name not in keep and name not in kept}
    convert = partial(fp16.convert if halves else partial(int8.convert, symmetric=target.symmetric), graph, ranges)

    def file_with(nodes: Collection[str]) -> bytes:
        try:
            return as_file(convert(nodes), card)
        except (ValueError, RuntimeError, LookupError) as error:
            raise ExportError(f"The model cannot be converted to {target.precision} ({first_line(error)}).") from error

    faults: list[str] = []
    if data and checks and sizes:
        batches = [inputs_of(model, each) for each in checks]
        wanted = [outputs_of(flat, *inputs) for inputs in batches]

        def harm(nodes: Sequence[str]) -> float:
            runtime = OnnxModel(file_with(set(nodes)))
            total = sum(data.distance(each, runtime(*inputs)) for each, inputs in zip(wanted, batches, strict=True))
            return total / sum(len(inputs[0]) for inputs in batches)

        faults = at_fault(sizes, harm, _TOLERANCES[target.precision] / strictness)
    kept |= {
        layers[node][0]: f"in {target.precision} it changes the outputs too much" for node in sizes if node in faults
    }
    lowered = sizes.keys() - set(faults)
    if not any(sizes[node] for node in lowered):
        raise SlimcutError(f"No layer with weights can be {target.precision}: all are kept in fp32. Export as fp32.")
    return Export(file_with(lowered), kept)


def _layers(graph: onnx.ModelProto, operations: Collection[str], floats: Collection[str]) -> dict[str, tuple[str, int]]:
    """For each node that could be lowered, the module whose weight it applies or else its own name, and its weights."""
    stored = {each.name: math.prod(each.dims) for each in graph.graph.initializer}
    layers = {}
    for node in graph.graph.node:
        if node.op_type in operations and node.output[0] in floats:
            weight = node.input[1] if node.op_type in int8.WEIGHTED and node.input[1] in stored else ""
            named = weight.startswith("model.") and weight.endswith(".weight")
            name = weight.removeprefix("model.").removesuffix(".weight") if named else node.name
            layers[node.name] = name, stored.get(weight, 0)
    return layers
