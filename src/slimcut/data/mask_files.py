"""How one mask file becomes the model's class for each pixel, and how a predicted mask is laid back on its picture."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slimcut.card import NO_CLASS, Card
from slimcut.data.pixels import open_image, upright, window

BLACK_AND_WHITE = (0, 255)


def read_mask(file: str) -> tuple[NDArray[np.uint8], list[int] | None]:
    """Its values, and its palette if it has one."""
    with open_image(file) as opened:
        image = upright(opened)
        values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
        palette = image.getpalette() if image.mode.startswith("P") else None
    if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise ValueError("it is in colour; save it with a palette, or with each class's number as its grey level")
    narrow = values[..., 0].astype(np.uint8)
    if values.dtype != np.uint8 and (wrong := values[..., 0][values[..., 0] != narrow]).size:
        raise ValueError(f"it has the value {wrong[0]}, and a mask's are whole numbers from 0 to 255")
    return narrow, palette


@cache
def _outputs(values: tuple[int, ...], ignore: tuple[int, ...]) -> NDArray[np.uint8]:
    table = np.full(256, NO_CLASS, np.uint8)
    if values == BLACK_AND_WHITE:  # the edges may be soft
        table[:] = np.arange(256) >= 128
    table[list(values)] = range(len(values))
    table[list(ignore)] = NO_CLASS
    return table


def fitted_mask(file: str, card: Card) -> NDArray[np.uint8]:
    """The output that each of the model's pixels should give, or NO_CLASS."""
    mask = Image.fromarray(_outputs(card.mask_values or (), card.ignore)[read_mask(file)[0]])
    return np.asarray(
        mask.transform(card.shape[::-1], Image.Transform.EXTENT, window(mask.size, card), fillcolor=NO_CLASS)
    )


def restored(mask: Image.Image, size: tuple[int, int], card: Card, unseen: int) -> Image.Image:
    """At the picture's own size, with `unseen` where a crop kept the model from looking."""
    left, top, right, bottom = window(size, card)
    across, down = mask.width / (right - left), mask.height / (bottom - top)
    extent = (-left * across, -top * down, (size[0] - left) * across, (size[1] - top) * down)
    return mask.transform(size, Image.Transform.EXTENT, extent, fillcolor=unseen)
