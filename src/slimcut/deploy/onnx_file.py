"""Write a model as one self-contained ONNX file, and run such files in ONNX Runtime."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from google.protobuf.message import Message
from torch import nn

from slimcut.card import Card, card_of
from slimcut.deploy.checkpoint import METADATA_KEY
from slimcut.errors import ExportError, SlimcutError, first_line
from slimcut.graph.example import arguments, tensors_in
from slimcut.graph.state import copy_with

_TOLERANCE = 1e-3  # relative to the size of the outputs
_OPSET = 18  # the exporter's oldest, for the widest choice of runtimes


class OnnxModel:
    """An ONNX file in ONNX Runtime on the CPU, called like a module."""

    def __init__(self, source: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        # A session that keeps spinning after a call would take the cores from the one timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:
            name = source if isinstance(source, Path) else "the exported model"
            raise ExportError(f"ONNX Runtime cannot load {name} ({first_line(error)}).") from error
        self._inputs = [each.name for each in self._session.get_inputs()]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        feed = {name: tensor.contiguous().numpy() for name, tensor in zip(self._inputs, inputs, strict=True)}
        try:
            return [torch.from_numpy(output) for output in self._session.run(None, feed)]
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot run the model ({first_line(error)}).") from error

    @property
    def card(self) -> Card:
        try:
            return Card(**json.loads(self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}")))
        except (TypeError, ValueError) as error:
            raise SlimcutError(f"The ONNX file's slimcut metadata is damaged ({first_line(error)}).") from error


def to_onnx(model: nn.Module, example: Any) -> bytes:
    """Export with a free batch size, and prove in ONNX Runtime that the result matches the model."""
    args, kwargs = arguments(model, example)
    if not all(isinstance(each, torch.Tensor) and each.ndim for each in (*args, *kwargs.values())):
        raise ExportError("ONNX export needs an example made of batched tensors only.")
    model = copy_with(model, {}).cpu().eval()
    names = list(kwargs) or (["input"] if len(args) == 1 else [f"input{index}" for index in range(len(args))])
    samples = [each.detach().cpu() for each in (*args, *kwargs.values())]

    def inputs(size: int) -> list[torch.Tensor]:
        return [sample[torch.arange(size) % len(sample)].contiguous() for sample in samples]

    wrapper = _Flat(model, list(kwargs)).eval()
    try:
        with _quiet():
            batch = torch.export.Dim("batch")
            count = len(wrapper(*inputs(2)))
            program = torch.onnx.export(
                wrapper,
                tuple(inputs(2)),  # a size of 1 would be taken as fixed
                input_names=names,
                output_names=["logits"] if count == 1 else [f"output{index}" for index in range(count)],
                dynamic_shapes=(tuple({0: batch} for _ in samples),),
                opset_version=_OPSET,
                verbose=False,
            )
            assert program is not None
            proto = program.model_proto
    except Exception as error:
        raise ExportError(f"The model cannot be exported to ONNX ({first_line(error.__cause__ or error)}).") from error
    _strip(proto)
    onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps(card_of(model).preprocessing())})
    content: bytes = proto.SerializeToString()
    exported = OnnxModel(content)
    for size in (1, max(3, min(len(samples[0]), 32))):
        require_same_outputs(wrapper, exported, *inputs(size))
    return content


class _Flat(nn.Module):
    """The model with positional tensors in and a flat tuple of tensors out."""

    def __init__(self, model: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.model, self._keywords = model, keywords

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self._keywords, inputs, strict=True))) if self._keywords else self.model(*inputs)
        return tuple(tensors_in(result))


def require_same_outputs(model: nn.Module, exported: OnnxModel, *inputs: torch.Tensor) -> None:
    with torch.no_grad():
        expected = list(tensors_in(model(*(each.clone() for each in inputs))))
    for wanted, actual in zip(expected, exported(*inputs), strict=True):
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
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
