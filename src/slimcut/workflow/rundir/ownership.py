"""Tell from a file's content whether slimcut wrote it. A name is no proof: other tools write config.json too."""

import json
from collections.abc import Callable
from pathlib import Path

import onnx
from PIL import Image
from safetensors import safe_open

from slimcut.card import MAKER
from slimcut.data.boxes import MARK, is_own_copy
from slimcut.deploy.checkpoint import METADATA_KEY
from slimcut.deploy.runtimes.converted import is_described
from slimcut.errors import SlimcutError
from slimcut.models.yolo.pickles import read_pickle
from slimcut.report.tables import CSV_HEADINGS

_JSON_KEYS = (
    {"command", "recipe", "versions"},  # config.json
    {"met", "stages"},  # result.json
    {"masks", "tensors"},  # a plan
    {"held_out", "validation"},  # split.json
    {"examples", "colours"},
    {"slimcut", "sha256"},  # beside another runtime's files
)


def _safetensors(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        return METADATA_KEY in (file.metadata() or {})


def _png(path: Path) -> bool:
    with Image.open(path) as image:
        return image.info.get("Software") == MAKER


_TESTS: dict[str, Callable[[Path], bool]] = {
    ".safetensors": _safetensors,
    ".onnx": lambda path: any(
        each.key == METADATA_KEY for each in onnx.load_from_string(path.read_bytes()).metadata_props
    ),
    ".json": lambda path: any(keys <= json.loads(path.read_bytes()).keys() for keys in _JSON_KEYS),
    ".html": lambda path: f'<meta name="generator" content="{MAKER}">' in path.read_text("utf-8"),
    ".csv": lambda path: path.read_text("utf-8-sig").startswith(CSV_HEADINGS),
    ".png": _png,
    ".pt": lambda path: (read_pickle(path) or {}).get("maker") == MAKER,
    ".yaml": lambda path: path.read_text("utf-8").startswith(MARK),
    **dict.fromkeys((".xml", ".bin", ".param", ".tflite"), is_described),
    "": is_own_copy,
}


def is_own(path: Path) -> bool:
    try:
        return _TESTS[path.suffix.lower()](path)
    except Exception:  # whatever cannot be read as one of ours is someone else's
        return False


def not_own(path: Path) -> SlimcutError:
    return SlimcutError(f"{path} was not written by slimcut, so it is never replaced. Move it, or change --out.")
