"""Where a command writes, and the guards that keep it from overwriting earlier work or anyone else's."""

import glob
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from slimcut.deploy.files import write_atomically
from slimcut.deploy.runtimes.table import RUNTIMES, runtime_of
from slimcut.errors import SlimcutError
from slimcut.report.files import REPORT_FILES
from slimcut.workflow.rundir.ownership import is_own, not_own

_OWN_FILES = (
    *(
        "config.json",
        "result.json",
        "split.json",
        "examples.json",
        "model.safetensors",
        "model.unpruned.safetensors",
        "model.onnx",
        *REPORT_FILES,
    ),
    *("stages/sparse.safetensors", "stages/slimmed.safetensors"),
    *("stages/round*-cut.safetensors", "stages/round*-tuned.safetensors", "stages/round*-plan.json"),
    *("levels/remove-*.safetensors", "levels/remove-*.onnx"),
)
_SUFFIXES = (".pt", *(suffix for each in RUNTIMES.values() if each.convert for suffix in each.written))
# Those of a detector or another runtime, which are names that a user may well have too.
_OPTIONAL_FILES = (
    *(stem + each for stem in ("model", "levels/remove-*") for each in _SUFFIXES),
    "data.yaml",
    "dataset",
)


def unpruned_beside(model: Path) -> Path:
    """Where a cut that has not been fine-tuned keeps the model that it came from, for `finetune` to distil from."""
    return model.with_suffix(".unpruned.safetensors")


def require_folder(out: Path) -> None:
    """Or a place where one can be made."""
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise SlimcutError(f"--out must be a folder, but {nearest} is a file.")


def require_replaceable(paths: Iterable[Path], overwrite: bool, why: str = "") -> None:
    existing = [path for path in paths if path.exists() or path.is_symlink()]
    for path in (path for path in existing if not is_own(path)):
        raise not_own(path)
    if existing and not overwrite:
        raise SlimcutError(
            f"{existing[0]} exists already{why}. Choose another --out, or pass --overwrite to replace it."
        )


class RunFolder:
    """`out` is a folder. For a single stage it may be the model file itself, and then no records are written."""

    def __init__(self, out: Path, suffixes: tuple[str, ...], inputs: Iterable[Path | str | None] = ()) -> None:
        self._typed, out = out, out.expanduser()
        self.single = out.suffix.lower() in (".safetensors", ".onnx") or bool(runtime_of(out.name))
        if self.single and suffixes != (out.suffix.lower(),):
            raise SlimcutError(
                f"This command writes {' and '.join(suffixes) or 'several'} files, so --out cannot be {out}."
            )
        self.root = out.parent if self.single else out
        self.models = {suffix: out if self.single else out / f"model{suffix}" for suffix in suffixes}
        self.journal = out.with_name(f"{out.name}.resume") if self.single else out / "resume"
        self._waiting = self.journal / "replacement.partial"  # where files wait until they can replace a run's
        self._replaces = False
        self._keeps_records = not self.single and suffixes != (".onnx",)
        require_folder(self.root)
        self._read = {Path(each).expanduser().resolve() for each in inputs if each}
        self.promised: list[Path] = []
        self.promise(())

    def promise(self, patterns: Iterable[str], read: Iterable[Path] = ()) -> None:
        """Also these files will be written, if the folder keeps records, and also those are read."""
        for pattern in patterns if self._keeps_records else ():
            self.promised += self.root.glob(pattern) if "*" in pattern else [self.root / pattern]
        self._read.update(read)
        for path in self._stale():
            if path.resolve() in self._read:
                raise SlimcutError(
                    f"Writing to {self._typed} would replace {path}, which is an input. Choose another --out."
                )

    def _stale(self) -> list[Path]:
        """The files that are in the way now."""
        planned = list(self.models.values())
        if self._keeps_records:
            planned += [path for pattern in _OWN_FILES for path in self.root.glob(pattern)]
            planned += [path for pattern in _OPTIONAL_FILES for path in self.root.glob(pattern) if is_own(path)]
            planned += self.promised
        elif ".safetensors" in self.models:
            planned.append(unpruned_beside(self.models[".safetensors"]))
        return [path for path in dict.fromkeys(planned) if path.exists() or path.is_symlink()]

    def require_replaceable(self, overwrite: bool, why: str = "") -> None:
        require_replaceable(self._stale(), overwrite, why)

    def earlier_settings(self) -> dict[str, Any]:
        """Those of the run that is here, as far as they can be read."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads((self.root / "config.json").read_bytes())["settings"]) if self._keeps_records else {}
        return {}

    def begin(self, resumed: bool) -> None:
        """If an earlier run is here, it stays whole until this one has finished."""
        if not resumed:
            shutil.rmtree(self._waiting, ignore_errors=True)
        self._replaces = self._waiting.is_dir() if resumed else bool(self._stale())
        if self._replaces:
            self._waiting.mkdir(parents=True, exist_ok=True)

    def place(self, path: Path) -> Path:
        """Where to write a file of this folder now."""
        return self._waiting / path.relative_to(self.root) if self._replaces else path

    def publish(self) -> None:
        if not self._replaces:
            return
        whole = self._waiting / "dataset"  # a folder that is replaced as one
        files = (path for path in self._waiting.rglob("*") if path.is_file() and whole not in path.parents)
        written = [*(path for path in files if path.suffix != ".partial"), *[whole] * whole.is_dir()]
        new = {self.root / path.relative_to(self._waiting): path for path in written}
        old = [path for path in self._stale() if is_own(path)]  # now, since one file may vouch for another
        require_replaceable(new, overwrite=True)
        for path in (path for path in old if path.is_dir()):
            shutil.rmtree(path)
        for path, source in new.items():
            path.parent.mkdir(exist_ok=True)
            source.replace(path)
        for path in (path for path in old if path not in new and path.exists()):
            path.unlink()
        shutil.rmtree(self._waiting)
        self._replaces = False

    def as_typed(self, path: Path) -> str:
        """For records, which should not tell what `~` stands for."""
        return str((self._typed.parent if self.single else self._typed) / path.relative_to(self.root))

    def drop_partial_files(self) -> None:
        """Those that a killed attempt was writing."""
        names = (
            (*_OWN_FILES, *_OPTIONAL_FILES)
            if self._keeps_records
            else [glob.escape(path.name) for path in self.models.values()]
        )
        for name in map(Path, names):
            for path in self.root.glob(str(name.with_name(f".{name.name}.*.partial"))):
                path.unlink()

    def write(self, name: str, content: bytes) -> str | None:
        """Returns the name under which the result can refer to the file, if it was written."""
        if not self._keeps_records:
            return None
        write_atomically(self.place(self.root / name), content)
        return name

    def write_json(self, name: str, content: Any) -> str | None:
        return self.write(name, json.dumps(msgspec.to_builtins(content, enc_hook=str), indent=1).encode() + b"\n")
