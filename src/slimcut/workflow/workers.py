"""Under torchrun, rank 0 runs the command and writes. The other ranks wait, and join in each training stage."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimcut.card import Card, card_of
from slimcut.deploy.checkpoint import Checkpoint
from slimcut.deploy.measure import right_answers
from slimcut.deploy.store import rebuild
from slimcut.errors import SlimcutError, first_line
from slimcut.graph.activation import class_logits
from slimcut.models.identify import identify
from slimcut.pruning.plan import Plan, plan_of
from slimcut.pruning.request import Request
from slimcut.training.augmentation import Survivors
from slimcut.training.loop import Epoch, State, Task, train
from slimcut.training.schedule import Schedule
from slimcut.training.shrinking import Goal
from slimcut.workflow.augmenting import survivors
from slimcut.workflow.job import Job


def train_together(
    job: Job, model: nn.Module, task: Task, keep: Callable[[State], None]
) -> tuple[list[Epoch], list[str]]:
    """On rank 0."""
    if job.team.size > 1:
        goal = task.goal and asdict(task.goal.request)
        parts = {"schedule": asdict(task.schedule), "goal": goal, "teacher": _described(task.teacher)}
        job.team.share({"model": _described(model), "task": {**vars(task), **parts}})
    return _train(job, model, task, keep)


def _train(
    job: Job, model: nn.Module, task: Task, keep: Callable[[State], None] | None = None
) -> tuple[list[Epoch], list[str]]:
    def vet(model: nn.Module) -> Survivors:
        def classify(batch: torch.Tensor) -> torch.Tensor:
            return class_logits(model.eval()(batch.to(job.device)), len(batch), job.card.activation)

        return survivors(classify, job.training, job.validation, len(job.card.classes or ()))

    return train(model, job.training, partial(validation_accuracy, job), task, job.device, job.team, keep, vet)


def assist(job: Job) -> None:
    """On the other ranks, until rank 0 has no more to train."""
    try:
        while order := job.team.share():
            given = order["task"]
            task = replace(Task(**given), schedule=Schedule(**given["schedule"]))
            if goal := given["goal"]:
                task = replace(task, goal=Goal(Request(**goal)))  # rank 0 measures and plans
            task = replace(task, teacher=given["teacher"] and _rebuilt(job, given["teacher"]))
            model = _rebuilt(job, order["model"])
            job.training, job.validation = (each.with_card(card_of(model)) for each in (job.training, job.validation))
            _train(job, model, task)
    except RuntimeError as error:  # which is also how a backend says that a peer has gone
        raise SlimcutError(f"Rank {job.team.rank} stopped ({first_line(error)}).") from error


def validation_accuracy(job: Job, model: nn.Module) -> float:
    """Each rank scores its own images, with none repeated to even the shares out."""
    own = torch.arange(len(job.validation))[job.team.rank :: job.team.size]
    batches = job.validation.in_order(own)
    right = right_answers(lambda batch: model.eval()(batch.to(job.device)), batches, job.card.activation)
    hits, count = job.team.total(int(right.sum()), len(right))
    return hits / count


def _described(model: nn.Module | None) -> dict[str, Any] | None:
    if model is None:
        return None
    return {"card": asdict(identify(model)), "plan": plan_of(model).to_json(), "tensors": model.state_dict()}


def _rebuilt(job: Job, parts: Mapping[str, Any]) -> nn.Module:
    checkpoint = Checkpoint(Card(**parts["card"]), Plan.from_json(parts["plan"]), parts["tensors"])
    return rebuild(checkpoint, job.uncut, Path("rank 0's model"))
