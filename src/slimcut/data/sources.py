"""Open what `--data` names: class folders, a CIFAR folder, a CIFAR download, or the Fashion-MNIST sample."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from slimcut.data.cifar import read_cifar
from slimcut.data.dataset import Dataset, composed
from slimcut.data.folders import read_folders
from slimcut.data.images import Images
from slimcut.errors import SlimcutError, first_line
from slimcut.progress import progress_bar

DEMO_DATA = "fashion-mnist-sample"


def open_data(name: str, classes: Sequence[str] | None = None, select: bool = False) -> Dataset:
    """A folder of that name wins over a built-in set.

    With `classes`, labels are positions in it. Any other class of the data is an error, or with `select` is left out.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        with progress_bar("listing images"):
            dataset = read_cifar(folder) or read_folders(folder, classes or ())
    elif name.lower() in ("cifar10", "cifar100", DEMO_DATA):
        dataset = _fashion_sample() if name.lower() == DEMO_DATA else _cifar(name.upper())
    elif folder.exists():
        raise SlimcutError(f"{folder} is a file, and --data takes a folder. If it is an archive, unpack it.")
    else:
        raise SlimcutError(f"The data folder {folder} does not exist. Give a folder, or cifar10 or cifar100.")
    if not classes or tuple(classes) == dataset.classes:
        return dataset
    theirs, ours = ({composed(each): each for each in names} for names in (dataset.classes, classes))
    strays, spare = (
        [each for key, each in one.items() if key not in other] for one, other in ((theirs, ours), (ours, theirs))
    )
    if strays and (spare or not select):
        unused = f", and the data has no {spare[0]!r}" if spare else ""
        raise SlimcutError(
            f"The class {strays[0]!r} of {name} is not among the model's{unused}. Rename the folder, or give "
            f"--classes: the folders' names in the order of the model's outputs."
        )
    return dataset.with_classes(classes)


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
