"""Measure models as their users will get them: written to files, read back, and run in ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import accuracy, latencies_ms
from slimcut.deploy.onnx_file import OnnxModel, require_same_outputs, to_onnx
from slimcut.pruning.costs import count_params, macs_on
from slimcut.workflow.job import Job
from slimcut.workflow.store import load, save


@dataclass(frozen=True)
class Accepted:
    figures: dict[str, Any]
    runtime: OnnxModel


def accept(job: Job, model: nn.Module, saved: Path, exported: Path, name: str) -> Accepted:
    """Write both files. The ONNX file is exported from the reloaded model, so its accuracy vouches for the two."""
    save(model, saved)
    reloaded = load(saved, job.uncut)
    sample = next(job.reported.in_order())[0]
    write_atomically(exported, to_onnx(reloaded, sample))
    runtime = OnnxModel(exported)
    require_same_outputs(model.eval(), runtime, sample)
    sizes = {"safetensors_bytes": saved.stat().st_size, "onnx_bytes": exported.stat().st_size}
    figures = {
        "accuracy": job.journal.remember(f"accuracy of {name}", lambda: accuracy(runtime, job.reported.in_order())),
        "params": count_params(reloaded),
        "macs": macs_on(reloaded, sample[:1]),
        "bytes": max(sizes.values()),
        **sizes,
    }
    return Accepted(figures, runtime)


def with_latencies(models: Sequence[Accepted], image: torch.Tensor) -> list[dict[str, Any]]:
    """Each model's figures with its latency on one image, all timed side by side."""
    times = latencies_ms([partial(each.runtime, image) for each in models])
    return [{**each.figures, "latency_ms": time} for each, time in zip(models, times, strict=True)]


def measure_before(job: Job, model: nn.Module) -> Accepted:
    with TemporaryDirectory() as folder:
        before = accept(job, model, Path(folder, "model.safetensors"), Path(folder, "model.onnx"), "before")
    if job.card.trained and job.near_chance(before.figures["accuracy"]):
        job.warn(
            f"The model scores {before.figures['accuracy']:.1%} before any cut, which is near chance. "
            f"Check --mean, --std, --image-size and the order of the classes."
        )
    return before
