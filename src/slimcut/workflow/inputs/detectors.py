"""Pair an Ultralytics model with a data.yaml: the labels get the ids of the model's outputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from slimcut.card import Card, card_of
from slimcut.data.boxes import read_boxes, relabelled, yaml_in
from slimcut.data.dataset import Dataset, composed
from slimcut.errors import SlimcutError
from slimcut.models.yolo.opening import keep_classes
from slimcut.progress import log
from slimcut.workflow.config import DataOptions


def _key(name: str) -> str:
    return composed(name).strip().casefold()


def _places(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """-1 for a name that is not there. The exact spelling comes first."""
    loose, exact = ({form(name): at for at, name in enumerate(among)} for form in (_key, composed))
    return [exact.get(composed(name), loose.get(_key(name), -1)) for name in names]


def choose_classes(model: nn.Module, wanted: Sequence[str] | None) -> None:
    """In place, by name or by id."""
    own = card_of(model).classes or ()
    if not wanted or tuple(wanted) == own:
        return
    rows = [
        int(name) if row < 0 and name.isdecimal() else row
        for name, row in zip(wanted, _places(wanted, own), strict=True)
    ]
    for name in (name for name, row in zip(wanted, rows, strict=True) if not 0 <= row < len(own)):
        raise SlimcutError(
            f"The model has no class {name!r}. Its own are {', '.join(own[:8])}{', ...' * (len(own) > 8)}."
        )
    if len(set(rows)) < len(rows):
        raise SlimcutError("--classes names one class twice.")
    keep_classes(model, rows)


def boxes_for(card: Card, data: DataOptions, whole: Sequence[str] = ()) -> tuple[Card, Dataset]:
    """With the card that also says what the data adds. `whole` are the model's classes before any were dropped."""
    head, own, whole = card.head, card.classes or (), whole or card.classes or ()
    if data.task and data.task.lower() not in ("detect", head.kind):
        raise SlimcutError(f"The task of an Ultralytics model is detect, so it cannot be {data.task}.")
    if data.ignore or data.columns:
        raise SlimcutError("--ignore and --columns are for masks and CSV files. To drop classes, give --classes.")
    if not (file := yaml_in(Path(data.path).expanduser())):
        raise SlimcutError(f"A YOLO needs a data.yaml, or the folder that holds one, as --data; not {data.path}.")
    boxes = read_boxes(file, head.kind)
    theirs, described = boxes.dataset.classes, boxes.described
    if head.kpt_shape:
        count, flips, sigmas = head.kpt_shape[0], described.flip_idx or (), described.kpt_oks_sigmas or ()
        if described.kpt_shape != head.kpt_shape:
            raise SlimcutError(
                f"The model's kpt_shape is {head.kpt_shape}, and that of {file} is {described.kpt_shape}."
            )
        if (flips and sorted(flips) != list(range(count))) or (sigmas and (len(sigmas) != count or min(sigmas) <= 0)):
            raise SlimcutError(f"flip_idx and kpt_oks_sigmas in {file} need an entry for each of {count} keypoints.")
        card = replace(card, detector={**(card.detector or {}), "flip_idx": flips, "kpt_oks_sigmas": sigmas})
    in_whole = [0] * len(theirs) if head.training.single_cls else _ids(theirs, whole, file)
    kept = list(range(len(own))) if own == whole else _places(whole, own)
    new = [-1 if each < 0 else kept[each] for each in in_whole]
    if 0 < (spare := len(set(range(len(own))) - set(new))) < len(own):
        log.warning(f"{file} lacks {spare} of the model's classes. To spend nothing on those, give --classes.")
    dataset = relabelled(boxes.dataset, own, new)
    if not any(each.classes for each in dataset.reported[1].objects or ()):
        raise SlimcutError(f"No val image of {file} shows {', '.join(own[:8])}, so there is nothing to measure.")
    return card, replace(dataset, new_ids=new != list(range(len(own))) and not head.training.single_cls)


def _ids(theirs: Sequence[str], own: Sequence[str], file: Path) -> list[int]:
    """The model's id for each class of the data: by name, or in order where no name speaks against that."""
    by_name = list(range(len(own))) if tuple(theirs) == tuple(own) else _places(theirs, own)
    if min(by_name) >= 0 or set(by_name) >= set(range(len(own))):
        return by_name
    if len(theirs) == len(own) and all(found in (-1, at) for at, found in enumerate(by_name)):
        at = by_name.index(-1)
        log.warning(f"The classes are matched by their ids: {theirs[at]!r} in {file} is the model's {own[at]!r}.")
        return list(range(len(own)))
    raise SlimcutError(
        f"The model has no class {theirs[by_name.index(-1)]!r}, which {file} has. slimcut cuts a YOLO that knows "
        f"its classes: train it on this data with Ultralytics first, and give the best.pt from that."
    )
