"""Before a job's first stage: look at its folder and its weights, then take the folder and record the settings."""

import hashlib
import math
from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import Any

import torch

from slimcut.data.batches import Mixed
from slimcut.errors import SlimcutError
from slimcut.models.heads import find_heads
from slimcut.progress import log
from slimcut.pruning.calibration import take
from slimcut.pruning.costs import count_params
from slimcut.training.head import fit_head
from slimcut.units import format_duration
from slimcut.workflow.inputs import has_statistics
from slimcut.workflow.job import Job, hits
from slimcut.workflow.sameness import differences, images_digest, weights_digest

_HEAD_IMAGES = 30  # for each class, if the calibration images would be fewer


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
    changed = differences(earlier["settings"] if earlier else job.folder.earlier_settings(), job.settings)
    if earlier and not changed:
        log.info(f"Resuming the unfinished run in {order.out}, which has used {format_duration(earlier['seconds'])}.")
        job.journal.resume(earlier)
    elif earlier and not order.overwrite:
        raise SlimcutError(
            f"{order.out} holds an unfinished run with other settings: {changed}. Repeat its command to resume it, "
            f"choose another --out, or pass --overwrite to discard it."
        )
    why = changed and f", from a run with other settings: {changed}"
    job.folder.require_replaceable(order.overwrite or job.journal.resumed, why)


def require_skill(job: Job) -> None:
    """Stop if weights that should know these classes only guess: a cut would carefully preserve their mistakes."""
    if not job.card.trained or job.new_head or job.journal.resumed:
        return
    chance = 1 / len(job.card.classes or ())
    # A glance clears most models. The reported images have a say, since a cut needs no labels in train/.
    for images, count, errors in ((job.training, 64, 4), (job.training, 1024, 1), (job.reported, 1024, 2)):
        right = hits(job.model, take(Mixed(images, 0), count), job.device)
        accuracy = float(right.float().mean())
        if not job.near_chance(accuracy - errors * math.sqrt(chance * (1 - chance) / len(right))):
            return
    card, options = job.card, job.order.model
    found = f"Before any cut, the model scores {accuracy:.1%} on {len(right):,} {job.split} images: near chance."
    if not (options.weights or options.pretrained or has_statistics(job.model)):  # it may simply be untrained
        return job.warn(found)
    raise SlimcutError(
        f"{found} The likely causes:\n"
        f"  Normalisation: it was given mean {card.mean} and std {card.std}. See --mean and --std.\n"
        f"  Class order: its outputs were read as {', '.join((card.classes or ())[:4])}, ..., in the order of the "
        f"sorted folder names.\n"
        f"  Image size: it was given {card.image_size} px. See --image-size.\n"
        f"If it has never been trained on these classes, run `slimcut train` or `slimcut finetune` first."
    )


def begin(job: Job) -> None:
    """Start writing, with the settings that the run really uses. A trained model's new head is fitted."""
    job.journal.claim()
    if not job.journal.resumed:
        job.folder.require_replaceable(job.order.overwrite)  # another command may have come and gone meanwhile
        job.folder.clear()
    job.folder.drop_partial_files()
    job.journal.begin(job.settings)
    job.folder.write_json("config.json", _config(job))
    if job.made_split:
        job.folder.write_json("split.json", {"held_out": job.splits[2].pictures, "validation": job.splits[1].pictures})
    if job.new_head and job.card.trained:
        count = max(job.calibration, _HEAD_IMAGES * len(job.card.classes or ()))
        log.info(f"Fitting a new head on {min(count, len(job.training)):,} training images...")
        batches = take(Mixed(job.training, job.order.seed), count)
        fit_head(job.model, find_heads(job.model, job.example)[0], job.example, batches, job.device)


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
