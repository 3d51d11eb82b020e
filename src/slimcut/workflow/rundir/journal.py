"""What an unfinished command has done so far, so that the same command can go on from there.

A resumed command runs from its start again, but takes each finished stage, and each choice that depended on a clock,
from here. So it makes the same plan, and reaches the stage that was interrupted within seconds.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from slimcut.deploy.files import write_atomically
from slimcut.errors import SlimcutError, first_line
from slimcut.result import read_accuracies
from slimcut.training.packing import OUTLINE, pack, unpack
from slimcut.workflow.rundir.migration import key_of, migrated
from slimcut.workflow.rundir.ownership import not_own
from slimcut.workflow.rundir.records import VERSION, Made, Record

_RECORD, _CHECKPOINT, _LOCK = "run.json", "training.safetensors", "run.lock"
_STAGE = re.compile(r"stage-\d+\.safetensors")
_PARTIAL = re.compile(rf"\.({_RECORD}|{_CHECKPOINT}|{_STAGE.pattern})\.\d+\.partial")
_Answer = TypeVar("_Answer")


def _is_checkpoint(path: Path) -> bool:
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return OUTLINE in file.keys()  # noqa: SIM118 (not a dict)
    return False


class Journal:
    def __init__(self, folder: Path, started: float) -> None:
        """Reads and writes nothing yet."""
        self.folder, self._started = folder, started
        self.loading = self.elapsed  # the seconds that the libraries took
        self._lock = FileLock(folder / _LOCK, timeout=0)
        self.record, self._writing = Record(), False
        self.resumed = False

    @property
    def elapsed(self) -> float:
        """Seconds, over all attempts."""
        return time.monotonic() - self._started

    def claim(self) -> None:
        if (lock := self.folder / _LOCK).is_file() and not self._lock.is_locked and lock.stat().st_size:
            raise not_own(lock)
        try:
            self._lock.acquire()
        except Timeout:
            raise SlimcutError(f"Another slimcut command is working in {self.folder}. Wait, or stop it.") from None

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Keep other commands out of the folder, for work that has nothing to resume."""
        self.claim()
        try:
            yield
        finally:
            self._leave(tidy=not (self.folder / _RECORD).exists())

    def earlier(self, settings: dict[str, Any]) -> Record | None:
        """That of an unfinished command, which one with these settings may resume."""
        path, checkpoint = self.folder / _RECORD, self.folder / _CHECKPOINT
        if not path.is_file():
            if checkpoint.exists() and not _is_checkpoint(checkpoint):
                raise not_own(checkpoint)
            return None
        self.claim()
        try:
            record = json.loads(path.read_bytes())
            if "format_version" not in record:
                raise not_own(path)
            if (version := record["format_version"]) not in range(1, VERSION + 1):
                raise ValueError(f"its format version is {version}")
            earlier = msgspec.convert(record if version == VERSION else migrated(record, settings), Record)
            self.record.files = earlier.files = list(filter(_STAGE.fullmatch, earlier.files))
            if not {file for file, _ in earlier.finished.values()} <= set(earlier.files):
                raise ValueError("it names a file that is not its own")
            return earlier
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(path, error) from error

    def _damaged(self, path: Path, error: Exception) -> SlimcutError:
        return SlimcutError(f"Cannot resume from {path} ({first_line(error)}). Move that file to do its work again.")

    def resume(self, earlier: Record) -> None:
        self._started -= earlier.seconds
        self.record, self.resumed = earlier, True

    def begin(self, settings: dict[str, Any]) -> None:
        if not self.resumed:
            self._clear()
        self.record.settings, self._writing = settings, True
        self._write()

    def _write(self) -> None:
        if self._writing:
            self.record.seconds = self.elapsed
            write_atomically(self.folder / _RECORD, json.dumps(msgspec.to_builtins(self.record)).encode())

    def once(self, table: dict[str, _Answer], key: str, answer: Callable[[], _Answer]) -> _Answer:
        """What the first attempt entered in this table of the record."""
        if key not in table:
            table[key] = answer()
            self._write()
        return table[key]

    def finished(self, key: str) -> tuple[Path, Made] | None:
        found = self.record.finished.get(key)
        return (self.folder / found[0], found[1]) if found else None

    def finish(self, key: str, model: bytes, made: Made) -> None:
        """The model's file is noted before it exists, so that no kill can leave it behind."""
        names, files = (f"stage-{number}.safetensors" for number in count()), self.record.files
        files.append(next(each for each in names if each not in files and not (self.folder / each).exists()))
        self._write()
        write_atomically(self.folder / files[-1], model)
        self.once(self.record.finished, key, lambda: (files[-1], made))

    def keep(self, stage: str, state: Mapping[str, Any]) -> None:
        write_atomically(self.folder / _CHECKPOINT, pack({"stage": stage, "state": state}))
        self._write()

    def kept(self, stage: str) -> Mapping[str, Any] | None:
        """The last checkpoint, if it is this stage's."""
        path = self.folder / _CHECKPOINT
        if not path.is_file():
            return None
        try:
            checkpoint = unpack(path.read_bytes())
            if "moves" not in checkpoint["state"]:  # distilling in int8 has no epochs
                read_accuracies({"epochs": checkpoint["state"]["at"]["history"]})
            return checkpoint["state"] if key_of(checkpoint["stage"]) == stage else None
        except (SafetensorError, ValueError, LookupError, TypeError) as error:
            raise self._damaged(path, error) from error

    def _clear(self) -> None:
        partial = (path.name for path in self.folder.glob(".*") if _PARTIAL.fullmatch(path.name))
        for name in (_RECORD, _CHECKPOINT, *self.record.files, *partial):  # the record goes first
            (self.folder / name).unlink(missing_ok=True)
        self.record.files = []

    def close(self, finished: bool) -> None:
        """An unfinished command's time is noted, if the disk allows."""
        if finished:
            self._clear()
        else:
            with suppress(SlimcutError):
                self._write()
        self._leave(tidy=self._lock.is_locked and not (self.folder / _RECORD).exists())

    def _leave(self, tidy: bool) -> None:
        self._lock.release(force=True)
        if tidy:
            (self.folder / _LOCK).unlink(missing_ok=True)
            with suppress(OSError):  # the user has put something there
                self.folder.rmdir()
