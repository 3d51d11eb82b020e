"""Serve normalised batches, from memory if the images fit and from disk if not, augmented a batch at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from slimcut.card import Card
from slimcut.data.images import Images, UnreadableImagesError, decode_all, require_readable
from slimcut.progress import progress_bar

MEMORY_LIMIT = 500_000_000  # bytes of pixels for one split
_CHUNK = 256
_CPU = torch.device("cpu")
_EVAL_PIXELS = 128 * 32 * 32

Batch = tuple[torch.Tensor, torch.Tensor]


class Batches:
    def __init__(self, images: Images, card: Card) -> None:
        """Reads every image, also of a set that will stream, so that a bad file stops the run now."""
        size, mean, std = card.image_size, card.mean, card.std
        assert size and mean and std
        self._images, self._size, self._card = images, size, card
        self._mean, self._std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        shape = (len(images), size, size, len(mean))
        self._pixels = torch.empty(shape, dtype=torch.uint8) if torch.Size(shape).numel() <= MEMORY_LIMIT else None
        self._resident: dict[torch.device, torch.Tensor] = {}
        problems: list[str] = []
        with progress_bar("reading images") as advance:
            for start in range(0, len(images), _CHUNK):
                pictures = images.pictures[start : start + _CHUNK]
                try:
                    if self._pixels is not None:
                        self._pixels[start : start + _CHUNK] = decode_all(pictures, card)
                    elif not images.readable:
                        require_readable(pictures, card)
                except UnreadableImagesError as error:
                    problems += error.problems
                advance(start / len(images))
        if problems:
            raise UnreadableImagesError(problems)

    def __len__(self) -> int:
        return len(self._images)

    def in_order(self, order: torch.Tensor | None = None) -> Iterator[Batch]:
        """Every image once, unchanged."""
        order = torch.arange(len(self)) if order is None else order
        for indices, pixels in self._read(
            order.split(max(8, _EVAL_PIXELS // self._size**2)) if len(order) else (), _CPU
        ):
            yield self._normalised(pixels), self._images.labels[indices]

    def steps(self, batch_size: int) -> int:
        return max(1, len(self) // batch_size)

    def shuffled(
        self,
        batch_size: int,
        flip: bool = False,
        shift: float = 0,
        *,
        seed: int | None = None,
        skip: int = 0,
        part: tuple[int, int] = (0, 1),
        device: torch.device = _CPU,
    ) -> Iterator[Batch]:
        """One epoch of whole batches. `shift` is the largest translation, as a share of the side.

        A `seed` fixes the order and each image's augmentation, whichever batches are skipped, and whichever `part`
        of each batch, as (number, count), is asked for. Images that fit in memory stay on the device.
        """
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        batches = torch.randperm(len(self), generator=generator).split(batch_size)[skip : self.steps(batch_size)]
        reach = round(shift * self._size)
        moves = torch.randint(2 * reach + 1, (2, len(self)), generator=generator).to(device)
        mirrored = ((torch.rand(len(self), generator=generator) < 0.5) & flip).to(device)
        labels = self._images.labels.to(device)
        for indices, pixels in self._read((each.tensor_split(part[1])[part[0]] for each in batches), device):
            yield self._normalised(_augment(pixels, moves[:, indices] - reach, mirrored[indices])), labels[indices]

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return images.sub_(self._mean.to(images.device)).div_(self._std.to(images.device))

    def _read(self, order: Iterable[torch.Tensor], device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self._pixels is not None:
            if device not in self._resident:
                self._resident[device] = self._pixels.to(device)
            yield from ((indices, self._resident[device][indices]) for indices in (each.to(device) for each in order))
            return

        def read(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return indices.to(device), decode_all(self._images.subset(indices).pictures, self._card).to(device)

        with ThreadPoolExecutor(1) as reader:  # one batch ahead of the model
            ahead = None
            for indices in order:
                ready, ahead = ahead, reader.submit(read, indices)
                if ready:
                    yield ready.result()
            if ahead:
                yield ahead.result()


def read_splits(splits: Iterable[Images], card: Card) -> list[Batches]:
    """If any images cannot be read, the error counts those of all the splits."""
    read, problems = [], list[str]()
    for images in splits:
        try:
            read.append(Batches(images, card))
        except UnreadableImagesError as error:
            problems += error.problems
    if problems:
        raise UnreadableImagesError(problems)
    return read


@dataclass(frozen=True)
class Mixed:
    """Every image once, unchanged, in the same random order on each pass."""

    batches: Batches
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(self.seed)
        return self.batches.in_order(torch.randperm(len(self.batches), generator=generator))


def _augment(pixels: torch.Tensor, moves: torch.Tensor, mirrored: torch.Tensor) -> torch.Tensor:
    """Shift each NHWC image by its own rows and columns, reflecting at the border, and mirror some: one gather."""
    count, size = pixels.shape[:2]
    rows, columns = size - 1 - (size - 1 - (torch.arange(size, device=moves.device) + moves[..., None]).abs()).abs()
    columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    sources = (rows[:, :, None] * size + columns[:, None]).view(count, -1, 1).expand(-1, -1, pixels.shape[3])
    return pixels.flatten(1, 2).gather(1, sources).view(pixels.shape)
