"""Test on a sample whether a trained model is fed as it was trained: its classes' order, normalisation, size and shape.

Each likely mistake is undone in turn. If the model is then right on clearly more of the same images, it was one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from slimcut.card import IMAGENET_MEAN, IMAGENET_STD, RESIZINGS, Card
from slimcut.data.batches import Batches
from slimcut.data.colours import with_colours_of
from slimcut.data.pixels import sides
from slimcut.errors import SlimcutError, raise_if_out_of_memory
from slimcut.loading import USUAL_SIZE, ModelOptions
from slimcut.progress import tracked
from slimcut.workflow.class_order import wrong_order
from slimcut.workflow.noise import clearly_better

_SAMPLE, _LARGER_SAMPLE, _MISSES = 128, 512, 24  # images
_PER_CLASS, _MOST = 10, 2048
_NOISE, _KNOWN_NOISE = 3, 1.5  # standard errors; fewer are enough against a flag that contradicts the model
_FINALISTS = 3
_RETRAIN = " To train it for your setting instead, run `slimcut finetune` first."
_SIZES = (28, 32, 48, 64, 96, 128, 160, 224, 256, 299)
_NORMALISATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.0,), (1 / 255,)),
    (IMAGENET_MEAN, (1 / 255,)),
    ((0.5,), (1.0,)),
)

Guess = Callable[[Batches, bool], torch.Tensor]
"""The class that the model gives each image, with red and blue swapped if asked."""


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
    guess: Guess, images: Batches, others: Batches | None, options: ModelOptions, stated: Card, rescales: bool = False
) -> Misfeeding | None:
    """`images` are tried, and `others` confirm a wrong order. `stated` is what the model itself said.

    Without `others` the model has no head for these classes, and only its normalisation is tested. `rescales` is
    torchvision's `transform_input`.
    """
    classes = images.card.classes or ()
    sample = images.subset(images.images.by_class(max(_PER_CLASS, math.ceil(_SAMPLE / len(classes))))[:_MOST])
    guesses = guess(sample, False)
    right = guesses == sample.images.labels
    stored = set(classes) <= set(stated.classes or ())
    if others is not None and (found := wrong_order(lambda some: guess(some, False), guesses, sample, others, stored)):
        return Misfeeding(found, bool(options.classes))
    if right.all():
        return None
    # Where the weights came with their preprocessing, only a flag can have gone wrong.
    known = bool((options.pretrained or stated.classes) and stated.image_size and stated.mean and stated.std)
    remedies = list(_normalisations(sample, options, stated, known, rescales))
    remedies += _remedies(sample, options, stated, known, float(right.float().mean())) if others is not None else []

    def hits(remedy: _Remedy, some: Batches) -> torch.Tensor:
        try:
            return guess(some.with_card(remedy.card), remedy.swapped) == some.images.labels
        except (SlimcutError, RuntimeError, AssertionError, ValueError) as error:  # it does not run at that size
            raise_if_out_of_memory(error)
            return torch.zeros(len(some), dtype=torch.bool)

    # Most remedies mend few of the images that the model gets wrong, and those few show it.
    missed = sample.subset((~right).nonzero()[:_MISSES, 0])
    first = sample.subset(torch.arange(min(_SAMPLE, len(sample))))
    ranked = remedies
    if len(remedies) > _FINALISTS:
        mended = [(int(hits(each, missed).sum()), each) for each in tracked(remedies, "testing how the model is fed")]
        ranked = [each for count, each in sorted(mended, key=lambda pair: -pair[0]) if 4 * count >= len(missed)]
    scored = [(int(hits(each, first).sum()), each) for each in ranked[:_FINALISTS]]
    hopeful = [each for count, each in sorted(scored, key=lambda pair: -pair[0]) if count > right[: len(first)].sum()]
    if not hopeful:
        return None
    larger = images.subset(images.images.by_class(math.ceil(_LARGER_SAMPLE / len(classes)))[:_LARGER_SAMPLE])
    before = guess(larger, False) == larger.images.labels
    for remedy in hopeful:
        after = hits(remedy, larger)
        old, new = (float(each.float().mean()) for each in (before, after))
        if clearly_better(before, after, _KNOWN_NOISE if known else _NOISE) and new - old >= remedy.least_gain:
            return Misfeeding(
                f"The model is not fed as it was trained. {remedy.cause}, it scores {old:.1%} on {len(larger):,} "
                f"images, but {new:.1%} {remedy.advice}." + _RETRAIN * remedy.typed,
                remedy.typed,
            )
    return None


def _numbers(values: tuple[float, ...] | None) -> str:
    return ",".join(f"{each:.4g}" for each in values or ())


def _remedies(sample: Batches, options: ModelOptions, stated: Card, known: bool, score: float) -> Iterator[_Remedy]:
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
    now = card.image_size or USUAL_SIZE
    own = {stated.image_size, *(() if known else (min(shapes[0]) if shapes else None, *_SIZES))}
    for size in sorted(each for each in own if each and each != now and each <= max(2 * now, USUAL_SIZE)):
        # A smaller size may be chosen on purpose, for speed. It is a mistake only if half the accuracy goes.
        least = max(score, 0.05) if options.image_size and size > now else 0.05
        advice = f"with --image-size {size}"
        yield _Remedy(
            replace(card, image_size=size), f"At an image size of {now} px", advice, bool(options.image_size), least
        )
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
    std, mean = torch.std_mean(pixels, (0, 2, 3))
    return tuple(mean.tolist()), tuple(std.clamp_min(1e-3).tolist())
