"""Read an Ultralytics checkpoint, a pickled model, as inert data. Nothing that it names is imported or called."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory

_MOST_BYTES = 4_000_000_000  # unpacked; the largest YOLO with its optimiser takes under 1 GB
# What its trainers leave in a file. Which of these may become a layer is decided later.
_PACKAGES = ("ultralytics.", "torch.nn.modules.", "pathlib.")
_OTHERS = {
    *("builtins.getattr", "dill._dill._load_type", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
}


class Inert:
    """Stands in for a class or a function, and only notes what it was given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_pickle(path: Path) -> dict[str, Any] | None:
    """None if it is a sound file of PyTorch's that holds no model."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MOST_BYTES:
                raise SlimcutError(f"{path} unpacks to over {_MOST_BYTES:,} bytes, which is more than any YOLO.")
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
        names = get_unsafe_globals_in_checkpoint(path)
        _require_known(names, path)
        if not any(name.startswith("ultralytics.nn.") for name in names):
            return None
        stand_ins: list[Any] = [(type(name, (Inert,), {"name": name}), name) for name in names]
        with safe_globals(stand_ins):
            content = torch.load(path, "cpu", weights_only=True)
    except SlimcutError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        cause = "it holds more than plain data" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise SlimcutError(f"{path} is truncated or damaged, or is no Ultralytics checkpoint ({cause}).") from error
    return content if isinstance(content, dict) else {"model": content}


def _require_known(names: list[str], path: Path) -> None:
    if "models.yolo.DetectionModel" in names or "models.yolo.Model" in names:
        raise SlimcutError(
            f"{path} is from the yolov5 repository or a fork of it, which Ultralytics itself cannot open. "
            f"slimcut takes models of the ultralytics package, such as YOLOv5u."
        )
    if unknown := sorted(name for name in names if not name.startswith(_PACKAGES) and name not in _OTHERS):
        raise SlimcutError(
            f"{path} names {', '.join(unknown[:3])}, which no Ultralytics detector needs, and slimcut never runs code "
            f"that a file names. For a class of your own, give file.py:factory as MODEL, with --weights FILE."
        )
