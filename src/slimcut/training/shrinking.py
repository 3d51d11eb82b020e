"""Shrink a network to a budget while it trains, in a few phases, each of which ends in a cut that changes nothing.

A phase picks the channels that do least for what they cost, and puts an L1 penalty on those alone. Its strength is
each gamma's size over the time left, read afresh at every step, so they reach zero just as the phase ends however hard
the loss resists. It acts on the weights after the optimiser's step, so no optimiser, scaler or clipping can alter it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from slimcut.errors import NothingCutError, SlimcutError, UnreachableBudgetError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.state import batch_norms, copy_with, stored_tensors
from slimcut.pruning.costs import Cost, Gauge, count_params, macs_on, tensor_bytes
from slimcut.pruning.plan import AxisCut, Plan
from slimcut.pruning.pruner import Pruner, PruneResult, plain_modes
from slimcut.pruning.request import Request
from slimcut.pruning.select.choose import Steering
from slimcut.pruning.verify.analysis import Analysis
from slimcut.training.carrying import cut_in_place, layers_of
from slimcut.training.importance import Importance, readers, trained_by
from slimcut.training.team import ALONE, Team

_FIRST, _LAST = 0.1, 0.55  # the shares of training at which the first phase starts and the last one ends
_STEP, _MOST_PHASES = 1.2, 6  # a phase divides the cost by about this, or by more if that would take too many
_RESERVE = 16  # bytes, for a header that says the model is trained


@dataclass(frozen=True)
class Goal:
    request: Request  # with a budget
    gauge: Gauge = field(default_factory=Gauge)
    macs_weight: float = 0  # how much a channel's share of the MACs counts, beside its share of the budget
    unused: Collection[str] = ()


class Shrinker:
    def __init__(
        self,
        model: nn.Module,
        example: Any,
        optimisers: Sequence[Optimizer],
        goal: Goal,
        twins: Sequence[nn.Module] = (),
        team: Team = ALONE,
    ) -> None:
        """Raises now if the budget is out of reach. `twins` are copies that are cut along, such as an EMA."""
        self._wrapped, self._model = model, layers_of(model)[-1]
        self._example, self._optimisers, self._goal, self._twins, self._team = example, optimisers, goal, twins, team
        with plain_modes():
            graph = Analysis(self._model, example, goal.unused, in_place=True).graph
        self._readers, self._importance = readers(graph), Importance(self._model, graph, optimisers)
        self._blended = {key for key, axis in graph.stored.items() if np.isin(axis.ids, graph.blended).any()}
        self._load, problem = 1.0, None
        try:
            if team.leads:
                self._survey(graph)
        except SlimcutError as error:
            problem = error
        self._load, message = team.share([self._load, problem and str(problem)])
        if message:
            self._importance.stop()
            raise problem or SlimcutError(message)
        self._phases = min(_MOST_PHASES, max(1, math.ceil(math.log(self._load, _STEP))))
        self._phase, self._done = 0, 0.0  # phases that have begun
        self._removed = Plan()
        self._fade(None)
        self.warnings: list[str] = []

    @plain_modes()
    def _survey(self, graph: ChannelGraph) -> None:
        """On the leader, which alone plans: measure the whole model, and try a cut to the budget."""
        request, gauge, twin = self._goal.request, self._goal.gauge, copy_with(self._model, {})
        tensors = tensor_bytes(twin, gauge)
        size = gauge.size(twin) if gauge.size and "bytes" in request.budget else tensors
        latency = gauge.latency(twin) if gauge.latency and "latency_ms" in request.budget else 0
        whole = Cost(count_params(twin), macs_on(twin, self._example), size, latency)
        self._rough = replace(gauge, size=lambda model: tensor_bytes(model, gauge) + size - tensors)
        self._budget = request.budget.of(whole)
        self._load = self._budget.load(whole)
        try:
            self._choose(1, exact=False)
        except UnreachableBudgetError as error:
            if np.isinf(self._importance.of_channels(graph)).any():
                raise UnreachableBudgetError(f"{error} Channels that a frozen layer reads are kept too.") from None
            raise

    @property
    def finished(self) -> bool:
        return self._phase == self._phases and self._fading is None

    def _end(self, phase: int) -> float:
        return _FIRST + (_LAST - _FIRST) * phase / self._phases

    def advance(self, done: float) -> bool:
        """Call after each optimiser step, with the share of training that is done. Returns whether it cut."""
        if self.finished:
            return False
        before, self._done = self._done, done
        self._importance.settle()
        removed = self._removed
        if self._fading is not None:
            self._pull(before, done)
        while self._fading is None and not self.finished and done >= self._end(self._phase):
            # Phases that the steps have passed over are merged into this one.
            ahead = (phase for phase in range(self._phase + 1, self._phases) if self._end(phase) > done)
            self._begin(next(ahead, self._phases))
            if self._fading is not None and done >= self._end(self._phase):
                self._pull(before, done)
        return self._removed is not removed

    def _choose(self, slack: float, exact: bool) -> PruneResult:
        """A checked cut to `slack` times the budget. Unless `exact`, it may overshoot, and is not exported."""
        goal = self._goal
        request = replace(goal.request, budget=self._budget.scaled(slack))
        gauge = goal.gauge if exact else self._rough
        steering = Steering(self._importance.of_channels, goal.macs_weight, rough=not exact)
        pruner = Pruner(self._model, self._example, unused=goal.unused, gauge=gauge, steering=steering)
        return pruner.cut(request, fold=False, reserve=_RESERVE)

    def _begin(self, phase: int) -> None:
        self._phase, plan = phase, None
        if self._team.leads:
            with suppress(NothingCutError):  # an earlier phase has gone far enough
                last = phase == self._phases
                result = self._choose(self._load ** (1 - phase / self._phases), exact=last)
                if last or self._budget.load(result.after) > 1:  # only the last phase can land closely
                    plan, self.warnings = result.plan.to_json(), list(result.warnings) * last
        plan = self._team.share(plan)
        self._fade(plan and Plan.from_json(plan))

    def _fade(self, plan: Plan | None) -> None:
        """Mark what to pull to zero: the channels' gammas and betas, and the weights that read them.

        With the readers at zero the cut is exact for any activation, and for channels that have no BatchNorm. A
        channel that is blended with others, as under LayerNorm, fades in every tensor that has it.
        """
        self._fading = plan
        self._marks: list[tuple[torch.Tensor, torch.Tensor]] = []
        tensors, trained = stored_tensors(self._model), trained_by(self._optimisers)
        in_norms = {each for norm in batch_norms(self._model) for each in norm.parameters(recurse=False)}
        for name, cuts in plan.tensors.items() if plan else ():
            tensor, call = tensors[name], self._readers.get(name)
            for each in cuts if tensor in trained else ():
                if (each.axis == call.in_axis if call else tensor in in_norms) or (name, each.axis) in self._blended:
                    self._marks.append((tensor, _going(tensor, each)))
        if self._phase == self._phases:
            self._importance.stop()

    @torch.no_grad()
    def _pull(self, before: float, done: float) -> None:
        end = self._end(self._phase)
        share = 1.0 if done >= end else (done - before) / (end - before)
        for tensor, going in self._marks:
            tensor.addcmul_(tensor, going, value=-share)
        if done >= end:
            assert self._fading is not None
            self._cut(self._fading)
            self._fade(None)

    def _cut(self, plan: Plan) -> None:
        with plain_modes():
            cut_in_place(self._wrapped, plan, self._optimisers, self._twins)
        self._importance.follow(plan)
        self._removed = self._removed.then(plan)

    def state_dict(self) -> dict[str, Any]:
        plans = {"removed": self._removed.to_json(), "fading": self._fading and self._fading.to_json()}
        counts = {"phase": self._phase, "phases": self._phases, "load": self._load, "done": self._done}
        return {
            **plans,
            **counts,
            "harms": {name: each.clone() for name, each in self._importance.means.items()},
            "warnings": self.warnings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Cuts the model, which must be as wide as at the start, so that its saved weights fit."""
        self._cut(Plan.from_json(state["removed"]))
        self._phase, self._phases, self._load, self._done = (state[key] for key in ("phase", "phases", "load", "done"))
        self._importance.means = dict(state["harms"])
        self.warnings = list(state["warnings"])
        self._fade(state["fading"] and Plan.from_json(state["fading"]))


def _going(tensor: torch.Tensor, columns: AxisCut) -> torch.Tensor:
    """1 where the cut removes and 0 elsewhere, to broadcast over the tensor."""
    going = torch.from_numpy(~columns.mask).to(tensor).view(columns.groups, -1)
    if columns.groups == 1:
        return going.view(-1, *[1] * (tensor.ndim - 1 - columns.axis))
    rows = going.repeat_interleave(len(tensor) // columns.groups, 0)
    return rows.view(*rows.shape, *[1] * (tensor.ndim - 2))
