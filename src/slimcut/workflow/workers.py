"""Under torchrun, rank 0 runs the command and writes. The other ranks wait, and join in each training stage."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from slimcut.card import Card, card_of
from slimcut.deploy.checkpoint import Checkpoint
from slimcut.deploy.store import rebuild
from slimcut.errors import SlimcutError, first_line
from slimcut.models.identify import identify
from slimcut.pruning.plan import Plan, plan_of
from slimcut.pruning.request import Request
from slimcut.result import Epoch
from slimcut.tasks import Task
from slimcut.training.loop import Course, State, train
from slimcut.training.schedule import Schedule
from slimcut.training.shrinking import Goal
from slimcut.training.team import Team
from slimcut.workflow.inputs.reading import Inputs


def train_together(
    model: nn.Module, course: Course, inputs: Inputs, team: Team, keep: Callable[[State], None]
) -> tuple[list[Epoch], list[str]]:
    """On rank 0."""
    if team.size > 1:
        goal = course.goal and msgspec.to_builtins(course.goal.request)
        parts = {"schedule": asdict(course.schedule), "goal": goal, "teacher": _described(course.teacher)}
        team.share({"model": _described(model), "course": {**vars(course), **parts}})
    training = inputs.at(_largest_reader(model, course, inputs.task)).training
    return train(model, inputs.task, training, inputs.validation, course, team, keep)


def _largest_reader(model: nn.Module, course: Course, task: Task) -> nn.Module:
    """A teacher that sees the pixels which its student has lost can teach it more than it knew."""
    return course.teacher if course.teacher is not None and course.schedule.distill and task.compares_sizes else model


def assist(inputs: Inputs, team: Team) -> None:
    """On the other ranks, until rank 0 has no more to train."""
    training, validation = inputs.training, inputs.validation
    try:
        while order := team.share():
            given, model = order["course"], _rebuilt(order["model"], inputs)
            course = replace(
                Course(**given),
                schedule=msgspec.convert(given["schedule"], Schedule),
                goal=given["goal"] and Goal(msgspec.convert(given["goal"], Request)),  # rank 0 measures and plans
                teacher=given["teacher"] and _rebuilt(given["teacher"], inputs),
            )
            training = training.with_card(card_of(_largest_reader(model, course, inputs.task)))
            validation = validation.with_card(card_of(model))
            train(model, inputs.task, training, validation, course, team)
    except RuntimeError as error:  # which is also how a backend says that a peer has gone
        raise SlimcutError(f"Rank {team.rank} stopped ({first_line(error)}).") from error


def _described(model: nn.Module | None) -> dict[str, Any] | None:
    if model is None:
        return None
    return {"card": asdict(identify(model)), "plan": plan_of(model).to_json(), "tensors": model.state_dict()}


def _rebuilt(parts: Mapping[str, Any], inputs: Inputs) -> nn.Module:
    checkpoint = Checkpoint(Card(**parts["card"]), Plan.from_json(parts["plan"]), parts["tensors"])
    return rebuild(checkpoint, inputs.uncut, Path("rank 0's model"))
