"""Choose among the ways to a budget: fewer channels, fewer residual blocks and a smaller input.

Each mix gets a predicted harm. The few best are really cut and refitted, and the one nearest to the original on unseen
samples is kept. The first is channels alone, which also shows what a predicted harm is worth.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import nn

from slimcut.card import card_of
from slimcut.errors import SlimcutError, UnreachableBudgetError
from slimcut.graph.blocks import Block
from slimcut.graph.example import batch_size, resized
from slimcut.graph.layers import count_macs
from slimcut.graph.layout import fast_copy
from slimcut.graph.record import record
from slimcut.graph.state import copy_with
from slimcut.progress import log, tracked
from slimcut.pruning.budget import Budget
from slimcut.pruning.calibration import take
from slimcut.pruning.cut import cut
from slimcut.pruning.distance import Distance
from slimcut.pruning.pruner import Pruner, PruneResult, plain_modes
from slimcut.pruning.request import CHANNELS, DEPTH, RESOLUTION, Request
from slimcut.pruning.select.selectors import layers_named
from slimcut.pruning.select.sizes import smaller_sizes
from slimcut.pruning.verify.blocks import removable_blocks, runs_without, without
from slimcut.result import Mix, Way
from slimcut.units import format_image_size

_MOST_TRIED = 3  # and after those a size that needs no cut, whose harm is no prediction
_MENDED = 0.65  # the share of a removed block's harm that is left after a refit
_BEST_MENDED = 0.25  # and at the very least
_BLOCK_SAMPLES, _FEWEST_SAMPLES = 0.25, 16  # of the calibration samples, shared among all blocks; for each
_TIME_EXPONENT = 0.9  # time falls more slowly than the MACs do
_CLEARLY = 0.9  # a smaller input must win by this, since its harm is the least certain
_WORTH_TRYING = 0.97  # of the least harm so far

Size = tuple[int, int]


@dataclass(frozen=True)
class _Option:
    size: Size | None
    blocks: tuple[Block, ...]
    of_size: float  # measured
    of_cut: float  # predicted

    def harm(self, worth: float, first: float) -> float:
        """Given the `first` prediction that was tried, harm grows as the square up to there, as a detector's does."""
        return self.of_size + worth * self.of_cut * min(1, self.of_cut / first if first else 1)


class Mixer:
    """What it measures of the model serves any number of budgets."""

    def __init__(self, pruner: Pruner, lasting: float = 1, distance: Distance | None = None) -> None:
        """`lasting` is the share of a cut's harm that the training after it will leave. Lost pixels stay lost."""
        self.pruner, self._lasting, self._size_harms = pruner, lasting, dict[Size, float]()
        self._follows = (distance or Distance()).follows  # needed before any data is drawn

    @cached_property
    def _blocks(self) -> list[Block]:
        return removable_blocks(self.pruner.model, self.pruner.example, self.pruner.graph.traces)

    def _open_blocks(self, request: Request, ways: Sequence[str]) -> list[Block]:
        spared = [name for pattern in request.protect for name in layers_named(self.pruner.graph, pattern)]
        return [block for block in (self._blocks if DEPTH in ways else ()) if not any(map(block.holds, spared))]

    @cached_property
    def _fast(self) -> nn.Module:
        return fast_copy(self.pruner.model, self.pruner.example)

    @cached_property
    def _block_harms(self) -> dict[Block, float]:
        data = self.pruner.calibration
        count = max(_FEWEST_SAMPLES, round(_BLOCK_SAMPLES * data.samples / len(self._blocks)))
        pairs = [(batch, data.run(self._fast, batch)) for batch in take(data.head, count)]

        def harm(model: nn.Module) -> float:
            total = sum(data.distance(wanted, data.run(model, batch)) for batch, wanted in pairs)
            return _MENDED * total / sum(batch_size(batch) for batch, _ in pairs)

        return {each: harm(cut(self._fast, without([each]), share=True)) for each in tracked(self._blocks, "blocks")}

    @cached_property
    def _sizes(self) -> dict[Size, float]:
        """Those that the model runs at, each with its share of the MACs."""
        example, whole = self.pruner.example, self.pruner.graph.traces[0]
        if not isinstance(example, torch.Tensor) or example.ndim != 4:
            raise SlimcutError("Only a model whose input is one NCHW tensor can have its resolution cut.")
        shares, stretches = {}, card_of(self.pruner.model).resize == "stretch"
        for size in smaller_sizes(example.shape[2], example.shape[3], stretches):
            trace = record(copy_with(self.pruner.model, {}, share=True), resized(example, size))
            old, new = ([out.shape for out in each.outputs] for each in (whole, trace))
            alike = not trace.error and len(old) == len(new) and all(map(self._follows, old, new))
            if alike and (share := count_macs(trace, 1) / count_macs(whole, 1)) < 1:
                shares[size] = share
        return shares

    @cached_property
    def _wanted(self) -> list[list[torch.Tensor]]:
        return self._outputs(self._fast, None)

    def _outputs(self, model: nn.Module, size: Size | None) -> list[list[torch.Tensor]]:
        data = self.pruner.calibration
        return [data.run(model, resized(each, size) if size else each) for each in tracked(data.judged, "comparing")]

    def _harm(self, model: nn.Module, size: Size | None) -> float:
        harm = self.pruner.calibration.distance.between(self._wanted, self._outputs(model, size))
        return max(harm - self._noise, harm / 2) if size else harm

    @cached_property
    def _noise(self) -> float:
        data = self.pruner.calibration
        return data.distance.noise(self._wanted, data.judged, partial(data.run, self._fast))

    def _options(self, request: Request, ways: Sequence[str], size: Size | None) -> Iterator[_Option]:
        blocks = {each: self._block_harms[each] for each in self._open_blocks(request, ways)}
        outlook, room = self.pruner.outlook(request, blocks)
        if size:
            share = self._sizes[size]
            gains = {"macs": share, "latency_ms": share**_TIME_EXPONENT}
            room = Budget({key: limit / gains.get(key, 1) for key, limit in room.limits.items()})
            if size not in self._size_harms:
                self._size_harms[size] = self._harm(self._fast, size)
        for chosen in dict.fromkeys([(), outlook.best_blocks(room)]):
            if (harm := outlook.harm(room, chosen)) < math.inf:
                yield _Option(size, chosen, self._size_harms[size] if size else 0, harm)

    def _variant(self, size: Size | None, blocks: Sequence[Block]) -> Pruner:
        pruner = self.pruner
        if blocks and not runs_without(blocks, pruner.model, pruner.example, pruner.graph.traces):
            raise UnreachableBudgetError(f"The model does not run without {', '.join(each.name for each in blocks)}.")
        return pruner.variant(size, without(blocks)) if size or blocks else pruner

    @plain_modes()
    def try_reaching(self, request: Request) -> None:
        """With no data: raise what a cut would for a budget that is met already, or that no mix can reach."""
        ways, plain = request.ways(has_data=True), replace(request, criterion=None, recovery=None, cut=None)
        if CHANNELS in ways:
            with suppress(*[UnreachableBudgetError] * (len(ways) > 1)):
                self.pruner.cut(plain)
                return
        size = min(self._sizes, default=None) if RESOLUTION in ways else None
        plain = replace(plain, budget=request.budget.of(self.pruner.whole(request)))
        self.pruner.require_over(plain)
        self._variant(size, self._open_blocks(request, ways)).cut(plain, channels=CHANNELS in ways)

    @plain_modes()
    def prune(self, request: Request) -> PruneResult:
        pruner, ways = self.pruner, request.ways(self.pruner.has_data)
        if tuple(ways) == (CHANNELS,):
            return pruner.prune(request)
        pruner.require_over(request)
        request = replace(request, budget=request.budget.of(pruner.whole(request)))
        options, tried = list(self._options(request, ways, None)), dict[_Option, float]()
        faster = RESOLUTION in ways and ("macs" in request.budget or "latency_ms" in request.budget)
        sizes = list(self._sizes) if faster else []
        if options and not options[0].blocks and not sizes and options[0] is min(options, key=lambda each: each.of_cut):
            return self._described(pruner.prune(request), options[0], request, {})
        best: tuple[_Option, PruneResult] | None = None
        worth, first = 1.0, 0.0
        while True:
            least = min(tried.values(), default=math.inf)
            while sizes and (tried or not options):  # down to where the size alone is enough, or does too much harm
                options += (found := list(self._options(request, ways, size := sizes.pop(0))))
                if self._size_harms[size] > least or any(not each.of_cut and not each.blocks for each in found):
                    sizes.clear()
            left = options if len(tried) < _MOST_TRIED else [each for each in options if not each.of_cut]
            if not (hopeful := [each for each in left if each.harm(worth, first) < _WORTH_TRYING * least]):
                break
            option = min(hopeful, key=lambda each: each.harm(worth, first) if tried or each.size or each.blocks else -1)
            options.remove(option)
            if option.blocks and tried:  # the harms of blocks can add up to far more than their sum
                together = self._harm(cut(self._fast, without(option.blocks), share=True), None)
                if option.of_size + self._lasting * _BEST_MENDED * together > least:
                    continue
            with suppress(UnreachableBudgetError):
                result = self._variant(option.size, option.blocks).prune(request)
                harm = self._harm(fast_copy(result.model, result.example), option.size)
                log.info(f"With {_in_words(option)}, the outputs move by {harm:.3g}.")
                tried[option] = harm = min(harm, option.of_size + self._lasting * (harm - option.of_size))
                if not best or harm < tried[best[0]] * (_CLEARLY if option.size and not best[0].size else 1):
                    best = option, result
                if option.of_cut:  # after the first, a mix can only show that predictions are too hopeful
                    first = first or option.of_cut * pruner.calibration.distance.is_sparse
                    predicted = replace(option, of_size=0).harm(1, first)
                    worth = max(worth * (len(tried) > 1), (harm - option.of_size) / predicted)
        if best is None:  # the deepest mix either fits after all, or says how far it gets
            deepest = _Option(
                min(self._sizes, default=None) if faster else None, tuple(self._open_blocks(request, ways)), 0, 0
            )
            best = deepest, self._variant(deepest.size, deepest.blocks).prune(request)
        return self._described(best[1], best[0], request, tried)

    def _described(
        self, result: PruneResult, option: _Option, request: Request, tried: dict[_Option, float]
    ) -> PruneResult:
        """Against the model as it was given."""
        whole, rest = self.pruner.whole(request), result.before
        macs = round(whole.macs * self._sizes[option.size]) if option.size else whole.macs
        names, ways = tuple(each.name for each in option.blocks), []
        if option.size:
            old, new = (format_image_size(each) for each in (self.pruner.example.shape[2:], option.size))
            ways.append(Way(RESOLUTION, f"from {old} to {new} px", 0, whole.macs - macs))
        if names:
            ways.append(Way(DEPTH, ", ".join(names), whole.params - rest.params, macs - rest.macs))
        if result.channels_removed:
            saved = rest.params - result.after.params, rest.macs - result.after.macs
            ways.append(Way(CHANNELS, f"{result.channels_removed:.0%} of those that can go", *saved))
        widths = {name: result.widths.get(name, (len(ids), 0)) for name, ids in self.pruner.graph.layers.items()}
        mixes = tuple(Mix(_in_words(each), harm, each == option) for each, harm in tried.items())
        return replace(result, before=whole, widths=widths, blocks=names, ways=tuple(ways), mixes=mixes)


def _in_words(option: _Option) -> str:
    parts = [f"a {format_image_size(option.size)} px input"] if option.size else []
    parts += [f"{len(option.blocks)} block{'s' * (len(option.blocks) > 1)} removed"] if option.blocks else []
    return " and ".join(parts) or "channels alone"
