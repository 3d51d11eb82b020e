"""Read class folders: ROOT/train/CLASS/image, with val/ or test/ beside train/."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from slimcut.data.dataset import Dataset
from slimcut.data.images import Images
from slimcut.errors import SlimcutError

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")


def read_folders(root: Path, classes: Sequence[str] | None = None) -> Dataset:
    """Labels follow `classes` if given, or else the sorted folder names of train/."""
    if not root.is_dir():
        raise SlimcutError(f"The data folder {root} does not exist. Give a folder, or cifar10 or cifar100.")
    splits: dict[str, dict[str, list[str]]] = {}
    for folder in _subfolders(root):
        if split := _SPLITS.get(folder.name.lower()):
            if split in splits:
                raise SlimcutError(f"{root} has two {split} folders. Rename or remove {folder.name}.")
            splits[split] = {each.name: files for each in _subfolders(folder) if (files := _image_files(each))}
            if not splits[split]:
                raise SlimcutError(f"{folder} holds no class folders with images, such as {folder / 'cat' / '1.jpg'}.")
    if not splits:
        raise SlimcutError(f"{root} must hold train/ and val/ or test/, each with one folder of images for each class.")
    known = "the model" if classes else "train/"
    label_of = {name: label for label, name in enumerate(classes or splits.get("train") or next(iter(splits.values())))}
    images = {}
    for split, found in splits.items():
        for name in sorted(found.keys() - label_of.keys()):
            raise SlimcutError(f"The class {name!r} is in the {split} split of {root}, but {known} does not have it.")
        labels = torch.tensor([label_of[name] for name, files in found.items() for _ in files])
        images[split] = Images([file for files in found.values() for file in files], labels)
    return Dataset(tuple(label_of), images.get("train"), images.get("val"), images.get("test"))


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        (each for each in folder.iterdir() if each.is_dir() and _visible(each.name)), key=lambda each: each.name
    )


def _image_files(folder: Path) -> list[str]:
    files, seen = [], set()
    for parent, children, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:  # a link that leads back
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(filter(_visible, children))
        files += [
            f"{parent}{os.sep}{name}" for name in sorted(names) if _visible(name) and name.lower().endswith(_EXTENSIONS)
        ]
    return files
