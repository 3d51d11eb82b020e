"""Open what `--data` names: class folders, images and masks, a CSV file, CIFAR, or the Fashion-MNIST sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from slimcut.data.cifar import read_cifar
from slimcut.data.dataset import Dataset, composed
from slimcut.data.folders import NoClassesError, is_container, read_folders, read_pictures, read_unlabelled
from slimcut.data.images import Images
from slimcut.data.masks import read_masks
from slimcut.data.tables import NoImagesError, is_table, read_tables, tables_in
from slimcut.errors import SlimcutError, first_line
from slimcut.progress import log, progress_bar

DEMO_DATA = "fashion-mnist-sample"
_LAYOUTS = {
    "classify": "a folder for each class",
    "segment": "images/ beside masks/",
    **dict.fromkeys(("multilabel", "regress"), "a CSV file of labels"),
}


@dataclass(frozen=True)
class Labels:
    """How to read them. With no `task`, the layout tells it, or where that is ambiguous the model's `hint`."""

    task: str | None = None
    hint: str | None = None
    ignore: tuple[int, ...] = ()  # of the values in masks
    columns: tuple[str, ...] | None = None  # of a table
    of_file: Callable[[Path], torch.Tensor] | None = None  # for the user's own task
    optional: bool = False  # whether pictures may come without any


def open_data(
    name: str, classes: Sequence[str] | None = None, select: bool = False, labels: Labels | None = None
) -> Dataset:
    """A folder of that name wins over a built-in set.

    With `classes`, labels are positions in it. Any other class of the data is an error, or with `select` is left out.
    """
    path, labels = Path(name).expanduser(), labels or Labels()
    if path.is_dir() or is_table(path):
        with progress_bar("listing images"):
            try:
                dataset = _from_files(path, classes or (), labels)
            except NoClassesError as error:
                if not labels.optional or not (loose := read_unlabelled(path, classes or ())):
                    raise
                dataset = replace(loose, no_labels=str(error))
        if "reported" in dataset.unlabelled:
            return dataset
    elif name.lower() in ("cifar10", "cifar100", DEMO_DATA):
        dataset = _fashion_sample() if name.lower() == DEMO_DATA else _cifar(name.upper())
    elif path.suffix.lower() in (".yaml", ".yml"):
        raise SlimcutError(f"{path} describes boxes for a YOLO. Give an Ultralytics .pt file as MODEL.")
    elif path.exists():
        raise SlimcutError(
            f"{path} is a file, and --data takes a folder or a CSV file. If it is an archive, unpack it."
        )
    else:
        raise SlimcutError(f"The data folder {path} does not exist. Give a folder, a CSV file, cifar10 or cifar100.")
    if labels.task in _LAYOUTS and labels.task != dataset.task:
        raise SlimcutError(f"--task {labels.task} needs {_LAYOUTS[labels.task]}, which {name} does not have.")
    if not classes and dataset.task == "classify" and len(dataset.classes) < 2:
        raise SlimcutError(f"{name} has only the class {dataset.classes[0]!r}. A classifier needs several.")
    if labels.hint not in (None, dataset.task) and not labels.task:
        raise SlimcutError(
            f"The model's task is {labels.hint}, but the labels of {name} are for {dataset.task}. To give it a new "
            f"head for those, pass --task {dataset.task}."
        )
    if not classes or tuple(classes) == dataset.classes or dataset.task in ("segment", "custom"):
        return dataset
    theirs, ours = ({composed(each): each for each in names} for names in (dataset.classes, classes))
    strays, spare = (
        [each for key, each in one.items() if key not in other] for one, other in ((theirs, ours), (ours, theirs))
    )
    if spare and dataset.task == "regress":
        raise SlimcutError(f"The model predicts {spare[0]!r}, but {name} has no such column.")
    if strays and (spare or not select):
        unused = f", and the data has no {spare[0]!r}" if spare else ""
        raise SlimcutError(
            f"The class {strays[0]!r} of {name} is not among the model's{unused}. Rename the folder, or give "
            f"--classes: the folders' names in the order of the model's outputs."
        )
    return dataset.with_classes(classes)


def _from_files(path: Path, known: Sequence[str], labels: Labels) -> Dataset:
    task = labels.task
    if labels.of_file and path.is_dir():
        return read_cifar(path) or read_pictures(path, labels.of_file)
    tables = tables_in(path) if path.is_dir() else [path]
    if path.is_dir() and task in (None, "segment") and (dataset := read_masks(path, labels.ignore)):
        return dataset
    if task not in (None, "classify", "multilabel", "regress") or (not tables and task not in (None, "classify")):
        kind = NoClassesError if path.is_dir() and not tables else SlimcutError
        raise kind(f"The task needs {_LAYOUTS.get(str(task), 'a folder of images')}, which {path} is not.")
    problem = None
    if path.is_dir() and not (tables and (task or labels.hint) in ("multilabel", "regress")) and not labels.columns:
        try:
            dataset = read_cifar(path) or read_folders(path, known)
            if not tables or not all(map(is_container, dataset.classes)):
                for table in tables[:1]:
                    log.warning(f"The folders are taken for the classes. For the labels in {table}, give it as --data.")
                return dataset
        except NoClassesError as error:
            problem = error
    try:
        if not tables:
            raise NoImagesError(f"--columns names columns of a CSV file, and {path} holds none.")
        return read_tables(tables, task, labels.hint, labels.columns, known)
    except NoImagesError as error:
        if problem and not tables:
            raise problem from None
        raise SlimcutError(f"{problem} {error}" if problem else str(error)) from None


def _cifar(name: str) -> Dataset:
    from torchvision import datasets  # slow to import

    root = Path(torch.hub.get_dir()) / "datasets"
    try:  # torchvision unpickles the batches only after their checksums match the published ones
        train, test = (getattr(datasets, name)(root, train=flag, download=True) for flag in (True, False))
    except (OSError, RuntimeError) as error:
        raise SlimcutError(f"Cannot download {name} to {root} ({first_line(error)}). Give a folder instead.") from error
    images = [Images(list(each.data), torch.tensor(each.targets)) for each in (train, test)]
    return Dataset(tuple(train.classes), images[0], None, images[1])


def _fashion_sample() -> Dataset:
    with (files("slimcut.data") / "fashion_mnist" / "sample.npz").open("rb") as file, np.load(file) as sample:
        train, test = (
            Images(list(sample[f"{split}_images"]), torch.from_numpy(sample[f"{split}_labels"]).long())
            for split in ("train", "test")
        )
        return Dataset(tuple(sample["classes"].tolist()), train, None, test)
