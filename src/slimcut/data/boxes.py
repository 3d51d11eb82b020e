"""Open a data.yaml as Ultralytics would, but write nothing, run nothing and skip nothing."""

import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
import yaml

from slimcut.card import MAKER, Card
from slimcut.data.box_labels import Objects, label_file, read_objects
from slimcut.data.dataset import Dataset
from slimcut.data.folders import image_files
from slimcut.data.images import Images, first_few
from slimcut.data.pixels import sides
from slimcut.errors import SlimcutError, first_line
from slimcut.progress import log, tracked
from slimcut.yolo import ultralytics

MARK = f"# Written by {MAKER}"
_MOST_BYTES, _MOST_CLASSES = 5_000_000, 100_000

_Name = str | int | float | bool
_Places = str | list[str] | None


class Described(msgspec.Struct, frozen=True):
    """The keys that are read. `download` is not among them."""

    path: str | None = None
    train: _Places = None
    val: _Places = None
    validation: _Places = None
    names: list[_Name] | dict[int, _Name] | None = None
    nc: int | None = None
    kpt_shape: tuple[int, Literal[2, 3]] | None = None
    flip_idx: tuple[int, ...] | None = None
    kpt_oks_sigmas: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Boxes:
    dataset: Dataset
    described: Described


def yaml_in(path: Path) -> Path | None:
    """The file itself, or the one that describes this folder."""
    if not path.is_dir():
        return path if path.suffix.lower() in (".yaml", ".yml") else None
    found = [each for each in path.iterdir() if each.suffix.lower() in (".yaml", ".yml") and each.name[0] != "."]
    found = [each for each in found if each.stem == "data"] or found
    return found[0] if len(found) == 1 else None


def read_boxes(file: Path, kind: str) -> Boxes:
    """val is what a score is reported on, as Ultralytics does. A test split is not read."""
    described = _described(file)
    classes, places = (
        _classes(described, file),
        {"train": described.train, "val": described.val or described.validation},
    )
    if not places["val"]:
        raise SlimcutError(f"{file} has no val: key, which names the images to measure on.")
    if kind == "pose" and not described.kpt_shape:
        raise SlimcutError(f"The model finds keypoints, and {file} has no kpt_shape: key.")
    root, splits, problems = _root(file, described.path, _listed(places["val"])[0]), {}, list[str]()
    for split, given in (item for item in places.items() if item[1]):
        files = sorted(each for place in _listed(given) for each in _images(root, place, f"{split}: in {file}"))
        labels = [Path(label_file(each)) for each in files]
        objects = []
        for each in tracked(labels, "reading labels"):
            try:
                objects.append(
                    read_objects(each, len(classes), kind, described.kpt_shape) if each.is_file() else Objects()
                )
            except SlimcutError as error:
                problems.append(str(error))
        if not problems and not any(each.classes for each in objects):
            raise SlimcutError(f"No {split} image of {file} has a label. Those of {files[0]} would be in {labels[0]}.")
        splits[split] = Images(files, torch.zeros(len(files), dtype=torch.long), classed=False, objects=objects)
    if problems:
        raise SlimcutError(first_few("Some label files are wrong. Mend them:", problems))
    # Its validator pads a batch to that batch's own shape, so the score depends on which images go together.
    ratios = np.array([height / width for width, height in (sides(each) or (1, 1) for each in splits["val"].pictures)])
    reported = splits["val"].subset(torch.from_numpy(ratios.argsort()))
    if "train" in splits and set(splits["train"].pictures) == set(reported.pictures):
        log.warning(f"train: and val: in {file} are the same images, so slimcut holds out its own to report on.")
        return Boxes(Dataset.of("detect", classes, {"train": reported}), described)
    return Boxes(Dataset(classes, splits.get("train"), reported, None, task="detect"), described)


def _described(file: Path) -> Described:
    if not file.is_file():
        raise SlimcutError(f"{file} does not exist. slimcut downloads no data set, so give the path of your own copy.")
    if file.stat().st_size > _MOST_BYTES:
        raise SlimcutError(f"{file} has over {_MOST_BYTES:,} bytes, which is more than any data.yaml.")
    try:
        return msgspec.convert(yaml.safe_load(file.read_bytes()), Described, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError, ValueError) as error:
        raise SlimcutError(f"{file} is not a data.yaml that can be read: {' '.join(str(error).split())}") from error


def _classes(described: Described, file: Path) -> tuple[str, ...]:
    names = described.names or [f"class_{number}" for number in range(min(described.nc or 0, _MOST_CLASSES))]
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not names or sorted(names) != list(range(len(names))):
        raise SlimcutError(f"{file} needs names: as a list, or as a map from 0, 1, 2 and so on with no gap.")
    if described.nc not in (None, len(names)):
        raise SlimcutError(f"{file} says nc: {described.nc}, but has {len(names)} names.")
    return tuple(str(names[number]) for number in range(len(names)))


def _listed(places: _Places) -> list[str]:
    return [each.replace("\\", "/") for each in ([places] if isinstance(places, str) else places or ())]


def _under(root: Path, place: str) -> Path:
    """Roboflow writes ../train/images for what lies beside its data.yaml."""
    path = (root / Path(place).expanduser()).resolve()
    return path if path.exists() or not place.startswith("../") else (root / place[3:]).resolve()


def _root(file: Path, given: str | None, val: str) -> Path:
    """Where Ultralytics would look; failing that, from the file's own folder, as for a data set that has moved."""
    if not given:
        return file.parent
    path = Path(_listed(given)[0]).expanduser()
    roots = path, ultralytics("utils").DATASETS_DIR / path, file.parent / path, file.parent
    root = next((each for each in roots if _under(each, val).exists()), file.parent / path)
    if root is roots[-1] and root.resolve() != roots[2].resolve():
        log.warning(f"{path}, the path: in {file}, does not hold the images. They are taken from {root.resolve()}.")
    return root


def _images(root: Path, place: str, where: str) -> Iterator[str]:
    """Of a folder, or of a file that lists them."""
    path, found = _under(root, place), list[str]()
    if path.is_dir():
        found += image_files(path)
    elif not path.is_file():
        raise SlimcutError(f"{path}, named by {where}, does not exist. slimcut never runs a download: key.")
    else:
        try:
            lines = _listed([each.strip() for each in path.read_text("utf-8-sig").splitlines() if each.strip()])
        except UnicodeError as error:
            raise SlimcutError(f"{path}, named by {where}, is no list of images ({first_line(error)}).") from error
        for line in lines:
            bases = (path.parent,) if line.startswith("./") else (Path.cwd(), path.parent, root.resolve())
            if not (image := next((base / line for base in bases if (base / line).is_file()), None)):
                raise SlimcutError(f"{path} lists {line}, which does not exist.")
            found.append(str(image))
    if not found:
        raise SlimcutError(f"{path}, named by {where}, holds no images.")
    yield from found


def relabelled(dataset: Dataset, classes: tuple[str, ...], new: list[int]) -> Dataset:
    """Every image stays, since one without these classes shows what is wrongly found."""
    splits: dict[str, Any] = {
        key: replace(images, objects=[each.relabelled(new) for each in images.objects or ()])
        for key in ("train", "val", "test")
        if (images := getattr(dataset, key))
    }
    return replace(dataset, classes=classes, **splits)


def write_boxes(folder: Path, splits: Mapping[str, Images], card: Card) -> bytes:
    """New labels beside links to the images. Returns a data.yaml for the folder above."""
    folder.mkdir(parents=True)
    (folder / "README.txt").write_text(f"{MARK}: links to your images, with labels by the ids of the model above.\n")
    for split, images in splits.items():
        for part in ("images", "labels"):
            (folder / part / split).mkdir(parents=True)
        # Numbered, so that names from different folders cannot meet, and the order stays.
        pairs = sorted(zip(map(str, images.pictures), images.objects or (), strict=True), key=lambda pair: pair[0])
        for number, (image, objects) in enumerate(pairs):
            link = folder / "images" / split / f"{number:07}_{Path(image).stem[:40]}{Path(image).suffix}"
            try:
                link.symlink_to(Path(image).absolute())
            except OSError:  # Windows lets few users make links
                shutil.copyfile(image, link)
            Path(label_file(str(link))).write_text(objects.text())
    head = {
        key: list(value) for key in ("kpt_shape", "flip_idx", "kpt_oks_sigmas") if (value := getattr(card.head, key))
    }
    content = {split: f"{folder.name}/images/{split}" for split in splits} | {
        "names": dict(enumerate(card.classes or ()))
    }
    return f"{MARK}\n{yaml.safe_dump(content | head, allow_unicode=True, sort_keys=False)}".encode()


def is_own_copy(folder: Path) -> bool:
    """Whether `write_boxes` made it, and nobody has added to it but Ultralytics, with its caches."""
    names = (each.name for each in folder.rglob("*") if not each.is_dir() and each.suffix != ".cache")
    marked = (folder / "README.txt").read_text().startswith(MARK) and not folder.is_symlink()
    return marked and all(name == "README.txt" or re.match(r"\d{7}_", name) for name in names)
