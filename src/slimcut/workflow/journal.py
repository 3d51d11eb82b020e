"""What an unfinished command has done so far, so that the same command can go on from there.

A resumed command runs from its start again, but takes each finished stage, and each answer that depended on a clock,
from here. So it makes the same choices, and reaches the stage that was interrupted within seconds.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from slimcut.deploy.files import write_atomically
from slimcut.errors import SlimcutError, first_line
from slimcut.training.packing import pack, unpack

_VERSION = 1
_RECORD, _CHECKPOINT, _LOCK = "run.json", "training.safetensors", "run.lock"
_OWN_FILES = (_RECORD, _CHECKPOINT, "stage-*.safetensors", ".*.partial")  # the record goes first
_Answer = TypeVar("_Answer")


class Journal:
    def __init__(self, folder: Path, started: float) -> None:
        """Reads and writes nothing yet."""
        self.folder, self._started = folder, started
        self._lock = FileLock(folder / _LOCK, timeout=0)
        self._answers: dict[str, Any] = {}
        self._settings: Mapping[str, Any] | None = None  # set while the journal is being written
        self.resumed = False

    @property
    def elapsed(self) -> float:
        """Seconds, over all attempts."""
        return time.monotonic() - self._started

    def claim(self) -> None:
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

    def earlier(self) -> dict[str, Any] | None:
        """The `settings`, `seconds` and `answers` of an unfinished command, if there is one."""
        path = self.folder / _RECORD
        if not path.is_file():
            return None
        self.claim()
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] != _VERSION:
                raise ValueError(f"its format version is {record['format_version']}")
            return {key: record[key] for key in ("settings", "seconds", "answers")}
        except (ValueError, LookupError, TypeError) as error:
            raise self._damaged(path, error) from error

    def _damaged(self, path: Path, error: Exception) -> SlimcutError:
        return SlimcutError(f"Cannot resume from {path} ({first_line(error)}). Delete that file to do its work again.")

    def resume(self, earlier: Mapping[str, Any]) -> None:
        self._started -= earlier["seconds"]
        self._answers, self._settings, self.resumed = earlier["answers"], earlier["settings"], True

    def begin(self, settings: Mapping[str, Any]) -> None:
        if not self.resumed:
            self._clear()
        self._settings = settings
        self._write()

    def _write(self) -> None:
        if self._settings is not None:
            record = {"format_version": _VERSION, "settings": self._settings, "seconds": self.elapsed}
            write_atomically(self.folder / _RECORD, json.dumps({**record, "answers": self._answers}).encode())

    def remember(self, question: str, answer: Callable[[], _Answer]) -> _Answer:
        """The answer that the first attempt got. It must be made of JSON values, and a tuple comes back as a list."""
        if question not in self._answers:
            self._answers[question] = answer()
            self._write()
        known: _Answer = self._answers[question]
        return known

    def recall(self, question: str) -> Any:
        """None if it has no answer yet."""
        return self._answers.get(question)

    def stage_file(self) -> Path:
        """A name that no remembered answer can hold yet."""
        return self.folder / f"stage-{len(self._answers)}.safetensors"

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
            return checkpoint["state"] if checkpoint["stage"] == stage else None
        except (SafetensorError, ValueError, LookupError, TypeError) as error:
            raise self._damaged(path, error) from error

    def _clear(self) -> None:
        for pattern in _OWN_FILES:
            for path in self.folder.glob(pattern):
                path.unlink()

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
