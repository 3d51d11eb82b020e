"""How much of a score, or of a difference between two, may be owed to the choice of images."""

import math
from collections.abc import Callable

import torch

_Z = 1.645  # one-sided 95%
GROUPS = 20
_MARGIN, _WIDEST_MARGIN = 0.05, 0.15  # of the way from guessing to knowing


def jackknife(statistic: Callable[[torch.Tensor], float | torch.Tensor], count: int) -> torch.Tensor:
    """The standard error of any statistic of `count` images, by leaving out each group of them in turn."""
    groups = min(GROUPS, count)
    places = torch.arange(count)
    values = [statistic(places[places % groups != group] if count > 1 else places) for group in range(groups)]
    return (
        torch.stack([torch.as_tensor(each, dtype=torch.float64) for each in values])
        .var(0, correction=0)
        .mul(groups - 1)
        .sqrt()
    )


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


def near_chance(right: torch.Tensor, images: torch.Tensor) -> bool:
    """From the number of right answers and of images in each class.

    Where classes are uneven, naming the commonest scores well. So a model has to beat that, or else beat chance in
    the mean over classes, by a margin that grows with the noise.
    """
    present, total = images > 0, int(images.sum())
    even = 1 / (int(present.sum()) if present.sum() > 1 else len(images))
    commonest = int(images.max()) / total if present.sum() > 1 else even

    def beats(found: float, chance: float) -> bool:
        noise = 2 * math.sqrt(chance * (1 - chance) / total)
        return found >= chance + min(max(_MARGIN * (1 - chance), noise), _WIDEST_MARGIN * (1 - chance))

    by_class = float((right[present] / images[present]).mean())
    return not beats(by_class, even) and not beats(int(right.sum()) / total, commonest)
