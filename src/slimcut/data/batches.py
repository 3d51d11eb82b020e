"""Serve normalised batches on one device: from its memory if the images fit, and from disk if not."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from slimcut.augmentation import random_moves, relit, shifted, zoomed
from slimcut.card import Card
from slimcut.data.colours import with_colours_of
from slimcut.data.images import DECODERS, Images, UnreadableImagesError, decode_all
from slimcut.data.mask_files import fitted_mask
from slimcut.devices import CPU, own_chance, seed_chance
from slimcut.progress import tracked

MEMORY_LIMIT = 500_000_000  # bytes of pixels for one split
_CHUNK = 256
_GEOMETRY = ("image_size", "crop", "interpolation", "resize", "fill", "mask_values", "ignore", "full_size")
_EVAL_PIXELS, _ACCELERATED = 128 * 32 * 32, 16  # in a batch; how many times as many on an accelerator
_PREPARED_PIXELS = 8_000_000

Batch = tuple[torch.Tensor, torch.Tensor]
Prepare = Callable[[torch.Tensor, torch.Tensor], Batch]


class Batches:
    """Pairs of inputs and targets. A mask is held as one more channel of its image, so that it moves with it."""

    def __init__(self, images: Images, card: Card) -> None:
        """Reads every image, also of a set that will stream, so that a bad file stops the run now."""
        assert card.mean
        self.card, self.device, self._colours = card, CPU, len(card.mean)
        self._prepare: Prepare | None = None
        self._pixels: torch.Tensor | None = None
        self.images, self._rows = images, torch.arange(len(images))  # of those pixels, which a subset shares
        self._hold()
        if bad := self.images.among(self.images.problems):
            raise UnreadableImagesError([self.images.problems[str(images.pictures[index])] for index in bad])

    def _hold(self) -> None:
        shape = (len(self), *self.card.shape, self._colours + bool(self.images.masks))
        if math.prod(shape) > MEMORY_LIMIT:
            self.images = self.images.surveyed()
            return
        self._pixels = torch.empty(shape, dtype=torch.uint8)
        self.images = images = self.images.surveyed(self.card, self._pixels[..., : self._colours])
        for rows in tracked(self._rows.split(_CHUNK), "reading masks") if images.masks and not images.problems else ():
            self._pixels[rows, ..., -1] = self._masks(images.subset(rows))

    def __len__(self) -> int:
        return len(self.images)

    def _changed(self, **attributes: Any) -> "Batches":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def served(self, device: torch.device, prepare: Prepare | None = None) -> "Batches":
        """On that device, which then holds the pixels. `prepare` gets them from 0 to 1, ahead of normalisation."""
        pixels = None if self._pixels is None else self._pixels.to(device)
        return self._changed(device=device, _pixels=pixels, _prepare=prepare)

    def subset(self, indices: torch.Tensor) -> "Batches":
        return self._changed(images=self.images.subset(indices), _rows=self._rows[indices])

    def with_labels(self, labels: torch.Tensor) -> "Batches":
        return self._changed(images=replace(self.images, labels=labels))

    def drawn(self, count: int) -> "Batches":
        """A fixed random sample."""
        return self.subset(self.images.draw(count))

    def with_card(self, card: Card) -> "Batches":
        """Decodes again only what the other card changes."""
        if any(getattr(card, key) != getattr(self.card, key) for key in _GEOMETRY):
            return type(self)(self.images, card).served(self.device, self._prepare)
        recoloured = (card.pixel_ranges, card.background) != (self.card.pixel_ranges, self.card.background)
        if not recoloured or self._pixels is None or not (special := self.images.among(self.images.traits)):
            return self._changed(card=card)
        pixels = self._pixels[self._rows]
        for rows in tracked(torch.tensor(special).split(_CHUNK), "reading images"):
            pixels[rows, ..., : self._colours] = decode_all(self.images.subset(rows).pictures, card).to(self.device)
        return self._changed(card=card, _pixels=pixels, _rows=torch.arange(len(self)))

    def in_order(
        self, order: torch.Tensor | None = None, label: str = "scoring", flip: bool = False, shift: float = 0
    ) -> Iterator[Batch]:
        """Every image once. No batch has a single image if that can be avoided: models may squeeze it."""
        generator = torch.Generator().manual_seed(0)
        for indices, pixels in self._read(self._parts(order, label)):
            if flip or shift:
                moves = random_moves(torch.full((len(indices),), shift), self.card.shape, generator).to(self.device)
                pixels = shifted(pixels, moves, torch.full((len(indices),), flip, device=self.device))
            yield self._finished(*self._split(pixels, indices), seed=int(indices[0]))

    def _parts(self, order: torch.Tensor | None, label: str) -> Iterable[torch.Tensor]:
        order = torch.arange(len(self)) if order is None else order
        most = _EVAL_PIXELS * (1 if self.device.type == "cpu" else _ACCELERATED)
        size = max(8, most // math.prod(self.card.shape))
        parts = order.tensor_split(math.ceil(len(order) / size)) if len(order) else ()
        return tracked(parts, label) if label else parts

    def at_one_size(self) -> "Batches":
        """To score a file whose input has one size. Only a detector's images are otherwise scored at several."""
        return self

    def to_score(self, order: torch.Tensor | None = None) -> Iterator[Batch]:
        """In order. Masks keep the size that they had before a cut, so that scores from before and after compare."""
        order, card = torch.arange(len(self)) if order is None else order, self.card
        for images, targets in self.in_order(order):
            if self.images.masks and card.full_size:
                some, order = self.images.subset(order[: len(images)]), order[len(images) :]
                targets = self._masks(some, replace(card, image_size=card.full_size)).long()
            yield images, targets

    def steps(self, batch_size: int) -> int:
        return max(1, len(self) // batch_size)

    def _epoch(
        self, batch_size: int, seed: int | None, skip: int, part: tuple[int, int]
    ) -> tuple[list[torch.Tensor], torch.Generator | None]:
        """The positions in that part of each batch, and the generator to go on drawing from."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        batches = torch.randperm(len(self), generator=generator).split(batch_size)[skip : self.steps(batch_size)]
        return [each.tensor_split(part[1])[part[0]] for each in batches], generator

    def rows_served(self, batch_size: int, seed: int, skip: int, part: tuple[int, int]) -> Sequence[torch.Tensor]:
        """The positions of the images in each batch that `shuffled` gives for these, on the device."""
        parts = self._epoch(batch_size, seed, skip, part)[0]
        return torch.cat(parts).to(self.device).split_with_sizes([len(each) for each in parts])

    def shuffled(
        self,
        batch_size: int,
        flip: bool | torch.Tensor = False,
        shift: float | torch.Tensor = 0,
        zoom: float = 0,
        jitter: float = 0,
        window: float = 1,
        *,
        seed: int | None = None,
        skip: int = 0,
        part: tuple[int, int] = (0, 1),
    ) -> Iterator[Batch]:
        """One epoch of whole batches. `flip` and `shift`, a share of the side, may hold a value for each image.

        A `seed` fixes the order and each image's augmentation, whichever batches are skipped, and whichever `part` of
        each batch, as (number, count), is asked for.
        """
        (parts, generator), count = self._epoch(batch_size, seed, skip, part), len(self)
        moves = random_moves(torch.as_tensor(shift).expand(count), self.card.shape, generator).to(self.device)
        mirrored = ((torch.rand(count, generator=generator) < 0.5) & flip).to(self.device)
        draws = (2 * torch.rand(count, 5, generator=generator) - 1).to(self.device)
        seeds = torch.randint(2**31, (count,), generator=generator)
        # A GPU waits for each list of indices that it is sent, so it prepares many batches at once.
        many = self.device.type != "cpu" and self._pixels is not None and not self._prepare
        size = max(1, many * _PREPARED_PIXELS // (batch_size * math.prod(self.card.shape)))
        for indices, pixels in self._read(torch.cat(parts[at : at + size]) for at in range(0, len(parts), size)):
            own = indices.to(self.device)
            images, targets = self._split(shifted(pixels, moves[:, own], mirrored[own]), indices)
            if zoom or window < 1:
                images = zoomed(images, zoom, draws[own, :3], "bilinear", window)
            if zoom and self.images.masks:
                targets = zoomed(targets[:, None].float(), zoom, draws[own, :3], "nearest")[:, 0].long()
            images = relit(images, jitter, draws[own, 3:]) if jitter else images
            both = self._finished(images, targets, int(seeds[indices[0]]))
            # Copies, since a model may write to its input, and autograd counts writes for a whole storage.
            for pair in zip(*(each.split(len(parts[0])) for each in both), strict=True):
                yield (pair[0].clone(), pair[1]) if many else pair

    def _split(self, pixels: torch.Tensor, indices: torch.Tensor) -> Batch:
        images = (
            pixels[..., : self._colours].permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        )
        return images, pixels[..., -1].long() if self.images.masks else self.images.labels[indices].to(self.device)

    def _finished(self, images: torch.Tensor, targets: torch.Tensor, seed: int) -> Batch:
        if self._prepare:
            with own_chance(self.device):
                seed_chance(seed, self.device)
                images, targets = self._prepare(images / 255, targets)
            images = 255 * images
        mean, std = (255 * images.new_tensor(values).view(-1, 1, 1) for values in (self.card.mean, self.card.std))
        return images.sub_(mean).div_(std), targets

    def _masks(self, images: Images, card: Card | None = None) -> torch.Tensor:
        return torch.from_numpy(
            np.stack(list(DECODERS.map(partial(fitted_mask, card=card or self.card), images.masks or ())))
        )

    def _read(self, order: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self._pixels is not None:
            yield from ((indices, self._pixels[self._rows[indices].to(self.device)]) for indices in order)
            return

        def read(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            pixels = decode_all((some := self.images.subset(indices)).pictures, self.card)
            return indices, (torch.cat([pixels, self._masks(some)[..., None]], 3) if some.masks else pixels).to(
                self.device
            )

        with ThreadPoolExecutor(1) as reader:  # one batch ahead of the model
            ahead = None
            for indices in order:
                ready, ahead = ahead, reader.submit(read, indices)
                if ready:
                    yield ready.result()
            if ahead:
                yield ahead.result()


def batches_of(images: Images, card: Card) -> Batches:
    if card.detector:
        from slimcut.data.box_batches import BoxBatches  # it imports Ultralytics

        return BoxBatches(images, card)
    return Batches(images, card)


def read_splits(splits: Sequence[Images], card: Card) -> list[Batches]:
    """Their card also says how deep and transparent pixels are read. The first two splits decide that if they can.

    If any images cannot be read, the error counts those of all the splits.
    """
    read, problems = [], list[str]()
    for images in splits:
        try:
            read.append(batches_of(images, card))
        except UnreadableImagesError as error:
            problems += error.problems
    if problems:
        raise UnreadableImagesError(problems)
    for some in (read[:2], read[2:]):
        card = with_colours_of(card, [traits for each in some for traits in each.images.own_traits()])
    return [each.with_card(card) for each in read]


@dataclass(frozen=True)
class Mixed:
    """Every image once, unchanged, in the same random order on each pass."""

    batches: Batches
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(self.seed)
        return self.batches.in_order(torch.randperm(len(self.batches), generator=generator), label="")
