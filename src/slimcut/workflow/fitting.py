"""A job's training stages, and the rule that one which loses accuracy is not kept."""

import math
from dataclasses import asdict, replace
from functools import partial

from torch import nn

from slimcut.card import card_of, with_card
from slimcut.deploy.measure import accuracy
from slimcut.graph.state import copy_with
from slimcut.progress import log
from slimcut.training.loop import Task
from slimcut.training.schedule import Schedule
from slimcut.workflow.clock import Clock
from slimcut.workflow.job import Job, Stage
from slimcut.workflow.scoring import are_near_chance
from slimcut.workflow.workers import train_together

_SMALL_LOSS = 0.02
_ADAMW_RATE = 0.1  # of SGD's
_DISTILLED, _MANY_LABELS = 0.9, 100  # the share of the loss; images for each class
_FEWEST_IMAGES = 256  # that fine-tuning must have time for, unless that is over an epoch


def fit(job: Job, model: nn.Module, task: Task, clock: Clock) -> Stage:
    """Train, from the last checkpoint if there is one. `model` is used up: go on with the stage's."""
    name, seconds = task.label, task.seconds

    def work() -> Stage:
        end = seconds and job.journal.remember(f"end of {name}", lambda: job.elapsed + seconds)
        images = job.journal.remember(f"images of {name}", lambda: clock.images(task.schedule, seconds))
        schedule = task.schedule.for_images(images, job.team.size)
        left = end and max(0, end - job.elapsed)
        now = replace(task, schedule=schedule, seconds=left, seed=job.order.seed, resume=job.journal.kept(name))
        history, warnings = train_together(job, model, now, partial(job.journal.keep, name))
        with_card(model, replace(card_of(model), trained=True))
        details = {"epochs": [asdict(epoch) for epoch in history], "batch_size": schedule.batch_size}
        return Stage(name, model, history[-1].val_accuracy, details, {"warnings": warnings})

    stage = job.once(name, work)
    job.warnings += [epoch["advice"] for epoch in stage.details["epochs"] if epoch["advice"]]
    for warning in stage.notes["warnings"]:
        job.warn(warning)
    return stage


def finetune_in(
    job: Job, clock: Clock, seconds: float | None, cut: Stage, name: str, teacher: nn.Module
) -> Stage | None:
    """None if the time is too short for it to do any good."""
    images = partial(clock.images, job.recipe.finetune, seconds)
    if not job.journal.remember(f"time for {name}", lambda: images() >= min(_FEWEST_IMAGES, len(job.training))):
        log.info(f"There is no time left for {name}.")
        return None
    return finetune(job, clock, cut.model, seconds, name, teacher, cut.val_accuracy)


def finetune(
    job: Job, clock: Clock, model: nn.Module, seconds: float | None, name: str, teacher: nn.Module | None, start: float
) -> Stage:
    """Train a copy. If that ends under `start`, the model's validation accuracy, keep the model."""
    schedule, teacher = _suited(job, teacher, start)
    tuned = fit(job, copy_with(model, {}), Task(schedule, name, seconds, teacher=teacher), clock)
    return unless_worse(job, model, start, replace(tuned, details={**tuned.details, "distilled": teacher is not None}))


def _suited(job: Job, teacher: nn.Module | None, start: float) -> tuple[Schedule, nn.Module | None]:
    """The schedule with each "auto" settled for this model, and the teacher if it has something to teach."""
    schedule, classes = job.recipe.finetune, len(job.card.classes or ())
    # A new head on frozen features is a weak teacher. Many labels take the model past it; few would be memorised.
    by_labels = schedule.distill == "auto" and job.new_head and len(job.training) >= _MANY_LABELS * classes
    share = _DISTILLED if schedule.distill == "auto" else schedule.distill
    steps = float(schedule.full_rate_steps)
    if schedule.optimizer == "auto" and steps:  # a rate that the user gave is SGD's, and clears those steps
        # Any useful rate of SGD can take a pretrained mobile network to chance.
        rate, decay = _ADAMW_RATE * schedule.lr, schedule.weight_decay / _ADAMW_RATE / (1 - schedule.momentum)
        schedule = replace(schedule, optimizer="adamw", lr=rate, weight_decay=decay)
    if teacher is not None and share and card_of(teacher).trained:
        right = job.hits(teacher, job.validation)
        taught = accuracy(right)
        # A teacher from this same run is not trained out. Unless it is ahead, it would only hold the student back.
        level = not job.card.trained and start >= taught - math.sqrt(taught * (1 - taught) / len(right))
        teacher = None if level or are_near_chance(right, job.validation.images.labels, classes) else teacher
        steps /= max(1, (taught - start) / _SMALL_LOSS)  # the more the cut has lost, the less a high rate can break
    else:
        teacher = None
    gentle = math.ceil(steps) if teacher is not None or by_labels else 0
    schedule = replace(schedule, distill=share, full_rate_steps=gentle)
    return schedule, None if by_labels else teacher


def unless_worse(job: Job, model: nn.Module, start: float, trained: Stage) -> Stage:
    """The stage, with `model` in place of its own if it lost accuracy against that model's `start`."""
    kept = trained.val_accuracy >= start
    if not kept and job.validation_seen:  # it may only have forgotten those images, so ask ones that both have seen
        sample = job.training.drawn(len(job.validation))
        kept = bool(job.hits(trained.model, sample).sum() >= job.hits(model, sample).sum())
    if not kept:
        noise = math.sqrt(start * (1 - start) / len(job.validation))
        (job.warn if trained.val_accuracy < start - noise else log.info)(
            f"{trained.name} lowered validation accuracy from {start:.1%} to {trained.val_accuracy:.1%}, so the "
            f"weights from before it are kept."
        )
    details = {**trained.details, "kept": kept}
    return replace(trained, details=details) if kept else Stage(trained.name, model, start, details)
