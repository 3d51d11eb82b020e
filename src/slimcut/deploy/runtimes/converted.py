"""The files of a runtime other than ONNX Runtime. Beside them, a JSON file holds the card and says which are ours."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from slimcut.card import Card
from slimcut.deploy.onnx.file import outputs_of
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.runtimes.runners import OPENERS
from slimcut.deploy.runtimes.source import Source
from slimcut.deploy.runtimes.table import RUNTIMES, Runtime
from slimcut.errors import ExportError, SlimcutError, raise_if_out_of_memory
from slimcut.progress import progress_bar

Files = Mapping[str, bytes]
"""Contents by suffix."""


class _About(Struct, frozen=True):
    slimcut: dict[str, Any]  # the card
    precision: str
    outputs: list[list[int]]  # their shapes for one sample
    sha256: dict[str, str]


def converted(runtime: Runtime, source: Source, card: Card) -> Files:
    """The JSON file comes first, so that the others are known as ours from the moment that they are written."""
    assert runtime.convert
    try:
        with progress_bar(f"converting for {runtime.title}"):
            files = runtime.convert(source)
    except SlimcutError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        said = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise ExportError(
            f"The model cannot be converted for {runtime.title} ({said}). Choose another --runtime."
        ) from error
    doubled = outputs_of(source.flat, *(each.expand(2, *each.shape[1:]) for each in source.inputs))
    about = _About(card.preprocessing(), source.precision, [[1, *each.shape[1:]] for each in doubled], _digests(files))
    return {runtime.about: msgspec.json.encode(about), **files}


def _digests(files: Files) -> dict[str, str]:
    return {suffix: hashlib.sha256(content).hexdigest() for suffix, content in files.items()}


class ConvertedModel(Runnable):
    def __init__(self, runtime: Runtime, files: Files, threads: int, path: Path | None = None) -> None:
        super().__init__(runtime.title, path)
        with self._trying("load"):
            about = msgspec.json.decode(files[runtime.about], type=_About)
            if _digests({suffix: files[suffix] for suffix in runtime.suffixes}) != about.sha256:
                raise ValueError(f"it is not the model that its {runtime.about} file describes")
            self._bind = OPENERS[runtime.name](files, threads, about.precision)
        self._about, self._shapes = json.dumps(about.slimcut), about.outputs


def opened(runtime: Runtime, files: Files, threads: int) -> Runnable:
    return ConvertedModel(runtime, files, threads) if runtime.convert else OnnxModel(files[".onnx"], threads)


def paths_of(path: Path, runtime: Runtime) -> dict[str, Path]:
    """All of a model's files, from the one that users name."""
    stem = path.name[: -len(runtime.suffixes[0])]
    return {suffix: path.with_name(stem + suffix) for suffix in runtime.written} | {runtime.suffixes[0]: path}


def open_file(path: Path, runtime: Runtime, threads: int) -> Runnable:
    for missing in (each for each in paths_of(path, runtime).values() if not each.is_file()):
        raise SlimcutError(f"The model file {missing} does not exist.")
    if not runtime.convert:
        return OnnxModel(path, threads)
    runtime.require(writing=False)
    return ConvertedModel(
        runtime, {suffix: each.read_bytes() for suffix, each in paths_of(path, runtime).items()}, threads, path
    )


def is_described(path: Path) -> bool:
    """Whether a JSON file beside it says that slimcut wrote this very content."""
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return any(
        msgspec.json.decode(about.read_bytes(), type=_About).sha256.get(suffix) == digest
        for runtime in RUNTIMES.values()
        for suffix in runtime.suffixes
        if path.name.lower().endswith(suffix)
        and (about := path.with_name(path.name[: -len(suffix)] + runtime.about)).is_file()
    )
