"""Labelled images, and how one becomes the model's square of pixels."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from slimcut.card import Card
from slimcut.errors import SlimcutError, first_line

MOST_PIXELS = 250_000_000  # the largest phone cameras take 200 million
_NAMED = 10
_MANY = 100_000

Picture = str | NDArray[np.uint8]
"""A file's path, or pixels as rows by columns, with or without a colour axis."""

_Result = TypeVar("_Result")
_DECODERS = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "slimcut-decode")  # Pillow releases the GIL


class UnreadableImagesError(SlimcutError):
    def __init__(self, problems: Sequence[str]) -> None:
        """Each problem is a path and its cause."""
        self.problems = problems
        count = f"{len(problems):,} image{'s' * (len(problems) > 1)}"
        more = [f"and {len(problems) - _NAMED:,} more"] * (len(problems) > _NAMED)
        super().__init__("\n  ".join([f"Cannot read {count}. Mend or remove:", *problems[:_NAMED], *more]))


@dataclass(frozen=True)
class Images:
    pictures: Sequence[Picture]
    labels: torch.Tensor
    fingerprints: NDArray[np.int64] | None = None  # once they are known
    readable: bool = False  # whether all have been decoded

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: torch.Tensor) -> "Images":
        known = None if self.fingerprints is None else self.fingerprints[indices.cpu().numpy()]
        return Images([self.pictures[index] for index in indices.tolist()], self.labels[indices], known, self.readable)

    def fingerprinted(self) -> "Images":
        """So many files that they may leave the disk cache are also decoded now, which saves reading them again."""
        if self.fingerprints is not None:
            return self
        fingerprints, readable = np.empty(len(self), np.int64), len(self) > _MANY
        for index, picture in enumerate(self.pictures):
            fingerprints[index] = _fingerprint(picture)
            readable = readable and _is_readable(picture)
        return Images(self.pictures, self.labels, fingerprints, readable)


def _fingerprint(picture: Picture) -> int:
    """64 bits that are the same for identical files. One that cannot be read goes by its path, and is named later."""
    try:
        content = Path(picture).read_bytes() if isinstance(picture, str) else picture.tobytes()
    except OSError:
        content = os.fsencode(str(picture))
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _open(picture: Picture) -> Image.Image:
    image = Image.open(picture) if isinstance(picture, str) else Image.fromarray(picture)
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise ValueError(f"{image.width:,} by {image.height:,} pixels is over the limit of {MOST_PIXELS:,}")
    return image


def shorter_side(picture: Picture) -> int | None:
    """From the header, if that can be read."""
    try:
        with _open(picture) as image:
            return min(image.size)
    except Exception:
        return None


def _upright(picture: Picture, channels: int) -> Image.Image:
    try:
        with _open(picture) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
            values = np.asarray(image)
            if image.mode == "F" or values.min() < 0 or values.max() > 65535:
                raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits")
            image = Image.fromarray((values >> 8).astype(np.uint8))
        image.info.pop("transparency", None)  # like an alpha channel, it is ignored
        return image.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # each of Pillow's decoders has its own
        raise UnreadableImagesError([f"{picture} ({first_line(error)})"]) from error


def _is_readable(picture: Picture) -> bool:
    try:
        _upright(picture, 3)
    except UnreadableImagesError:
        return False
    return True


def decode(
    picture: Picture, size: int, channels: int, crop: float = 1, interpolation: str = "bilinear"
) -> NDArray[np.uint8]:
    """Upright, with the centre square that takes `crop` of the shorter side scaled to `size`; channels last.

    An image that already has that size has been prepared, and is not cropped again.
    """
    image = _upright(picture, channels)
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling[interpolation.upper()], bleed=(1 - crop) / 2)
    return np.asarray(image).reshape(size, size, channels)


def _for_each(read: Callable[[Picture], _Result], pictures: Sequence[Picture], card: Card) -> list[_Result]:
    """All are tried before any failure is raised. Small images decode faster than threads can share them out."""

    def attempt(picture: Picture) -> _Result | str:
        try:
            return read(picture)
        except UnreadableImagesError as error:
            return error.problems[0]

    results = list((_DECODERS.map if (card.image_size or 0) > 64 else map)(attempt, pictures))
    if problems := [each for each in results if isinstance(each, str)]:
        raise UnreadableImagesError(problems)
    return [each for each in results if not isinstance(each, str)]


def decode_all(pictures: Sequence[Picture], card: Card) -> torch.Tensor:
    """uint8, NHWC."""
    assert card.image_size and card.mean
    one = partial(
        decode, size=card.image_size, channels=len(card.mean), crop=card.crop, interpolation=card.interpolation
    )
    return torch.from_numpy(np.stack(_for_each(one, pictures, card)))


def require_readable(pictures: Sequence[Picture], card: Card) -> None:
    """Decodes each to its end, since a truncated file has a sound header."""
    _for_each(lambda picture: _upright(picture, 3).size, pictures, card)
