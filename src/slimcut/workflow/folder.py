"""Where a command writes, and the guard that keeps it from overwriting earlier work."""

import glob
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from slimcut.deploy.files import write_atomically
from slimcut.errors import SlimcutError

_OWN_FILES = (
    *("config.json", "result.json", "model.safetensors", "model.unpruned.safetensors", "model.onnx"),
    *("stages/sparse.safetensors", "stages/round*-cut.safetensors", "stages/round*-tuned.safetensors"),
    *(
        "stages/slimmed.safetensors",
        "stages/round*-plan.json",
        "sweep.csv",
        "plots/sweep.png",
        "levels/remove-*.safetensors",
        "levels/remove-*.onnx",
    ),
)


def unpruned_beside(model: Path) -> Path:
    """Where a cut that has not been fine-tuned keeps the model that it came from, for `finetune` to distil from."""
    return model.with_suffix(".unpruned.safetensors")


class RunFolder:
    """`out` is a folder. For a single stage it may be the model file itself, and then no records are written."""

    def __init__(self, out: Path, suffixes: tuple[str, ...], inputs: Iterable[Path | str | None] = ()) -> None:
        out = out.expanduser()
        self.single = out.suffix.lower() in (".safetensors", ".onnx")
        if self.single and suffixes != (out.suffix.lower(),):
            raise SlimcutError(
                f"This command writes {' and '.join(suffixes) or 'several'} files, so --out cannot be {out}."
            )
        self.root = out.parent if self.single else out
        self.models = {suffix: out if self.single else out / f"model{suffix}" for suffix in suffixes}
        self.journal = out.with_name(f"{out.name}.resume") if self.single else out / "resume"
        self._keeps_records = not self.single and suffixes != (".onnx",)
        nearest = next(folder for folder in (self.root, *self.root.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise SlimcutError(f"--out must be a folder, but {nearest} is a file.")
        planned = list(self.models.values())
        if self._keeps_records:
            planned += [path for pattern in _OWN_FILES for path in self.root.glob(pattern)]
        elif ".safetensors" in suffixes:
            planned.append(unpruned_beside(out))
        self._stale = [path for path in dict.fromkeys(planned) if path.exists()]
        read = {Path(each).expanduser().resolve() for each in inputs if each}
        for path in self._stale:
            if path.resolve() in read:
                raise SlimcutError(f"Writing to {out} would replace {path}, which is an input. Choose another --out.")

    def require_free(self, why: str = "") -> None:
        for path in self._stale:
            raise SlimcutError(f"{path} exists already{why}. Choose another --out, or pass --overwrite to replace it.")

    def earlier_settings(self) -> dict[str, Any]:
        """Those of the run that is here, as far as they can be read."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads((self.root / "config.json").read_bytes())["settings"]) if self._keeps_records else {}
        return {}

    def clear(self) -> None:
        """Call once the input is known to be good: until then, an earlier run's files stay."""
        for path in self._stale:
            if self._keeps_records or path not in self.models.values():
                path.unlink(missing_ok=True)

    def drop_partial_files(self) -> None:
        """Those that a killed attempt was writing."""
        names = _OWN_FILES if self._keeps_records else [glob.escape(path.name) for path in self.models.values()]
        for name in map(Path, names):
            for path in self.root.glob(str(name.with_name(f".{name.name}.*.partial"))):
                path.unlink()

    def write(self, name: str, content: bytes) -> str | None:
        """Returns the name under which the result can refer to the file, if it was written."""
        if not self._keeps_records:
            return None
        write_atomically(self.root / name, content)
        return name

    def write_json(self, name: str, content: Any) -> str | None:
        return self.write(name, json.dumps(content, indent=1, default=str).encode() + b"\n")
