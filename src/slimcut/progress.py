"""Messages and progress, both on stderr: bars on a terminal, and elsewhere a line after each silence."""

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from slimcut.units import format_duration

SILENCE = 4.0  # seconds before a step says where it is
_LONGEST_SILENCE, _TICK = 30.0, 0.5
# What a terminal would obey: control characters but tab and line feed, and overrides of the writing direction.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_Item = TypeVar("_Item")

log = logging.getLogger("slimcut")
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Names come from users' files, so their escape codes are shown and not obeyed."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass
class _Step:
    label: str
    expected: float | None
    start: float = field(default_factory=monotonic)
    share: float = 0

    def status(self) -> tuple[float | None, str]:
        spent = monotonic() - self.start
        share = self.share or (spent / self.expected if self.expected and spent < self.expected else 0)
        if not share:
            return None, f"{format_duration(spent)} so far"
        return share, f"{share:.0%}, about {format_duration(max(1, spent * (1 - share) / share))} left"


class _Display:
    """Shows progress from a thread of its own, since a step may be one long call."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self._spoke = monotonic()

    def say(self, text: str, style: str | None = None) -> None:
        self._spoke = monotonic()
        console.print(printable(text), style=style)

    def _status(self) -> tuple[_Step, str, float | None, str] | None:
        """The outermost step that knows how far it is, named together with the innermost."""
        steps = [(step, *step.status()) for step in self.steps[:]]
        if not steps:
            return None
        (step, share, text), inner = next((each for each in steps if each[1]), steps[-1]), steps[-1][0]
        return step, step.label + f" ({inner.label})" * (inner is not step), share, text

    def lines(self, stop: threading.Event) -> None:
        while not stop.wait(min(_TICK, SILENCE)):
            if status := self._status():
                step, label, _, text = status
                if monotonic() - self._spoke >= max(SILENCE, min(_LONGEST_SILENCE, (monotonic() - step.start) / 30)):
                    self.say(f"{label}: {text}")

    def bars(self, stop: threading.Event) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[text]}")
        if stop.wait(_TICK):
            return
        bar = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with bar:
            task = bar.add_task("", total=1, text="")
            while not stop.is_set():
                if status := self._status():
                    bar.update(task, description=status[1], completed=status[2] or 0, text=status[3])
                stop.wait(_TICK)


_display = _Display()
say = _display.say


@contextmanager
def progress_bar(label: str, expected: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. A step that cannot tell may give the seconds that it expects."""
    step, stop, thread = _Step(label, expected), threading.Event(), None
    shown = log.level <= logging.WARNING if console.is_terminal else log.level == logging.INFO
    if shown and not _display.steps:
        show = _display.bars if console.is_terminal else _display.lines
        (thread := threading.Thread(target=show, args=[stop], daemon=True)).start()
    _display.steps.append(step)
    try:
        yield lambda share: setattr(step, "share", min(share, 1))
    finally:
        _display.steps[:] = [each for each in _display.steps if each is not step]
        stop.set()
        if thread:
            thread.join()


def tracked(items: Collection[_Item], label: str) -> Iterator[_Item]:
    with progress_bar(label) as advance:
        for done, item in enumerate(items):
            advance(done / len(items))
            yield item
