"""Any number of labels for each image, scored by mean average precision."""

import copy
import math
from typing import Any, Self

import torch
import torch.nn.functional as F

from slimcut.card import Card
from slimcut.data.batches import Batches
from slimcut.graph.activation import logits_of
from slimcut.metric import Metric
from slimcut.tasks.base import ranked
from slimcut.tasks.per_output import PerOutput

_TEMPERATURE = 2
_PLAIN_SHARE = 0.02


def average_precision(scores: torch.Tensor, truths: torch.Tensor) -> torch.Tensor:
    """For each column: the mean, over its positives, of the precision among all that score as high. NaN without any."""
    falling, order = (-scores.T.contiguous()).sort()
    truths = truths.T.double().gather(1, order)
    ranks = torch.searchsorted(falling, falling, right=True)  # so that ties count together
    return (truths * truths.cumsum(1).gather(1, ranks - 1) / ranks).sum(1) / truths.sum(1)


class Multilabel(PerOutput):
    name = "multilabel"
    metric = Metric("mAP", "%")
    _odds: torch.Tensor | None = None

    def fitted(self, training: Batches) -> Self:
        other = copy.copy(self)
        other._odds = ((training.images.labels.sum(0) + 1) / (len(training) + 2)).logit()
        return other

    def may_change(self, surviving: torch.Tensor, training: Batches) -> torch.Tensor:
        return ~training.images.labels[:, ~surviving].any(1)

    def read(self, result: Any, inputs: torch.Tensor, activation: str | None) -> torch.Tensor:
        return logits_of(super().read(result, inputs, activation), activation)

    def output_scale(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return None if self._odds is None else (self._odds, torch.ones_like(self._odds))

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs), reduction="sum") / len(outputs)

    def imitation(self, outputs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        chances = (wanted / _TEMPERATURE).sigmoid()
        given, least = (Multilabel.loss(self, each / _TEMPERATURE, chances) for each in (outputs, wanted))
        return _TEMPERATURE**2 * (given - least)

    def labels_per_output(self, training: Batches) -> float:
        return float(training.images.labels.sum(0).median())

    def score(self, rows: torch.Tensor) -> float:
        return float(average_precision(*rows.unbind(1)).nanmean().nan_to_num())

    def as_labels(self, outputs: torch.Tensor) -> torch.Tensor:
        return (outputs > 0).float()

    def by_class(self, rows: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        return average_precision(*rows.unbind(1)), rows[:, 1].sum(0).long()

    def skill(self, rows: torch.Tensor) -> torch.Tensor:
        count, share = len(rows), rows[:, 1].double().mean(0)
        luck = float((1 / torch.arange(1, count + 1)).sum() - 1) / max(1, count - 1)  # what a random order adds
        chance = share + (1 - share) * luck
        return (average_precision(*rows.unbind(1)) - chance) / (1 - chance)

    def weigh(self, original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        chances = (original / _TEMPERATURE).sigmoid()
        return change / _TEMPERATURE * ((chances * (1 - chances) + _PLAIN_SHARE) / math.sqrt(original.shape[1])).sqrt()

    def describe(self, outputs: torch.Tensor, card: Card, top: int) -> list[dict[str, Any]]:
        """All the labels that are likelier than not, and at least `top`."""
        rows = [(ranked(each, card, max(top, count := int((each >= 0.5).sum()))), count) for each in outputs.sigmoid()]
        return [{**row, "labels": [each["class"] for each in row["top"][:count]]} for row, count in rows]
