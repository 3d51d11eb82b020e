"""Read CIFAR-10 and CIFAR-100 as their authors publish them, in the Python or the binary version."""

import codecs
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimcut.data.dataset import Dataset
from slimcut.data.images import Images
from slimcut.errors import SlimcutError, first_line

_VALUES = 3 * 32 * 32
_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))


@dataclass(frozen=True)
class _Layout:
    train: tuple[str, ...]
    test: str
    names: str
    prefix: str = ""  # of the pickles' keys
    label_bytes: int = 0  # ahead of each image in the binary version; the last is the label


_LAYOUTS = (
    _Layout(_BATCHES, "test_batch", "batches.meta"),
    _Layout(("train",), "test", "meta", prefix="fine_"),
    _Layout(tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt", label_bytes=1),
    _Layout(("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2),
)


class _Inert:
    """Stands in for NumPy's classes, and only keeps the bytes that it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.state: Any = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlainUnpickler(pickle.Unpickler):
    """Builds containers, numbers and bytes. It imports nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which no CIFAR file does")


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {_text(key): value for key, value in _PlainUnpickler(file, encoding="bytes").load().items()}


def _rows(path: Path, layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    if layout.label_bytes:
        rows = np.fromfile(path, np.uint8).reshape(-1, layout.label_bytes + _VALUES)
        return rows[:, layout.label_bytes :], rows[:, layout.label_bytes - 1]
    batch = _unpickled(path)
    labels = np.array(batch[f"{layout.prefix}labels"], np.int64)
    pixels = max((each for each in batch["data"].state if isinstance(each, bytes | bytearray)), key=len)
    return np.frombuffer(pixels, np.uint8).reshape(len(labels), _VALUES), labels


def read_cifar(root: Path) -> Dataset | None:
    """From the unpacked folder or the one above it. None if it is neither."""
    found = [
        (folder, layout)
        for folder in (root, *sorted(root.glob("cifar-10*")))
        for layout in _LAYOUTS
        if (folder / layout.test).is_file() and (folder / layout.names).is_file()
    ]
    if len(found) > 1:
        raise SlimcutError(f"{root} holds both {found[0][0].name} and {found[1][0].name}. Give one of them.")
    if not found:
        return None
    [(folder, layout)] = found
    path, splits = folder / layout.names, []
    try:
        names = path.read_text().split() if layout.label_bytes else _unpickled(path)[f"{layout.prefix}label_names"]
        for files in (layout.train, (layout.test,)):
            parts = []
            for path in (folder / name for name in files):
                parts.append(_rows(path, layout))
                if not 0 <= parts[-1][1].min() <= parts[-1][1].max() < len(names):
                    raise ValueError("a label has no class name")
            pixels, labels = (np.concatenate(each) for each in zip(*parts, strict=True))
            pictures = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            splits.append(Images(list(pictures), torch.from_numpy(labels).long()))
        return Dataset(tuple(map(_text, names)), splits[0], None, splits[1])
    except (pickle.UnpicklingError, EOFError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SlimcutError(f"Cannot read the CIFAR file {path} ({first_line(error)}). Download it again.") from error
