"""What the user asked for, parsed once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slimcut.loading import ModelOptions


@dataclass(frozen=True)
class DataOptions:
    path: str
    task: str | None = None  # a built-in one's name, or file.py:factory
    ignore: tuple[int, ...] | None = None
    columns: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Config:
    """Of a command that has a run folder."""

    command: str
    model: ModelOptions
    data: DataOptions
    out: Path
    recipe: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)  # in the shape of a recipe file
    seed: int = 0
    overwrite: bool = False
    teacher: Path | None = None
    device: str | None = None
    dry_run: bool = False
    arguments: tuple[str, ...] = ()  # of a command line that repeats it
    started: float | None = None  # time.monotonic() when the command began, so that start-up counts too
