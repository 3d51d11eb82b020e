"""The Task: everything that depends on what a model's outputs mean. See docs/tasks.md."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image

from slimcut.card import Card
from slimcut.data.batches import Batch, Batches
from slimcut.errors import SlimcutError
from slimcut.graph.example import tensors_in
from slimcut.metric import Metric
from slimcut.pruning.distance import Distance, relative_change
from slimcut.tasks.noise import GROUPS, jackknife
from slimcut.tasks.symmetries import Survivors

_T = 1.729  # one-sided 95%, for the jackknife's groups
_MOST_VALUES = 256  # that `predict` prints for one image

Predict = Callable[[torch.Tensor], Any]
"""A model in any runtime."""


class Task:
    """A subclass needs a `metric`, a `loss` and a `measure`. The other methods have defaults that suit any outputs."""

    name = "custom"  # stored with the model; it also says which labels to read from the data
    metric = Metric("score")
    dense = True  # whether the whole picture counts, so that it keeps its shape and is not cropped
    resizable = False  # whether a score at a smaller input size compares with the one before
    compares_sizes = True  # whether its outputs for a smaller input can be taught from those for the whole one
    normalisation: tuple[float, float] | None = (0, 1)  # for a model that does not state its own; None is ImageNet's
    # For a new head's squared weights, against the loss summed over the labels; its features have unit variance.
    head_penalties: tuple[float, ...] = (1,)
    # If set, a teacher with no labels beside it teaches by its outputs alone, so many times softer, on spliced images.
    softening: float | None = None

    @classmethod
    def for_model(cls, card: Card) -> Self:
        return cls()

    # The data

    def label(self, file: Path) -> torch.Tensor:
        """What is known of this image besides its pixels."""
        return torch.zeros((), dtype=torch.long)

    def prepare(self, images: torch.Tensor, labels: torch.Tensor) -> Batch:
        """The model's inputs and the targets, from NCHW images that run from 0 to 1. Chance is seeded."""
        return images, labels

    def fitted(self, training: Batches) -> Self:
        """A copy that knows what it needs of the training labels."""
        return self

    def survivors(self, predict: Predict, training: Batches, validation: Batches) -> Survivors:
        """Which labels stay true when an image is mirrored or shifted, as far as a model in training can tell."""
        unlabelled = [not training.images.labels.any()]
        return Survivors(unlabelled, unlabelled)

    def may_change(self, surviving: torch.Tensor, training: Batches) -> torch.Tensor:
        """For each image, or for all."""
        return surviving.all()

    # The outputs

    def width(self, shape: Sequence[int]) -> int | None:
        """How many classes an output of this shape, for a batch of two, stands for. None if it is not of this task."""
        return 0

    def read(self, result: Any, inputs: torch.Tensor, activation: str | None) -> torch.Tensor:
        """The outputs that the other methods get, from what the model returned."""
        return next(tensors_in(result))

    def output_scale(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """A centre and a spread for each output, if they are far from 0 and 1. The last layer trains in these units."""
        return None

    # Training

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """One number for the batch."""
        raise SlimcutError(f"{type(self).__name__} has no loss. Give the task that the model is for, with --task.")

    def training_loss(self, outputs: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        return self.loss(outputs, targets)

    def imitation(self, outputs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """The loss against a teacher's outputs."""
        return F.mse_loss(outputs, wanted)

    def batch_score(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor | None:
        """For the log of an epoch, if the metric is a mean over images and cheap."""
        return None

    def labels_per_output(self, training: Batches) -> float:
        return len(training) / len(training.card.classes or "1")

    # Scoring

    def measure(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """One row for each image, from which the score of any set of images follows."""
        raise SlimcutError(f"{type(self).__name__} has no measure. Give the task that the model is for, with --task.")

    def score(self, rows: torch.Tensor) -> float:
        return float(rows.double().mean())

    def as_labels(self, outputs: torch.Tensor) -> torch.Tensor:
        """The labels that these outputs would be right for."""
        return outputs

    def by_class(self, rows: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each one's score, and the number of images that show it."""
        return torch.zeros(0), torch.zeros(0, dtype=torch.long)

    def breakdown(self, rows: torch.Tensor) -> dict[str, float | None]:
        """Other figures in the metric's unit, by name. None is for one that these images cannot show."""
        return {}

    def near_chance(self, rows: torch.Tensor, classes: int) -> bool:
        return False

    def error(self, rows: torch.Tensor) -> float:
        """The score's standard error."""
        return float(jackknife(lambda some: self.score(rows[some]), len(rows)))

    def drop(self, before: torch.Tensor, after: torch.Tensor) -> tuple[float, float]:
        """The points lost on the same images, and a 95% upper bound on the true loss."""

        def lost(some: torch.Tensor) -> float:
            return self.metric.lost(self.score(before[some]), self.score(after[some]))

        drop = lost(torch.arange(len(before)))
        return drop, drop + _T * float(jackknife(lost, len(before))) if len(before) > 1 else math.inf

    def clearly_better(self, before: torch.Tensor, after: torch.Tensor, errors: float) -> bool:
        """By so many standard errors, on the same images."""
        drop, bound = self.drop(before, after)
        return -drop > errors * (bound - drop) / _T

    def fewest_images(self, points: float) -> int:
        """That can show a drop of at most so many points."""
        return GROUPS

    def watched(self, training: Batches, validation: Batches) -> torch.Tensor:
        """Training images that speak for the classes which have too few in validation."""
        return torch.zeros(0, dtype=torch.long)

    def hard_cases(self, rows: torch.Tensor) -> torch.Tensor:
        """The images on which a better way of feeding the model would show first."""
        return torch.arange(len(rows))

    def measure_features(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor | None:
        """The rows that a new head on these features would give for images that it has not seen, if that is cheap."""
        return None

    def wrong_order(
        self, predict: Predict, rows: torch.Tensor, sample: Batches, others: Batches, stored: bool
    ) -> str | None:
        """What to say if the outputs stand for the classes in another order."""
        return None

    # Cutting

    def weigh(self, original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        """A linear map of a change to the outputs, whose squares sum to how much it matters. It gets no labels."""
        return relative_change(original, change)

    def distance(self, activation: str | None) -> Distance:
        """By which channels are scored, and the refit and a lower precision are judged."""
        return Distance(self.weigh, torch.Tensor.float)

    # Showing

    def describe(self, outputs: torch.Tensor, card: Card, top: int) -> list[dict[str, Any]]:
        """What `predict` says of each image."""
        return [{"values": each.flatten().tolist()} if each.numel() <= _MOST_VALUES else {} for each in outputs]

    def placed(self, said: dict[str, Any], size: tuple[int, int], card: Card) -> dict[str, Any]:
        """What `describe` said of one image, with any places in the pixels of its file, which is so wide and high."""
        return said

    def picture(self, values: torch.Tensor, card: Card) -> Image.Image | None:
        """Of one image's outputs or targets."""
        if values.ndim != 3 or len(values) not in (1, 3) or not values.is_floating_point():
            return None
        return Image.fromarray((255 * values.clamp(0, 1)).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy())


def ranked(chances: torch.Tensor, card: Card, top: int) -> dict[str, Any]:
    """The likeliest classes of one image. Those that have no names go by their numbers."""
    names, best = card.classes or range(len(chances)), chances.topk(min(top, len(chances)))
    tops = [
        {"class": str(names[label]), "probability": chance}
        for chance, label in zip(*map(torch.Tensor.tolist, best), strict=True)
    ]
    return {**tops[0], "top": tops}
