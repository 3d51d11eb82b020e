"""The lowest and highest value that each float32 tensor of an ONNX graph takes on some inputs."""

import copy
from collections.abc import Iterable, Mapping

import onnx
import torch

from slimcut.deploy.onnx.file import Inputs, in_parts
from slimcut.deploy.onnx.runtime import OnnxModel

_BATCH_VALUES = 400_000  # of the input, since every tensor of a batch is held at once

Ranges = Mapping[str, tuple[float, float]]


def observe(graph: onnx.ModelProto, batches: Iterable[Inputs]) -> Ranges:
    """For inputs and computed tensors. Infinities are passed over: a mask holds them on purpose."""
    exposed = copy.deepcopy(graph)
    known = {each.name for each in graph.graph.output}
    computed = (name for node in graph.graph.node if "Sequence" not in node.op_type for name in node.output)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed if name and name not in known)
    names = [each.name for each in (*exposed.graph.input, *exposed.graph.output)]
    runtime = OnnxModel(exposed.SerializeToString())
    ranges: dict[str, tuple[float, float]] = {}
    for inputs in in_parts(batches, _BATCH_VALUES):
        for name, value in zip(names, (*inputs, *runtime(*inputs)), strict=True):
            if value.dtype == torch.float32 and value.numel():
                ends = torch.stack(value.aminmax())
                low, high = ends if ends.isfinite().all() else value.nan_to_num(0, 0, 0).aminmax()
                known_low, known_high = ranges.get(name, (0, 0))
                ranges[name] = min(known_low, float(low)), max(known_high, float(high))
    return ranges
