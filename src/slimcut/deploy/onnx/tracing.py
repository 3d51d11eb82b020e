"""Turn a model into an ONNX graph. Tracing takes seconds, so a network is traced once, and its cuts reuse the graph."""

import copy
from collections.abc import Sized
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn
from torch.overrides import TorchFunctionMode

from slimcut.deploy.onnx.file import Flat, inputs_of, outputs_of, quiet, require_same_outputs, strip
from slimcut.deploy.onnx.portable import EXPORTED_OPSET, IR_VERSION, make_portable, set_nodes, shapes_in
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.errors import ExportError, first_line, raise_if_out_of_memory
from slimcut.graph.example import resized
from slimcut.graph.record import record
from slimcut.graph.state import copy_with, stored_tensors
from slimcut.progress import progress_bar
from slimcut.units import format_image_size, format_size

_LARGEST = 2**31 - 2**22  # bytes: protobuf's limit, less room for the graph
_STRIDE = 64
_FIXED_BATCH = 13  # unlikely to be any other size in the graph
_WAYS = (False, False), (False, True), (True, True)  # at a fixed batch size; with attention written out
_START, _SECONDS_A_MODULE = 4.0, 0.03


class Tracer:
    """For one network and its cuts. A graph is given out only if it computes what the model does."""

    def __init__(self, free_size: bool = False) -> None:
        self._free_size = free_size
        self._traced: list[onnx.ModelProto] = []  # the first and the latest, with every stored tensor as it is

    def graph(self, flat: Flat, example: Any) -> onnx.ModelProto:
        """With a free batch size. A weight is named "model." and then as in the state dict."""
        other = _at_another_size(flat, example) if self._free_size else None
        refills = [partial(_refilled, traced, flat) for traced in reversed(self._traced)]
        problems = []
        with progress_bar("exporting", _START + _SECONDS_A_MODULE * len(list(flat.modules()))):
            for attempt in (*refills, *(partial(_trace, flat, example, *way, self._free_size) for way in _WAYS)):
                try:
                    with quiet():
                        graph = _finished(traced := attempt())
                    for each in (example, other) if self._free_size else (example,):
                        _check(flat, graph, each)
                except Exception as error:
                    raise_if_out_of_memory(error)
                    problems.append(error)
                    continue
                if attempt not in refills:
                    self._traced[1:] = [traced]
                return graph
        if isinstance(first := problems[len(refills)], ExportError) and not self._free_size:
            raise first
        free = " with a free height and width" * self._free_size
        raise ExportError(
            f"The model cannot be exported to ONNX{free} ({first_line(first.__cause__ or first)})."
        ) from first


def require_within_limit(model: nn.Module) -> None:
    if (size := sum(each.nbytes for each in stored_tensors(model).values())) > _LARGEST:
        raise ExportError(
            f"The model's tensors take {format_size(size)}, and an ONNX file holds under {format_size(2**31)}. "
            f"Every precision and runtime starts from that file in fp32. Cut it first: `slimcut prune --max-params`."
        )


def _at_another_size(flat: Flat, example: Any) -> Any:
    """Each side grows by another multiple of the largest usual stride."""
    first = inputs_of(flat.model, example)[0]
    if first.ndim != 4:
        raise ExportError("A free height and width need a first input of batched images.")
    size = first.shape[2] + _STRIDE, first.shape[3] + 2 * _STRIDE
    if error := record(copy_with(flat.model, {}, share=True), other := resized(example, size)).error:
        raise ExportError(
            f"The model's height and width cannot be free: it fails at {format_image_size(size)} px ({error})."
        )
    return other


class _WrittenOut(TorchFunctionMode):
    """The exporter fails on fused attention that has five axes, or a learnt bias."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | (
            kwargs or {}
        )
        if func is not F.scaled_dot_product_attention or given.get("is_causal") or given.get("enable_gqa"):
            return func(*args, **(kwargs or {}))
        scores = (
            given["query"] @ given["key"].transpose(-2, -1) * (given.get("scale") or given["query"].shape[-1] ** -0.5)
        )
        if (mask := given.get("attn_mask")) is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1) @ given["value"]


class _Averaged(TorchFunctionMode):
    """Global pooling of a map with its channels last would be exported with a gather, which converters lack."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.adaptive_avg_pool2d and len(args) == 2 and args[1] in (1, (1, 1), [1, 1]):
            return args[0].mean((-1, -2), True)
        return func(*args, **(kwargs or {}))


class _Fused(Flat):
    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _Averaged():
            return super().forward(*inputs)


class _Unfused(_Fused):
    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _WrittenOut():
            return super().forward(*inputs)


def _trace(flat: Flat, example: Any, fixed: bool, unfused: bool, free_size: bool) -> onnx.ModelProto:
    """A model that looks something up by its input's shape can be traced only at a `fixed` batch size."""
    flat = (_Unfused if unfused else _Fused)(flat.model, example)  # a copy: tracing leaves stand-ins in its caches
    inputs = inputs_of(flat.model, example, _FIXED_BATCH if fixed else 2)  # a size of 1 would be taken as fixed
    # Whatever the model caches is now for another size, so it is worked out anew in the trace.
    count = len(outputs_of(flat, *inputs_of(flat.model, example, 3)))
    batch = {} if fixed else {0: torch.export.Dim("batch")}
    sides = dict.fromkeys((2, 3) * free_size, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        flat,
        tuple(inputs),
        input_names=flat.keywords or _names("input", "input", inputs),
        output_names=_names("logits", "output", range(count)),
        dynamic_shapes=(tuple(batch | (sides if each.ndim == 4 else {}) for each in inputs),)
        if batch or sides
        else None,
        opset_version=EXPORTED_OPSET,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    if fixed:
        _free_batch(model.graph)
    _free_widths(model.graph)
    for dim, name in zip(
        model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width") * free_size, strict=False
    ):
        dim.dim_param = name
    strip(model)
    return model


def _names(single: str, stem: str, some: Sized) -> list[str]:
    return [single] if len(some) == 1 else [f"{stem}{index}" for index in range(len(some))]


def _free_batch(graph: onnx.GraphProto) -> None:
    """Take every leading size of _FIXED_BATCH for the batch. The check at other sizes is the proof."""
    for each in (*graph.input, *graph.value_info, *graph.output):
        for dim in each.type.tensor_type.shape.dim[:1]:
            if dim.dim_value == _FIXED_BATCH:
                dim.dim_param = "batch"


def _free_widths(graph: onnx.GraphProto) -> None:
    """Write reshapes without the batch size and the number of channels, and let no squeeze drop a batch of one."""
    shapes, nodes = shapes_in(graph), []

    def constant(node: onnx.NodeProto, values: list[Any]) -> str:
        name = f"{node.output[0]}.sizes"
        nodes.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.int64)))
        )
        return name

    for node in graph.node:
        given, made = (shapes.get(names[0], []) if names else [] for names in (node.input, node.output))
        batched = given[:1] == made[:1] == ["batch"] and all(isinstance(size, int) for size in (*given[1:], *made[1:]))
        if node.op_type == "Reshape" and batched and len(made) == 2:
            node = helper.make_node("Flatten", node.input[:1], node.output)
        elif node.op_type == "Reshape" and batched and len(made) > 2:
            node = helper.make_node("Reshape", [node.input[0], constant(node, [0, -1, *made[2:]])], node.output)
        elif node.op_type == "Squeeze" and batched and len(node.input) == 1:
            axes = [axis for axis, size in enumerate(given) if size == 1]
            inputs = [node.input[0], constant(node, axes)] if axes else node.input
            node = helper.make_node("Squeeze" if axes else "Identity", inputs, node.output)
        nodes.append(node)
    set_nodes(graph, nodes)


def _refilled(traced: onnx.ModelProto, flat: Flat) -> onnx.ModelProto:
    """The graph with this model's tensors, which may be narrower."""
    model: onnx.ModelProto = copy.deepcopy(traced)
    tensors = dict(chain(flat.named_parameters(remove_duplicate=False), flat.named_buffers(remove_duplicate=False)))
    rows = {each.name: each.dims[:2] for each in traced.graph.initializer}
    for stored in (each for each in model.graph.initializer if each.name in tensors):
        stored.CopyFrom(numpy_helper.from_array(tensors[stored.name].detach().contiguous().numpy(), stored.name))
    for node in (node for node in model.graph.node if node.op_type == "Conv" and node.input[1] in tensors):
        if f"{node.input[1].removesuffix('weight')}bias" in tensors.keys() - rows.keys():
            raise ExportError("A layer has been given a bias since the trace.")
        for group in (each for each in node.attribute if each.name == "group" and each.i > 1):
            if rows[node.input[1]][1] == 1:  # depthwise
                group.i = group.i * len(tensors[node.input[1]]) // rows[node.input[1]][0]
    return model


def _finished(traced: onnx.ModelProto) -> onnx.ModelProto:
    from onnxscript.optimizer import optimize  # slow to import

    model: onnx.ModelProto = optimize(onnx.shape_inference.infer_shapes(traced, data_prop=True))
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    _name_transposed(model.graph, traced.graph)
    make_portable(model)
    strip(model)
    model.ir_version = IR_VERSION
    return model


def _name_transposed(graph: onnx.GraphProto, traced: onnx.GraphProto) -> None:
    """A linear layer's weight that is now stored transposed gets its name back."""
    weights, taken = ({each.name for each in one.initializer} for one in (traced, graph))
    olds = {node.input[0]: node.output[0] for node in traced.node if node.op_type == "Transpose"}
    names = {new: old for old, new in olds.items() if old in weights - taken and new in taken}
    for stored in graph.initializer:
        stored.name = names.get(stored.name, stored.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]


def _check(flat: Flat, graph: onnx.ModelProto, example: Any) -> None:
    exported = OnnxModel(graph.SerializeToString())
    for size in (max(3, min(len(inputs_of(flat.model, example)[0]), 32)), 1):
        require_same_outputs(flat, exported, *inputs_of(flat.model, example, size))
