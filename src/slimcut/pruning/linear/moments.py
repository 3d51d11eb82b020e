"""Running means and covariances of a layer's patches, and the ridge regression that they define."""

import torch

from slimcut.devices import cpu_has
from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import integer_product

_STRIP = 768  # the Gram matrix is symmetric, so it is filled in strips that stop at the diagonal
_WIDE, _MOST_ROWS = 512, 2**31 // 128**2  # columns, from which 8 bits pay; rows, whose sums int32 holds
_LEAST_RIDGE = 3e-4
_RIDGE = 0.12  # times columns / rows
_DEAD = 0.01  # a column is regularised as if it had at least this share of the mean variance


class Moments:
    """For each part of a layer. Memory does not depend on how many rows are added."""

    def __init__(self, centred: bool = True) -> None:
        self._centred = centred
        self.rows = 0
        self._weight = self._distinct = 0.0

    def add(self, patches: torch.Tensor, targets: torch.Tensor, weight: float = 1, distinct: float = 1) -> None:
        """(parts, rows, columns), which is overwritten, and (parts, rows, outputs). Each row counts `weight` times.

        If rows repeat, they tell only as much as the share `distinct` of them would.
        """
        parts, rows, columns = patches.shape
        if not self.rows:
            self.mean = patches.new_zeros(parts, 1, columns)
            self.target_mean = patches.new_zeros(parts, 1, targets.shape[2])
            self._gram = patches.new_zeros(parts, columns, columns)
            self._cross = patches.new_zeros(parts, columns, targets.shape[2])
        self.rows += rows
        self._distinct += distinct * rows
        self._weight += weight * rows
        if self._centred:
            # Chan's update. Measured from this point, the rows also carry the term for the mean's movement.
            share = weight * rows / self._weight
            moves = [each.mean(1, True) - mean for each, mean in ((patches, self.mean), (targets, self.target_mean))]
            back = 1 - (1 - share) ** 0.5
            patches -= self.mean + back * moves[0]
            targets = targets - (self.target_mean + back * moves[1])
            self.mean += share * moves[0]
            self.target_mean += share * moves[1]
        if columns >= _WIDE and rows <= _MOST_ROWS and patches.is_cpu and cpu_has("avx512_vnni"):
            for part in zip(patches, targets, self._gram, self._cross, strict=True):
                _add_in_8_bits(*part, weight)
            return
        for start in range(0, columns, _STRIP):
            end = start + _STRIP
            self._gram[:, start:end, :end].baddbmm_(patches[:, :, start:end].mT, patches[:, :, :end], alpha=weight)
        self._cross.baddbmm_(patches.mT, targets, alpha=weight)

    def _factor(self, gram: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The Cholesky factor of `gram` plus a ridge, and that ridge. Fewer rows get a stronger one."""
        variances = gram.diagonal(dim1=1, dim2=2)
        floor = _DEAD * variances.mean(1, keepdim=True) + _DEAD**2 * variances.mean() + 1e-12 * self._weight
        ridge = (_LEAST_RIDGE + _RIDGE * gram.shape[1] / self._distinct) * (variances + floor)
        for _ in range(6):
            variances += ridge
            factor, failed = torch.linalg.cholesky_ex(gram)  # reads the lower triangle only
            if not failed.any() and factor.diagonal(dim1=1, dim2=2).isfinite().all():
                return factor, ridge
            variances -= ridge
            ridge = 10 * ridge  # rounding has made it indefinite
        raise SlimcutError("The model's activations are not finite on the calibration data.")

    def dead(self) -> torch.Tensor:
        """Which columns hardly vary, as (parts, columns) on the CPU."""
        variances = self._gram.diagonal(dim1=1, dim2=2)
        return (variances <= _DEAD**2 * variances.mean()).cpu()

    def precision(self) -> torch.Tensor:
        """The inverse of the regularised covariance, in float64 on the CPU."""
        return torch.cholesky_inverse(self._factor(self._gram.cpu().double())[0]) * self._weight

    def solve(self, prior: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The matrix and intercept that best give the targets, with the matrix drawn toward `prior`.

        From then on the targets count as what these leave of them, so the next solution is a change to this one.
        """
        factor, ridge = self._factor(self._gram.clone())
        matrix = torch.cholesky_solve(self._cross + ridge[:, :, None] * prior.mT, factor)
        intercept = (self.target_mean - self.mean @ matrix)[:, 0]
        self._cross, self.target_mean = ridge[:, :, None] * (matrix - prior.mT), torch.zeros_like(self.target_mean)
        return matrix.mT, intercept


def _add_in_8_bits(
    patches: torch.Tensor, targets: torch.Tensor, gram: torch.Tensor, cross: torch.Tensor, weight: float
) -> None:
    """Seven times as fast as float32. The sums are exact for the rounded values, so the rounding is only a faint ridge.

    In bfloat16 the sums themselves would be rounded, and the matrix could become indefinite.
    """
    (left, steps), (right, target_steps) = _rounded(patches), _rounded(targets.clone())
    for start in range(0, len(steps), _STRIP):
        end = start + _STRIP
        sums = integer_product(left[:, start:end].T, left[:, :end]) * steps[:end]
        gram[start:end, :end].addcmul_(sums, steps[start:end, None], value=weight)
    if len(target_steps):
        cross.addcmul_(integer_product(left.T, right) * target_steps, steps[:, None], value=weight)


def _rounded(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In int8, with each column's step. Uses the values up."""
    steps = (torch.maximum(values.amax(0), -values.amin(0)) / 127).clamp_min(1e-30)
    return values.div_(steps).round_().to(torch.int8), steps
