"""A model's files, open in their runtime on the CPU and called like a module."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimcut.card import Card
from slimcut.deploy.checkpoint import WHOLE_RANGE
from slimcut.errors import ExportError, SlimcutError, first_line


class Runnable:
    """A subclass opens the files, and sets `_bind` as runners.py describes, and `_about` to their card as JSON."""

    _bind: Callable[[Sequence[Any]], Callable[[], list[Any]]]
    _about: str
    _shapes: Sequence[Sequence[int]] | None = None  # of the outputs, if a call takes one sample

    def __init__(self, runtime: str, path: Path | None) -> None:
        self.runtime, self._name = runtime, path or "the exported model"

    @contextmanager
    def _trying(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ExportError(f"{self.runtime} cannot {verb} {self._name} ({first_line(error)}).") from error

    def _calls(self, inputs: Sequence[torch.Tensor]) -> list[Callable[[], list[Any]]]:
        parts = [inputs] if self._shapes is None else zip(*(each.split(1) for each in inputs), strict=True)
        return [self._bind([each.cpu().contiguous().numpy() for each in part]) for part in parts]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        with self._trying("run"):
            found = [call() for call in self._calls(inputs)]
            if self._shapes is None:
                return list(map(torch.from_numpy, found[0]))
            columns = zip(zip(*found, strict=True), self._shapes, strict=True)
            return [torch.from_numpy(np.concatenate([each.reshape(shape) for each in one])) for one, shape in columns]

    def timed(self, *inputs: torch.Tensor) -> Callable[[], object]:
        """The call to time."""
        self(*inputs)
        calls = self._calls(inputs)
        return lambda: [call() for call in calls]

    @property
    def card(self) -> Card:
        try:
            stored = json.loads(self._about)
            return Card(**{"pixel_ranges": WHOLE_RANGE, **stored} if stored else {})
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise SlimcutError(f"The slimcut metadata of {self._name} is damaged ({first_line(error)}).") from error
