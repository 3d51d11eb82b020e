"""The commands that run one stage: train, prune and finetune."""

from dataclasses import asdict
from typing import Any

from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph.state import copy_with
from slimcut.progress import log
from slimcut.training.loop import seconds_per_epoch
from slimcut.training.schedule import Schedule
from slimcut.units import format_duration
from slimcut.workflow.api import measure
from slimcut.workflow.clock import AUTO_LIMIT, Clock
from slimcut.workflow.job import Job, score
from slimcut.workflow.store import load, save


def train_stage(job: Job) -> dict[str, Any]:
    return _fit(job, job.recipe.train, "sparse training")


def finetune_stage(job: Job) -> dict[str, Any]:
    return _fit(job, job.recipe.finetune, "fine-tune")


def _fit(job: Job, schedule: Schedule, name: str) -> dict[str, Any]:
    limit = job.recipe.seconds
    if limit == 0 or not schedule.epochs:
        raise SlimcutError("With no time or no epochs there is nothing to train.")
    epoch = seconds_per_epoch(job.model, job.training, schedule, job.device)
    estimate = epoch * max(schedule.epochs, schedule.max_epochs if limit else 0)
    if job.recipe.time == "auto" and estimate > AUTO_LIMIT:
        limit = AUTO_LIMIT
    log.info(f"Estimated time: {format_duration(min(estimate, limit or estimate))}, at about {epoch:.1f} s an epoch.")
    job.begin()
    given = copy_with(job.model, {})
    before = score(given, job.reported, job.device)
    job.fit(job.model, schedule, Clock(job, limit, epoch, 0, 0).allot(1, rounds=0, exports=0), name)
    return _conclude(job, given, before, job.model)


def prune_stage(job: Job) -> dict[str, Any]:
    settings = job.recipe.prune
    if settings.rounds:
        raise SlimcutError("`slimcut prune` makes one cut. Use `slimcut run` for rounds.")
    job.require_head()
    result = job.plan(job.model, settings.request())
    job.begin()
    job.cut(result)
    return _conclude(job, job.model, score(job.model, job.reported, job.device), result.model)


def _conclude(job: Job, given: nn.Module, accuracy_given: float, model: nn.Module) -> dict[str, Any]:
    path = job.folder.models[".safetensors"]
    save(model, path)
    before, after = (asdict(measure(each, job.example[:1])) for each in (given, load(path, job.uncut)))
    before.update(accuracy=accuracy_given, trained=job.card.trained and not job.new_head)
    return job.conclude(before=before, after={**after, "accuracy": job.stages[-1]["accuracy"]})
