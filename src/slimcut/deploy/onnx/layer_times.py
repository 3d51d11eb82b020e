"""Time each layer of a network on its own in ONNX Runtime, at full and at half width, to price channels by latency."""

import math
from functools import cache, partial

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from slimcut.deploy.layer_shapes import LayerShape, by_weight, time_between
from slimcut.deploy.measure import timings
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.graph.trace import Trace
from slimcut.pruning.costs import LayerTime

_COPIES, _MOST_WEIGHTS = 4, 10_000_000
_ROUNDS, _SECONDS = 5, 0.004


def _runnable(shape: LayerShape, batch: int, threads: int) -> tuple[partial[list[torch.Tensor]], int]:
    """Several copies read one input and are summed and pooled, so that changes of memory layout count for little."""
    copies = max(1, min(_COPIES, _MOST_WEIGHTS // math.prod(shape.weight)))
    rng = np.random.default_rng(0)
    weights = [numpy_helper.from_array(rng.random(shape.weight, np.float32), f"w{each}") for each in range(copies)]
    layer = partial(
        helper.make_node,
        "ConvTranspose" if shape.transposed else "Conv",
        group=shape.groups,
        strides=shape.stride,
        pads=2 * shape.padding,
        dilations=shape.dilation,
    )
    nodes = [layer(["x", "w0"], ["sum0"])]
    for each in range(1, copies):
        nodes.append(layer(["x", f"w{each}"], [f"y{each}"]))
        nodes.append(helper.make_node("Add", [f"sum{each - 1}", f"y{each}"], [f"sum{each}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [f"sum{copies - 1}"], ["y"]))
    sample = torch.ones(batch, shape.inputs, *shape.places)
    given, made = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)
        for name, sizes in (("x", sample.shape), ("y", None))
    )
    graph = helper.make_graph(nodes, "layer", [given], [made], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    return partial(OnnxModel(model.SerializeToString(), threads), sample), copies


@cache
def _time(shape: LayerShape, batch: int, threads: int) -> LayerTime:
    narrow = shape.halved()
    calls, copies = zip(*(_runnable(each, batch, threads) for each in (shape, narrow)), strict=True)
    full, half = (each.median / count for each, count in zip(timings(calls, _ROUNDS, _SECONDS), copies, strict=True))
    return time_between(shape, full, half)


def layer_times(trace: Trace, samples: int, batch: int, threads: int) -> dict[str, LayerTime]:
    """By the name of the weight. Each shape is timed once."""
    return by_weight(trace, samples, partial(_time, batch=batch, threads=threads))
