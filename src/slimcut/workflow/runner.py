"""Carry out a list of stages: keep the clock and the journal, score each model, and drop a harmful one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
from torch import nn

from slimcut.deploy.exporter import Exporter
from slimcut.deploy.store import load, to_bytes
from slimcut.progress import log
from slimcut.pruning.costs import count_params
from slimcut.pruning.mixer import Mixer
from slimcut.result import DropSearch, Kind, Result, StageResult
from slimcut.tasks.evaluation import evaluate
from slimcut.training.team import Team
from slimcut.workflow.clock import Clock, Demand
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.measuring import Measured
from slimcut.workflow.rundir.folder import RunFolder
from slimcut.workflow.rundir.journal import Journal
from slimcut.workflow.rundir.records import Allotment, Made

_FEWEST_IMAGES = 256  # that a stage which may be skipped must have time for, unless that is over an epoch


@dataclass(frozen=True)
class State:
    """What one stage hands to the next."""

    model: nn.Module
    unpruned: nn.Module  # as it was before the first cut
    last: "tuple[Step, Made] | None" = None  # how `model` came about
    stages: tuple[StageResult, ...] = ()
    measured: tuple[Measured, ...] = ()  # the model before, and then a sweep's levels
    scored: tuple[Mixer, float] | None = None  # for several cuts of `unpruned`, with the seconds that scoring took
    search: DropSearch | None = None
    failure: str | None = None
    result: Result | None = None  # from the last stage

    @property
    def made(self) -> Made:
        assert self.last
        return self.last[1]

    @property
    def score(self) -> float:
        """On the validation images."""
        assert self.made.val_score is not None
        return self.made.val_score

    def reported_as(self, score: float) -> "State":
        """With the score that a `last` step has left open."""
        stages = (
            msgspec.structs.replace(each, score=score) if math.isnan(each.score) else each for each in self.stages
        )
        return replace(self, stages=tuple(stages))


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    name: str
    overhead: float = 0  # seconds that it takes besides training
    demand: Demand | None = None

    @abstractmethod
    def run(self, state: State, runner: "Runner") -> State: ...


@dataclass(frozen=True)
class Turn:
    """What the runner lends a step."""

    exporter: Exporter
    team: Team
    keep: Callable[[Mapping[str, Any]], None]  # takes a checkpoint
    resume: Mapping[str, Any] | None = None
    seconds: float | None = None  # left for training
    images: float = 0  # that the whole of its training will see


@dataclass(frozen=True, kw_only=True)
class Step(Stage):
    """A stage that makes one model of another. It is journalled, so that it is never done twice."""

    key: str
    kind: Kind
    file: str | None = None  # the model's name under stages/
    droppable: bool = False  # if it scores worse than the model before it
    skippable: bool = False  # if its time is too short to do any good
    last: bool = False  # the next stage scores its model on the reported images, so the runner need not

    @abstractmethod
    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        """Leaves the state's models as they are."""

    def pays_later(self, before: State, after: State, runner: "Runner") -> bool:
        """Whether a model that scores worse is still the better one to go on with."""
        return False

    def run(self, state: State, runner: "Runner", later: float = 0) -> State:
        after = runner.perform(self, state, later)
        return state if after is state else runner.record(after)


@dataclass
class Runner:
    inputs: Inputs
    clock: Clock
    journal: Journal
    folder: RunFolder
    exporter: Exporter
    team: Team
    warnings: list[str] = field(default_factory=list)
    _later: float = 0  # the overhead of the stages after this one

    def run(self, stages: Sequence[Stage], model: nn.Module) -> Result:
        state = State(model, model)
        for number, stage in enumerate(stages):
            self._later = sum(each.overhead for each in stages[number + 1 :])
            state = stage.run(state, self)
        assert state.result
        return state.result

    def warn(self, *messages: str) -> None:
        for message in (each for each in messages if each not in self.warnings):
            self.warnings.append(message)
            log.warning(message)

    def is_late(self, key: str, share: float) -> bool:
        """Whether that share of the time had passed when this was first asked."""
        deadline = share * (self.clock.limit or math.inf)
        return self.journal.once(self.journal.record.late, key, lambda: self.journal.elapsed > deadline)

    def perform(self, step: Step, state: State, later: float = 0) -> State:
        """The same state if the step is skipped. `later` are the seconds that the calling stage needs after it."""
        if found := self.journal.finished(step.key):
            model, made = load(found[0], self.inputs.uncut), found[1]
        elif turn := self._turn(step, later):
            model, made = step.make(state, self.inputs.at(state.model), turn)
            if made.val_score is None:
                metric, score = self.inputs.task.metric, self.inputs.validate(model).score
                made = msgspec.structs.replace(made, val_score=score)
                log.info(f"{step.name} ends with a validation {metric.name} of {metric.show(score)}.")
            self.journal.finish(step.key, to_bytes(model), made)
        else:
            log.info(f"There is no time left for {step.name}.")
            return state
        after = replace(state, model=model, last=(step, made))
        return self._unless_worse(step, state, after) if step.droppable else after

    def _turn(self, step: Step, later: float) -> Turn | None:
        journal, count = self.journal, len(self.inputs.training)
        turn = Turn(self.exporter, self.team, partial(journal.keep, step.key))
        if not (demand := step.demand):
            return turn

        def allot() -> Allotment:
            seconds = self.clock.allot(demand, journal.elapsed + step.overhead + later + self._later)
            end = None if seconds is None else journal.elapsed + seconds
            return Allotment(end, count * self.clock.epochs(demand.schedule, seconds))

        given = journal.once(journal.record.allotments, step.key, allot)
        if step.skippable and given.images < min(_FEWEST_IMAGES, count):
            return None
        seconds = None if given.end is None else max(0, given.end - journal.elapsed)
        return replace(turn, resume=journal.kept(step.key), seconds=seconds, images=given.images)

    def _unless_worse(self, step: Step, before: State, after: State) -> State:
        inputs, metric = self.inputs.at(after.model), self.inputs.task.metric
        start = inputs.validate(before.model).score
        kept = metric.lost(start, after.score) <= 0
        if not kept and inputs.validation_seen:  # it may only have forgotten those images, so ask ones that both know
            sample = inputs.training.drawn(len(inputs.validation))
            kept = metric.lost(*(evaluate(inputs.task, each.model, sample).score for each in (before, after))) <= 0
        kept = kept or step.pays_later(before, after, self)
        made = msgspec.structs.replace(after.made, details=msgspec.structs.replace(after.made.details, kept=kept))
        if kept:
            return replace(after, last=(step, made))
        clear = metric.lost(start, after.score) > metric.points(inputs.validate(before.model).error)
        (self.warn if clear else log.info)(
            f"{step.name} took the validation {metric.name} from {metric.show(start)} to {metric.show(after.score)}, "
            f"so the weights from before it are kept."
        )
        return replace(before, last=(step, msgspec.structs.replace(made, val_score=start)))

    def record(self, state: State) -> State:
        """Add the last step to the result, and save its model if it names a file."""
        assert state.last
        (step, made), model, inputs = state.last, state.model, self.inputs.at(state.model)
        self.warn(*made.warnings)
        self.warnings += [epoch.advice for epoch in made.details.epochs if epoch.advice]  # logged as they arose
        file = step.file and self.folder.write(f"stages/{step.file}.safetensors", to_bytes(model))
        plan = file and made.plan and self.folder.write_json(file.replace("cut.safetensors", "plan.json"), made.plan)
        reported, score = self.journal.record.reported, math.nan
        if not step.last:
            score = self.journal.once(reported, step.key, lambda: evaluate(inputs.task, model, inputs.reported).score)
        result = StageResult(
            **msgspec.structs.asdict(made.details),
            name=step.name,
            kind=step.kind,
            file=file,
            plan=plan or None,
            params=count_params(model),
            score=score,
            val_score=state.score,
        )
        return replace(state, stages=(*state.stages, result))
