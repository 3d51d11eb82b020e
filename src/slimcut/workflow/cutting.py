"""A job's cuts: calibrated on its training images, and scored on its validation images."""

import time
from functools import partial

from torch import nn

from slimcut.data.batches import Mixed
from slimcut.progress import log, progress_bar
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.units import format_count, format_duration
from slimcut.workflow.job import Job, Stage
from slimcut.workflow.scoring import score

_AFTER = {"refit": "after the refit", "bn": "with BatchNorm recalibrated"}


def pruner_for(job: Job, model: nn.Module, calibrated: bool = True) -> Pruner:
    data = Mixed(job.training, job.order.seed) if calibrated else None
    return Pruner(model, job.example, data, job.calibration, gauge=job.exporter.gauge)


def cut(job: Job, pruner: Pruner, request: Request, name: str) -> Stage:
    """Its notes are the `warnings`, the `plan` and the share of `channels_removed`."""
    return job.once(name, partial(_cut, job, pruner, request, name))


def _cut(job: Job, pruner: Pruner, request: Request, name: str) -> Stage:
    log.info("{}: choosing channels by {}, recovery {}...".format(name, *request.methods(has_data=True)))
    start = time.monotonic()
    with progress_bar(name, job.cut_seconds):
        result = pruner.prune(request)
    seconds = time.monotonic() - start
    plain = score(result.unrecovered, job.validation, job.device)
    final = plain if result.recovery == "none" else score(result.model, job.validation, job.device)
    log.info(
        f"{name}: {result.channels_removed:.0%} of channels go and {format_count(result.after.params)} parameters "
        f"remain, in {format_duration(seconds)}. Validation accuracy is {plain:.1%} right after the cut"
        + (f" and {final:.1%} {_AFTER[result.recovery]}." if result.recovery in _AFTER else ".")
    )
    details = {
        "criterion": result.criterion,
        "recovery": result.recovery,
        "seconds": seconds,
        "val_accuracy_right_after_cut": plain,
        "widths": result.widths,
    }
    notes = {"warnings": result.warnings, "plan": result.plan.to_json(), "channels_removed": result.channels_removed}
    return Stage(name, result.model, final, details, notes)


def record_cut(job: Job, stage: Stage, number: int | None = None) -> None:
    """With a round's number, the model and its plan are saved under stages/."""
    for warning in stage.notes["warnings"]:
        job.warn(warning)
    plan = number and job.folder.write_json(f"stages/round{number}-plan.json", stage.notes["plan"])
    job.record(stage, f"round{number}-cut" if number else None, plan=plan)
