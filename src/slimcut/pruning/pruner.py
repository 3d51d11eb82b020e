"""Prune a model: choose, check, cut, recover and measure, again until the result is both right and in budget."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.card import card_of, with_card
from slimcut.errors import NothingCutError, SlimcutError, UnreachableBudgetError
from slimcut.graph.blocks import Block
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import batch_size, resized
from slimcut.graph.flow import Pin
from slimcut.graph.gates import Scores, channel_gates
from slimcut.graph.layers import count_macs
from slimcut.graph.layout import fast_copy
from slimcut.graph.state import copy_with, stored_tensors
from slimcut.graph.trace import within
from slimcut.graph.weight_norms import with_weight_norms
from slimcut.pruning.budget import Budget
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.costs import Cost, CostModel, Gauge, count_params, tensor_bytes
from slimcut.pruning.cut import cut as cut_model
from slimcut.pruning.plan import Plan
from slimcut.pruning.recover.fold import cut_and_fold, foldable
from slimcut.pruning.recover.mend import Cut, recover
from slimcut.pruning.request import CHANNELS, Request
from slimcut.pruning.rotation import rotated
from slimcut.pruning.score.criteria import FROM_DATA, FROM_WEIGHTS
from slimcut.pruning.score.emphasis import measure_emphasis
from slimcut.pruning.score.gamma import gamma_channels
from slimcut.pruning.select.aim import Aim
from slimcut.pruning.select.choose import Steering, for_budget, for_selector, priced_steps
from slimcut.pruning.select.outlook import Outlook
from slimcut.pruning.select.selectors import protected
from slimcut.pruning.verify.analysis import Analysis
from slimcut.result import Mix, Way

MISSED, PROTECT = "No cut lands closer to", "Protect it if accuracy suffers."
_COLLAPSE = 0.9
_FEW = 3  # channels that no layer reads: likely an image or a number on its way out


@dataclass(frozen=True)
class PruneResult:
    model: nn.Module = field(repr=False)
    plan: Plan
    graph: ChannelGraph = field(repr=False)
    before: Cost
    after: Cost
    widths: Mapping[str, tuple[int, int]] = field(repr=False)  # output channels of each layer, before and after
    channels_removed: float  # of those that are neither pinned nor protected, as a ratio counts them
    criterion: str
    recovery: str  # the one that `model` has had
    unrecovered: nn.Module = field(repr=False)
    warnings: tuple[str, ...]
    example: Any = field(repr=False)  # at the size that `model` takes
    blocks: tuple[str, ...] = ()  # the residual blocks that were removed
    ways: tuple[Way, ...] = ()
    mixes: tuple[Mix, ...] = ()


@contextmanager
def plain_modes() -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller has set."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), ExitStack() as stack:
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            stack.enter_context(torch.autocast(accelerator.type, enabled=False))
        yield


class Pruner:
    """One model, analysed and scored once, from which any number of cuts can be made.

    `data` is drawn only if a method needs it. `gauge` measures a model as it will be deployed. `steering` stands in
    for the request's criterion.
    """

    @plain_modes()
    def __init__(
        self,
        model: nn.Module,
        example: Any,
        data: Callable[[], Calibration] | None = None,
        unused: Collection[str] = (),
        gauge: Gauge | None = None,
        steering: Steering | None = None,
    ) -> None:
        self._analysis = Analysis(model, example, unused, in_place=steering is not None)
        self._weight_norms, self._turned = self._analysis.weight_norms, False
        model = self._analysis.model
        self.model, self.example, self._data, self._unused = model, example, data, unused
        self._parent: tuple[Pruner, nn.Module, Plan] | None = None  # of a variant, with what its refit aims at
        self._gauge, self._steering = gauge or Gauge(), steering
        self._wholes: dict[tuple[bool, bool], Cost] = {}
        self._scores: dict[str, Scores] = {}
        tensors = stored_tensors(model)
        for name in {name for name, _ in self._analysis.graph.stored} & dict(model.named_parameters()).keys():
            if tensors[name].isnan().any():
                raise SlimcutError(f"{name} holds NaN, so channels cannot be ranked. Did training diverge?")

    @cached_property
    def calibration(self) -> Calibration:
        assert self._data is not None
        calibration = self._data()
        model = fast_copy(self.model, self.example)
        calibration.speed_up(model, count_macs(self.graph.traces[0], batch_size(self.example)))
        if self.graph.heads:
            calibration.emphasis = measure_emphasis(model, calibration)
        return calibration

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @plain_modes()
    def variant(self, size: tuple[int, int] | None, shallower: Plan) -> "Pruner":
        """For the model at a smaller size or without some blocks. It takes over the scores, and proves its own cuts.

        Its refit aims at the original at that same size. Aiming at the outputs at full size loses accuracy.
        """
        whole, example = copy_with(self.model, {}, share=True), resized(self.example, size) if size else self.example
        if size:
            with_card(whole, card_of(whole).shrunk(tuple(self.example.shape[2:]), size))
        other = Pruner(cut_model(whole, shallower, share=True), example, self._data, self._unused, self._gauge)
        other._parent, other._weight_norms = (self, whole, shallower), self._weight_norms
        if self.has_data:
            other.calibration = self.calibration.at(size) if size else self.calibration
        return other

    @property
    def graph(self) -> ChannelGraph:
        return self._analysis.graph

    def _size(self, model: nn.Module, request: Request) -> int:
        if "bytes" in request.budget and self._gauge.size:
            return self._gauge.size(self._as_given(model))
        return tensor_bytes(self._as_given(model), self._gauge)

    def _as_given(self, model: nn.Module) -> nn.Module:
        return with_weight_norms(model, self._weight_norms)

    def _latency(self, model: nn.Module) -> float:
        assert self._gauge.latency
        return self._gauge.latency(model)

    @plain_modes()
    def whole(self, request: Request) -> Cost:
        """The uncut model's cost. Its files are measured and timed only if the request limits that."""
        needs = "bytes" in request.budget, "latency_ms" in request.budget
        if needs not in self._wholes:
            macs = count_macs(self.graph.traces[0], batch_size(self.example))
            latency = self._latency(self.model) if needs[1] else 0
            self._wholes[needs] = Cost(
                count_params(self._as_given(self.model)), macs, self._size(self.model, request), latency
            )
        return self._wholes[needs]

    @plain_modes()
    def scores(self, request: Request) -> Scores:
        """Infinite for protected channels. The pass over the data happens once, and first turns `model`'s heads."""
        graph, criterion = self._analysis.graph, request.methods(self.has_data)[0]
        spared = protected(graph, request.protect)
        if self._steering:
            self._scores[criterion] = self._steering.importance(graph)
        elif self._parent and criterion in FROM_DATA:
            theirs, self._scores[criterion] = self._parent[0].scores(request), np.full(len(spared), np.inf)
            for old, new in zip(self._parent[0].graph.readings, graph.readings, strict=False):
                for name in old.producers.keys() & new.producers.keys():
                    self._scores[criterion][new.producers[name]] = theirs[old.producers[name]]
        elif criterion in FROM_WEIGHTS:
            self._scores[criterion] = FROM_WEIGHTS[criterion](self.model, graph)
        elif criterion not in self._scores:
            if not self._turned:
                self.model, self._turned = rotated(self.model, self.example, graph, self.calibration), True
            self._scores[criterion] = FROM_DATA[criterion](self.model, self.example, graph, self.calibration)
        return np.where(spared, np.inf, self._scores[criterion])

    def _gates(self, request: Request) -> Scores:
        graph = self._analysis.graph
        if request.threshold is not None and not gamma_channels(graph):
            raise SlimcutError(
                "A threshold compares BatchNorm scales (gamma), but the model has no BatchNorm with a scale. If it was "
                "fused, prune the unfused model; or use a ratio or a budget, which fall back on weight norms."
            )
        homes = None if request.threshold is None else foldable(self.model, self.example, graph)
        gates = channel_gates(graph, stored_tensors(self.model), homes)
        return np.where(protected(graph, request.protect), np.inf, gates)

    def require_over(self, request: Request) -> None:
        budget = request.budget.of(whole := self.whole(request))
        if budget and budget.load(whole) <= 1:
            raise NothingCutError(
                f"Nothing to cut: at {budget.describe(whole)} the model is already within {budget.describe()}."
            )

    def outlook(self, request: Request, blocks: Mapping[Block, float]) -> tuple[Outlook, Budget]:
        """With the room that the request's budget leaves for a prediction."""
        whole, graph = self.whole(request), self.graph
        room = Aim(request.budget.of(whole), whole.bytes - tensor_bytes(self.model, self._gauge)).room
        predict = CostModel(self.model, self.example, graph, self._gauge, whole.latency_ms)
        scores = self.scores(request) if CHANNELS in request.ways(self.has_data) else np.full(len(graph.pin_of), np.inf)
        return Outlook(graph, scores, priced_steps(graph, scores, request, room, predict), predict, blocks), room

    def prune(self, request: Request) -> PruneResult:
        """Cut and recover."""
        channels = CHANNELS in request.ways(self.has_data)
        return self.cut(request, recovery=request.methods(self.has_data)[1], channels=channels)

    @plain_modes()
    def cut(
        self, request: Request, fold: bool = True, reserve: int = 0, recovery: str = "none", channels: bool = True
    ) -> PruneResult:
        """A checked cut that leaves `reserve` bytes of a size budget free. This is the loop that lands on a budget.

        Turn `fold` off for an untrained model, whose removed channels emit nothing worth keeping.
        """
        example, analysis = self.example, self._analysis
        criterion, before = request.methods(self.has_data)[0], self.whole(request)
        budget, overhead = request.budget.of(before), before.bytes - tensor_bytes(self.model, self._gauge)
        if not self._parent:
            self.require_over(request)
        aim = Aim(budget, overhead + reserve)
        while True:
            graph = analysis.graph
            predict = CostModel(self.model, example, graph, self._gauge, before.latency_ms)
            gates = self._gates(request)
            scores = self.scores(request) if channels else np.full(len(graph.pin_of), np.inf)
            _, original, shallower = self._parent or (self, self.model, Plan())
            if budget:
                keep = for_budget(graph, scores, request, aim.room, predict, criterion in FROM_DATA, self._steering)
            else:
                keep = for_selector(graph, gates, scores, request)
            if not analysis.accepts(keep):
                self._scores.clear()  # the graph has changed, and its channels have new numbers
                continue
            smaller, plan = cut_and_fold(
                self.model, example, graph, keep, gates if fold else np.full_like(gates, np.inf)
            )
            predicted = predict(keep)
            after = replace(predicted, params=count_params(self._as_given(smaller)), bytes=self._size(smaller, request))
            if before.latency_ms and not (self._steering and self._steering.rough):
                after = replace(after, latency_ms=self._latency(smaller))
            expected = replace(after, bytes=after.bytes + reserve)
            deepest = budget and not aim.is_under(expected) and aim.room.load(predicted) > 1
            if deepest and budget.load(expected) > 1:
                raise UnreachableBudgetError(
                    f"The budget of {budget.describe()} is out of reach. The smallest reachable is "
                    f"{budget.describe(expected)}.{_obstacles(graph) if channels else ' Let channels be cut too.'}"
                )
            if budget and not deepest and not aim.settles(predicted, expected):
                continue
            if keep.all() and not self._parent:
                raise NothingCutError(f"The cut removes no channel. {_why_nothing(graph, gates, request)}")
            plan = shallower.then(plan)
            recovery = recovery if plan.tensors or plan.removed else "none"
            cut = Cut(original, smaller, plan, example)
            mended = None if recovery == "none" else recover(cut, recovery, self.calibration)
            if self._gauge.lower:
                self._gauge.lower(smaller if mended is None else mended)
            final = replace(after, bytes=self._size(smaller if mended is None else mended, request))
            if not budget or budget.load(final) <= 1:
                break
            # An ONNX file stores equal tensors once, and recovery has made some differ; or more layers stay float.
            reserve = max(reserve + 1, final.bytes - after.bytes)
            aim = Aim(budget, overhead + reserve)

        widths = {
            name: (len(ids), int(np.all([keep[each.layers.get(name, ids)] for each in graph.readings], 0).sum()))
            for name, ids in graph.layers.items()
        }
        warnings = [
            f"{name} loses over {_COLLAPSE:.0%} of its channels: {new} of {old} remain. {PROTECT}"
            for name, (old, new) in widths.items()
            if old - new > _COLLAPSE * old and name in graph.producers
        ]
        if budget and not aim.is_close(expected):
            warnings.append(f"{MISSED} {budget.describe()} than {budget.describe(after)}.")
        if obstacles := _obstacles(graph):
            warnings.append(f"Some channels cannot be cut.{obstacles}")
        if mended is None and recovery != "none":
            warnings.append(
                "The refit was further from the original than the plain cut on held-out samples, so it is not kept."
            )
        if mended is None:
            mended, recovery = smaller, "none"
        removed = float((~keep).sum() / max(1, (np.isfinite(scores) & ~graph.pinned).sum()))
        mended, smaller = self._as_given(mended), self._as_given(smaller)
        return PruneResult(
            mended, plan, graph, before, final, widths, removed, criterion, recovery, smaller, tuple(warnings), example
        )


def _obstacles(graph: ChannelGraph) -> str:
    """The pins that hold the most channels, other than the outputs', as sentences to append to a message."""
    held = [
        (count, line)
        for group in graph.groups
        for (pin, count), line in zip(group.pins.items(), group.describe_pins(), strict=True)
        if (group.consumers or (pin.operation and count > _FEW)) and not _decodes(pin, graph)
    ]
    lines = [line for _, line in sorted(held, key=lambda item: -item[0])[:3]]
    return "".join(f" {line}." for line in (*lines, *islice(graph.describe_heads(), 1)))


def _decodes(pin: Pin, graph: ChannelGraph) -> bool:
    """Whether it is a softmax in a module that only sums its bins, as a detector's does for a distance."""
    widths = (len(ids) for name, ids in graph.layers.items() if pin.module and within(name, pin.module))
    return pin.operation == "_softmax" and list(widths) == [1]


def _why_nothing(graph: ChannelGraph, gates: Scores, request: Request) -> str:
    if graph.pinned.all():
        return f"Every channel is pinned.{_obstacles(graph)}"
    if request.threshold is not None and gates.min() >= request.threshold:
        return (
            f"No channel has |gamma| under {request.threshold:g} on all its paths; the lowest has {gates.min():.3g}. "
            f"Train with a stronger L1 penalty, or use a ratio or a budget.{_obstacles(graph)}"
        )
    return f"Ask for more, protect fewer layers or round to a smaller multiple.{_obstacles(graph)}"
