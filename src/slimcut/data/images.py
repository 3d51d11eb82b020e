"""Labelled images, and how one becomes the model's square of pixels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from slimcut.card import Card
from slimcut.errors import SlimcutError, first_line

Picture = str | NDArray[np.uint8]
"""A file's path, or pixels as rows by columns, with or without a colour axis."""

_DECODERS = ThreadPoolExecutor(thread_name_prefix="slimcut-decode")  # Pillow releases the GIL


@dataclass(frozen=True)
class Images:
    pictures: Sequence[Picture]
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: torch.Tensor) -> "Images":
        return Images([self.pictures[index] for index in indices.tolist()], self.labels[indices])


def _open(picture: Picture) -> Image.Image:
    return Image.open(Path(picture)) if isinstance(picture, str) else Image.fromarray(picture)


def _unreadable(picture: Picture, error: Exception) -> SlimcutError:
    return SlimcutError(f"Cannot read the image {picture} ({first_line(error)}). Mend or remove it.")


def shorter_side(picture: Picture) -> int:
    """Reads the header only."""
    try:
        with _open(picture) as image:
            return min(image.size)
    except Exception as error:
        raise _unreadable(picture, error) from error


def decode(
    picture: Picture, size: int, channels: int, crop: float = 1, interpolation: str = "bilinear"
) -> NDArray[np.uint8]:
    """Upright, with the centre square that takes `crop` of the shorter side scaled to `size`; channels last.

    An image that already has that size has been prepared, and is not cropped again.
    """
    try:
        with _open(picture) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # `convert` would clip these to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("L" if channels == 1 else "RGB")
    except Exception as error:
        raise _unreadable(picture, error) from error
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling[interpolation.upper()], bleed=(1 - crop) / 2)
    return np.asarray(image).reshape(size, size, channels)


def decode_all(pictures: Sequence[Picture], card: Card) -> torch.Tensor:
    """uint8, NHWC. Small images decode faster than threads can share them out."""
    assert card.image_size and card.mean
    one = partial(
        decode, size=card.image_size, channels=len(card.mean), crop=card.crop, interpolation=card.interpolation
    )
    each = _DECODERS.map if card.image_size > 64 else map
    return torch.from_numpy(np.stack(list(each(one, pictures))))
