"""Measure models as their users will get them: written to files, read back, and run in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from slimcut.card import card_of
from slimcut.data.batches import Mixed
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import accuracy, right_answers, torch_timings
from slimcut.deploy.onnx.file import outputs_of, require_same_outputs
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.store import load
from slimcut.deploy.target import Target
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import count_params, macs_on
from slimcut.training.sparsity import gamma_histogram
from slimcut.units import is_relative
from slimcut.workflow.job import Job
from slimcut.workflow.scoring import score

_MOST_LOST = {"fp16": 0.2, "int8": 0.5}  # accuracy points
_HURRIED = 0.5  # strictness
_GLANCE = 128  # images


@dataclass(frozen=True)
class Accepted:
    figures: dict[str, Any]
    runtime: OnnxModel
    model: nn.Module  # as read back


def accept(job: Job, model: nn.Module, saved: Path, exported: Path, name: str, exporter: Exporter) -> Accepted:
    """Write both files. The ONNX file is exported from the reloaded model, so its accuracy vouches for the two."""
    write_atomically(saved, exporter.saved(model))
    reloaded = load(saved, job.uncut)
    hurried = job.card.trained and job.recipe.seconds  # the rehearsal has searched, and another would make the run late
    export = exporter.exported(reloaded, Mixed(job.training, job.order.seed), _HURRIED if hurried else 1)
    write_atomically(exported, export.content)
    runtime, precision = OnnxModel(exported, exporter.threads), exporter.target.precision
    if precision != "fp16":  # the one case in which the saved weights are rounded
        copy = runtime if precision == "fp32" else partial(outputs_of, reloaded)
        require_same_outputs(model.eval(), copy, next(job.validation.in_order())[0])

    # An untrained network only guesses, and a few images show that as well as all.
    splits = [
        each if card_of(model).trained or name != "before" else each.drawn(_GLANCE)
        for each in (job.reported, job.validation)
    ]

    def scores() -> dict[str, Any]:
        right, decided = (right_answers(runtime, each.in_order(), job.card.activation) for each in splits)
        return {
            "accuracy": accuracy(right),
            "val_accuracy": accuracy(decided),
            "right_by_class": splits[0].images.labels[right].bincount(minlength=len(job.by_class())).tolist(),
            **({} if precision == "fp32" else {"fp32_accuracy": score(model, job.reported, job.device)}),
        }

    sizes = {"safetensors_bytes": saved.stat().st_size, "onnx_bytes": exported.stat().st_size}
    figures = {
        **job.journal.remember(f"scores of {name}", scores),
        "params": count_params(reloaded),
        "macs": macs_on(reloaded, job.example),
        "bytes": exporter.counted(*sizes.values()),
        **sizes,
        "precision": precision,
        "kept_in_float": export.kept,
        "gammas": gamma_histogram(reloaded),
    }
    return Accepted(figures, runtime, reloaded)


def warn_of_precision(job: Job, figures: Mapping[str, Any]) -> None:
    lost, precision = 100 * (figures.get("fp32_accuracy", 0) - figures["accuracy"]), figures["precision"]
    if lost > max(_MOST_LOST.get(precision, 0), 100 / len(job.reported)) + 1e-9:  # one image shows nothing
        job.warn(f"{precision} costs {lost:.2f} points on the {job.split} images. --keep-float keeps layers in fp32.")


def measure_before(job: Job, model: nn.Module) -> Accepted:
    """Always in fp32."""
    exporter = Exporter(model, job.example, Target(latency_threads=job.exporter.threads), tracer=job.exporter.tracer)
    with TemporaryDirectory() as folder:
        return accept(job, model, Path(folder, "model.safetensors"), Path(folder, "model.onnx"), "before", exporter)


def with_latencies(job: Job, models: Sequence[Accepted], budget: Budget) -> tuple[list[dict[str, Any]], Budget]:
    """Each model's figures with its latency, all timed side by side. The first is the uncut one.

    A latency budget that is a share comes back as that share of the uncut model's time in this same measurement.
    """
    exporter = job.exporter
    inputs = exporter.timed_inputs(job.model)
    lowered = [exporter.uncut] if exporter.uncut and exporter.target.precision != "fp32" else []
    times = exporter.timings([*(each.runtime for each in models), *lowered], inputs)
    if budget.limits and is_relative(job.recipe.prune.max_latency):
        drift = times[-1 if lowered else 0].median / exporter.uncut_ms
        budget = Budget({**budget.limits, "latency_ms": drift * budget.limits["latency_ms"]})
    job.figures["latency"] = {"runtime": "ONNX Runtime", "batch": len(inputs[0]), "threads": exporter.threads}
    in_torch = torch_timings([each.model for each in models], inputs[0], exporter.threads)
    figures = [
        {**each.figures, **time.figures(), "torch_latency_ms": other.median}
        for each, time, other in zip(models, times[: len(models)], in_torch, strict=True)
    ]
    return figures, budget
