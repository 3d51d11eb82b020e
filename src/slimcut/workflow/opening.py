"""Before a job's first stage: look at its folder and its weights, then take the folder and record the settings."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

import torch

from slimcut.data.batches import Batch, Mixed
from slimcut.errors import SlimcutError
from slimcut.models.heads import find_heads
from slimcut.progress import log, progress_bar
from slimcut.pruning.calibration import take
from slimcut.pruning.costs import count_params
from slimcut.training.head import fit_head
from slimcut.units import format_duration
from slimcut.workflow.job import Job
from slimcut.workflow.sameness import differences, images_digest, weights_digest
from slimcut.workflow.vetting import choose_weights, require_skill

_HEAD_IMAGES = 30  # for each class, if the calibration images would be fewer
_HEAD_SHARE = 0.06  # of the time
_INHERITED = "inherited settings"


def look_at_folder(job: Job) -> None:
    """Resume an unfinished run of this same command, and refuse to replace anything else unasked."""
    order, teacher = job.order, job.order.teacher and job.order.teacher.expanduser()
    job.settings = {
        "command": order.command,
        "model": job.card.architecture or type(job.model).__name__,
        "seed": order.seed,
        "recipe": job.recipe.as_dict(),
        "preprocessing": job.card.preprocessing(),
        "images": images_digest(job.splits),
        "weights": weights_digest(job.model) if job.card.trained else count_params(job.model),
        "teacher": hashlib.sha256(teacher.read_bytes()).hexdigest() if teacher and teacher.is_file() else None,
    }
    earlier = job.journal.earlier()
    if earlier and earlier["format_version"] == 1:
        _migrate(earlier, job)
    changed = differences(earlier["settings"] if earlier else job.folder.earlier_settings(), job.settings)
    if earlier and not changed:
        log.info(f"Resuming the unfinished run in {order.out}, which has used {format_duration(earlier['seconds'])}.")
        job.journal.resume(earlier)
        if inherited := job.journal.recall(_INHERITED):
            stages = {table: replace(getattr(job.recipe, table), **inherited[table]) for table in ("train", "finetune")}
            job.recipe, job.card = replace(job.recipe, **stages), replace(job.card, **inherited["card"])
    elif earlier and not order.overwrite:
        raise SlimcutError(
            f"{order.out} holds an unfinished run with other settings: {changed}. Repeat its command to resume it, "
            f"choose another --out, or pass --overwrite to discard it."
        )
    why = changed and f", from a run with other settings: {changed}"
    job.folder.require_replaceable(order.overwrite or job.journal.resumed, why)


def _migrate(earlier: dict[str, Any], job: Job) -> None:
    """A journal of version 1 was begun under other defaults. Its run goes on with them, and they are no difference."""
    old, new, inherited = earlier["settings"], job.settings, dict[str, dict[str, Any]]()
    for table in ("train", "finetune"):
        keys = [key for key, value in new["recipe"][table].items() if value == "auto" and key != "l1"]
        inherited[table] = {"fewest_steps": 0, **{key: old["recipe"][table].pop(key) for key in keys}}
    keys = ["crop", "interpolation"] if job.order.model.weights and not job.order.model.crop else []
    inherited["card"] = {key: old["preprocessing"].pop(key) for key in keys}
    earlier["answers"][_INHERITED] = inherited


def prepare(job: Job) -> None:
    """Choose and test a trained model's weights, and fit its new head. Nothing is written."""
    if not job.card.trained:
        return
    choose_weights(job.matched, job.order.model, job.order.data, job.validation, job.device)
    cuts = job.order.command not in ("train", "finetune")  # those two are how a model learns other images
    if cuts and not job.journal.resumed:
        fallback = require_skill(job.matched, job.order.model, job.training, job.reported, job.device)
        if fallback:
            job.warn(fallback)
    if job.new_head:
        fit_head(job.model, find_heads(job.model, job.example)[0], job.example, _head_images(job), job.device)


def _head_images(job: Job) -> Iterator[Batch]:
    """As many as calibrate a cut, or fewer on a short clock."""
    fewest = _HEAD_IMAGES * len(job.card.classes or ())
    known = job.journal.recall("images for the head")
    most, count = min(known or max(job.calibration, fewest), len(job.training)), 0
    deadline = job.elapsed + _HEAD_SHARE * job.recipe.seconds if job.recipe.seconds and not known else math.inf
    with progress_bar("fitting a new head") as advance:
        for batch in take(Mixed(job.training, job.order.seed), most):
            yield batch
            advance((count := count + len(batch[1])) / most)
            if count >= fewest and job.elapsed > deadline:
                break
    log.info(f"A new head is fitted on {job.journal.remember('images for the head', lambda: count):,} training images.")


def begin(job: Job) -> None:
    """Start writing, with the settings that the run really uses."""
    job.journal.claim()
    if not job.journal.resumed:
        job.folder.require_replaceable(job.order.overwrite)  # another command may have come and gone meanwhile
    job.folder.begin(job.journal.resumed)
    job.folder.drop_partial_files()
    job.journal.begin(job.settings)
    job.folder.write_json("config.json", _config(job))
    if job.made_split:
        typed, root = (str(path) for path in (Path(job.order.data), Path(job.order.data).expanduser()))
        parts = {"held_out": job.reported.images, "validation": job.validation.images}
        files = {name: [str(each).replace(root, typed, 1) for each in part.pictures] for name, part in parts.items()}
        job.folder.write_json("split.json", files)


def _config(job: Job) -> dict[str, Any]:
    libraries = ("slimcut", "torch", "torchvision", "timm", "onnx", "onnxruntime")
    return {
        "command": job.order.command,
        "arguments": job.order.arguments,
        "model": asdict(job.order.model),
        "data": job.order.data,
        "seed": job.order.seed,
        "device": str(job.device),
        "processes": job.team.size,
        "threads": torch.get_num_threads(),
        "preprocessing": job.card.preprocessing(),
        "calibration": job.calibration,
        "recipe": job.recipe.as_dict(),
        "versions": {"python": python_version(), **{name: version(name) for name in libraries}},
        "settings": job.settings,
    }
