"""Serve images with their objects through Ultralytics' own resizing, padding and augmentation."""

import copy
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from slimcut.card import Card
from slimcut.data.batches import MEMORY_LIMIT, Batches
from slimcut.data.box_labels import Objects
from slimcut.data.images import DECODERS, Images
from slimcut.data.pixels import sides
from slimcut.progress import tracked
from slimcut.yolo import Head, ultralytics

_VALIDATED, _MARGIN = 16, 0.5  # the batch of Ultralytics' validator, and the strides of padding that it adds
_MOST_FOUND = 300  # objects in an image, unless one has more labels
_WORKERS = 8

Sample = dict[str, Any]


@dataclass(frozen=True)
class Truth:
    """The targets of a batch, each as Ultralytics' loader gives it. They go to a device when they are collated."""

    samples: Sequence[Sample]
    most: int  # objects to look for in an image

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, at: int) -> "Truth":
        return Truth([self.samples[at]], self.most)

    def to(self, *_: Any) -> "Truth":
        return self

    cpu = to

    def collated(self, device: torch.device) -> Sample:
        batch = _Source.collate_fn([{**each, "batch_idx": each["batch_idx"].clone()} for each in self.samples])
        return {key: each.to(device) if torch.is_tensor(each) and key != "img" else each for key, each in batch.items()}


def _label(file: str, objects: Objects, head: Head) -> Sample:
    numbers = objects.numbers
    outlines = [each.reshape(-1, 2) for each in numbers if len(each) > 4 and head.kind != "pose"]
    spans = (np.append((each.min(0) + each.max(0)) / 2, each.max(0) - each.min(0)) for each in outlines)
    boxes = [each[:4] if len(each) == 4 or head.kind == "pose" else next(spans) for each in numbers]
    points = None
    if head.kpt_shape:
        points = np.array([each[4:] for each in numbers], np.float32).reshape(-1, *head.kpt_shape)
        seen = (points >= 0).all(2, keepdims=True)
        points = points if head.kpt_shape[1] == 3 else np.concatenate([points, seen], 2, dtype=np.float32)
    return {
        "im_file": file,
        "cls": np.array(objects.classes, np.float32).reshape(-1, 1),
        "bboxes": np.array(boxes, np.float32).reshape(-1, 4),
        "segments": outlines if len(outlines) == len(boxes) else [],
        "keypoints": points,
        "normalized": True,
        "bbox_format": "xywh",
    }


class _Source(ultralytics("data.dataset").YOLODataset):  # type: ignore[misc]
    """It is handed its files and labels. Its own scan would unpickle caches, rewrite JPEGs and skip bad labels."""

    def __init__(self, images: Images, card: Card) -> None:
        files, head = list(map(str, images.pictures)), card.head
        objects = images.objects or [Objects()] * len(files)
        self._labels, self._room = [_label(*pair, head) for pair in zip(files, objects, strict=True)], MEMORY_LIMIT
        data = {
            "channels": len(card.mean or ()),
            "kpt_shape": head.kpt_shape or (0, 0),
            "flip_idx": list(head.flip_idx),
        }
        super().__init__(files, max(card.shape), augment=False, data=data, task=head.kind)
        self.npy_files = [Path(os.devnull, "none")] * len(files)  # it would read and replace any beside the images
        self.cache = "ram"  # so that a mosaic draws from all images

    def get_img_files(self, files: list[str]) -> list[str]:
        return files

    def get_labels(self) -> list[Sample]:
        return self._labels

    def load_image(self, index: int, *arguments: Any, **keywords: Any) -> Any:
        image, *sizes = super().load_image(index, *arguments, **keywords)
        if self.ims[index] is None and self._room > image.nbytes:
            (self.im_hw0[index], self.im_hw[index]), self._room = sizes, self._room - image.nbytes
            self.ims[index] = image
        return image.copy(), *sizes  # some augmentations work in place

    def padded(self, index: int, shape: Sequence[int]) -> Sample:
        sample: Sample = self.transforms({**self.get_image_and_label(index), "rect_shape": tuple(shape)})
        return sample

    def augmented(self, rows: Sequence[int], shape: tuple[int, int], **settings: float) -> "_Source":
        """Of these images alone, or a mosaic would take pieces of those that are held out."""
        other = copy.copy(self)
        other.labels = [self.labels[row] for row in rows]
        other.load_image = _Among(self, rows).load_image  # type: ignore[method-assign]
        mild = {"mixup": 0.0, "cutmix": 0.0, "copy_paste": 0.0, "augmentations": [], **settings}
        other.augment = True
        other.transforms = other.build_transforms(ultralytics("cfg").get_cfg(overrides=mild))
        for step in (each for each in other.transforms[0].transforms if hasattr(each, "perspective")):
            step.size = shape[::-1]
        return other

    def __getitem__(self, key: tuple[int, int]) -> Sample:
        with _seeded(key[1]):
            sample: Sample = super().__getitem__(key[0])
        return sample


@dataclass(frozen=True)
class _Among:
    source: _Source
    rows: Sequence[int]

    def load_image(self, index: int, *arguments: Any, **keywords: Any) -> Any:
        return self.source.load_image(self.rows[index], *arguments, **keywords)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


class BoxBatches(Batches):
    """Its targets are a `Truth`. Pixels stay on the CPU until they are served."""

    def _hold(self) -> None:
        self.images = replace(self.images.surveyed(), traits={})  # Ultralytics has its own way with deep pixels
        self._source, self._one_size = _Source(self.images, self.card), self.card.shape[0] != self.card.shape[1]
        self._most = max([_MOST_FOUND, *(len(each.classes) for each in self.images.objects or ())])

    def at_one_size(self) -> Batches:
        return self._changed(_one_size=True)

    def _batch(self, samples: Sequence[Sample]) -> Any:
        images = torch.stack([each["img"] for each in samples]).to(self.device)
        return images.float().div_(255), Truth(samples, self._most)

    def _padded(self, indices: torch.Tensor, shape: Sequence[int]) -> Any:
        return self._batch(
            list(DECODERS.map(lambda row: self._source.padded(row, shape), self._rows[indices].tolist()))
        )

    def in_order(
        self, order: torch.Tensor | None = None, label: str = "scoring", flip: bool = False, shift: float = 0
    ) -> Iterator[Any]:
        return (self._padded(indices, self.card.shape) for indices in self._parts(order, label))

    def to_score(self, order: torch.Tensor | None = None) -> Iterator[Any]:
        """As Ultralytics scores a .pt file: each batch in the least rectangle that holds its images, with a margin."""
        if self._one_size:
            yield from self.in_order(order)
            return
        stride, order = self.card.head.stride, torch.arange(len(self)) if order is None else order
        for indices in tracked(order.split(_VALIDATED), "scoring"):
            sizes = np.array([sides(self.images.pictures[index]) or (1, 1) for index in indices.tolist()])[:, ::-1]
            ratios = sizes[:, 0] / sizes[:, 1]
            shares = np.array([min(1, ratios.max()), min(1, 1 / ratios.min())])
            shape = np.ceil(shares * self.card.shape[0] / stride + _MARGIN).astype(int) * stride
            yield from (self._padded(part, shape.tolist()) for part in self._parts(indices, ""))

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
    ) -> Iterator[Any]:
        """With any `zoom`, each image is a mosaic of four."""
        (parts, generator), head = self._epoch(batch_size, seed, skip, part), self.card.head
        seeds = torch.randint(2**31, (len(self),), generator=generator).tolist()
        keys = [[(at, seeds[at]) for at in each.tolist()] for each in parts]
        source = self._source.augmented(
            self._rows.tolist(),
            self.card.shape,
            fliplr=0.5 * bool(flip and (head.kind != "pose" or head.flip_idx)),
            translate=float(shift),
            scale=zoom / (1 + zoom),
            mosaic=float(zoom > 0),
            **{key: min(1.0, jitter * share) for key, share in (("hsv_h", 0.04), ("hsv_s", 1.75), ("hsv_v", 1))},
        )
        workers = 0 if self.device.type == "cpu" else min(_WORKERS, len(keys) - 1, (os.cpu_count() or 1) - 1)
        loader: DataLoader[Any] = DataLoader(
            source, batch_sampler=keys, num_workers=workers, collate_fn=list, generator=torch.Generator()
        )
        return map(self._batch, loader)
