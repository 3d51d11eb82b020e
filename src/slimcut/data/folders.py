"""Read class folders: ROOT/train/CLASS/image with val/ or test/ beside train/, or ROOT/CLASS/image with no split."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import torch
from PIL import Image

from slimcut.card import MAKER
from slimcut.data.dataset import Dataset, composed
from slimcut.data.images import Images
from slimcut.errors import SlimcutError, first_line
from slimcut.progress import tracked

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(SPLITS)})(set)?(?![a-z])", re.IGNORECASE)
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"),
    *(".heic", ".heif"),  # Pillow cannot read these, and they should be named rather than passed over
)
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")

_Classes = dict[str, list[str]]  # each one's files


class NoClassesError(SlimcutError):
    """The folder is not sorted into classes."""


def read_folders(root: Path, known: Sequence[str] = ()) -> Dataset:
    """The classes are the sorted folder names of train/, and then any `known` ones that only other splits have."""
    return _labelled(root, _find_splits(root), known)


def _labelled(root: Path, splits: Mapping[str, _Classes], known: Sequence[str]) -> Dataset:
    names = {composed(name): name for name in splits.get("train") or next(iter(splits.values()))}
    for split, found in splits.items():
        for name in (name for name in found if composed(name) not in names):
            if composed(name) not in map(composed, known):
                other = "train/" if "train" in splits else "the other split"
                raise SlimcutError(f"The class {name!r} is in the {split} split of {root}, but {other} lacks it.")
            names[composed(name)] = name
    if len(names) < 2 and not known:
        raise NoClassesError(
            f"{root} has only the class {min(names)!r}. A classifier needs a folder for each of several."
        )
    label_of, images = {name: label for label, name in enumerate(names)}, {}
    for split, found in splits.items():
        labels = torch.tensor([label_of[composed(name)] for name, files in found.items() for _ in files])
        images[split] = Images([file for files in found.values() for file in files], labels)
    return Dataset.of("classify", tuple(names.values()), images)


def is_container(name: str) -> bool:
    """Whether a folder's name, such as train_images, says nothing of what its images show."""
    return bool(_SPLIT_WORD.search(name) or re.match("images?|imgs?", name, re.IGNORECASE))


def read_pictures(root: Path, label: Callable[[Path], torch.Tensor]) -> Dataset:
    """Every image at any depth, in the splits if there are any, each with what `label` gives for it."""
    splits = {}
    for split, folder in (split_folders(root) or {split_named(root): root}).items():
        if not (files := list(image_files(folder))):
            raise SlimcutError(f"{folder} holds no images.")
        labels: list[torch.Tensor] = []
        for file in tracked(files, "reading labels"):
            try:
                labels.append(found := torch.as_tensor(label(Path(file))))
                if found.shape != labels[0].shape:
                    raise ValueError(f"its shape is {tuple(found.shape)}, and the first one's {tuple(labels[0].shape)}")
            except Exception as error:
                raise SlimcutError(f"Cannot read the label of {file} ({first_line(error)}).") from error
        stacked = torch.stack(labels)
        splits[split] = Images(files, stacked.float() if stacked.is_floating_point() else stacked, classed=False)
    return Dataset.of("custom", (), splits)


def read_unlabelled(root: Path, known: Sequence[str]) -> Dataset | None:
    """Pictures that are not sorted into classes: all of them, or those of train/ beside splits that are."""
    folders = split_folders(root) or {"train": root}
    loose = {split for split, folder in folders.items() if holds_images(folder) and len(_classes_in(folder)) < 2}
    if "train" in loose == folders.keys():
        dataset = read_pictures(root, lambda _: torch.zeros((), dtype=torch.long))
        return replace(dataset, task="classify", unlabelled=frozenset(("train", "reported")))
    if loose != {"train"} or _classes_in(folders["train"]):
        return None
    splits = {split: _classes_in(folder) for split, folder in folders.items() if split != "train"}
    files = list(image_files(folders["train"]))
    train = Images(files, torch.zeros(len(files), dtype=torch.long), classed=False)
    return replace(_labelled(root, splits, known), train=train, unlabelled=frozenset(["train"]))


def split_named(folder: Path) -> str:
    """Images with no split count as train/."""
    return SPLITS.get(folder.absolute().name.lower(), "train")


def split_folders(root: Path, strict: bool = True) -> dict[str, Path]:
    """Those that hold images. If `strict`, no other folder of images may lie beside a lone train/."""
    splits: dict[str, Path] = {}
    folders = [each for each in subfolders(root) if holds_images(each)]
    for folder in (each for each in folders if each.name.lower() in SPLITS):
        if splits.setdefault(split := split_named(folder), folder) != folder and strict:
            raise SlimcutError(f"{root} has two {split} folders. Rename or remove {folder.name}.")
    for other in (each for each in folders if strict and splits.keys() == {"train"} and each != splits["train"]):
        raise SlimcutError(
            f"{other} lies beside {splits['train'].name}/ but is no split. Call it val or test, or move it."
        )
    return splits


def _find_splits(root: Path) -> dict[str, _Classes]:
    folders = [each for each in subfolders(root) if holds_images(each)]
    if len(folders) == 1 and folders[0].name.lower() not in SPLITS and len(subfolders(folders[0])) > 1:
        return _find_splits(folders[0])  # as an archive unpacks
    named = [each for each in folders if each.name.lower() in SPLITS]
    # "train" and "valid" are also names of classes, but a class has no classes inside it.
    if not named or (len(named) < len(folders) and not any(map(_classes_in, named))):
        for each in folders:
            if _SPLIT_WORD.search(each.name) and not _own_images(each):
                raise SlimcutError(f"{each} could be a split or a class. Call splits train, val and test.")
        if not folders:
            raise NoClassesError(f"{root} holds no class folders with images, such as {root / 'train/cat/1.jpg'}.")
        return {split_named(root): _classes_in(root)}
    splits = {}
    for split, folder in split_folders(root).items():
        splits[split] = _classes_in(folder)
        if not splits[split]:
            raise NoClassesError(f"{folder} holds no class folders with images, such as {folder / 'cat' / '1.jpg'}.")
    return splits


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(_EXTENSIONS)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [each.name for each in entries if each.is_dir() and _visible(each.name)]
    return [folder / name for name in sorted(names)]


def _own_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(is_image(each.name) for each in entries)


def holds_images(folder: Path) -> bool:
    return next(image_files(folder), None) is not None


def _is_plot(file: str) -> bool:
    """A run folder may lie anywhere in the data."""
    with suppress(Exception), Image.open(file) as image:
        return image.info.get("Software") == MAKER
    return False


def _classes_in(folder: Path) -> _Classes:
    return {each.name: list(image_files(each)) for each in subfolders(folder) if holds_images(each)}


def image_files(folder: Path) -> Iterator[str]:
    """At any depth and through links, but never back up into a folder that holds this one."""

    def refuse(error: OSError) -> None:
        raise error

    seen = {each.resolve() for each in folder.absolute().parents}
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(filter(_visible, children))
        files = (f"{parent}{os.sep}{name}" for name in sorted(filter(is_image, names)))
        yield from filterfalse(_is_plot, files) if real.name == "plots" else files
