"""Turn scores into steps: sets of channels that can be removed, in order, without ever breaking the network.

After any number of steps every balance holds, no tensor is empty, and widths are the multiples asked for.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Ids, Mask, components
from slimcut.graph.gates import Scores


@dataclass(frozen=True)
class Steps:
    step_of: Ids  # for each channel; `count` if it never goes
    family: tuple[int, ...]  # for each step; steps of one family narrow the same layers
    worth: tuple[float, ...]  # for each step, its mean score; all 0 for an even cut

    @property
    def count(self) -> int:
        return len(self.family)

    def keep_after(self, taken: int) -> Mask:
        return self.step_of >= taken


def order_steps(
    graph: ChannelGraph, scores: Scores, round_to: int, adaptive: bool = False, even: bool = False
) -> Steps:
    """Lowest score first; pinned channels and infinite scores never go. Ties are spread evenly over the layers.

    With `even`, scores count only within a layer, so that all layers lose the same share.
    With `adaptive`, narrow layers move in finer steps than `round_to`.
    """
    scores = np.where(graph.pinned, np.inf, scores)
    bundle_of = _bundles(graph, scores)
    sizes = np.bincount(bundle_of)
    worth = np.bincount(bundle_of, scores) / sizes
    _spare_one_everywhere(graph, bundle_of, worth)

    # With each head's size aligned, a layer stays so however many heads it loses.
    sizes_of_heads = {f"{at} places": each.ids for at, each in enumerate(graph.heads) if len(each.ids)}
    aligned_axes = {**graph.producers, **sizes_of_heads}
    heads = {f"{at} heads": ids for at, (ids, _) in enumerate(graph.head_sets())}
    families = _families({**aligned_axes, **heads}, bundle_of)
    movable: dict[str, int] = defaultdict(int)
    for members, widths in families:
        if np.isfinite(worth[members]).any():
            for layer, width in widths.items():
                movable[layer] += width * len(members)
    steps: list[tuple[float, float, int, Ids]] = []
    for family, (members, widths) in enumerate(families):
        ranked = members[np.argsort(worth[members], kind="stable")]
        removed = np.arange(1, np.isfinite(worth[members]).sum() + 1)
        aligned = np.ones(len(removed), bool)
        for layer, width in (item for item in widths.items() if item[0] in aligned_axes):
            full = len(aligned_axes[layer])
            multiple = min(round_to, 1 << max(0, (full // 4).bit_length() - 1)) if adaptive else round_to
            # Other families in the layer round themselves; what cannot move at all counts here.
            aligned &= (full - movable[layer] + width * (len(members) - removed)) % multiple == 0
        start = 0
        for end in removed[aligned].tolist():
            step = ranked[start:end]
            mean = float(np.clip(worth[step].mean(), worth[step[0]], worth[step[-1]]))  # exact for tied scores
            steps.append((0.0 if even else mean, (start + end) / len(members), family, step))
            start = end
    steps.sort(key=lambda step: step[:2])
    step_of = np.full(len(sizes), len(steps))
    for number, (*_, step) in enumerate(steps):
        step_of[step] = number
    return Steps(step_of[bundle_of], tuple(step[2] for step in steps), tuple(step[0] for step in steps))


def _bundles(graph: ChannelGraph, scores: Scores) -> Ids:
    """Bundle channels so that removing any whole bundle takes equally from every part of every balance."""
    bundle_of = np.arange(len(scores))
    for parts in (parts for reading in graph.readings for parts in reading.balances):
        bundles, local = np.unique(bundle_of[parts], return_inverse=True)
        counts = np.stack([np.bincount(row, minlength=len(bundles)) for row in local.reshape(parts.shape)])
        uneven = (counts != counts[0]).any(0)
        if not uneven.any():
            continue
        rows = [np.flatnonzero(uneven & (row > 0)) for row in counts]
        if sum(map(len, rows)) == uneven.sum() and all(np.ptp(counts.sum(0)[row]) == 0 for row in rows):
            # Each bundle lies in one part, so the weakest of each part can go together, then the next weakest.
            worth, steps = np.bincount(bundle_of, scores)[bundles], math.gcd(*map(len, rows))
            matched = bundles[
                np.hstack([row[np.argsort(worth[row], kind="stable")].reshape(steps, -1) for row in rows])
            ]
            renamed = np.arange(len(scores))
            renamed[matched] = matched[:, :1]
        else:  # matching by position always balances
            matched = bundle_of[parts]
            renamed = components(len(scores), [(row, matched[0]) for row in matched[1:]])
        bundle_of = renamed[bundle_of]
    return np.unique(bundle_of, return_inverse=True)[1]


def _spare_one_everywhere(graph: ChannelGraph, bundle_of: Ids, worth: Scores) -> None:
    """Make the best bundle of every tensor unremovable, so that nothing is emptied."""
    distinct = {ids.tobytes(): ids for ids in graph.axes() if len(ids)}
    for ids in sorted(distinct.values(), key=len):  # narrow first: their spare may serve the wide ones too
        bundles = bundle_of[ids][::-1]
        worth[bundles[np.argmax(worth[bundles])]] = np.inf
        if graph.fewest > 1 and len(np.unique(ids[np.isinf(worth[bundle_of[ids]])])) < graph.fewest:
            worth[bundles[np.argmax(np.where(np.isinf(worth[bundles]), -np.inf, worth[bundles]))]] = np.inf


def _families(layers: Mapping[str, Ids], bundle_of: Ids) -> list[tuple[Ids, dict[str, int]]]:
    """Bundles that are interchangeable, each family with the width that one bundle takes from each layer."""
    widths: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for layer, ids in layers.items():
        bundles, counts = np.unique(bundle_of[ids], return_counts=True)
        for bundle, count in zip(bundles.tolist(), counts.tolist(), strict=True):
            widths[bundle].append((layer, count))
    families: dict[tuple[tuple[str, int], ...], list[int]] = defaultdict(list)
    for bundle, signature in widths.items():
        families[tuple(signature)].append(bundle)
    return [(np.array(members), dict(signature)) for signature, members in families.items()]
