"""A model as an ONNX graph sees it, the file that holds the graph, and the proof that both compute the same."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx
import torch
from google.protobuf.message import Message
from torch import nn

from slimcut.card import Card
from slimcut.deploy.checkpoint import METADATA_KEY
from slimcut.deploy.onnx.portable import IR_VERSION, shorten_names
from slimcut.deploy.ultralytics import onnx_metadata
from slimcut.errors import ExportError, raise_if_out_of_memory
from slimcut.graph.example import arguments, tensors_in
from slimcut.graph.state import copy_with
from slimcut.models.yolo.detector import Detector

_TOLERANCE = 1e-3  # relative to the size of the outputs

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
        return tuple(_exported(self.model, result))


def inputs_of(model: nn.Module, example: Any, size: int | None = None) -> Inputs:
    """The example as the exported graph takes it, repeated or shortened to a batch of `size`."""
    args, kwargs = arguments(model, example)
    tensors = (*args, *kwargs.values())
    if not all(isinstance(each, torch.Tensor) and each.ndim for each in tensors):
        raise ExportError("ONNX export needs an example made of batched tensors only.")
    return [each.detach().cpu()[torch.arange(size or len(each)) % len(each)].contiguous() for each in tensors]


def in_parts(batches: Iterable[Inputs], values: int) -> Iterator[Inputs]:
    """Whose first input holds at most so many values, or one sample."""
    for batch in batches:
        size = max(1, values // batch[0][0].numel())
        yield from zip(*(each.split(size) for each in batch), strict=True)


def as_file(graph: onnx.ModelProto, card: Card, free_size: bool = False) -> bytes:
    """Changes the graph to the file's."""
    strip(graph)
    shorten_names(graph)
    graph.ir_version = IR_VERSION
    theirs = onnx_metadata(card) if card.detector else {}
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(card.preprocessing()), **theirs})
    for each in (*graph.graph.input, *graph.graph.output) if card.detector and not free_size else ():
        each.type.tensor_type.shape.dim[0].Clear()  # Ultralytics takes a batch size with a name to mean free sides too
    content: bytes = graph.SerializeToString()
    return content


def outputs_of(model: nn.Module, *inputs: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return _exported(model, model(*(each.clone() for each in inputs)))


def _exported(model: nn.Module, result: Any) -> list[torch.Tensor]:
    return list(tensors_in(result))[: model.exported_outputs if isinstance(model, Detector) else None]


def require_same_outputs(
    model: nn.Module,
    exported: Callable[..., Inputs],
    *inputs: torch.Tensor,
    maker: str = "ONNX",
    tolerance: float = _TOLERANCE,
) -> None:
    """A model that squeezes loses the axis of a batch of one, and may then fail. The file keeps that axis."""
    single = len(inputs[0]) == 1
    try:
        outputs = outputs_of(model, *inputs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise_if_out_of_memory(error)
        if not single:
            raise
        outputs = [each[:1] for each in outputs_of(model, *(torch.cat([each, each]) for each in inputs))]
    for wanted, actual in zip(outputs, exported(*inputs), strict=True):
        wanted, actual = (wanted.squeeze(), actual.squeeze()) if single else (wanted, actual)
        allowed = max(tolerance, 10 * torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
        wanted, actual = wanted.cpu().double(), actual.cpu().double()
        if wanted.shape != actual.shape or not (wanted - actual).norm() <= allowed * wanted.norm() + 1e-6:
            raise ExportError(f"The {maker} export gives other outputs than the model, on a batch of {len(inputs[0])}.")


def strip(message: Message) -> None:
    """Drop the exporter's notes, which hold local paths, and the shapes that any runtime infers again."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string", "value_info"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                strip(child)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
