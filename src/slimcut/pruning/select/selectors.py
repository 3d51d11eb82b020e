"""The classic ways to choose channels: by threshold, by ratio, and by the names of layers."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from slimcut.errors import SlimcutError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Ids, Mask
from slimcut.graph.gates import Scores
from slimcut.graph.trace import within
from slimcut.pruning.select.steps import Steps, order_steps


def layers_named(graph: ChannelGraph, pattern: str) -> dict[str, Ids]:
    """The output channels of the layers that a name, an enclosing module or a glob picks."""
    for layers in (graph.layers, graph.norms):
        found = {name: ids for name, ids in layers.items() if within(name, pattern) or fnmatchcase(name, pattern)}
        if found and pattern:
            return found
    nearest = difflib.get_close_matches(pattern, graph.producers, 3, 0)
    raise SlimcutError(f"The model has no layer called {pattern!r}. The nearest names are {', '.join(nearest)}.")


def protected(graph: ChannelGraph, patterns: Iterable[str]) -> Mask:
    mask = np.zeros(len(graph.pin_of), bool)
    for pattern in patterns:
        for reading in graph.readings:
            for ids in layers_named(reading, pattern).values():
                mask[ids] = True
    return mask


def by_threshold(graph: ChannelGraph, gates: Scores, threshold: float, round_to: int, adaptive: bool) -> Mask:
    steps = order_steps(graph, np.where(gates < threshold, gates, np.inf), round_to, adaptive)
    return steps.keep_after(steps.count)


def by_ratios(
    graph: ChannelGraph, scores: Scores, shares: Iterable[tuple[Ids, float]], round_to: int, adaptive: bool
) -> Mask:
    """Remove, of each set of channels, the share that goes with it. Channels in none of the sets stay."""
    shares = list(shares)
    allowed = np.full(len(scores), np.inf)
    for ids, share in shares:
        allowed[ids] = scores[ids] if share else np.inf
    steps = order_steps(graph, allowed, round_to, adaptive)
    taken = np.zeros(steps.count + 1, bool)
    for ids, share in shares:
        _take(steps, taken, ids, round(share * len(ids)))
    return ~taken[steps.step_of]


def _take(steps: Steps, taken: Mask, ids: Ids, amount: int) -> None:
    """Take the first steps among `ids`, as many as bring the number removed nearest to `amount`."""
    numbers, sizes = np.unique(steps.step_of[ids], return_counts=True)
    removed = np.concatenate([[0], np.cumsum(sizes[numbers < steps.count])])
    taken[numbers[: np.argmin(np.abs(removed - amount))]] = True


def named_shares(graph: ChannelGraph, ratios: Mapping[str, float]) -> list[tuple[Ids, float]]:
    """Layers that share channels, as in a residual trunk, cannot be given different ratios."""
    shares = []
    asked: dict[int, tuple[str, float]] = {}
    for pattern, share in ratios.items():
        for layer, ids in layers_named(graph, pattern).items():
            for channel in ids.tolist():
                other, other_share = asked.setdefault(channel, (layer, share))
                if other_share != share:
                    raise SlimcutError(
                        f"{other} and {layer} share their channels but are given the ratios {other_share:g} and "
                        f"{share:g}. Give them one ratio."
                    )
            shares.append((ids, share))
    return shares
