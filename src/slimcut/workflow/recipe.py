"""Read a recipe: TOML settings in layers. The default comes first, then the chosen recipe, then the flags."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.training.schedule import Schedule
from slimcut.workflow.settings import LEVELS, SELECTORS, Pruning, Recipe, Sweep

SHIPPED = ("default", "vgg-cifar10", "resnet18-imagenet100", "demo")
_ONE_OF = {"prune": (*SELECTORS, "max_drop"), "sweep": tuple(LEVELS)}
_TABLES = ("train", "prune", "finetune", "sweep", "deploy")
_DISTILLING: dict[str, Any] = {"distill": 0, "full_rate_steps": 0, "window": 1.0}
_NOT_TUNING = ("l1", "window", "distort", "self_distill")
_SHARED = {"epochs", "max_epochs", "batch_size", "fewest_steps", "optimizer", "flip", "shift", "zoom", "jitter"}
_STAGED = {  # keys that mean something only where sparse training, the cut and fine-tuning are apart
    "train": {"l1", "l1_after"},
    "prune": {"criterion", "recovery", "calibration"},
    "finetune": get_type_hints(Schedule).keys() - _SHARED,
}
_ADAMW = ("adamw", "muon-adamw")
_ADAMW_RATE, _ADAMW_DECAY = 0.03, 0.05  # its rate as a share of SGD's, and its weight decay

Settings = Mapping[str, Any]


_KEYS = {
    "": {"time": str, "shrink": bool, "start_width": str, "time_share": float, **dict.fromkeys(_TABLES, dict)},
    "train": {key: kind for key, kind in get_type_hints(Schedule).items() if key not in _DISTILLING},
    "prune": get_type_hints(Pruning),
    "sweep": get_type_hints(Sweep),
    "deploy": get_type_hints(Target),
    "finetune": {key: kind for key, kind in get_type_hints(Schedule).items() if not key.startswith(_NOT_TUNING)},
}


def load_recipe(name: str | None, flags: Settings, suited: Iterable[str] = ()) -> Recipe:
    """`flags` has the shape of a recipe file; None means not given. `suited` names shipped layers."""
    settings = _shipped("default")
    for layer in (_shipped(each) for each in suited if _file_of(each).is_file()):
        settings = _overlay(settings, {"shrink": settings["shrink"], **layer})
    if name and name != "default":
        settings = _overlay(settings, _shipped(name) if name in SHIPPED else _from_file(Path(name).expanduser()))
    given = {
        key: {inner: each for inner, each in value.items() if each is not None} if isinstance(value, dict) else value
        for key, value in flags.items()
        if value is not None
    }
    settings = _overlay(settings, _checked(given, "the options"))
    settings["train"] |= _DISTILLING
    settings["finetune"] |= {"l1": 0.0, "l1_after": 0}
    return msgspec.convert(settings, Recipe)


def _file_of(name: str) -> Traversable:
    return files("slimcut.workflow") / "recipes" / f"{name}.toml"


def _shipped(name: str) -> dict[str, Any]:
    return _checked(tomllib.loads(_file_of(name).read_text("utf-8")), name)


def _from_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SlimcutError(f"There is no recipe {str(path)!r}. Give a TOML file, or one of {', '.join(SHIPPED)}.")
    try:
        content = path.read_bytes()  # Notepad may add a byte order mark, and PowerShell writes UTF-16
        return _checked(tomllib.loads(content.decode(json.detect_encoding(content))), f"the recipe {path}")
    except (ValueError, OSError) as error:
        raise SlimcutError(f"The recipe {path} is not valid TOML in UTF-8: {error}.") from error


def _checked(settings: Settings, origin: str, table: str = "") -> dict[str, Any]:
    """Refuse unknown keys and values of the wrong type."""
    checked = {}
    for key, value in settings.items():
        name = f"{table}.{key}" if table else key
        if key not in _KEYS[table]:
            everywhere = [f"{each}.{known}".lstrip(".") for each, keys in _KEYS.items() for known in keys]
            nearest = difflib.get_close_matches(name, everywhere, 1, 0)[0]
            raise SlimcutError(f"Unknown key {name} in {origin}. Did you mean {nearest}?")
        try:
            value = msgspec.convert(str(value) if name == "time" else value, _KEYS[table][key])
        except msgspec.ValidationError:
            raise SlimcutError(f"{name} in {origin} cannot be {value!r}. See docs/recipes.md for its values.") from None
        checked[key] = _checked(value, origin, key) if not table and key in _KEYS else value
    return checked


def _overlay(base: Settings, top: Settings) -> dict[str, Any]:
    staged = "time_share" in top or any(not keys.isdisjoint(top.get(table, ())) for table, keys in _STAGED.items())
    merged = {**base, "shrink": base["shrink"] and not staged, **top}
    for table in _TABLES:
        under, over = dict(base[table]), top.get(table, {})
        if not over.keys().isdisjoint(_ONE_OF.get(table, ())):  # a new way to choose replaces the old one
            under = {key: value for key, value in under.items() if key not in _ONE_OF[table]}
        if "lr" in over and table == "finetune":  # a rate that is asked for is used as it is
            under["full_rate_steps"] = 0
        if "batch_size" in over:  # and so is a batch size
            under["fewest_steps"] = 0
        if over.get("optimizer") in _ADAMW and under.get("optimizer") not in _ADAMW:
            under |= {"lr": under["lr"] * _ADAMW_RATE, "weight_decay": _ADAMW_DECAY}
        if "rounds" in over:
            under = {key: value for key, value in under.items() if key not in ("ratio", "threshold")}
        if "epochs" in over:  # the rest of the schedule keeps its shape, and no time limit stretches it further
            scale = over["epochs"] / under["epochs"] if under["epochs"] else 1
            under["max_epochs"] = over["epochs"]
            under["milestones"] = tuple(milestone * scale for milestone in under["milestones"])
            if "l1_after" in under:
                under["l1_after"] *= scale
        merged[table] = {**under, **over}
    return merged
