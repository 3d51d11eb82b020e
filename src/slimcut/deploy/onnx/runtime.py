"""Run ONNX files in ONNX Runtime."""

import json
from pathlib import Path

import onnxruntime
import torch

from slimcut.card import Card
from slimcut.deploy.checkpoint import METADATA_KEY, WHOLE_RANGE
from slimcut.errors import ExportError, SlimcutError, first_line

onnxruntime.disable_telemetry_events()  # for a program that loaded it before slimcut, and for Windows


class OnnxModel:
    """An ONNX file on the CPU, called like a module. It takes as many threads as PyTorch unless told otherwise."""

    def __init__(self, source: Path | bytes, threads: int | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.log_severity_level = 4
        # A session that keeps spinning after a call would take the cores from the one timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._name = source if isinstance(source, Path) else "the exported model"
        try:
            self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot load {self._name} ({first_line(error)}).") from error
        self._inputs = [each.name for each in self._session.get_inputs()]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        arrays = [tensor.cpu().contiguous().numpy() for tensor in inputs]
        try:
            outputs = self._session.run(None, dict(zip(self._inputs, arrays, strict=True)))
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot run {self._name} ({first_line(error)}).") from error
        return [torch.from_numpy(output) for output in outputs]

    @property
    def card(self) -> Card:
        try:
            stored = json.loads(self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))
            return Card(**{"pixel_ranges": WHOLE_RANGE, **stored} if stored else {})
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise SlimcutError(f"The slimcut metadata of {self._name} is damaged ({first_line(error)}).") from error
