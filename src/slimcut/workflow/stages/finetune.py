"""Train a cut model at a lower rate, with the unpruned one as its teacher."""

import math
from dataclasses import dataclass, replace

from torch import nn

from slimcut.card import card_of
from slimcut.result import Kind
from slimcut.training.loop import Course
from slimcut.training.schedule import Schedule
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.rundir.records import Made
from slimcut.workflow.runner import State, Step, Turn
from slimcut.workflow.stages.train import trained_copy

_SMALL_LOSS = 0.02
_ADAMW_RATE = 0.1  # of SGD's
_DISTILLED, _MANY_LABELS = 0.9, 100  # the share of the loss; labels for each output


@dataclass(frozen=True, kw_only=True)
class Finetune(Step):
    kind: Kind = "finetune"
    droppable: bool = True
    skippable: bool = True

    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        assert self.demand
        teacher = state.unpruned if state.last else inputs.teacher
        schedule, suited = _suited(self.demand.schedule, teacher, inputs.validate(state.model).score, inputs)
        return trained_copy(state.model, Course(schedule, self.name, teacher=suited), inputs, turn, suited is not None)

    def with_share(self, share: float) -> "Finetune":
        assert self.demand
        return replace(self, demand=replace(self.demand, share=share))


def _suited(
    schedule: Schedule, teacher: nn.Module | None, start: float, inputs: Inputs
) -> tuple[Schedule, nn.Module | None]:
    """The schedule with each "auto" settled for a model that scores `start`, and the teacher if it can teach it."""
    metric, many = inputs.task.metric, inputs.task.labels_per_output(inputs.training) >= _MANY_LABELS
    # A new head on frozen features is a weak teacher. Many labels take the model past it; few would be memorised.
    by_labels = schedule.distill == "auto" and inputs.new_head and many
    share = _DISTILLED if schedule.distill == "auto" else schedule.distill
    steps = float(schedule.full_rate_steps)
    if schedule.optimizer == "auto" and steps:  # a rate that the user gave is SGD's, and clears those steps
        # Any useful rate of SGD can take a pretrained mobile network to chance.
        rate, decay = _ADAMW_RATE * schedule.lr, schedule.weight_decay / _ADAMW_RATE / (1 - schedule.momentum)
        schedule = replace(schedule, optimizer="adamw", lr=rate, weight_decay=decay)
    if teacher is not None and share and card_of(teacher).trained:
        taught = inputs.validate(teacher)
        # A teacher from this same run is not trained out. Unless it is ahead, it would only hold the student back.
        level = not inputs.card.trained and metric.lost(taught.score, start) <= metric.points(taught.error)
        teacher = None if inputs.labelled and (level or taught.near_chance) else teacher
        steps /= max(
            1, metric.fall(taught.score, start) / _SMALL_LOSS
        )  # the more is lost, the less a high rate can break
    else:
        teacher = None
    gentle = math.ceil(steps) if teacher is not None or by_labels else 0
    return replace(schedule, distill=share, full_rate_steps=gentle), None if by_labels else teacher
