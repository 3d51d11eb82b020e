"""Score a classifier on labelled images, in PyTorch, and say when a score is no better than guessing."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from slimcut.card import card_of
from slimcut.data.batches import Batch, Batches
from slimcut.deploy.measure import accuracy, predictions, right_answers
from slimcut.graph.layout import fast_copy
from slimcut.loading import example_for
from slimcut.workflow.feeding import Guess

_MARGIN, _WIDEST_MARGIN = 0.05, 0.15  # of the way from guessing to knowing


def hits(model: nn.Module, batches: Iterable[Batch], device: torch.device) -> torch.Tensor:
    """Which images the model gets right."""
    card = card_of(model)
    model = fast_copy(model, example_for(card)).to(device)
    return right_answers(lambda batch: model(batch.to(device)), batches, card.activation)


def score(model: nn.Module, images: Batches, device: torch.device) -> float:
    return accuracy(hits(model, images.in_order(), device))


def guesser(model: nn.Module, device: torch.device) -> Guess:
    card = card_of(model)
    model = fast_copy(model, example_for(card)).to(device)

    def guess(images: Batches, swapped: bool) -> torch.Tensor:
        def predict(batch: torch.Tensor) -> object:
            return model((batch.flip(1) if swapped else batch).to(device))

        return predictions(predict, images.in_order(), card.activation)[0]

    return guess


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


def are_near_chance(right: torch.Tensor, labels: torch.Tensor, classes: int) -> bool:
    return near_chance(labels[right].bincount(minlength=classes), labels.bincount(minlength=classes))
