"""Labelled images, and decoding many of them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from slimcut.card import Card
from slimcut.data.box_labels import Objects
from slimcut.data.pixels import Picture, Traits, fitted, read, sides
from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.progress import progress_bar, tracked

_NAMED = 10
_MANY = 100_000
_CHUNK = 256
DECODERS = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "slimcut-decode")  # Pillow releases the GIL


def first_few(heading: str, problems: Sequence[str]) -> str:
    more = [f"and {len(problems) - _NAMED:,} more"] * (len(problems) > _NAMED)
    return "\n  ".join([heading, *problems[:_NAMED], *more])


class UnreadableImagesError(SlimcutError):
    def __init__(self, problems: Sequence[str]) -> None:
        """Each problem is a path and its cause."""
        self.problems = problems
        count = f"{len(problems):,} image{'s' * (len(problems) > 1)}"
        super().__init__(first_few(f"Cannot read {count}. Mend or remove:", problems))


@dataclass(frozen=True)
class Images:
    pictures: Sequence[Picture]
    labels: torch.Tensor  # a class or some numbers for each; zeros if there are masks, or no labels
    masks: Sequence[str] | None = None
    classed: bool = True  # whether the labels are classes
    fingerprints: NDArray[np.int64] | None = None  # of the files, once they are known
    digests: NDArray[np.int64] | None = None  # of the pixels, once all have been decoded
    traits: Mapping[str, Traits] = field(default_factory=dict)  # by path; this may also hold other splits' pictures
    problems: Mapping[str, str] = field(default_factory=dict)  # likewise: why a picture cannot be read
    objects: Sequence[Objects] | None = None  # for a detector

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: torch.Tensor) -> "Images":
        places = indices.cpu().numpy()
        fingerprints, digests = (None if each is None else each[places] for each in (self.fingerprints, self.digests))
        pictures = [self.pictures[index] for index in indices.tolist()]
        masks = self.masks and [self.masks[index] for index in indices.tolist()]
        objects = self.objects and [self.objects[index] for index in indices.tolist()]
        known = fingerprints, digests, self.traits, self.problems
        return Images(pictures, self.labels[indices], masks, self.classed, *known, objects)

    @property
    def strata(self) -> torch.Tensor:
        """What a split or a draw spreads evenly: the classes, if each image has one."""
        return self.labels if self.classed else torch.zeros(len(self), dtype=torch.long)

    def draw(self, count: int) -> torch.Tensor:
        """The positions of a fixed random sample."""
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]

    def by_class(self, most: int | torch.Tensor) -> torch.Tensor:
        """The positions of a fixed random draw: up to `most` images of each class, or up to each one's own number."""
        order = self.draw(len(self))
        labels, places = self.strata[order].sort(stable=True)
        ranks = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        return order[places[ranks < (most if isinstance(most, int) else most[labels])].sort().values]

    def fingerprinted(self) -> "Images":
        """So many files that they may leave the disk cache are decoded now, which saves reading them again."""
        if self.fingerprints is not None:
            return self
        if len(self) > _MANY:
            images = self.surveyed()
            return replace(images, fingerprints=images.digests)
        prints = (_fingerprint(picture) for picture in tracked(self.pictures, "comparing files"))
        return replace(self, fingerprints=np.fromiter(prints, np.int64, len(self)))

    def surveyed(self, card: Card | None = None, into: torch.Tensor | None = None) -> "Images":
        """With what decoding every picture shows. Given a card, their pixels go `into` a tensor."""
        if self.digests is not None and into is None:
            return self
        digests, traits, problems = np.zeros(len(self), np.int64), {}, {}
        with progress_bar("reading images") as advance:
            for start in range(0, len(self), _CHUNK):
                pictures = self.pictures[start : start + _CHUNK]
                for index, (picture, each) in enumerate(zip(pictures, _decoded(pictures, card), strict=True), start):
                    if isinstance(each, str):
                        problems[str(picture)], digests[index] = each, _fingerprint(picture)
                        continue
                    pixels, digests[index], special = each
                    if special:
                        traits[str(picture)] = special
                    if into is not None:
                        into.numpy()[index] = pixels
                advance((start + _CHUNK) / len(self))
        return replace(self, digests=digests, traits=traits, problems=problems)

    def own_traits(self) -> list[Traits]:
        return [self.traits[str(self.pictures[index])] for index in self.among(self.traits)]

    def among(self, known: Mapping[str, object]) -> list[int]:
        """The positions of the pictures that `traits` or `problems` has an entry for."""
        return [at for at, each in enumerate(self.pictures if known else ()) if isinstance(each, str) and each in known]


def _fingerprint(picture: Picture) -> int:
    """64 bits that are the same for identical files. One that cannot be read goes by its path, and is named later."""
    try:
        content = Path(picture).read_bytes() if isinstance(picture, str) else picture.tobytes()
    except OSError:
        content = os.fsencode(str(picture))
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


_Decoded = tuple[NDArray[np.uint8] | None, int, Traits | None]


def _decoded(pictures: Sequence[Picture], card: Card | None, digests: bool = True) -> list[_Decoded | str]:
    """Each one's pixels, digest and traits, or its problem. Small images decode faster than threads share them out."""

    def attempt(picture: Picture) -> _Decoded | str:
        try:
            source = read(picture)
            return fitted(source.image(card), card) if card else None, digests and source.digest, source.traits
        except Exception as error:  # each of Pillow's decoders has its own
            raise_if_out_of_memory(error)
            return f"{picture} ({first_line(error)})"

    large = any(min(sides(picture) or [0]) > 64 for picture in pictures[:1])
    return list((DECODERS.map if large else map)(attempt, pictures))


def decode_all(pictures: Sequence[Picture], card: Card) -> torch.Tensor:
    """uint8, NHWC."""
    results = _decoded(pictures, card, digests=False)
    if problems := [each for each in results if isinstance(each, str)]:
        raise UnreadableImagesError(problems)
    return torch.from_numpy(np.stack([each[0] for each in results]))  # type: ignore[misc]
