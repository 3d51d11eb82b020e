"""What the tasks share whose outputs each answer a question of their own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from slimcut.data.batches import Batches
from slimcut.graph.example import tensors_in
from slimcut.pruning.distance import Distance
from slimcut.tasks.base import Predict, Task
from slimcut.tasks.evaluation import evaluate
from slimcut.tasks.noise import jackknife
from slimcut.tasks.symmetries import CHANGES, Survivors

_CHANCE_MARGIN = 0.05
_KNOWN = 0.55  # of skill: a model that takes a left arrow for any arrow has at most 0.5
_SAMPLE, _NOISE = 512, 2.0  # images; standard errors


class PerOutput(Task, ABC):
    """An image's row is its outputs and its targets, as (2, outputs)."""

    dense, resizable = False, True
    normalisation = None
    head_penalties = (1, 10, 100, 1000)  # one number for each image is soon learnt by heart

    @abstractmethod
    def skill(self, rows: torch.Tensor) -> torch.Tensor:
        """For each output, from 0 for a guess to 1 for knowing. NaN where these images cannot show it."""

    def survivors(self, predict: Predict, training: Batches, validation: Batches) -> Survivors:
        """An output survives a change once the model knows it, if the change then costs nothing clear."""
        sample = validation.drawn(_SAMPLE)

        def rows(flip: bool, shift: float) -> torch.Tensor:
            return evaluate(self, predict, sample, sample.in_order(None, "trying augmentations", flip, shift)).rows

        def surviving(changed: torch.Tensor) -> list[bool]:
            def lost(some: torch.Tensor) -> torch.Tensor:
                return (self.skill(plain[some]) - self.skill(changed[some])).nan_to_num()

            unharmed = lost(torch.arange(len(plain))) <= _NOISE * jackknife(lost, len(plain)) + 0.01
            return (unharmed & (self.skill(plain) > _KNOWN)).tolist()

        plain = rows(False, 0)
        return Survivors(*(surviving(rows(*each)) for each in CHANGES))

    def width(self, shape: Sequence[int]) -> int | None:
        return math.prod(shape[1:]) if tuple(shape[:1]) == (2,) and math.prod(shape[2:]) == 1 else None

    def read(self, result: Any, inputs: torch.Tensor, activation: str | None) -> torch.Tensor:
        return next(tensors_in(result)).reshape(len(inputs), -1)

    def measure(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.stack([outputs, targets], 1)

    def near_chance(self, rows: torch.Tensor, classes: int) -> bool:
        return bool(self.skill(rows).nanmean() < _CHANCE_MARGIN)

    def distance(self, activation: str | None) -> Distance:
        return Distance(self.weigh, lambda output: self.read(output, output, activation))
