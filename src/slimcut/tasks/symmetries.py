"""Find the classes whose labels survive mirroring and shifting, by asking the model as it learns.

A mirrored left arrow is a right arrow. While a class is not mirrored in training, the model can learn that, and then
says so when it is shown mirrored images. Until it can tell the two apart, they stand out as a pair that it confuses.
"""

import math
from dataclasses import dataclass

import torch

USUAL_SHIFT = 0.0625
CHANGES = ((True, 0.0), (False, USUAL_SHIFT))  # as flip and shift, in the order of Survivors
_MIXED, _APART = 0.6, 0.8  # a pair's wrong answers for each right one; the share of its images that stay in the pair
_CHANCE_MARGIN = 0.1  # of the way from guessing to knowing
_NOISE = 2.5  # standard errors
_HARDER = 0.4  # of the errors on unchanged images


@dataclass(frozen=True)
class Survivors:
    """For each class."""

    flip: list[bool]
    shift: list[bool]


def can_tell(guesses: torch.Tensor, labels: torch.Tensor, classes: int) -> bool:
    """Whether the model knows the classes well enough to be asked."""
    present = labels.unique()
    recall = float(_rates(guesses, labels, classes).diagonal()[present].mean())
    return recall >= 1 / len(present) + _CHANCE_MARGIN * (1 - 1 / len(present))


def much_harder(plain: float, changed: float) -> bool:
    """From the accuracy on the same images. Unlike `surviving`, it gives the change no benefit of the doubt."""
    return plain - changed > _HARDER * (1 - plain)


def _rates(guesses: torch.Tensor, labels: torch.Tensor, classes: int) -> torch.Tensor:
    """The share of each class's images that is taken for each class."""
    counts = torch.zeros(classes, classes).index_put_((labels, guesses), torch.ones(len(labels)), accumulate=True)
    return counts / counts.sum(1, keepdim=True).clamp_min(1)


def surviving(
    plain: torch.Tensor, changed: torch.Tensor, labels: torch.Tensor, classes: int, unseen: int
) -> torch.Tensor:
    """From the guesses on some images as they are and once changed. The model was not trained on the first `unseen`."""
    before, after = (_rates(each, labels, classes) for each in (plain, changed))
    right, wrong = after.diagonal()[:, None] + after.diagonal(), after + after.T
    mixed = (wrong > _MIXED * right) & (wrong + right > 2 * _APART)
    moved = (after > 0.5) & (before < 0.25) & (labels.bincount(minlength=classes) >= 4)[:, None]
    harmed = (mixed | moved | moved.T).fill_diagonal_(False).any(1)
    # Where only some labels change, as near a class's border under a shift, that shows in the sum. But any network
    # finds changed pictures a little harder, in proportion to the errors that it makes anyway.
    losses = ((plain == labels).float() - (changed == labels).float())[:unseen]
    if losses.sum() > max(_NOISE * math.sqrt(losses.abs().sum()), _HARDER * int((plain != labels)[:unseen].sum())):
        harmed |= torch.zeros(classes).index_add_(0, labels[:unseen], losses) > 0
    return ~harmed
