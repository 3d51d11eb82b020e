"""What an unfinished command has done so far, so that the same command can go on from there.

A resumed command runs from its start again, but takes each finished stage, and each answer that depended on a clock,
from here. So it makes the same choices, and reaches the stage that was interrupted within seconds.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from slimcut.deploy.files import write_atomically
from slimcut.errors import SlimcutError, first_line
from slimcut.training.packing import OUTLINE, pack, unpack
from slimcut.workflow.ownership import not_own

_VERSION = 2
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
        self._lock = FileLock(folder / _LOCK, timeout=0)
        self._answers: dict[str, Any] = {}
        self._files: list[str] = []  # the stages' models; any other file here is the user's
        self._settings: Mapping[str, Any] | None = None  # set while the journal is being written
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

    def earlier(self) -> dict[str, Any] | None:
        """The `format_version`, `settings`, `seconds` and `answers` of an unfinished command, if there is one."""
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
            if record["format_version"] not in (1, _VERSION):
                raise ValueError(f"its format version is {record['format_version']}")
            if record["format_version"] == 1:
                stages = (each for each in record["answers"].values() if isinstance(each, dict))
                record["files"] = [each["model"] for each in stages if "model" in each]
            self._files = list(filter(_STAGE.fullmatch, record["files"]))
            return {key: record[key] for key in ("format_version", "settings", "seconds", "answers")}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(path, error) from error

    def _damaged(self, path: Path, error: Exception) -> SlimcutError:
        return SlimcutError(f"Cannot resume from {path} ({first_line(error)}). Move that file to do its work again.")

    def resume(self, earlier: Mapping[str, Any]) -> None:
        self._started -= earlier["seconds"]
        self._answers, self.resumed = earlier["answers"], True

    def begin(self, settings: Mapping[str, Any]) -> None:
        if not self.resumed:
            self._clear()
        self._settings = settings
        self._write()

    def _write(self) -> None:
        if self._settings is not None:
            record = {"format_version": _VERSION, "settings": self._settings, "seconds": self.elapsed}
            record |= {"answers": self._answers, "files": self._files}
            write_atomically(self.folder / _RECORD, json.dumps(record).encode())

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

    def new_file(self) -> Path:
        """For a stage's model. It is noted before it exists, so that no kill can leave it behind."""
        names = (f"stage-{number}.safetensors" for number in count())
        self._files.append(
            next(each for each in names if each not in self._files and not (self.folder / each).exists())
        )
        self._write()
        return self.folder / self._files[-1]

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
        partial = (path.name for path in self.folder.glob(".*") if _PARTIAL.fullmatch(path.name))
        for name in (_RECORD, _CHECKPOINT, *self._files, *partial):  # the record goes first
            (self.folder / name).unlink(missing_ok=True)
        self._files = []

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
