"""Prune a model: choose, check, cut, recover and measure, again until the result is both right and in budget."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.errors import NothingCutError, SlimcutError, UnreachableBudgetError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import batch_size
from slimcut.graph.gates import Scores, channel_gates
from slimcut.graph.layers import count_macs
from slimcut.graph.state import stored_tensors
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.costs import Cost, CostModel, Gauge, count_params, tensor_bytes
from slimcut.pruning.plan import Plan
from slimcut.pruning.recover.fold import cut_and_fold, foldable
from slimcut.pruning.recover.mend import Cut, recover
from slimcut.pruning.request import Request
from slimcut.pruning.score.criteria import FROM_DATA, FROM_WEIGHTS
from slimcut.pruning.score.gamma import gamma_channels
from slimcut.pruning.select.aim import Aim
from slimcut.pruning.select.choose import Steering, for_budget, for_selector
from slimcut.pruning.select.selectors import protected
from slimcut.pruning.verify.analysis import Analysis

_COLLAPSE = 0.9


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


@contextmanager
def plain_modes() -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller has set."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), ExitStack() as stack:
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            stack.enter_context(torch.autocast(accelerator.type, enabled=False))
        yield


class Pruner:
    """One model, analysed and scored once, from which any number of cuts can be made.

    `gauge` measures a model as it will be deployed. `steering` stands in for the request's criterion.
    """

    @plain_modes()
    def __init__(
        self,
        model: nn.Module,
        example: Any,
        data: Iterable[Any] | None = None,
        samples: int | None = None,
        unused: Collection[str] = (),
        gauge: Gauge | None = None,
        steering: Steering | None = None,
    ) -> None:
        self._analysis = Analysis(model, example, unused)
        model = self._analysis.model
        self.model, self._example, self._data, self._samples = model, example, data, samples
        self._gauge, self._steering = gauge or Gauge(), steering
        self._wholes: dict[tuple[bool, bool], Cost] = {}
        self._scores: dict[str, Scores] = {}
        tensors = stored_tensors(model)
        for name in {name for name, _ in self._analysis.graph.stored} & dict(model.named_parameters()).keys():
            if tensors[name].isnan().any():
                raise SlimcutError(f"{name} holds NaN, so channels cannot be ranked. Did training diverge?")

    @cached_property
    def _calibration(self) -> Calibration:
        assert self._data is not None
        return Calibration(self._data, self._example, self._samples)

    @property
    def graph(self) -> ChannelGraph:
        return self._analysis.graph

    def _size(self, model: nn.Module, request: Request) -> int:
        if request.max_size is not None and self._gauge.size:
            return self._gauge.size(model)
        return tensor_bytes(model, self._gauge)

    def _latency(self, model: nn.Module) -> float:
        assert self._gauge.latency
        return self._gauge.latency(model)

    @plain_modes()
    def whole(self, request: Request) -> Cost:
        """The uncut model's cost. Its files are measured and timed only if the request limits that."""
        needs = request.max_size is not None, request.max_latency is not None
        if needs not in self._wholes:
            macs = count_macs(self.graph.traces[0], batch_size(self._example))
            latency = self._latency(self.model) if request.max_latency is not None else 0
            self._wholes[needs] = Cost(count_params(self.model), macs, self._size(self.model, request), latency)
        return self._wholes[needs]

    @plain_modes()
    def scores(self, request: Request) -> Scores:
        """Infinite for protected channels. The pass over the data happens once."""
        graph, criterion = self._analysis.graph, request.methods(self._data is not None)[0]
        spared = protected(graph, request.protect)
        if self._steering:
            self._scores[criterion] = self._steering.importance(graph)
        elif criterion in FROM_WEIGHTS:
            self._scores[criterion] = FROM_WEIGHTS[criterion](self.model, graph)
        elif criterion not in self._scores:
            self._scores[criterion] = FROM_DATA[criterion](self.model, self._example, graph, self._calibration)
        return np.where(spared, np.inf, self._scores[criterion])

    def _gates(self, request: Request) -> Scores:
        graph = self._analysis.graph
        if request.threshold is not None and not gamma_channels(graph):
            raise SlimcutError(
                "A threshold compares BatchNorm scales (gamma), but the model has no BatchNorm with a scale. If it was "
                "fused, prune the unfused model; or use a ratio or a budget, which fall back on weight norms."
            )
        homes = None if request.threshold is None else foldable(self.model, self._example, graph)
        gates = channel_gates(graph, stored_tensors(self.model), homes)
        return np.where(protected(graph, request.protect), np.inf, gates)

    @plain_modes()
    def prune(self, request: Request) -> PruneResult:
        """Cut and recover."""
        method = request.methods(self._data is not None)[1]
        reserve = 0
        while True:
            result = self.cut(request, reserve=reserve)
            if method == "none":
                return result
            mended = recover(Cut(self.model, result.model, result.plan, self._example), method, self._calibration)
            if mended is None:
                note = (
                    "The refit was further from the original than the plain cut on held-out samples, so it is not kept."
                )
                return replace(result, warnings=(*result.warnings, note))
            after = replace(result.after, bytes=self._size(mended, request))
            if not request.has_budget or request.budget(result.before).load(after) <= 1:
                return replace(result, model=mended, after=after, recovery=method)
            # An ONNX file stores equal tensors once, and recovery has made some of them differ.
            reserve = max(reserve + 1, after.bytes - result.after.bytes)

    @plain_modes()
    def cut(self, request: Request, fold: bool = True, reserve: int = 0) -> PruneResult:
        """A checked cut, not recovered, that leaves `reserve` bytes of a size budget free.

        Turn `fold` off for an untrained model, whose removed channels emit nothing worth keeping.
        """
        model, example, analysis = self.model, self._example, self._analysis
        criterion = request.methods(self._data is not None)[0]
        before = self.whole(request)
        budget = request.budget(before)
        aim = Aim(budget, before.bytes - tensor_bytes(model, self._gauge) + reserve)
        if request.has_budget and budget.load(before) <= 1:
            raise NothingCutError(
                f"Nothing to cut: at {budget.describe(before)} the model is already within {budget.describe()}."
            )
        while True:
            graph = analysis.graph
            predict = CostModel(model, example, graph, self._gauge, before.latency_ms)
            gates, scores = self._gates(request), self.scores(request)
            if request.has_budget:
                keep = for_budget(graph, scores, request, aim.room, predict, criterion in FROM_DATA, self._steering)
            else:
                keep = for_selector(graph, gates, scores, request)
            if not analysis.accepts(keep):
                self._scores.clear()  # the graph has changed, and its channels have new numbers
                continue
            smaller, plan = cut_and_fold(model, example, graph, keep, gates if fold else np.full_like(gates, np.inf))
            predicted = predict(keep)
            after = replace(predicted, params=count_params(smaller), bytes=self._size(smaller, request))
            if before.latency_ms and not (self._steering and self._steering.rough):
                after = replace(after, latency_ms=self._latency(smaller))
            if not request.has_budget:
                break
            expected = replace(after, bytes=after.bytes + reserve)
            if not aim.is_under(expected) and aim.room.load(predicted) > 1:
                if budget.load(expected) <= 1:  # the deepest cut, with no margin for noise
                    break
                raise UnreachableBudgetError(
                    f"The budget of {budget.describe()} is out of reach. The smallest reachable is "
                    f"{budget.describe(expected)}.{_obstacles(graph)}"
                )
            if aim.settles(predicted, expected):
                break

        if keep.all():
            raise NothingCutError(f"The cut removes no channel. {_why_nothing(graph, gates, request)}")
        widths = {name: (len(ids), int(keep[ids].sum())) for name, ids in graph.layers.items()}
        warnings = [
            f"{name} loses over {_COLLAPSE:.0%} of its channels: {new} of {old} remain. Protect it if accuracy suffers."
            for name, (old, new) in widths.items()
            if old - new > _COLLAPSE * old and name in graph.producers
        ]
        if request.has_budget and not aim.is_close(expected):
            warnings.append(f"No cut lands closer to {budget.describe()} than {budget.describe(after)}.")
        if obstacles := _obstacles(graph):
            warnings.append(f"Some channels cannot be cut.{obstacles}")
        removed = float(1 - keep[np.isfinite(scores) & ~graph.pinned].mean())
        return PruneResult(
            smaller, plan, graph, before, after, widths, removed, criterion, "none", smaller, tuple(warnings)
        )


def _obstacles(graph: ChannelGraph) -> str:
    """The pins that hold the most channels, other than the outputs', as sentences to append to a message."""
    held = [
        (count, line)
        for group in graph.groups
        for (pin, count), line in zip(group.pins.items(), group.describe_pins(), strict=True)
        if group.consumers or pin.operation
    ]
    return "".join(f" {line}." for _, line in sorted(held, key=lambda item: -item[0])[:3])


def _why_nothing(graph: ChannelGraph, gates: Scores, request: Request) -> str:
    if graph.pinned.all():
        return f"Every channel is pinned.{_obstacles(graph)}"
    if request.threshold is not None and gates.min() >= request.threshold:
        return (
            f"No channel has |gamma| under {request.threshold:g} on all its paths; the lowest has {gates.min():.3g}. "
            f"Train with a stronger L1 penalty, or use a ratio or a budget.{_obstacles(graph)}"
        )
    return f"Ask for more, protect fewer layers or round to a smaller multiple.{_obstacles(graph)}"
