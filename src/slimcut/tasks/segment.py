"""One class for each pixel, scored by the mean over classes of intersection over union."""

import colorsys
import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image

from slimcut.card import NO_CLASS, Card
from slimcut.data.batches import Batches
from slimcut.graph.example import tensors_in
from slimcut.metric import Metric
from slimcut.pruning.distance import Distance, class_change
from slimcut.tasks.base import Predict, Task
from slimcut.tasks.classify import class_logits, softened_divergence
from slimcut.tasks.symmetries import Survivors, can_tell, surviving

_TEMPERATURE = 2
_BALANCE = 0.5  # a pixel counts by this power of its class's rarity, since in the mean IoU every class counts alike
_RAREST = 1e-3  # of the pixels: a rarer class counts no more
_COUNTED, _TRIED = 512, 32  # images for the classes' shares, and for trying the mirror
_CHANCE_MARGIN = 0.05
_LARGE = 128 * 128  # pixels
_GOLDEN = (math.sqrt(5) - 1) / 2


def colour_of(number: int) -> tuple[int, int, int]:
    """Neighbouring classes get distant hues. The first, which is often the background, is dark."""
    shade = colorsys.hsv_to_rgb(number * _GOLDEN % 1, (0.85, 0.5, 0.75)[number % 3], (0.95, 0.95, 0.65)[number % 3])
    red, green, blue = (round(255 * each) for each in shade) if number else (40, 44, 60)
    return red, green, blue


def _weights(classes: torch.Tensor, count: int) -> torch.Tensor:
    """For each class, from pixels' classes. Their mean over those pixels is 1."""
    shares = classes.flatten().bincount(minlength=count)[:count].float()
    shares /= shares.sum().clamp_min(1)
    weights = shares.clamp_min(_RAREST) ** -_BALANCE
    return weights / (weights * shares).sum().clamp_min(1e-6)


class Segment(Task):
    """An image's row is, for each class, the pixels that are rightly given it, that have it, and that are given it."""

    name = "segment"
    metric = Metric("mIoU", "%")
    normalisation, resizable = None, True
    _class_weights: torch.Tensor | None = None

    def fitted(self, training: Batches) -> Self:
        masks = [each[:, ::2, ::2].cpu() for _, each in training.drawn(_COUNTED).in_order(label="counting pixels")]
        other = copy.copy(self)
        other._class_weights = _weights(torch.cat(masks), len(training.card.classes or ())).to(training.device)
        return other

    def survivors(self, predict: Predict, training: Batches, validation: Batches) -> Survivors:
        """A mask moves with its image, but in the mirror a left eye is a right one."""
        sample, classes = validation.drawn(_TRIED), len(training.card.classes or ())

        def pixels(flip: bool) -> torch.Tensor:
            pairs = []
            for images, masks in sample.in_order(None, "trying augmentations", flip):
                guesses = self.read(predict(images), images, sample.card.activation).max(1).indices
                pair = torch.stack([guesses, masks])
                pairs.append((pair.flip(3) if flip else pair)[..., ::2, ::2].flatten(1).cpu())
            return (both := torch.cat(pairs, 1))[:, both[1] != NO_CLASS]

        (plain, labels), flips = pixels(False), [False] * classes
        if len(labels) and can_tell(plain, labels, classes):
            flips = surviving(plain, pixels(True)[0], labels, classes, unseen=0).tolist()
        return Survivors(flips, [True] * classes)

    def width(self, shape: Sequence[int]) -> int | None:
        return max(2, shape[1]) if len(shape) == 4 and math.prod(shape[2:]) > 1 else None

    def read(self, result: Any, inputs: torch.Tensor, activation: str | None) -> torch.Tensor:
        logits, size = class_logits(next(tensors_in(result)), activation), inputs.shape[2:]
        return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear")

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """A sum over the labelled pixels, so that a batch without any gives 0."""
        weights = None if self._class_weights is None else self._class_weights.to(outputs.device)
        total = F.cross_entropy(outputs, targets, weights, ignore_index=NO_CLASS, reduction="sum")
        return total / (targets != NO_CLASS).sum().clamp_min(1)

    def training_loss(self, outputs: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        """Neighbours say much the same, so on a CPU a large map gives a random half of its rows and columns."""
        if targets[0].numel() < _LARGE or not targets.is_cpu:
            return self.loss(outputs, targets)
        rows, columns = (slice(start, None, 2) for start in torch.randint(2, (2,)).tolist())
        return self.loss(outputs[..., rows, columns], targets[..., rows, columns])

    def imitation(self, outputs: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return softened_divergence(outputs[..., ::2, ::2], wanted[..., ::2, ::2], _TEMPERATURE)

    def labels_per_output(self, training: Batches) -> float:
        return math.inf

    def measure(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if outputs.shape[2:] != targets.shape[1:]:  # a cut has made its input smaller, but not its masks
            outputs = F.interpolate(outputs, targets.shape[1:], mode="bilinear")
        classes, truths = outputs.shape[1], targets.flatten(1)
        guesses = outputs.max(1).indices.flatten(1).where(truths != NO_CLASS, NO_CLASS)  # max is faster than argmax
        pixels = torch.stack([truths.where(guesses == truths, NO_CLASS), truths, guesses], 1)
        return pixels.new_zeros(len(pixels), 3, NO_CLASS + 1).scatter_add_(2, pixels, torch.ones_like(pixels))[
            ..., :classes
        ]

    def score(self, rows: torch.Tensor) -> float:
        overlaps, counts = self.by_class(rows, 0)
        return float(overlaps[counts > 0].mean().nan_to_num())

    def as_labels(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.max(1).indices

    def by_class(self, rows: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        right, true, given = rows.sum(0).double()
        return right / (true + given - right).clamp_min(1), (rows[:, 1] > 0).sum(0)

    def near_chance(self, rows: torch.Tensor, classes: int) -> bool:
        """Against the better of naming the commonest class everywhere and guessing in proportion."""
        true = rows[:, 1].sum(0)
        shares = true[true > 0] / true.sum()
        if len(shares) < 2:
            return False
        chance = max(float(shares.max()) / len(shares), float((shares / (2 - shares)).mean()))
        return self.score(rows) < chance + _CHANCE_MARGIN * (1 - chance)

    def weigh(self, original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        classes = original.max(1, keepdim=True).indices
        weights = _weights(classes, original.shape[1])[classes] / original[0, 0].numel()
        return class_change(original, change) * weights.sqrt().repeat(2, 1, 1, 1)

    def distance(self, activation: str | None) -> Distance:
        return Distance(self.weigh, lambda output: class_logits(output[..., ::2, ::2], activation))

    def describe(self, outputs: torch.Tensor, card: Card, top: int) -> list[dict[str, Any]]:
        """The classes that are found, by their `share` of the pixels, with their mean probability on those."""
        names, described = card.classes or range(outputs.shape[1]), []
        for chances, classes in zip(*outputs.softmax(1).flatten(2).max(1), strict=True):
            pixels, sums = (classes.cpu().bincount(each) for each in (None, chances.cpu()))
            tops = [
                {
                    "class": str(names[at]),
                    "share": int(pixels[at]) / len(classes),
                    "probability": float(sums[at] / pixels[at]),
                }
                for at in pixels.argsort(descending=True)[: int(pixels.count_nonzero())].tolist()
            ]
            described.append({**tops[0], "top": tops})
        return described

    def picture(self, values: torch.Tensor, card: Card) -> Image.Image:
        """With a palette, whose indices are the values that the classes have in the user's masks."""
        own = card.mask_values or range(NO_CLASS)
        table, palette = torch.full((NO_CLASS + 1,), NO_CLASS, dtype=torch.uint8), [(255, 255, 255)] * (NO_CLASS + 1)
        for number, value in enumerate(own):
            table[number], palette[value] = value, palette[value] if value == NO_CLASS else colour_of(number)
        mask = Image.fromarray(table[(values.argmax(0) if values.ndim == 3 else values).cpu()].numpy())
        mask.putpalette([level for colour in palette for level in colour])
        return mask
