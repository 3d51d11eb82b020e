"""How one picture becomes the model's input, in 8-bit pixels."""

import hashlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from slimcut.card import Card

MOST_PIXELS = 250_000_000  # the largest phone cameras take 200 million
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = [_TURNS[each] for each in (5, 6, 7, 8)]
_OTHER_END = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}
_FAINT = 0.25  # of the contrast that a picture has on a background: with less, it is blank without one
_SAMPLED = 128  # rows and columns that are looked at for a picture's traits

Picture = str | NDArray[np.uint8]
"""A file's path, or pixels as rows by columns, with or without a colour axis."""


@dataclass(frozen=True, slots=True)
class Traits:
    """What a picture of over 8 bits or with transparency says about how its data set should be read."""

    pixel_type: str | None = None
    low: float = 0
    bright: float = 0  # all but a thousandth of the values are under it
    peak: float = 0
    transparent: bool = False
    background: int | None = None  # the one that it needs, if it is blank without its alpha channel


@dataclass(frozen=True)
class Source:
    """A picture as stored, upright."""

    values: NDArray[Any]  # rows, columns, colours
    alpha: NDArray[np.uint8] | None

    @property
    def digest(self) -> int:
        """64 bits that are the same for the same pixels, in whichever format."""
        grey = self.values.shape[2] == 1 or np.array_equal(self.values[::8, ::8, 1:], self.values[::8, ::8, :-1])
        digest = hashlib.sha256(repr(self.values.shape[:2]).encode())
        colours = self.values[..., :1] if grey and (self.values == self.values[..., :1]).all() else self.values
        for each in (colours, *(() if self.alpha is None else [self.alpha])):
            digest.update(np.ascontiguousarray(each).data)
        return int.from_bytes(digest.digest()[:8], signed=True)

    @cached_property
    def traits(self) -> Traits | None:
        if self.values.dtype == np.uint8 and self.alpha is None:
            return None
        rows, columns = (slice(None, None, 1 + side // _SAMPLED) for side in self.values.shape[:2])
        deep = None if self.values.dtype == np.uint8 else self.values.dtype.name
        finite = self.values[np.isfinite(self.values)] if deep == "float32" else self.values.ravel()
        some = finite[:: 1 + len(finite) // _SAMPLED**2]
        low, bright, peak = map(float, (finite.min(), np.quantile(some, 0.999), finite.max()) if len(some) else [0] * 3)
        if self.alpha is None:
            return Traits(deep, low, bright, peak)
        colour = self.values[rows, columns] / (max(peak, 1e-30) / 255 if deep else 1)
        cover = self.alpha[rows, columns, None] / 255
        ground = 255 if (colour * cover).mean() < 128 * cover.mean() else 0
        dropped, laid = (each.std((0, 1)).max() for each in (colour, colour * cover + ground * (1 - cover)))
        return Traits(deep, low, bright, peak, True, ground if dropped < _FAINT * laid else None)

    def image(self, card: Card) -> Image.Image:
        """In 8 bits and the model's colours. Deep pixels for which the card has no range yet come out black."""
        values, traits = self.values, self.traits
        if traits and traits.pixel_type:
            low, high = card.pixel_ranges.get(traits.pixel_type, (0, np.inf))
            shares = np.nan_to_num((values.astype(np.float64) - low) / (high - low))
            values = (255 * shares.clip(0, 1)).round().astype(np.uint8)
        ground = traits.background if traits and card.background is None else card.background
        if self.alpha is not None and ground is not None:
            cover = self.alpha[..., None] / np.float32(255)
            values = (values * cover + ground * (1 - cover)).round().astype(np.uint8)
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        return image.convert("L" if len(card.mean or ()) == 1 else "RGB")


def open_image(picture: Picture) -> Image.Image:
    image = Image.open(picture) if isinstance(picture, str) else Image.fromarray(picture)
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise ValueError(f"{image.width:,} by {image.height:,} pixels is over the limit of {MOST_PIXELS:,}")
    return image


def sides(picture: Picture) -> tuple[int, int] | None:
    """Width and height when upright, if the header can be read."""
    with suppress(Exception), open_image(picture) as image:
        turn = _turn(image) if image.format != "PNG" or "exif" in image.info else None  # a PNG's may follow its pixels
        return (image.height, image.width) if turn in _QUARTER_TURNS else image.size
    return None


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the other tags again, and fails on any that a camera got wrong."""
    image.load()
    return image if (turn := _turn(image)) is None else image.transpose(turn)


def _raw_mode(image: Image.Image) -> str:
    """How the file holds its pixels."""
    how = next((tile.args for tile in getattr(image, "tile", ())), "")
    return str(how[0] if isinstance(how, tuple) and how else how)


def _low_bytes(picture: Picture) -> NDArray[np.uint8]:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one."""
    with open_image(picture) as image:
        mode = (mode := _raw_mode(image))[:-4] + _OTHER_END[mode[-4:]]
        image.tile = [  # type: ignore[attr-defined]
            tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
            for tile in image.tile  # type: ignore[attr-defined]
        ]
        return np.asarray(upright(image))[..., :3]


def read(picture: Picture) -> Source:
    """Decodes to the end, since a truncated file has a sound header."""
    with open_image(picture) as opened:
        stored = _raw_mode(opened)
        image = upright(opened)
        if image.mode.startswith(("I", "F")):
            short = image.mode.startswith("I;16") or opened.format in ("PPM", "PNG")
            kind = np.float32 if image.mode == "F" else np.uint16 if short else np.int32
            deep = np.asarray(image).astype(kind)[..., None]
            wrapped = stored.startswith("I;32") and not stored.endswith("S") and deep.min() < 0  # they are unsigned
            return Source(deep.view(np.uint32).astype(np.float32) if wrapped else deep, None)
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("L", "1") else "RGB"
        values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    alpha = values[..., 3] if mode == "RGBA" and values[..., 3].min() < 255 else None
    if stored.startswith(("RGB;", "RGBA;", "RGBX;")) and stored[-4:] in _OTHER_END:
        return Source(values[..., :3].astype(np.uint16) << 8 | _low_bytes(picture), alpha)
    return Source(values[..., :3], alpha)


def window(size: tuple[int, int], card: Card) -> tuple[float, float, float, float]:
    """The left, top, right and bottom of what the model sees of a picture so wide and high. Padding lies outside it."""
    (width, height), (rows, columns) = size, card.shape
    if (height, width) in (card.shape, card.full_shape):  # it has been prepared
        return 0, 0, width, height
    across, down = (side * card.crop for side in size)
    if card.resize != "stretch":
        scale = (min if card.resize == "crop" else max)(across / columns, down / rows)
        across, down = scale * columns, scale * rows
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def fitted(image: Image.Image, card: Card) -> NDArray[np.uint8]:
    """At the model's size, channels last. An image that already has that size has been prepared, and stays as it is."""
    size, method = card.shape[::-1], Image.Resampling[card.interpolation.upper()]
    left, top, right, bottom = window(image.size, card)
    if image.size != size and card.resize != "pad":
        image = image.resize(
            size, method, (max(0, left), max(0, top), min(image.width, right), min(image.height, bottom))
        )
    elif image.size != size:
        scale = size[0] / (right - left)
        scaled = image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))), method)
        image = Image.new("RGB", size, card.fill).convert(image.mode)
        image.paste(scaled, (round((size[0] - scaled.width) / 2), round((size[1] - scaled.height) / 2)))
    return np.atleast_3d(np.asarray(image))
