"""Draw calibration samples from the user's data, holding a bounded number of them however many there are."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from slimcut.augmentation import spliced, zoomed
from slimcut.devices import cpu_has
from slimcut.errors import SlimcutError
from slimcut.graph.example import batch_size, resized, tensors_in
from slimcut.graph.record import Intercept, watch
from slimcut.pruning.distance import Distance
from slimcut.pruning.linear.unfolding import Emphasis

_MOST_HELD, _MOST_HELD_VALUES = 2048, 70_000_000  # samples in memory, and the numbers in them
_LONG, _HALF_TOLERANCE = 1e11, 0.003  # MACs; of the distance, for one sample
_VIEWS, _FOCUSED = 4, 0.2  # in all; the share of one token
_ZOOM = 0.7
_HELD_OUT = 1 / 9
_BATCH, _BATCH_VALUES = 64, 1_300_000  # small enough for a backward pass


def default_samples(example: Any, distance: Distance | None = None) -> int:
    """1,024 colour images of 224 px. Smaller ones have fewer positions to learn from, and cost less.

    If only a few places of each count, a larger image tells little more, so it takes more of those.
    """
    usual = min(2048, max(64, 1024 * 3 * 224**2 // _values(example)))
    return max(usual, min(1024, 3 * usual)) if distance and distance.is_sparse else usual


def _values(example: Any) -> int:
    return max(1, sum(each.numel() for each in tensors_in(example)) // batch_size(example))


class Calibration:
    """`head` is the first samples and `held_out` a few more, both in small batches. `stream` goes on past the head.

    `held_out` is empty if the data is a single sample, or a single batch that cannot be split.
    """

    def __init__(
        self,
        data: Iterable[Any],
        example: Any,
        samples: int | None = None,
        distance: Distance | None = None,
        unseen: Iterable[Any] = (),
        views: int = 1,
    ) -> None:
        """`unseen` are more samples, which only ever compare one cut with another. A refit takes at least `views`."""
        self._unseen, self._size, self._views = unseen, tuple[int, ...](), views
        self.distance = distance or Distance()  # by which outputs on these samples are compared
        self._half = False
        self.emphasis: Mapping[str, Emphasis] = {}  # by layer, where its rows matter unequally
        if samples is not None and not (isinstance(samples, int) and samples >= 1):
            raise SlimcutError(f"The number of calibration samples is a whole number from 1 up, not {samples!r}.")
        self._data, self._example = _shuffled(data), example
        self.samples = samples = samples or default_samples(example, distance)
        self._rest: Iterator[Any] | None = self._batches()
        values = _values(example)
        wanted = max(2, min(_MOST_HELD, _MOST_HELD_VALUES // values, round(samples / (1 - _HELD_OUT))))
        first = list(take(self._rest, wanted))
        if not first:
            raise SlimcutError("`data` gave no batch. Pass a DataLoader or a list of batches, or leave it out.")
        self._drawn = len(first)
        self._surplus: list[Any] = []
        size = max(1, min(_BATCH, _BATCH_VALUES // values, sum(map(batch_size, first)) // 8))
        if _can_join(first):  # mixed, since a batch of one class would understate every variance
            first = [sample for batch in first for sample in batch.split(1)]
            first = [first[index] for index in _order(len(first))]
            first, self._surplus = first[:wanted], first[wanted:]
        held = max(round(_HELD_OUT * len(first)), len(first) > 1)
        self.held_out, self.head = (list(joined(part, size)) for part in (first[:held], first[held:]))
        self.count = sum(map(batch_size, self.head))
        self.count = samples if self.count + held >= wanted else self.count  # that the stream may give

    def _batches(self) -> Iterator[Any]:
        device = next(tensors_in(self._example)).device
        for item in self._data:
            batch = _moved(_inputs(item, self._example), device)
            tensors = list(tensors_in(batch))
            if not tensors:
                raise SlimcutError(f"`data` must give batches of tensors, not {type(batch).__name__}.")
            if any(each.isnan().any() for each in tensors):
                raise SlimcutError("A batch of `data` holds NaN.")
            yield resized(batch, self._size) if self._size else batch

    @cached_property
    def judged(self) -> list[Any]:
        """Batches that no refit sees, if there are any."""
        device = next(tensors_in(self._example)).device
        return [*self.held_out, *(_moved(_inputs(each, self._example), device) for each in self._unseen)] or self.head

    def at(self, size: tuple[int, int]) -> "Calibration":
        """The same images at a smaller size."""
        other = copy.copy(self)
        other.emphasis = {}
        other._size, other._rest, other._surplus = size, None, [resized(each, size) for each in self._surplus]
        other.head, other.held_out = ([resized(each, size) for each in part] for part in (self.head, self.held_out))
        return other

    def speed_up(self, model: nn.Module, macs: int) -> None:
        """From now on run in bfloat16, if the CPU has it, the work is long, and the model's outputs hardly move."""
        batch = self.head[0]
        if next(tensors_in(batch)).is_cpu and cpu_has("avx512_bf16") and macs * self.samples > _LONG:
            with suppress(SlimcutError):
                moved = self.distance(watch(model, batch), watch(model, batch, half=True))
                self._half = moved < _HALF_TOLERANCE * batch_size(batch)

    def run(
        self, model: nn.Module, batch: Any, intercept: Intercept | None = None, gradients: bool = False
    ) -> list[torch.Tensor]:
        return watch(model, batch, intercept, gradients, half=self._half)

    def _beyond(self) -> Iterator[Any]:
        rest, self._rest = self._rest or islice(self._batches(), self._drawn, None), None
        return chain(self._surplus, rest)

    def beyond(self, size: int) -> Iterator[Any]:
        """The samples that are not held, as long as the data can be read again for the refit."""
        return iter(()) if isinstance(self._data, Iterator) else joined(self._beyond(), size)

    def stream(self, size: int) -> Iterator[Any]:
        """All the calibration samples, in batches of about `size`. A second call reads the data again."""
        generator = torch.Generator().manual_seed(0)
        others = (_other_view(batch, generator) for _ in range(self.views - 1) for batch in self.head)
        return joined(chain(others, take(chain(self.head, self._beyond()), self.samples)), size)

    @property
    def views(self) -> int:
        """Of each image that is held. A class token gives one row an image, where a feature map gives many."""
        images = all(
            isinstance(each, torch.Tensor) and each.ndim == 4 and each.is_floating_point() for each in self.head
        )
        focused = any(each.shares.max() > _FOCUSED for each in self.emphasis.values())
        return max(self._views, _VIEWS if focused else 1) if images else 1


def _other_view(images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Enlarged parts of two images, perhaps mirrored. Any input will do, since the original gives the target."""
    draws = (2 * torch.rand(len(images), 4, generator=generator) - 1).to(images.device)
    parts = zoomed(images.float(), _ZOOM, draws[:, :3], "bilinear")
    return spliced(parts.where(draws[:, 3, None, None, None] > 0, parts.flip(3)), generator).to(images.dtype)


def take(batches: Iterable[Any], samples: int) -> Iterator[Any]:
    """The first batches that together hold this many samples."""
    for batch in batches:
        yield batch
        samples -= batch_size(batch)
        if samples <= 0:
            return


def joined(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """Tensors regrouped into batches of `size`, or under twice that at the end. Other batches pass as they are."""
    pool: list[Any] = []
    pooled = 0
    for batch in batches:
        if pool and not _can_join([pool[0], batch]):
            yield torch.cat(pool)
            pool, pooled = [], 0
        if not _can_join([batch]):
            yield batch
            continue
        pool += batch.split(1)
        pooled += len(batch)
        while pooled >= size + (size + 1) // 2:
            yield torch.cat(pool[:size])
            pool, pooled = pool[size:], pooled - size
    if pool:
        yield torch.cat(pool)


def _can_join(batches: Sequence[Any]) -> bool:
    return all(isinstance(batch, torch.Tensor) and batch.shape[1:] == batches[0].shape[1:] for batch in batches)


def _order(count: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()


def _shuffled(data: Iterable[Any]) -> Iterable[Any]:
    """Data is often sorted by class, and its first samples would then show only a few classes."""
    if isinstance(data, torch.Tensor):
        return [data[index : index + 1] for index in _order(len(data))]
    if isinstance(data, list | tuple):
        return [data[index] for index in _order(len(data))]
    if type(data) is DataLoader and isinstance(data.sampler, SequentialSampler) and data.batch_size:
        return DataLoader(
            data.dataset,
            data.batch_size,
            sampler=_order(len(data.sampler)),
            num_workers=data.num_workers,
            collate_fn=data.collate_fn,
            worker_init_fn=data.worker_init_fn,
            generator=torch.Generator().manual_seed(0),
        )
    return data


def _inputs(item: Any, example: Any) -> Any:
    if isinstance(example, Mapping) and isinstance(item, list | tuple):
        item = item[0]
    if isinstance(example, Mapping) and isinstance(item, Mapping):  # in the example's order, and without labels
        for key in example.keys() - item.keys():
            raise SlimcutError(f"A batch of `data` has no {key!r}, which the example has.")
        return {key: item[key] for key in example}
    if not isinstance(item, list | tuple):
        return item
    if isinstance(example, list | tuple):
        inputs = item[0] if isinstance(item[0], list | tuple) else item
        return tuple(inputs[: len(example)]) if isinstance(example, tuple) else list(inputs)
    return item[0]


def _moved(nest: Any, device: torch.device) -> Any:
    if isinstance(nest, Mapping):
        return {key: _moved(item, device) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)(_moved(item, device) for item in nest)
    return nest.detach().to(device) if isinstance(nest, torch.Tensor) else nest
