"""A data set's splits, and which of them may guide decisions."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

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

    @classmethod
    def unsplit(cls, classes: tuple[str, ...], images: Images) -> "Dataset":
        parts = _hold_out(images, min(int(_TEST_SHARE * len(images)), _TEST_MOST))
        if parts is None:
            raise SlimcutError("No class has two different images, so none can be held out to measure accuracy on.")
        return cls(classes, parts[0], None, parts[1], made_split=True)

    @property
    def reported(self) -> tuple[str, Images]:
        """The split behind every reported accuracy. Nothing is trained or decided on it."""
        name, images = ("held-out" if self.made_split else "test", self.test) if self.test else ("val", self.val)
        assert images
        return name, images

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Labels become positions in `classes`, and the images of any other class are left out."""
        label_of = {composed(name): label for label, name in enumerate(classes)}
        labels = torch.tensor([label_of.get(composed(name), -1) for name in self.classes])

        def relabelled(images: Images | None) -> Images | None:
            kept = images and images.subset((labels[images.labels] >= 0).nonzero()[:, 0])
            return replace(kept, labels=labels[kept.labels]) if kept else None

        train, val, test = map(relabelled, (self.train, self.val, self.test))
        if not val and not test:
            raise SlimcutError(f"There are no images of {', '.join(classes[:3])} to measure accuracy on.")
        return Dataset(tuple(classes), train, val, test, self.made_split)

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

    def typical_size(self) -> int | None:
        """The median shorter side of a sample of the images."""
        pictures = (self.train or self.reported[1]).pictures
        shorter = sorted(map(min, filter(None, map(sides, pictures[:: max(1, len(pictures) // 50)]))))
        return shorter[len(shorter) // 2] if shorter else None


def _hold_out(images: Images, count: int) -> tuple[Images, Images] | None:
    """The rest, and about `count` images. Identical files stay together, and a class's only image is never taken."""
    images = images.fingerprinted()
    assert images.fingerprints is not None
    firsts = np.sort(np.unique(images.fingerprints, return_index=True)[1])
    labels = images.labels.numpy()[firsts]
    candidates = firsts[np.bincount(labels)[labels] > 1]
    if not len(candidates):
        return None
    return _spaced(images, candidates, count * len(candidates) // len(images), images.fingerprints)


def _spaced(
    images: Images, candidates: np.ndarray, count: int, contents: np.ndarray | None = None
) -> tuple[Images, Images]:
    """Evenly spaced in a shuffle sorted by class, so stratified. The seed is fixed, so that all commands agree."""
    order = torch.from_numpy(candidates)[torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0))]
    order, count = order[images.labels[order].argsort(stable=True)], max(1, count)
    taken = order[((torch.arange(count) + 0.5) * len(order) / count).long()].numpy()
    contents = np.arange(len(images)) if contents is None else contents
    held = torch.from_numpy(np.isin(contents, contents[taken]))
    return images.subset((~held).nonzero()[:, 0]), images.subset(held.nonzero()[:, 0])
