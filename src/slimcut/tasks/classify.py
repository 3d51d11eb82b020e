"""One class for each image, scored by top-1 accuracy."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F

from slimcut.augmentation import distorted
from slimcut.card import Card
from slimcut.data.batches import Batch, Batches
from slimcut.errors import SlimcutError
from slimcut.graph.activation import logits_of
from slimcut.graph.example import tensors_in
from slimcut.metric import ACCURACY
from slimcut.pruning.distance import Distance
from slimcut.tasks import noise
from slimcut.tasks.base import Predict, Task, ranked
from slimcut.tasks.class_order import wrong_order
from slimcut.tasks.evaluation import evaluate
from slimcut.tasks.symmetries import CHANGES, Survivors, can_tell, much_harder, surviving

_TEMPERATURE = 4
_TRYING = "trying augmentations"
_Change = Callable[[Batches], Iterator[Batch]]
_PER_CLASS, _FEWEST, _MOST = 48, 16, 1024  # images on which augmentations are tried
_DRAWS = 8  # distortions of each of a few
_RARE, _WATCHED = 0.5, 32  # of the mean class's images; how many of such a class are watched


def class_logits(scores: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Along axis 1. A single score is that of the second of two classes."""
    scores = logits_of(scores, activation)
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def softened_divergence(outputs: torch.Tensor, wanted: torch.Tensor, temperature: float) -> torch.Tensor:
    """Of Hinton et al. (2015)."""
    given, wanted = (F.log_softmax(each / temperature, 1) for each in (outputs, wanted))
    return temperature**2 * F.kl_div(given, wanted, reduction="none", log_target=True).sum(1).mean()


def _right(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, 0] == rows[:, 1]


def _counts(batches: Batches) -> torch.Tensor:
    return batches.images.labels.bincount(minlength=len(batches.card.classes or ()))


class Classify(Task):
    """An image's row is the class that scores highest, and its label."""

    name = "classify"
    metric = ACCURACY
    dense, resizable = False, True
    normalisation, softening = None, 4

    def survivors(self, predict: Predict, training: Batches, validation: Batches) -> Survivors:
        changes = [methodcaller("in_order", label=_TRYING, flip=flip, shift=shift) for flip, shift in CHANGES]
        return Survivors(*self._surviving(predict, training, validation, changes))

    def survive_distortion(
        self, predict: Predict, training: Batches, validation: Batches, strength: float
    ) -> list[bool]:
        """For each class. It may move an image across a border in size or colour, so in doubt none does."""
        chance = torch.Generator().manual_seed(0)

        def changed(part: Batches) -> Iterator[Batch]:
            for images, labels in part.in_order(label=_TRYING):
                order = torch.randperm(len(images), generator=chance)  # or some classes would never be turned
                mixed = distorted(images.cpu()[order], torch.full((len(images),), strength), chance)
                yield mixed[order.argsort()].to(images.device), labels

        classes = len(training.card.classes or ())
        sample = validation.subset(validation.images.by_class(max(1, _MOST // classes)))
        draws = chain.from_iterable(changed(sample) for _ in range(min(_DRAWS, max(1, _MOST // len(sample)))))
        scores = (evaluate(self, predict, training, each).score for each in (sample.in_order(label=_TRYING), draws))
        if much_harder(*scores):
            return [False] * classes
        return self._surviving(predict, training, validation, [changed])[0]

    def _surviving(
        self, predict: Predict, training: Batches, validation: Batches, changes: Sequence[_Change]
    ) -> list[list[bool]]:
        """Judged on validation images, with some training images added for the classes that have few."""
        classes = len(training.card.classes or ())
        per_class = max(1, min(_PER_CLASS, _MOST // classes))
        lacking = (min(_FEWEST, per_class) - _counts(validation)).clamp_min(0)
        parts = [
            each.subset(each.images.by_class(most)) for each, most in ((validation, per_class), (training, lacking))
        ]

        def rows(change: _Change) -> torch.Tensor:
            return evaluate(self, predict, training, chain.from_iterable(map(change, parts))).rows

        plain, labels = rows(methodcaller("in_order", label=_TRYING)).T
        if not can_tell(plain, labels, classes):
            return [[False] * classes for _ in changes]
        return [surviving(plain, rows(each)[:, 0], labels, classes, len(parts[0])).tolist() for each in changes]

    def may_change(self, surviving: torch.Tensor, training: Batches) -> torch.Tensor:
        return surviving[training.images.labels]

    def width(self, shape: Sequence[int]) -> int | None:
        return max(2, math.prod(shape[1:])) if tuple(shape[:1]) == (2,) and math.prod(shape[2:]) == 1 else None

    def read(self, result: Any, inputs: torch.Tensor, activation: str | None) -> torch.Tensor:
        scores = next(tensors_in(result))
        if scores.numel() % len(inputs):
            raise SlimcutError(f"The model gives outputs of shape {tuple(scores.shape)} for {len(inputs)} images.")
        return class_logits(scores.reshape(len(inputs), -1), activation)

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(outputs, targets)

    def training_loss(self, outputs: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        """Mixed with the loss against even odds, which is label smoothing, and holds for a subclass's loss too."""
        loss = self.loss(outputs, targets)
        return loss.lerp(-outputs.log_softmax(1).mean().to(loss.dtype), smoothing) if smoothing else loss

    def imitation(self, outputs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return softened_divergence(outputs, wanted, _TEMPERATURE)

    def batch_score(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs.argmax(1) == targets).float().mean()

    def measure(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.stack([outputs.argmax(1), targets], 1)

    def score(self, rows: torch.Tensor) -> float:
        return int(_right(rows).sum()) / len(rows)

    def as_labels(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.argmax(1)

    def by_class(self, rows: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        counts = rows[:, 1].bincount(minlength=classes)
        return rows[_right(rows), 1].bincount(minlength=classes).double() / counts.clamp_min(1), counts

    def near_chance(self, rows: torch.Tensor, classes: int) -> bool:
        return noise.near_chance(*(each[:, 1].bincount(minlength=classes) for each in (rows[_right(rows)], rows)))

    def error(self, rows: torch.Tensor) -> float:
        return math.sqrt(self.score(rows) * (1 - self.score(rows)) / len(rows))

    def drop(self, before: torch.Tensor, after: torch.Tensor) -> tuple[float, float]:
        return noise.drop_bound(_right(before), _right(after))

    def clearly_better(self, before: torch.Tensor, after: torch.Tensor, errors: float) -> bool:
        return noise.clearly_better(_right(before), _right(after), errors)

    def fewest_images(self, points: float) -> int:
        return noise.fewest_images(points)

    def watched(self, training: Batches, validation: Batches) -> torch.Tensor:
        rare = _counts(training) < _RARE * _counts(training).float().mean()
        return training.images.by_class((_WATCHED - _counts(validation)).clamp_min(0) * rare)

    def hard_cases(self, rows: torch.Tensor) -> torch.Tensor:
        return (~_right(rows)).nonzero()[:, 0]

    def measure_features(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Each image's class by ridge regression on all the others, which takes one inverse."""
        features = features - features.mean(0)
        kernel, targets = features @ features.T, F.one_hot(labels).float()
        inverse = torch.linalg.inv(kernel / (kernel.diagonal().mean() + 1e-30) + 1 + torch.eye(len(kernel)))
        return self.measure(targets - inverse @ targets / inverse.diagonal()[:, None], labels)

    def wrong_order(
        self, predict: Predict, rows: torch.Tensor, sample: Batches, others: Batches, stored: bool
    ) -> str | None:
        return wrong_order(lambda some: evaluate(self, predict, some).rows[:, 0], rows[:, 0], sample, others, stored)

    def distance(self, activation: str | None) -> Distance:
        return Distance()

    def describe(self, outputs: torch.Tensor, card: Card, top: int) -> list[dict[str, Any]]:
        own = card.activation == "sigmoid" and outputs[:, 0].any()  # several sigmoids each give their own probability
        return [ranked(each, card, top) for each in (outputs.sigmoid() if own else outputs.softmax(1))]
