"""The commands that run one stage: train, prune and finetune."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from slimcut.api import measure, save
from slimcut.card import card_of, with_card
from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import accuracy
from slimcut.deploy.store import load
from slimcut.errors import SlimcutError
from slimcut.graph.activation import final_activation
from slimcut.graph.record import record_eval
from slimcut.graph.state import copy_with
from slimcut.loading import load_saved
from slimcut.progress import log
from slimcut.training.loop import Task
from slimcut.training.schedule import Schedule
from slimcut.units import format_latency, parse_latency
from slimcut.workflow.clock import Clock, epoch_seconds, time_limit
from slimcut.workflow.cutting import cut, pruner_for, record_cut
from slimcut.workflow.drop import overshoot, smallest_within
from slimcut.workflow.fitting import finetune, fit
from slimcut.workflow.folder import unpruned_beside
from slimcut.workflow.job import Job
from slimcut.workflow.matching import class_count
from slimcut.workflow.opening import begin
from slimcut.workflow.rehearsal import rehearse
from slimcut.workflow.scoring import score

_SHARED = ("classes", "image_size", "mean", "std", "crop", "interpolation", "resize")  # by a teacher and its student


def train_stage(job: Job) -> dict[str, Any]:
    clock = _begin(job, job.recipe.train)
    given = copy_with(job.model, {})
    before = score(given, job.reported, job.device)
    seconds = clock.allot(1, rounds=0, exports=0, needed=True)
    stage = fit(job, job.model, Task(job.recipe.train, "sparse training", seconds), clock)
    job.record(stage)
    return _conclude(job, given, before, stage.model)


def finetune_stage(job: Job) -> dict[str, Any]:
    teacher = _teacher(job)
    clock = _begin(job, job.recipe.finetune)
    before, start = (score(job.model, images, job.device) for images in (job.reported, job.validation))
    seconds = clock.allot(1, rounds=0, exports=0, needed=True)
    stage = finetune(job, clock, job.model, seconds, "fine-tune", teacher, start)
    job.record(stage)
    return _conclude(job, job.model, before, stage.model)


def _teacher(job: Job) -> nn.Module | None:
    """The file that the user names, or else the one that the cut left beside MODEL."""
    path, options = job.order.teacher, job.order.model
    if not job.recipe.finetune.distill:
        return None
    if path is None:
        path = unpruned_beside(Path(options.name).expanduser()) if options.is_saved_file else None
        if path is None or not path.is_file():
            log.info("There is no unpruned model beside MODEL to distil from, so labels alone are used. See --teacher.")
            return None
    teacher = load_saved(path, job.uncut)
    theirs, ours = card_of(teacher).preprocessing(), job.card.preprocessing()
    for key in (key for key in ours if key in _SHARED and theirs[key] not in (None, ours[key])):
        raise SlimcutError(
            f"The teacher {path} and the model differ in their {key}. Name another, or pass --distill 0."
        )
    if class_count(record_eval(teacher, job.example).outputs[0].shape) != len(job.card.classes or ()):
        raise SlimcutError(f"The teacher {path} does not have one output for each class of the data.")
    log.info(f"The teacher is {path}.")
    ours["activation"] = final_activation(teacher, job.example)
    return with_card(teacher, replace(card_of(teacher), **ours))


def _begin(job: Job, schedule: Schedule) -> Clock:
    limit = job.recipe.seconds
    if limit == 0 or not schedule.epochs:
        raise SlimcutError("With no time or no epochs there is nothing to train.")
    epoch = epoch_seconds(job, job.model, schedule)
    limit = time_limit(job, epoch, epoch * schedule.most_epochs(bool(limit)))
    begin(job)
    return Clock(job, limit, epoch, 0, 0)


def prune_stage(job: Job) -> dict[str, Any]:
    settings = job.recipe.prune
    if settings.rounds:
        raise SlimcutError("`slimcut prune` makes one cut. Use `slimcut run` for rounds.")
    request = settings.first_request() if settings.points else settings.request()
    whole = rehearse(job, [request], exports=False).whole
    begin(job)
    if settings.points:
        model, failure = smallest_within(job, job.model, job.model, request.budget(whole), None)
    else:
        stage = cut(job, pruner_for(job, job.model), request, "cut")
        record_cut(job, stage)
        model, failure = stage.model, None
    save(job.model, job.folder.place(unpruned_beside(job.folder.models[".safetensors"])))
    rights = [job.hits(each, job.reported) for each in (job.model, model)[: 1 + bool(settings.points)]]
    counts = [job.reported.images.labels[each].bincount(minlength=len(job.by_class())).tolist() for each in rights]
    return _conclude(job, job.model, accuracy(rights[0]), model, failure or overshoot(job, counts[0], counts[-1]))


def _conclude(
    job: Job, given: nn.Module, accuracy_given: float, model: nn.Module, failure: str | None = None
) -> dict[str, Any]:
    path = job.folder.place(job.folder.models[".safetensors"])
    write_atomically(path, job.exporter.saved(model))
    before, after = (asdict(measure(each, job.example[:1])) for each in (given, load(path, job.uncut)))
    before.update(accuracy=accuracy_given, trained=job.card.trained)
    if job.exporter.uncut:  # a latency budget is one on the exported file
        before["onnx_latency_ms"], after["onnx_latency_ms"] = job.exporter.uncut_ms, job.exporter.latency(model)
        limit = parse_latency(job.recipe.prune.max_latency, "the latency budget", job.exporter.uncut_ms)
        if after["onnx_latency_ms"] > limit:
            failure = f"Timed again, it takes {format_latency(after['onnx_latency_ms'])}, over {format_latency(limit)}."
    if job.exporter.target.precision == "int8":
        log.info("The model stays fp32 and trainable. `slimcut export --precision int8` writes the file that is int8.")
    return job.conclude(failure, before=before, after={**after, "accuracy": job.stages[-1]["accuracy"]})
