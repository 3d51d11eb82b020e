"""Run ONNX files in ONNX Runtime."""

from pathlib import Path

import onnxruntime
import torch

from slimcut.deploy.checkpoint import METADATA_KEY
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.runtimes.runners import bound_session, onnx_session

onnxruntime.disable_telemetry_events()  # for a program that loaded it before slimcut, and for Windows


class OnnxModel(Runnable):
    """It takes as many threads as PyTorch unless told otherwise."""

    def __init__(self, source: Path | bytes, threads: int | None = None) -> None:
        super().__init__("ONNX Runtime", source if isinstance(source, Path) else None)
        with self._trying("load"):
            session = onnx_session(source, threads or torch.get_num_threads())
        self._bind = bound_session(session)
        self._about = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}")
