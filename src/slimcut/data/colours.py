"""Choose, once for a whole data set, the values that are black and white, and what shows through transparency."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from slimcut.card import Card
from slimcut.data.pixels import Traits

_BLANK_SHARE = 0.1  # of the transparent pictures; under it, only the blank ones get a background
_DIM = 8  # a scale of which the pictures use less than one part in this many is too wide


def with_colours_of(card: Card, traits: Collection[Traits]) -> Card:
    """What the card says already stays."""
    kinds = {each.pixel_type for each in traits if each.pixel_type and each.pixel_type not in card.pixel_ranges}
    ranges = {kind: _range(kind, [each for each in traits if each.pixel_type == kind]) for kind in sorted(kinds)}
    grounds = Counter(each.background for each in traits if each.background is not None)
    background = card.background
    if background is None and grounds and grounds.total() >= _BLANK_SHARE * sum(each.transparent for each in traits):
        background = max(grounds, key=lambda ground: (grounds[ground], ground))
    return replace(card, pixel_ranges={**card.pixel_ranges, **ranges}, background=background)


def _range(kind: str, traits: list[Traits]) -> tuple[float, float]:
    """A sensor's range, such as 12 bits or 0 to 1, where the values fill enough of one. Otherwise their own."""
    low, peak = min(each.low for each in traits), max(each.peak for each in traits)
    bright = float(np.quantile([each.bright for each in traits], 0.95))
    if bright > low and peak - low > _DIM * (bright - low):  # hot pixels, or a few glaring pictures
        peak = bright
    power = 2.0 ** math.ceil(math.log2(max(peak, 1)))
    white = 1.0 if kind == "float32" and peak <= 1 else max(255, power - 1 if peak <= power - 1 else 2 * power - 1)
    if peak <= low or (low >= 0 and peak - low >= white / _DIM):
        return 0, white
    return low, peak
