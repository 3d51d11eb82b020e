"""Serve normalised batches, from memory if the images fit and from disk if not, augmented a batch at a time."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from slimcut.card import Card
from slimcut.data.colours import with_colours_of
from slimcut.data.images import Images, UnreadableImagesError, decode_all
from slimcut.progress import tracked

MEMORY_LIMIT = 500_000_000  # bytes of pixels for one split
_CHUNK = 256
_GEOMETRY = ("image_size", "crop", "interpolation", "resize", "fill")
_CPU = torch.device("cpu")
_EVAL_PIXELS = 128 * 32 * 32

Batch = tuple[torch.Tensor, torch.Tensor]


class Batches:
    def __init__(self, images: Images, card: Card) -> None:
        """Reads every image, also of a set that will stream, so that a bad file stops the run now."""
        assert card.image_size and card.mean
        shape = (len(images), card.image_size, card.image_size, len(card.mean))
        self._pixels = torch.empty(shape, dtype=torch.uint8) if torch.Size(shape).numel() <= MEMORY_LIMIT else None
        self._resident: dict[torch.device, torch.Tensor] = {}
        self._size, self.card = card.image_size, card
        self.images = images = images.surveyed(None if self._pixels is None else card, self._pixels)
        if bad := images.among(images.problems):
            raise UnreadableImagesError([images.problems[str(images.pictures[index])] for index in bad])

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, indices: torch.Tensor) -> "Batches":
        part = copy.copy(self)
        part.images, part._resident = self.images.subset(indices), {}
        part._pixels = None if self._pixels is None else self._pixels[indices]
        return part

    def drawn(self, count: int) -> "Batches":
        """A fixed random sample."""
        return self.subset(self.images.draw(count))

    def with_card(self, card: Card) -> "Batches":
        """Decodes again only what the other card changes."""
        if any(getattr(card, key) != getattr(self.card, key) for key in _GEOMETRY):
            return Batches(self.images, card)
        other = copy.copy(self)
        other.card = card
        recoloured = (card.pixel_ranges, card.background) != (self.card.pixel_ranges, self.card.background)
        if recoloured and self._pixels is not None and (special := self.images.among(self.images.traits)):
            other._pixels, other._resident = self._pixels.clone(), {}
            for indices in tracked(torch.tensor(special).split(_CHUNK), "reading images"):
                other._pixels[indices] = decode_all(self.images.subset(indices).pictures, card)
        return other

    def in_order(self, order: torch.Tensor | None = None, label: str = "scoring") -> Iterator[Batch]:
        """Every image once, unchanged. No batch has a single image if that can be avoided: models may squeeze it."""
        order = torch.arange(len(self)) if order is None else order
        parts = order.tensor_split(math.ceil(len(order) / max(8, _EVAL_PIXELS // self._size**2))) if len(order) else ()
        for indices, pixels in self._read(tracked(parts, label) if label else parts, _CPU):
            yield self._normalised(pixels), self.images.labels[indices]

    def steps(self, batch_size: int) -> int:
        return max(1, len(self) // batch_size)

    def shuffled(
        self,
        batch_size: int,
        flip: bool | torch.Tensor = False,
        shift: float | torch.Tensor = 0,
        *,
        seed: int | None = None,
        skip: int = 0,
        part: tuple[int, int] = (0, 1),
        device: torch.device = _CPU,
    ) -> Iterator[Batch]:
        """One epoch of whole batches. `shift` is the largest translation, as a share of the side.

        `flip` and `shift` may hold a value for each class. A `seed` fixes the order and each image's augmentation,
        whichever batches are skipped, and whichever `part` of each batch, as (number, count), is asked for. Images
        that fit in memory stay on the device.
        """
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        batches = torch.randperm(len(self), generator=generator).split(batch_size)[skip : self.steps(batch_size)]
        labels = self.images.labels
        flips, shifts = (
            each[labels] if isinstance(each, torch.Tensor) else torch.tensor(each) for each in (flip, shift)
        )
        reach = (shifts * self._size).round()
        moves = ((torch.rand(2, len(self), generator=generator) * (2 * reach + 1)).floor() - reach).long().to(device)
        mirrored = ((torch.rand(len(self), generator=generator) < 0.5) & flips).to(device)
        labels = labels.to(device)
        for indices, pixels in self._read((each.tensor_split(part[1])[part[0]] for each in batches), device):
            yield self._normalised(augmented(pixels, moves[:, indices], mirrored[indices])), labels[indices]

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        mean, std = (255 * images.new_tensor(values).view(-1, 1, 1) for values in (self.card.mean, self.card.std))
        return images.sub_(mean).div_(std)

    def _read(self, order: Iterable[torch.Tensor], device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self._pixels is not None:
            if device not in self._resident:
                self._resident[device] = self._pixels.to(device)
            yield from ((indices, self._resident[device][indices]) for indices in (each.to(device) for each in order))
            return

        def read(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return indices.to(device), decode_all(self.images.subset(indices).pictures, self.card).to(device)

        with ThreadPoolExecutor(1) as reader:  # one batch ahead of the model
            ahead = None
            for indices in order:
                ready, ahead = ahead, reader.submit(read, indices)
                if ready:
                    yield ready.result()
            if ahead:
                yield ahead.result()


def read_splits(splits: Sequence[Images], card: Card) -> list[Batches]:
    """Their card also says how deep and transparent pixels are read. The first two splits decide that if they can.

    If any images cannot be read, the error counts those of all the splits.
    """
    read, problems = [], list[str]()
    for images in splits:
        try:
            read.append(Batches(images, card))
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


def augmented(pixels: torch.Tensor, moves: torch.Tensor, mirrored: torch.Tensor) -> torch.Tensor:
    """Shift each NHWC image by its own rows and columns, reflecting at the border, and mirror some: one gather."""
    count, size = pixels.shape[:2]
    rows, columns = size - 1 - (size - 1 - (torch.arange(size, device=moves.device) + moves[..., None]).abs()).abs()
    columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    sources = (rows[:, :, None] * size + columns[:, None]).view(count, -1, 1).expand(-1, -1, pixels.shape[3])
    return pixels.flatten(1, 2).gather(1, sources).view(pixels.shape)
