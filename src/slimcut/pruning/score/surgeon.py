"""Greedy structured Optimal Brain Surgeon (Hassibi and Stork, 1993): the order in which to remove channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

_AT_ONCE = 10  # each round tries to remove one channel in this many


@dataclass(frozen=True)
class Reader:
    """One layer's view of a set of channels, each of which owns `span` consecutive columns.

    Removing the columns S and refitting the rest leaves the error trace(W[S].T @ inverse(P[S, S]) @ W[S]).
    """

    precision: torch.Tensor  # P: these columns' block of the inverse covariance
    weights: torch.Tensor  # W: (columns, outputs), scaled by how much each output matters
    span: int

    def _columns(self, channels: torch.Tensor) -> torch.Tensor:
        return (channels[:, None] * self.span + torch.arange(self.span)).flatten()

    def errors_alone(self) -> torch.Tensor:
        """Each channel's error if it were the only one to go."""
        count = len(self.weights) // self.span
        blocks = self.precision.view(count, self.span, count, self.span).diagonal(dim1=0, dim2=2).movedim(2, 0)
        weights = self.weights.view(count, self.span, -1)
        errors: torch.Tensor = (torch.linalg.inv(blocks) * (weights @ weights.mT)).sum((1, 2))
        return errors

    def _whitened(self, gone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        factor = torch.linalg.cholesky(self.precision[gone[:, None], gone])
        return factor, torch.linalg.solve_triangular(factor, self.weights[gone], upper=False)

    def errors_in_turn(self, channels: torch.Tensor) -> torch.Tensor:
        """What each adds to the error when they go in this order."""
        return self._whitened(self._columns(channels))[1].square().reshape(len(channels), -1).sum(1)

    def without(self, channels: torch.Tensor, others: torch.Tensor) -> "Reader":
        """The view of `others` once `channels` are gone and the layer is refitted."""
        gone, kept = self._columns(channels), self._columns(others)
        factor, whitened = self._whitened(gone)
        link = torch.linalg.solve_triangular(factor, self.precision[gone].index_select(1, kept), upper=False)
        precision = self.precision[kept[:, None], kept].addmm_(link.T, link, alpha=-1)
        return Reader(precision, self.weights[kept].addmm_(link.T, whitened, alpha=-1), self.span)


def removal_errors(readers: Sequence[Reader]) -> torch.Tensor:
    """What each channel adds to the readers' error when its turn comes. Sorting by it gives the order."""
    left = torch.arange(len(readers[0].weights) // readers[0].span)
    order, errors = [], []
    while len(left):
        alone, ranked = torch.stack([reader.errors_alone() for reader in readers]).sum(0).sort(stable=True)
        count = max(1, len(left) // _AT_ONCE)
        in_turn = alone[:1]
        if count > 1:
            in_turn = torch.stack([reader.errors_in_turn(ranked[:count]) for reader in readers]).sum(0)
        # Of two duplicates either is free, but not both: a channel that the others make dearer waits.
        goes = in_turn <= torch.maximum(1.5 * alone[:count], alone[count - 1])
        goes[0] = True
        stays = torch.ones(len(left), dtype=torch.bool)
        stays[ranked[:count][goes]] = False
        order.append(left[ranked[:count][goes]])
        errors.append(in_turn[goes])
        readers = [reader.without(ranked[:count][goes], stays.nonzero()[:, 0]) for reader in readers]
        left = left[stays]
    rising = torch.cat(errors).sort().values
    return rising[torch.cat(order).argsort()]
