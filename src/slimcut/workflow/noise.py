"""How many accuracy points a model may really have lost, given what a sample of images shows."""

import math

import torch

_Z = 1.645  # one-sided 95%


def drop_bound(before: torch.Tensor, after: torch.Tensor) -> tuple[float, float]:
    """The points lost on these images, and an upper bound on the true loss. Each tensor says which images were right.

    Both models see the same images, so only those on which they differ add noise (Bonett and Price, 2012).
    """
    lost, won, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    drop = (lost - won) / count
    worse, better = (lost + 1) / (count + 2), (won + 1) / (count + 2)
    error = math.sqrt((worse + better - (worse - better) ** 2) / (count + 2))
    return 100 * drop, 100 * max(drop, worse - better + _Z * error)


def fewest_images(points: float) -> int:
    """Under this many, even a model that agrees on every image cannot be shown to be within `points`."""
    return math.ceil(100 * _Z * math.sqrt(2) / points) - 2


def clearly_better(before: torch.Tensor, after: torch.Tensor, errors: float = 3) -> bool:
    """McNemar's test, at so many standard errors. Each tensor says which of the same images were right."""
    won, lost = int((after & ~before).sum()), int((before & ~after).sum())
    return won > lost and won - lost >= errors * math.sqrt(won + lost)
