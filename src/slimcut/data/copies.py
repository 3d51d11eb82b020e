"""Keep copies of training images out of the images that a model is judged on."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from slimcut.data.batches import Batches
from slimcut.data.images import Images
from slimcut.errors import SlimcutError


def without_copies(batches: Batches, training: Iterable[Images]) -> Batches:
    """A copy has the same pixels, under any name and in any format. The result is empty if all are copies."""
    assert batches.images.digests is not None
    known = [digests for each in training if (digests := each.surveyed().digests) is not None]
    own = ~np.isin(batches.images.digests, np.concatenate([np.zeros(0, np.int64), *known]))
    return batches if own.all() else batches.subset(torch.from_numpy(own).nonzero()[:, 0])


def reportable(batches: Batches, training: Iterable[Images], split: str) -> tuple[Batches, str | None]:
    """The images without the copies, and what to say if there were any."""
    own = without_copies(batches, training)
    if not len(own):
        raise SlimcutError(
            f"All {len(batches):,} {split} images are copies of training images, so they cannot show how good a model "
            f"is. Give other images, or only the folder of classes, from which slimcut then holds some out."
        )
    note = f"{len(batches) - len(own):,} of the {len(batches):,} {split} images are copies of training images"
    return own, f"{note}, and are left out." if len(own) < len(batches) else None


def apart_from(parts: Sequence[Batches], reported: Batches, split: str) -> tuple[list[Batches], str | None]:
    """The other way round: the parts of the training images without copies of the reported ones, which all stay."""
    own = [without_copies(each, [reported.images]) for each in parts]
    if not all(own):
        raise SlimcutError(f"The training images are copies of the {split} images. Give others for one of the two.")
    count = sum(map(len, parts)) - sum(map(len, own))
    note = f"{count:,} training images are copies of {split} images, and are left out. The model may have seen them."
    return own, note if count else None
