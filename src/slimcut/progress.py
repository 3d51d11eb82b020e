"""Messages and progress bars, both on stderr."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_Item = TypeVar("_Item")

log = logging.getLogger("slimcut")
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Show a bar with the time left, on a terminal. Yields a function that takes the share done."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    hidden = not console.is_terminal or log.level > logging.WARNING
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task(label, total=1)
        yield lambda share: bar.update(task, completed=share)


def tracked(items: Collection[_Item], label: str) -> Iterator[_Item]:
    with progress_bar(label) as advance:
        for done, item in enumerate(items):
            advance(done / len(items))
            yield item
