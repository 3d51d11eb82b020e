"""Predict the harm of reaching a budget, with and without removing blocks, and with no cut being made."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np

from slimcut.graph.blocks import Block
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import CostModel
from slimcut.pruning.select.steps import Steps


class Outlook:
    """`scores` and `blocks` are harms in one unit, and are taken to add up."""

    def __init__(
        self, graph: ChannelGraph, scores: Scores, steps: Steps, predict: CostModel, blocks: Mapping[Block, float]
    ) -> None:
        self._scores, self._steps, self._predict, self._blocks = scores, steps, predict, blocks
        self._inner = {block: _inside(graph, block) for block in blocks}

    def _without(self, blocks: Sequence[Block]) -> CostModel:
        return self._predict.without(frozenset[str]().union(*(each.weights for each in blocks)))

    def _keep(self, room: Budget, predict: CostModel) -> Mask:
        steps = self._steps
        enough = bisect_left(
            range(steps.count), True, key=lambda taken: room.load(predict(steps.keep_after(taken))) <= 1
        )
        return steps.keep_after(enough)

    def harm(self, room: Budget, blocks: Sequence[Block] = ()) -> float:
        """Of removing these blocks, and then as many channels as it takes. Infinite if no number is enough."""
        keep = self._keep(room, predict := self._without(blocks))
        if room.load(predict(keep)) > 1:
            return math.inf
        lost = ~np.any([keep, *(self._inner[each] for each in blocks)], 0)
        return float(self._scores[lost].sum()) + sum(self._blocks[each] for each in blocks)

    def best_blocks(self, room: Budget) -> tuple[Block, ...]:
        """At least one, if there are any. Those go first that add least harm for what is left of them after a cut."""
        keep = self._keep(room, self._predict)
        load = room.load(self._predict(keep))

        def price(block: Block) -> float:
            added = self._blocks[block] - self._scores[~keep & self._inner[block]].sum()
            return float(added / max(load - room.load(self._without([block])(keep)), 1e-9))

        ranked = tuple(sorted(self._blocks, key=price))
        prefixes = (ranked[: count + 1] for count in range(len(ranked)))
        return min(prefixes, key=lambda blocks: self.harm(room, blocks), default=())


def _inside(graph: ChannelGraph, block: Block) -> Mask:
    """The channels that only the block makes."""
    inside, outside = np.zeros((2, len(graph.pin_of)), bool)
    for name, ids in (item for each in graph.readings for item in each.producers.items()):
        (inside if block.holds(name) else outside)[ids] = True
    return np.asarray(inside & ~outside)
