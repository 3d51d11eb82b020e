"""A data set's splits, and which of them may guide decisions."""

from dataclasses import dataclass, replace

import torch

from slimcut.data.images import Images, shorter_side
from slimcut.errors import SlimcutError

_HOLD_OUT_SHARE, _HOLD_OUT_MOST = 0.1, 2000


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    train: Images | None
    val: Images | None
    test: Images | None

    @property
    def reported(self) -> tuple[str, Images]:
        """The split behind every reported accuracy. Nothing is trained or decided on it."""
        name, images = ("test", self.test) if self.test else ("val", self.val)
        if not images:
            raise SlimcutError("The data has no val/ or test/ folder to measure accuracy on. Add one beside train/.")
        return name, images

    def for_training(self) -> tuple[Images, Images]:
        """Images to train on, and images to decide on: val/ if test/ is there to report, or else part of train/."""
        if not self.train or len(self.train) < 3:
            raise SlimcutError("The data needs a train/ folder with at least three images.")
        if self.val and self.test:
            return self.train, self.val
        return _hold_out(self.train, min(int(_HOLD_OUT_SHARE * len(self.train)), _HOLD_OUT_MOST))

    def with_unseen_validation(self) -> "Dataset":
        """For weights that may have been trained on all of train/: with one other split, half of it becomes val/."""
        if self.val and self.test:
            return self
        if len(self.reported[1]) < 2:
            raise SlimcutError("One image is too few to decide on and to report on. Add images to val/ and test/.")
        test, val = _hold_out(self.reported[1], len(self.reported[1]) // 2)
        return replace(self, val=val, test=test)

    def typical_size(self) -> int:
        """The median shorter side of a sample of the images."""
        pictures = (self.train or self.reported[1]).pictures
        sides = sorted(map(shorter_side, pictures[:: max(1, len(pictures) // 50)]))
        return sides[len(sides) // 2]


def _hold_out(images: Images, count: int) -> tuple[Images, Images]:
    """The rest, and at least one image. The seed is fixed, so that stages agree."""
    # Evenly spaced in a shuffle sorted by class, so stratified.
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    order, count = order[images.labels[order].argsort(stable=True)], max(1, count)
    held = torch.zeros(len(order), dtype=torch.bool)
    held[order[((torch.arange(count) + 0.5) * len(order) / count).long()]] = True
    return images.subset((~held).nonzero()[:, 0]), images.subset(held.nonzero()[:, 0])
