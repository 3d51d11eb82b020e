"""Export a model as one self-contained ONNX graph, and prove that it computes the same."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import torch
from google.protobuf.message import Message
from torch import nn

from slimcut.card import Card
from slimcut.deploy.checkpoint import METADATA_KEY
from slimcut.deploy.runtime import OnnxModel
from slimcut.errors import ExportError, first_line
from slimcut.graph.example import arguments, tensors_in
from slimcut.graph.state import copy_with

_TOLERANCE = 1e-3  # relative to the size of the outputs
_OPSET = 18  # the exporter's oldest, for the widest choice of runtimes

Inputs = Sequence[torch.Tensor]


class Flat(nn.Module):
    """A copy of a model on the CPU, with positional tensors in and a flat tuple of tensors out."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.keywords = list(arguments(model, example)[1])
        self.model = copy_with(model, {}).cpu()
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.keywords, inputs, strict=True))) if self.keywords else self.model(*inputs)
        return tuple(tensors_in(result))


def inputs_of(model: nn.Module, example: Any, size: int | None = None) -> Inputs:
    """The example as the exported graph takes it, repeated or shortened to a batch of `size`."""
    args, kwargs = arguments(model, example)
    tensors = (*args, *kwargs.values())
    if not all(isinstance(each, torch.Tensor) and each.ndim for each in tensors):
        raise ExportError("ONNX export needs an example made of batched tensors only.")
    return [each.detach().cpu()[torch.arange(size or len(each)) % len(each)].contiguous() for each in tensors]


def to_graph(flat: Flat, example: Any) -> onnx.ModelProto:
    """With a free batch size. A weight is named "model." and then as in the state dict."""
    inputs = inputs_of(flat.model, example, 2)  # a size of 1 would be taken as fixed
    names = flat.keywords or (["input"] if len(inputs) == 1 else [f"input{index}" for index in range(len(inputs))])
    try:
        with quiet():
            batch = torch.export.Dim("batch")
            count = len(flat(*(each.clone() for each in inputs)))
            program = torch.onnx.export(
                flat,
                tuple(inputs),
                input_names=names,
                output_names=["logits"] if count == 1 else [f"output{index}" for index in range(count)],
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                opset_version=_OPSET,
                verbose=False,
            )
            assert program is not None
            graph = program.model_proto
    except Exception as error:
        raise ExportError(f"The model cannot be exported to ONNX ({first_line(error.__cause__ or error)}).") from error
    _strip(graph)
    exported = OnnxModel(graph.SerializeToString())
    for size in (1, max(3, min(len(inputs_of(flat.model, example)[0]), 32))):
        require_same_outputs(flat, exported, *inputs_of(flat.model, example, size))
    return graph


def as_file(graph: onnx.ModelProto, card: Card) -> bytes:
    _strip(graph)
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(card.preprocessing())})
    content: bytes = graph.SerializeToString()
    return content


def outputs_of(model: nn.Module, *inputs: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return list(tensors_in(model(*(each.clone() for each in inputs))))


def require_same_outputs(model: nn.Module, exported: OnnxModel, *inputs: torch.Tensor) -> None:
    for wanted, actual in zip(outputs_of(model, *inputs), exported(*inputs), strict=True):
        tolerance = max(_TOLERANCE, 10 * torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
        wanted, actual = wanted.double(), actual.double()
        if wanted.shape != actual.shape or not (wanted - actual).norm() <= tolerance * wanted.norm() + 1e-6:
            raise ExportError(f"The ONNX export gives other outputs than the model, on a batch of {len(inputs[0])}.")


def _strip(message: Message) -> None:
    """Drop the exporter's notes, which hold local paths, and the shapes that any runtime infers again."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string", "value_info"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                _strip(child)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
