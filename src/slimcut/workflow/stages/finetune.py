"""Train a cut model at a lower rate, with the unpruned one as its teacher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from slimcut.card import card_of
from slimcut.graph.example import resized
from slimcut.graph.record import record
from slimcut.graph.state import copy_with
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
_FEW_LABELS = 10
_WINDOW, _LEAST_WINDOW, _STRIDE = 0.7, 160, 32  # of the side; pixels. On smaller maps the border takes over
_ZOOM, _JITTER, _BATCH = 0.6, 0.2, 16
_NEVER = 10**9  # steps: the rate stays gentle, and BatchNorm's statistics stand still


@dataclass(frozen=True, kw_only=True)
class Finetune(Step):
    kind: Kind = "finetune"
    droppable: bool = True
    skippable: bool = True

    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        assert self.demand
        teacher = state.unpruned if state.last else inputs.teacher
        if teacher and by_teacher_alone(schedule := self.demand.schedule, inputs):
            course = Course(_mending(schedule, (state.model, teacher), inputs), self.name, teacher=teacher)
            return trained_copy(state.model, course, inputs, turn, distilled=True)
        schedule, suited = _suited(self.demand.schedule, teacher, inputs.validate(state.model).score, inputs)
        return trained_copy(state.model, Course(schedule, self.name, teacher=suited), inputs, turn, suited is not None)

    def with_share(self, share: float) -> "Finetune":
        assert self.demand
        return replace(self, demand=replace(self.demand, share=share))


def by_teacher_alone(schedule: Schedule, inputs: Inputs) -> bool:
    """For a model that arrived knowing its outputs, where the labels are too few to teach it anything."""
    few = schedule.distill == "auto" and inputs.task.labels_per_output(inputs.training) < _FEW_LABELS
    return not inputs.labelled or (few and inputs.card.trained and not inputs.new_head)


def _mending(schedule: Schedule, models: Sequence[nn.Module], inputs: Inputs) -> Schedule:
    """The teacher answers for each changed image, so any change will do, and a part of an image is a cheaper one."""
    side = min(inputs.card.shape)
    window = min(1, max(_LEAST_WINDOW, round(_WINDOW * side / _STRIDE) * _STRIDE) / side)
    part = resized(inputs.example, [round(window * each) for each in inputs.card.shape])
    if inputs.task.dense or any(record(copy_with(each, {}, share=True), part).error for each in models):
        window = 1
    flip, shift = (new if old == "auto" else old for old, new in ((schedule.flip, True), (schedule.shift, 0.0)))
    zoom, jitter = schedule.zoom or _ZOOM, schedule.jitter or _JITTER
    schedule = replace(schedule, distill=1, flip=bool(flip), shift=shift, zoom=zoom, jitter=jitter, window=window)
    if schedule.optimizer == "auto" and schedule.full_rate_steps:
        size = min(schedule.batch_size, _BATCH) if schedule.fewest_steps else schedule.batch_size
        rate, steps = _ADAMW_RATE * schedule.lr, _NEVER
        return replace(
            schedule, optimizer="muon-adamw", lr=rate, weight_decay=0, batch_size=size, full_rate_steps=steps
        )
    return schedule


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
        teacher = None if level or taught.near_chance else teacher
        steps /= max(
            1, metric.fall(taught.score, start) / _SMALL_LOSS
        )  # the more is lost, the less a high rate can break
    else:
        teacher = None
    gentle = math.ceil(steps) if teacher is not None or by_labels else 0
    return replace(schedule, distill=share, full_rate_steps=gentle), None if by_labels else teacher
