"""Serve normalised batches, from memory if the images fit and from disk if not, augmented a batch at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from slimcut.card import Card
from slimcut.data.images import Images, decode_all, shorter_side
from slimcut.progress import progress_bar

MEMORY_LIMIT = 500_000_000  # bytes of pixels for one split
_CHUNK = 256
_EVAL_PIXELS = 128 * 32 * 32

Batch = tuple[torch.Tensor, torch.Tensor]


class Batches:
    def __init__(self, images: Images, card: Card) -> None:
        """Reads every image, or its header if the set will stream, so that a bad file stops the run now."""
        size, mean, std = card.image_size, card.mean, card.std
        assert size and mean and std
        self._images, self._size, self._card = images, size, card
        self._mean, self._std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        shape = (len(images), size, size, len(mean))
        self._pixels = torch.empty(shape, dtype=torch.uint8) if torch.Size(shape).numel() <= MEMORY_LIMIT else None
        with progress_bar("reading images") as advance:
            for start in range(0, len(images), _CHUNK):
                pictures = images.pictures[start : start + _CHUNK]
                if self._pixels is None:
                    list(map(shorter_side, pictures))
                else:
                    self._pixels[start : start + _CHUNK] = decode_all(pictures, card)
                advance(start / len(images))

    def __len__(self) -> int:
        return len(self._images)

    @property
    def streams(self) -> bool:
        return self._pixels is None

    def in_order(self, order: torch.Tensor | None = None) -> Iterator[Batch]:
        """Every image once, unchanged."""
        order = torch.arange(len(self)) if order is None else order
        return self._serve(order.split(max(8, _EVAL_PIXELS // self._size**2)))

    def steps(self, batch_size: int) -> int:
        return max(1, len(self) // batch_size)

    def shuffled(self, batch_size: int, flip: bool = False, shift: float = 0) -> Iterator[Batch]:
        """One epoch of whole batches. `shift` is the largest translation, as a share of the side."""
        order = torch.randperm(len(self)).split(batch_size)[: self.steps(batch_size)]
        return self._serve(order, flip, round(shift * self._size))

    def _serve(self, order: Iterable[torch.Tensor], flip: bool = False, shift: int = 0) -> Iterator[Batch]:
        for indices, pixels in self._read(order):
            images = _augment(pixels.permute(0, 3, 1, 2), flip, shift)
            images = images.to(torch.float32, memory_format=torch.contiguous_format)
            yield images.sub_(self._mean).div_(self._std), self._images.labels[indices]

    def _read(self, order: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self._pixels is not None:
            yield from ((indices, self._pixels[indices]) for indices in order)
            return

        def read(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return indices, decode_all(self._images.subset(indices).pictures, self._card)

        with ThreadPoolExecutor(1) as reader:  # one batch ahead of the model
            ahead = None
            for indices in order:
                ready, ahead = ahead, reader.submit(read, indices)
                if ready:
                    yield ready.result()
            if ahead:
                yield ahead.result()


@dataclass(frozen=True)
class Mixed:
    """Every image once, unchanged, in the same random order on each pass."""

    batches: Batches
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(self.seed)
        return self.batches.in_order(torch.randperm(len(self.batches), generator=generator))


def _augment(images: torch.Tensor, flip: bool, shift: int) -> torch.Tensor:
    count, size = len(images), images.shape[-1]
    if shift:
        windows = F.pad(images, (shift,) * 4, "reflect").unfold(2, size, 1).unfold(3, size, 1)
        rows, columns = torch.randint(2 * shift + 1, (2, count))
        images = windows[torch.arange(count), :, rows, columns]
    if flip:
        images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
    return images
