"""A job's training stages: sparse training, and fine-tuning that does not lose what it began with."""

import math
from dataclasses import asdict, replace
from functools import partial

from torch import nn

from slimcut.card import card_of, with_card
from slimcut.data.batches import Mixed
from slimcut.graph.state import copy_with
from slimcut.pruning.calibration import take
from slimcut.training.loop import Task
from slimcut.workflow.job import Job, Stage, hits, score
from slimcut.workflow.workers import train_together

_SMALL_LOSS = 0.02


def fit(job: Job, model: nn.Module, task: Task) -> Stage:
    """Train, from the last checkpoint if there is one. `model` is used up: go on with the stage's."""
    name, seconds = task.label, task.seconds

    def work() -> Stage:
        end = seconds and job.journal.remember(f"end of {name}", lambda: job.elapsed + seconds)
        left = end and max(0, end - job.elapsed)
        now = replace(task, seconds=left, seed=job.order.seed, resume=job.journal.kept(name))
        history, warnings = train_together(job, model, now, partial(job.journal.keep, name))
        with_card(model, replace(card_of(model), trained=True))
        details = {"epochs": [asdict(epoch) for epoch in history]}
        return Stage(name, model, history[-1].val_accuracy, details, {"warnings": warnings})

    stage = job.once(name, work)
    job.warnings += [epoch["advice"] for epoch in stage.details["epochs"] if epoch["advice"]]
    for warning in stage.notes["warnings"]:
        job.warn(warning)
    return stage


def finetune(
    job: Job, model: nn.Module, seconds: float | None, name: str, teacher: nn.Module | None, start: float
) -> Stage:
    """Train a copy. If that ends under `start`, the model's validation accuracy, by more than noise, keep the model."""
    schedule = job.recipe.finetune
    taught = score(teacher, job.validation, job.device) if teacher is not None and schedule.distill else 0
    # A teacher from this same run is not trained out. Unless it is ahead, it would only hold the student back.
    level = not job.card.trained and _holds(taught, start, len(job.validation))
    if teacher is None or not card_of(teacher).trained or job.near_chance(taught) or level:
        teacher = None
    else:  # the more the cut has lost, the less a high rate can still break
        losses = max(1, (taught - start) / _SMALL_LOSS)
        schedule = replace(schedule, full_rate_steps=math.ceil(schedule.full_rate_steps / losses))
    tuned = fit(job, copy_with(model, {}), Task(schedule, name, seconds, teacher=teacher))
    kept = _holds(start, tuned.val_accuracy, len(job.validation))
    if not kept and job.validation_seen:  # it may only have forgotten those images, so ask ones that both have seen
        samples = (take(Mixed(job.training, job.order.seed), len(job.validation)) for _ in range(2))
        old, new = (
            hits(each, some, job.device).float() for each, some in zip((model, tuned.model), samples, strict=True)
        )
        kept = _holds(float(old.mean()), float(new.mean()), len(old))
    if not kept:
        job.warn(
            f"{name} lowered validation accuracy from {start:.1%} to {tuned.val_accuracy:.1%}, so the weights from "
            f"before it are kept. Give it more time or a lower rate."
        )
    details = {**tuned.details, "distilled": teacher is not None, "kept": kept}
    return Stage(name, tuned.model if kept else model, tuned.val_accuracy if kept else start, details)


def _holds(before: float, after: float, images: int) -> bool:
    return after >= before - math.sqrt(before * (1 - before) / images)
