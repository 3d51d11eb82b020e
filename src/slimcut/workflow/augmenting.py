"""Show a model in training some images mirrored and shifted, to learn which classes may be augmented so."""

from collections.abc import Callable

import torch

from slimcut.data.batches import Batches, augmented
from slimcut.training.augmentation import USUAL_SHIFT, Survivors, can_tell, surviving

_PER_CLASS, _FEWEST, _MOST = 48, 16, 1024  # images

Classify = Callable[[torch.Tensor], torch.Tensor]
"""From images to the logits of their classes."""


def survivors(classify: Classify, training: Batches, validation: Batches, classes: int) -> Survivors:
    """Judged on validation images, with some training images added for the classes that have few."""
    per_class = max(1, min(_PER_CLASS, _MOST // classes))
    unseen = validation.images.by_class(per_class)
    lacking = (min(_FEWEST, per_class) - validation.images.labels.bincount(minlength=classes)).clamp_min(0)
    parts = ((validation, unseen), (training, training.images.by_class(lacking)))
    labels = torch.cat([batches.images.labels[order] for batches, order in parts])
    generator = torch.Generator().manual_seed(0)

    def guesses(mirror: bool, shift: float) -> torch.Tensor:
        found = []
        for images, _ in (each for batches, order in parts for each in batches.in_order(order, "trying augmentations")):
            reach = round(shift * images.shape[-1])
            moves = torch.randint(-reach, reach + 1, (2, len(images)), generator=generator)
            changed = augmented(images.permute(0, 2, 3, 1), moves, torch.full((len(images),), mirror))
            with torch.no_grad():
                found.append(classify(changed.permute(0, 3, 1, 2).contiguous()).argmax(1).cpu())
        return torch.cat(found)

    plain = guesses(False, 0)
    if not can_tell(plain, labels, classes):
        return Survivors([False] * classes, [False] * classes)
    changes = ((True, 0), (False, USUAL_SHIFT))
    return Survivors(*(surviving(plain, guesses(*each), labels, classes, len(unseen)).tolist() for each in changes))
