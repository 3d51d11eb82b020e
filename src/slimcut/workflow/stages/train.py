"""The stages that train with no teacher: straight to a budget, or sparsely ahead of a cut."""

from dataclasses import dataclass, replace

from torch import nn

from slimcut.card import card_of, with_card
from slimcut.graph.state import copy_with
from slimcut.pruning.request import Request
from slimcut.result import Details, Kind
from slimcut.training.loop import Course
from slimcut.training.shrinking import Goal
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.rundir.records import Made
from slimcut.workflow.runner import Runner, State, Step, Turn
from slimcut.workflow.stages.cut import Cut
from slimcut.workflow.workers import train_together

SPARSE = "sparse"


def trained_copy(
    model: nn.Module, course: Course, inputs: Inputs, turn: Turn, distilled: bool | None = None
) -> tuple[nn.Module, Made]:
    """From the last checkpoint, if there is one."""
    model, schedule = copy_with(model, {}), course.schedule.for_images(turn.images, turn.team.size)
    course = replace(course, schedule=schedule, seconds=turn.seconds, seed=inputs.seed, resume=turn.resume)
    course = replace(course, epochs=turn.images / len(inputs.training))
    epochs, warnings = train_together(model, course, inputs, turn.team, turn.keep)
    details = Details(epochs=epochs, batch_size=schedule.batch_size, distilled=distilled)
    return with_card(model, replace(card_of(model), trained=True)), Made(details, epochs[-1].val_score, warnings)


@dataclass(frozen=True, kw_only=True)
class Slim(Step):
    """The network shrinks as it learns. With no `request` it already fits, and only trains."""

    name: str = "slimming"
    key: str = "slimming"
    kind: Kind = "train"
    file: str | None = "slimmed"
    request: Request | None
    macs_weight: float

    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        assert self.demand
        goal = Goal(self.request, turn.exporter.gauge, self.macs_weight) if self.request else None
        return trained_copy(state.model, Course(self.demand.schedule, self.name, goal=goal), inputs, turn)


@dataclass(frozen=True, kw_only=True)
class Sparsify(Step):
    kind: Kind = "train"
    sparsity: float = 0.5  # about the share of channels that will go
    needs_sparsity: bool = True
    trial: Cut | None = None  # sparse gammas can be worth what they cost, so this cut is then tried with and without

    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        assert self.demand
        course = Course(self.demand.schedule, self.name, sparsity=self.sparsity, needs_sparsity=self.needs_sparsity)
        return trained_copy(state.model, course, inputs, turn)

    def pays_later(self, before: State, after: State, runner: Runner) -> bool:
        if not (cut := self.trial):
            return False
        sparse, given = (
            runner.perform(replace(cut, name=f"trial on the {name} model", key=f"trial_{name}"), state).score
            for name, state in (("sparse", after), ("given", before))
        )
        return runner.inputs.task.metric.lost(sparse, given) > 0

    def run(self, state: State, runner: Runner, later: float = 0) -> State:
        state = super().run(state, runner, later)
        return replace(state, unpruned=state.model)
