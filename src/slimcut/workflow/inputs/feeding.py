"""Test on a sample whether a trained model is fed as it was trained: its normalisation, size, shape and colours.

Each likely mistake is undone in turn. If the model is then clearly better on the same images, it was one.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from slimcut.card import IMAGENET_MEAN, IMAGENET_STD, RESIZINGS, USUAL_SIZE, Card
from slimcut.data.batches import Batches
from slimcut.data.colours import with_colours_of
from slimcut.data.pixels import sides
from slimcut.errors import SlimcutError, raise_if_out_of_memory
from slimcut.loading import ModelOptions
from slimcut.progress import tracked
from slimcut.tasks import Task
from slimcut.tasks.evaluation import Evaluation
from slimcut.units import format_image_size

_SAMPLE, _LARGER_SAMPLE, _MISSES = 128, 512, 24  # images
_PER_CLASS, _MOST = 10, 2048
_NOISE, _KNOWN_NOISE = 3, 1.5  # standard errors; fewer are enough against a flag that contradicts the model
_FINALISTS = 3
_RETRAIN = " To train it for your setting instead, run `slimcut finetune` first."
_SIZES = (28, 32, 48, 64, 96, 128, 160, 224, 256, 299)
_DENSE_SIZES, _DENSE_COST = (128, 224, 256, 512), 4  # a map says as much as several labels, and costs as much
_NORMALISATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.0,), (1 / 255,)),
    (IMAGENET_MEAN, (1 / 255,)),
    ((0.5,), (1.0,)),
)

Measure = Callable[[Batches, bool], Evaluation]
"""The model on some images, with red and blue swapped if asked."""


@dataclass(frozen=True)
class Misfeeding:
    message: str
    typed: bool  # whether the user asked for the setting at fault


@dataclass(frozen=True)
class _Remedy:
    card: Card
    cause: str
    advice: str
    typed: bool
    least_gain: float = 0.05  # a model may do a little better at a size or crop that it was not trained at
    swapped: bool = False


def misfeeding(
    measure: Measure,
    images: Batches,
    found: Evaluation,
    options: ModelOptions,
    stated: Card,
    own_head: bool,
    rescales: bool = False,
) -> Misfeeding | None:
    """`found` is how it does on the `spread_sample`, and `stated` what the model itself said.

    Without its `own_head`, only its normalisation is tested. `rescales` is torchvision's `transform_input`.
    """
    task, sample = found.task, spread_sample(images, found.task)
    cheaper = _DENSE_COST if task.dense else 1
    hard = task.hard_cases(found.rows)[: _MISSES // cheaper]
    if not len(hard):
        return None
    # Where the weights came with their preprocessing, only a flag can have gone wrong.
    known = bool(
        (options.pretrained or stated.classes or stated.task) and stated.image_size and stated.mean and stated.std
    )
    remedies = list(_normalisations(sample, options, stated, known, rescales))
    remedies += _remedies(sample, options, stated, known, found) if own_head else []

    def tried(remedy: _Remedy, some: Batches, before: Evaluation) -> Evaluation:
        try:
            return measure(some.with_card(remedy.card), remedy.swapped)
        except (SlimcutError, RuntimeError, AssertionError, ValueError) as error:  # it does not run at that size
            raise_if_out_of_memory(error)
            return before

    def better(some: Iterable[_Remedy], indices: torch.Tensor, least: float) -> list[_Remedy]:
        before = found.subset(indices)
        gains = [
            (task.metric.fall(tried(each, sample.subset(indices), before).score, before.score), each) for each in some
        ]
        return [each for gain, each in sorted(gains, key=lambda pair: -pair[0]) if gain > least]

    if len(remedies) > _FINALISTS:  # most mend few of the images that the model gets wrong, and those few show it
        gap = task.metric.fall(found.score, found.subset(hard).score)
        remedies = better(tracked(remedies, "testing how the model is fed"), hard, max(gap / 4, 0.01))
    if not (hopeful := better(remedies[:_FINALISTS], torch.arange(min(_SAMPLE, len(sample))), 0)):
        return None
    count, strata = _LARGER_SAMPLE // cheaper, int(images.images.strata.max()) + 1
    larger = images.subset(images.images.by_class(math.ceil(count / strata))[:count])
    before = measure(larger, False)
    for remedy in hopeful:
        after = tried(remedy, larger, before)
        clear = task.clearly_better(before.rows, after.rows, _KNOWN_NOISE if known else _NOISE)
        if clear and task.metric.fall(after.score, before.score) >= remedy.least_gain:
            old, new = (task.metric.show(each.score) for each in (before, after))
            return Misfeeding(
                f"The model is not fed as it was trained. {remedy.cause}, it scores {old} on {len(larger):,} "
                f"images, but {new} {remedy.advice}." + _RETRAIN * remedy.typed,
                remedy.typed,
            )
    return None


def spread_sample(images: Batches, task: Task) -> Batches:
    """Some of each class."""
    count, strata = _SAMPLE // (_DENSE_COST if task.dense else 1), int(images.images.strata.max()) + 1
    return images.subset(images.images.by_class(max(_PER_CLASS, math.ceil(count / strata)))[:_MOST])


def _numbers(values: tuple[float, ...] | None) -> str:
    return ",".join(f"{each:.4g}" for each in values or ())


def _remedies(
    sample: Batches, options: ModelOptions, stated: Card, known: bool, found: Evaluation
) -> Iterator[_Remedy]:
    """Weights whose preprocessing is `known` are tried only with that."""
    card = sample.card
    shapes = [each for each in map(sides, sample.images.pictures[:_MISSES]) if each]
    for resize in [stated.resize] if known else RESIZINGS:
        crop = stated.crop if resize == stated.resize else 1.0
        if resize != card.resize and any(width != height for width, height in shapes):
            cause = f"With its images resized by {card.resize!r}"
            yield _Remedy(
                replace(card, resize=resize, crop=crop), cause, f"with --resize {resize}", bool(options.resize)
            )
    if not known and card.crop < 1:
        yield _Remedy(replace(card, crop=1.0), f"Cropped to {card.crop:.0%}", "with --crop 1", bool(options.crop))
    now, natural = math.prod(card.shape), (shapes[0][::-1] if found.task.dense else min(shapes[0])) if shapes else None
    usual = () if known else (natural, *(_DENSE_SIZES if found.task.dense else _SIZES))
    for other in (
        replace(card, image_size=each)
        for each in dict.fromkeys((stated.image_size, *usual))
        if each and np.max(each) <= 4096
    ):
        if other.shape != card.shape and math.prod(other.shape) <= max(4 * now, USUAL_SIZE**2):
            # A smaller size may be chosen on purpose, for speed. It is a mistake only if half the score goes.
            halved = found.score if found.task.metric.is_share else 1
            least = max(halved, 0.05) if options.image_size and math.prod(other.shape) > now else 0.05
            cause = f"At an image size of {format_image_size(card.image_size)} px"
            advice = f"with --image-size {format_image_size(other.image_size)}"
            yield _Remedy(other, cause, advice, bool(options.image_size), least)
    fitting = with_colours_of(replace(card, pixel_ranges={}), sample.images.own_traits()).pixel_ranges
    for kind in fitting:
        for ends in {fitting[kind], (0, 65535), (0, 255)} - {card.pixel_ranges[kind]}:
            cause = f"With pixel values from {_numbers(card.pixel_ranges[kind])} as black to white"
            advice = "with --pixel-range {:g},{:g}".format(*ends)
            yield _Remedy(
                replace(card, pixel_ranges={**card.pixel_ranges, kind: ends}), cause, advice, bool(options.pixel_range)
            )


def _normalisations(
    sample: Batches, options: ModelOptions, stated: Card, known: bool, rescales: bool
) -> Iterator[_Remedy]:
    card, typed = sample.card, bool(options.mean or options.std)
    assert card.mean and card.std
    channels, pairs = len(card.mean), [(stated.mean, stated.std)] if stated.mean and stated.std else []
    if not known:
        pairs += [*_NORMALISATIONS, _own_normalisation(sample, channels)]
        if rescales:  # what reaches the layers as ImageNet's normalisation, for weights trained without that step
            usual = list(zip(IMAGENET_MEAN, IMAGENET_STD, strict=True))
            pairs.append((tuple(m + s * (2 * m - 1) for m, s in usual), tuple(2 * s * s for _, s in usual)))
    cause = f"Normalised by mean {_numbers(card.mean)} and std {_numbers(card.std)}"
    for pair in dict.fromkeys(pairs):
        means, stds = (each if len(each) == channels else (sum(each) / len(each),) * channels for each in pair)
        if (means, stds) != (card.mean, card.std):
            advice = f"with the normalisation --mean {_numbers(means)} --std {_numbers(stds)}"
            yield _Remedy(replace(card, mean=means, std=stds), cause, advice, typed, 0.02)
    if not known and channels == 3:
        advice = "with red and blue swapped, as OpenCV reads them. Start its forward pass with x = x.flip(1)"
        yield _Remedy(card, "On RGB images", advice, False, swapped=True)


def _own_normalisation(sample: Batches, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    plain = sample.with_card(replace(sample.card, mean=(0,) * channels, std=(1,) * channels))
    pixels = torch.cat([each for each, _ in plain.in_order(torch.arange(min(len(sample), _SAMPLE)))])
    std, mean = torch.std_mean(pixels.cpu(), (0, 2, 3))
    return tuple(mean.tolist()), tuple(std.clamp_min(1e-3).tolist())
