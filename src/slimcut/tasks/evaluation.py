"""The one way that a model is scored, in any runtime."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from slimcut.card import card_of, example_for
from slimcut.data.batches import Batch, Batches
from slimcut.graph.example import beside
from slimcut.graph.layout import fast_copy
from slimcut.tasks.base import Predict, Task


@dataclass(frozen=True)
class Evaluation:
    task: Task
    rows: torch.Tensor  # one for each image, on the CPU
    classes: int

    @cached_property
    def score(self) -> float:
        return self.task.score(self.rows)

    @property
    def error(self) -> float:
        return self.task.error(self.rows)

    @property
    def near_chance(self) -> bool:
        return self.task.near_chance(self.rows, self.classes)

    @property
    def by_class(self) -> list[float | None]:
        """None for a class that no image shows."""
        scores, counts = (each.tolist() for each in self.task.by_class(self.rows, self.classes))
        return [score if count else None for score, count in zip(scores, counts, strict=True)]

    @property
    def breakdown(self) -> dict[str, float | None]:
        return self.task.breakdown(self.rows)

    @property
    def counts(self) -> list[int]:
        return self.task.by_class(self.rows, self.classes)[1].tolist()

    def subset(self, indices: torch.Tensor | slice) -> "Evaluation":
        return replace(self, rows=self.rows[indices])


def evaluate(task: Task, model: Predict, images: Batches, batches: Iterable[Batch] | None = None) -> Evaluation:
    """On all the images, or on some `batches` of them."""
    predict, rows = predictor(model, images.device) if isinstance(model, nn.Module) else model, []
    with torch.no_grad():
        for inputs, targets in images.to_score() if batches is None else batches:
            outputs = task.read(predict(inputs), inputs, images.card.activation).float()
            rows.append(task.measure(outputs, targets.to(outputs.device)).cpu())
    return Evaluation(task, torch.cat(rows), len(images.card.classes or ()))


def predictor(model: nn.Module, device: torch.device) -> Predict:
    """A fast copy on the device."""
    return fast_copy(model, beside(model, example_for(card_of(model)))).to(device).__call__
