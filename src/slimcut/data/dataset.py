"""A data set's splits, and which of them may guide decisions."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from slimcut.data.images import Images
from slimcut.data.pixels import sides
from slimcut.errors import SlimcutError

_VALIDATION_SHARE, _VALIDATION_MOST = 0.1, 2000
_TEST_SHARE, _TEST_MOST = 0.2, 10_000


def composed(name: str) -> str:
    """macOS may store an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    train: Images | None
    val: Images | None
    test: Images | None
    made_split: bool = False  # whether `test` was held out here, from images that came without a split
    task: str = "classify"  # that its labels are for
    mask_values: tuple[int, ...] | None = None  # the value that each class has in the masks
    mask_with: Mapping[int, str] = field(default_factory=dict)  # for each value that occurs, a mask that has it
    unlabelled: frozenset[str] = frozenset()  # of "train" and "reported": the images that came with no labels
    no_labels: str = ""  # what to say of that if the model needs them
    new_ids: bool = False  # of a detector: whether its classes have other numbers than in the user's label files

    @classmethod
    def of(cls, task: str, classes: tuple[str, ...], splits: Mapping[str, Images]) -> "Dataset":
        """With train/ alone, part of it is held out."""
        if splits.keys() != {"train"}:
            return cls(classes, splits.get("train"), splits.get("val"), splits.get("test"), task=task)
        parts = _hold_out(splits["train"], min(int(_TEST_SHARE * len(splits["train"])), _TEST_MOST))
        if parts is None:
            raise SlimcutError("No class has two different images, so none can be held out to measure a score on.")
        return cls(classes, parts[0], None, parts[1], made_split=True, task=task)

    @property
    def reported(self) -> tuple[str, Images]:
        """The split behind every reported score. Nothing is trained or decided on it."""
        name, images = ("held-out" if self.made_split else "test", self.test) if self.test else ("val", self.val)
        assert images
        return name, images

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Labels become positions in `classes`. The images of any other class, or its column, are left out."""
        label_of = {composed(name): label for label, name in enumerate(classes)}
        labels = torch.tensor([label_of.get(composed(name), -1) for name in self.classes])

        def relabelled(images: Images | None) -> Images | None:
            if images and images.labels.ndim == 2:
                return replace(images, labels=images.labels @ (labels[:, None] == torch.arange(len(classes))).float())
            kept = images and images.subset((labels[images.labels] >= 0).nonzero()[:, 0])
            return replace(kept, labels=labels[kept.labels]) if kept else None

        train, val, test = map(relabelled, (self.train, self.val, self.test))
        train = self.train if self.unlabelled else train
        if not val and not test:
            raise SlimcutError(f"There are no images of {', '.join(classes[:3])} to measure accuracy on.")
        return replace(self, classes=tuple(classes), train=train, val=val, test=test)

    def with_outputs(self, count: int, values: Sequence[int] | None, names: Sequence[str] | None) -> "Dataset":
        """For a segmenter of so many outputs, which stand for these mask `values` if it says so."""
        if not values:
            own = sorted(self.mask_with) if names and len(self.mask_with) == count else self.mask_values or ()
            values = own if len(own) == count else range(count)
        for value in (value for value in self.mask_with if value not in values):
            span = f"{values[0]} to {values[-1]}" if len(values) > 5 else ", ".join(map(str, values))
            raise SlimcutError(
                f"{self.mask_with[value]} has the mask value {value}, but the model's {count} outputs stand for "
                f"{span}. If it marks pixels that have no class, pass --ignore {value}."
            )
        return replace(self, classes=tuple(names or map(str, values)), mask_values=tuple(values))

    def for_training(self) -> tuple[Images, Images]:
        """Images to train on, and images to decide on: val/ if test/ is there to report, or else part of train/."""
        if not self.train or len(self.train) < 3:
            raise SlimcutError("The data needs a train/ folder with at least three images. Give the folder above it.")
        if self.val and self.test:
            return self.train, self.val
        count = min(int(_VALIDATION_SHARE * len(self.train)), _VALIDATION_MOST)
        return _hold_out(self.train, count) or _spaced(self.train, np.arange(len(self.train)), count)

    def with_unseen_validation(self) -> "Dataset":
        """For weights that may have been trained on all of train/: with one other split, half of it becomes val/."""
        if self.val and self.test:
            return self
        images = self.reported[1]
        halves = _hold_out(images, len(images) // 2) or _spaced(images, np.arange(len(images)), len(images) // 2)
        if not len(halves[0]):
            raise SlimcutError("The images are too few to decide on and to report on. Add images to val/ and test/.")
        return replace(self, val=halves[1], test=halves[0])

    def typical_sides(self) -> list[tuple[int, int]]:
        """The width and height of a sample of the images."""
        pictures = (self.train or self.reported[1]).pictures
        return list(filter(None, map(sides, pictures[:: max(1, len(pictures) // 50)])))


def _hold_out(images: Images, count: int) -> tuple[Images, Images] | None:
    """The rest, and about `count` images. Identical files stay together, and a class's only image is never taken."""
    images = images.fingerprinted()
    assert images.fingerprints is not None
    firsts = np.sort(np.unique(images.fingerprints, return_index=True)[1])
    labels = images.strata.numpy()[firsts]
    candidates = firsts[np.bincount(labels)[labels] > 1]
    if not len(candidates):
        return None
    return _spaced(images, candidates, count * len(candidates) // len(images), images.fingerprints)


def _spaced(
    images: Images, candidates: np.ndarray, count: int, contents: np.ndarray | None = None
) -> tuple[Images, Images]:
    """Evenly spaced in a shuffle sorted by class, so stratified. The seed is fixed, so that all commands agree."""
    order = torch.from_numpy(candidates)[torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0))]
    order, count = order[images.strata[order].argsort(stable=True)], max(1, count)
    taken = order[((torch.arange(count) + 0.5) * len(order) / count).long()].numpy()
    contents = np.arange(len(images)) if contents is None else contents
    held = torch.from_numpy(np.isin(contents, contents[taken]))
    return images.subset((~held).nonzero()[:, 0]), images.subset(held.nonzero()[:, 0])
