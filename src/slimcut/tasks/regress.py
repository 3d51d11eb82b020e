"""One or more numbers for each image, in the labels' own units, scored by mean absolute error."""

import copy
import math
from typing import Any, Self

import torch
import torch.nn.functional as F

from slimcut.card import Card
from slimcut.data.batches import Batches
from slimcut.metric import Metric
from slimcut.tasks.per_output import PerOutput

_SMOOTH = 0.1  # of a label's spread: errors under it count squared


class Regress(PerOutput):
    """Each number is learnt in units of its own spread, so that metres and millimetres train alike."""

    name = "regress"
    metric = Metric("MAE", higher_is_better=False)
    _scale: tuple[torch.Tensor, torch.Tensor] | None = None
    _served: torch.Tensor  # the spread, on the device that trains

    def fitted(self, training: Batches) -> Self:
        other, (spread, centre) = copy.copy(self), torch.std_mean(training.images.labels, 0, correction=0)
        other._scale = centre, spread.where(spread > 0, 1)
        other._served = other._scale[1].to(training.device)
        return other

    def output_scale(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return self._scale

    def _spread(self, like: torch.Tensor) -> torch.Tensor:
        return self._served.to(like.device) if self._scale else like.detach().std(0, correction=0) + 1e-12

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        errors = (outputs.float() - targets) / self._spread(targets)
        return F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=_SMOOTH)

    def imitation(self, outputs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return self.loss(outputs, wanted)

    def batch_score(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs - targets).abs().mean()

    def score(self, rows: torch.Tensor) -> float:
        return float(self.by_class(rows, 0)[0].mean())

    def by_class(self, rows: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        return rows.double().diff(dim=1)[:, 0].abs().mean(0), torch.full(rows.shape[2:], len(rows))

    def skill(self, rows: torch.Tensor) -> torch.Tensor:
        guessing = (rows[:, 1] - rows[:, 1].median(0).values).abs().mean(0)
        return 1 - self.by_class(rows, 0)[0] / guessing.where(guessing > 0, torch.nan)

    def weigh(self, original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        return change / self._spread(original) / math.sqrt(original.shape[1])

    def describe(self, outputs: torch.Tensor, card: Card, top: int) -> list[dict[str, Any]]:
        names = card.classes or tuple(map(str, range(outputs.shape[1])))
        return [{"values": dict(zip(names, row, strict=True))} for row in outputs.tolist()]
