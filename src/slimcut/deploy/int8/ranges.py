"""Choose each tensor's grid, by weighing what clipping costs the outputs against what rounding does."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from slimcut.deploy.int8.placement import Placement
from slimcut.deploy.int8.simulation import GATE, Grid
from slimcut.deploy.int8.survey import sensitivities
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.program import Program
from slimcut.pruning.distance import Distance

_BINS = 512  # for each batch
_CLIPPING = 4.0  # its errors all point one way, so they add up faster than those of rounding
_SHARES = 2 ** -torch.arange(0, 6, 1 / 8)  # of an extreme, that are tried as an end


@dataclass(frozen=True)
class Range:
    extremes: Grid
    best: Grid
    harm: float  # that the best grid is expected to do


def find_ranges(
    program: Program, placement: Placement, batches: Sequence[Inputs], distance: Distance | None
) -> dict[str, Range]:
    """By the tensor that names each grid. With no `distance`, only the extremes are known."""
    seen: dict[str, list[torch.Tensor]] = {name: [] for name in placement.grids.values()}
    for name, values, information in sensitivities(program, placement.grids, batches, distance):
        seen[placement.grids[name]].append(_histogram(values, information))
    for name in seen.keys() & program.stored.keys():
        seen[name].append(_histogram(program.stored[name], None))
    ranges = {name: _chosen(torch.cat(each, 1), placement.scheme.symmetric) for name, each in seen.items()}
    return ranges | {name: Range(GATE, GATE, 0) for name in placement.gates}


def _histogram(values: torch.Tensor, information: torch.Tensor | None) -> torch.Tensor:
    """Places from the lowest value to the highest, and the information near each. A mask's infinities count as 0."""
    if values.ndim == 4:  # the order in memory
        values, information = values.movedim(1, -1), None if information is None else information.movedim(1, -1)
    low, high = values.aminmax()
    if not (low.isfinite() and high.isfinite()):
        low, high = (values := values.nan_to_num(0, 0, 0)).aminmax()
    places = torch.linspace(float(low), float(high), _BINS)
    if information is None:
        return torch.stack([places, torch.zeros(_BINS)])
    bins = (values - low).mul_((_BINS - 1) / max(float(high - low), 1e-30)).add_(0.5).flatten().to(torch.int16)
    return torch.stack([places, bins.bincount(information.flatten(), _BINS).float().nan_to_num(0, 0, 0)])


def _chosen(histogram: torch.Tensor, symmetric: bool) -> Range:
    places, information = histogram
    low, high = min(float(places.min()), 0), max(float(places.max()), 0)
    extremes = Grid.over(low, high, symmetric)
    if not information.any():
        return Range(extremes, extremes, 0)
    lows, highs = (
        (max(-low, high) * sign * _SHARES for sign in (-1, 1)) if symmetric else (low * _SHARES, high * _SHARES)
    )
    under, over = ((gaps.relu().square() @ information) for gaps in (lows[:, None] - places, places - highs[:, None]))
    rounding = ((highs - lows[:, None]) / 255).square() / 12 * information.sum()
    harms = rounding + _CLIPPING * (under[:, None] + over)
    if symmetric:
        harms = harms.where(torch.eye(len(_SHARES), dtype=torch.bool), torch.inf)
    first, last = divmod(int(harms.argmin()), len(_SHARES))
    return Range(extremes, Grid.over(float(lows[first]), float(highs[last]), symmetric), float(harms.min()))
