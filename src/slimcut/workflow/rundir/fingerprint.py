"""Tell whether a command is the one that a run folder was made by, and if not, how it differs."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from slimcut.card import card_of
from slimcut.data.images import Images
from slimcut.pruning.costs import count_params
from slimcut.workflow.config import Config
from slimcut.workflow.settings import Recipe

_BY_CONTENT = {"images": "the images of --data", "weights": "the model's weights", "teacher": "the teacher's weights"}
_NAMED = 3


def settings_of(config: Config, recipe: Recipe, model: nn.Module, splits: Iterable[Images]) -> dict[str, Any]:
    card, teacher = card_of(model), config.teacher and config.teacher.expanduser()
    settings = {
        "command": config.command,
        "model": card.architecture or type(model).__name__,
        "seed": config.seed,
        "recipe": recipe,
        "preprocessing": card.preprocessing(),
        "images": images_digest(splits),
        "weights": weights_digest(model) if card.trained else count_params(model),
        "teacher": hashlib.sha256(teacher.read_bytes()).hexdigest() if teacher and teacher.is_file() else None,
        "task": Path(config.data.task).name if ":" in (config.data.task or "") and config.data.task else card.task,
    }
    return dict(json.loads(msgspec.json.encode(settings)))


def images_digest(splits: Iterable[Images]) -> str:
    """Of the labels, names and lengths of the files, so that a folder may move."""
    digest = hashlib.sha256()
    for images in splits:
        digest.update(images.labels.numpy().tobytes())
        digest.update("\0".join(each.text() for each in images.objects or ()).encode())
        for file in (Path(each) for each in (*images.pictures, *(images.masks or ())) if isinstance(each, str)):
            with suppress(OSError):  # it will be named with the other unreadable images
                digest.update(repr((file.name, file.stat().st_size)).encode())
    return digest.hexdigest()


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and key != "ratio":
            yield from _leaves(value, "" if key == "recipe" else f"{prefix}{key}.")
        else:
            yield prefix + key, value


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The first few, in words; empty if there are none."""
    before = dict(_leaves(old))
    found = [
        f"{_BY_CONTENT[key]} differ"
        if key in _BY_CONTENT
        else f"{key} was {json.dumps(before[key])} and is now {json.dumps(value)}"
        for key, value in _leaves(new)
        if before.get(key, value) != value
    ]
    return "; ".join(found[:_NAMED]) + f"; and {len(found) - _NAMED} more" * (len(found) > _NAMED)
