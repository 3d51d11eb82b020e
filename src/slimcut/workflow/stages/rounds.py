"""Cut and fine-tune in rounds, until the budget or the floor is reached."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

import msgspec
from torch import nn

from slimcut.errors import NothingCutError, NotMetError
from slimcut.pruning.budget import Budget
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.rundir.records import Made
from slimcut.workflow.runner import Runner, Stage, State, Turn
from slimcut.workflow.settings import Pruning
from slimcut.workflow.stages.cut import Cut
from slimcut.workflow.stages.finetune import Finetune


def expected_rounds(settings: Pruning, load: float | None, done: int = 0) -> int:
    """How many rounds are still to come. Costs fall roughly with the square of the width."""
    ratios = settings.round_ratios
    most = max(len(ratios), settings.max_rounds)
    if not ratios or load is None:
        return (len(ratios) if settings.floor is None else most) - done
    coming = 0
    while load > 1 and done + coming < most:
        load *= (1 - ratios[min(done + coming, len(ratios) - 1)]) ** 2
        coming += 1
    return coming


@dataclass(frozen=True, kw_only=True)
class _RoundsCut(Cut):
    """The round that would pass the budget, or else the `final` one, lands on it."""

    budget: Budget
    final: bool

    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        mixer, budget, load = self.mixer(state.model, inputs, turn.exporter), self.budget, 0.0
        if budget and not self.final:
            with suppress(NothingCutError):
                tried = mixer.pruner.cut(self.request)
                cost = tried.after
                if "bytes" in budget and budget.load(cost) <= 1:  # a cut by ratio has not measured the files
                    cost = replace(cost, bytes=turn.exporter.size(tried.model))
                if "latency_ms" in budget:
                    cost = replace(cost, latency_ms=turn.exporter.latency(tried.model))
                load = budget.load(cost)
        request = replace(self.request, ratio=None, budget=budget) if budget and load <= 1 else self.request
        model, made = self.make_with(mixer, request, inputs)
        return model, msgspec.structs.replace(made, load=load)


@dataclass(frozen=True, kw_only=True)
class Rounds(Stage):
    """Each round scores the model afresh. The result is the last model that held the floor."""

    settings: Pruning
    budget: Budget
    cut: Cut
    finetune: Finetune | None

    @classmethod
    def of(cls, settings: Pruning, budget: Budget, cut: Cut, finetune: Finetune | None, rounds: int) -> "Rounds":
        demand = replace(finetune.demand, repeats=rounds) if finetune and finetune.demand else None
        overhead = rounds * (cut.overhead + (finetune.overhead if finetune else 0))
        name = f"about {rounds} rounds"
        return cls(
            name=name, overhead=overhead, demand=demand, settings=settings, budget=budget, cut=cut, finetune=finetune
        )

    def run(self, state: State, runner: Runner) -> State:
        settings, ratios, metric = self.settings, self.settings.round_ratios, runner.inputs.task.metric
        for number in count(1):
            request = settings.request(ratio=ratios[min(number, len(ratios)) - 1])
            names = {"name": f"cut {number}", "key": f"cut_{number}", "file": f"round{number}-cut", "request": request}
            cut = _RoundsCut(
                **{**vars(self.cut), **names}, budget=self.budget, final=number >= max(len(ratios), settings.max_rounds)
            )
            try:
                after = cut.run(state, runner)
            except NotMetError:
                if number == 1:
                    raise
                break
            more = expected_rounds(settings, after.made.load if self.budget else None, number)
            if self.finetune:
                step = self.finetune.with_share(1 / (more + 1))
                step = replace(step, name=f"fine-tune {number}", key=f"finetune_{number}", file=f"round{number}-tuned")
                after = step.run(after, runner, more * (cut.overhead + step.overhead))
            if settings.floor is not None and after.score < settings.floor:
                fell = f"Round {number} left {after.score:.1%} validation {metric.name}, "
                fell += f"under the floor of {settings.floor:.1%}"
                if number == 1:
                    return replace(after, failure=f"{fell}.")
                runner.warn(f"{fell}, so the result is round {number - 1}'s model.")
                return replace(state, stages=after.stages)
            state = after
            if not more:
                break
        return state
