"""Write the folder that times a model's cuts on another device."""

import json
from contextlib import suppress
from pathlib import Path

from slimcut.card import card_of, example_for
from slimcut.deploy.files import write_atomically
from slimcut.deploy.onnx.tracing import require_within_limit
from slimcut.deploy.profiles.folder import FILES, probe_folder
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.loading import ModelOptions
from slimcut.workflow.inputs.matching import open_without_data
from slimcut.workflow.rundir.folder import require_folder
from slimcut.workflow.rundir.ownership import not_own


def profile(options: ModelOptions, out: Path, overwrite: bool, target: Target) -> dict[str, object]:
    target.engine.require()
    _require_free(folder := out.expanduser(), overwrite)
    model = open_without_data(options)[0].eval()
    require_within_limit(model)
    contents = probe_folder(model, example_for(card_of(model)), target)
    _require_free(folder, overwrite)
    for name, content in contents.items():
        write_atomically(folder / name, content)
    return {
        "folder": str(out),
        "files": [str(out / name) for name in contents],
        "bytes": sum(map(len, contents.values())),
        "library": target.engine.package,
    }


def _require_free(folder: Path, overwrite: bool) -> None:
    """probe.json is written first, and vouches for the others."""
    require_folder(folder)
    ours = False
    with suppress(OSError, ValueError, AttributeError):
        ours = json.loads((folder / FILES[0]).read_bytes()).keys() >= {"cuts", "suffixes", "sha256"}
    for path in (path for name in FILES if (path := folder / name).exists() or path.is_symlink()):
        if not ours:
            raise not_own(path)
        if not overwrite:
            raise SlimcutError(f"{path} exists already. Choose another --out, or pass --overwrite to replace it.")
