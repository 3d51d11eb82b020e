"""Measure models as their users will get them: written to files, read back, and run in their runtime."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace
from torch import nn

from slimcut.card import card_of
from slimcut.deploy.export import Care, Export
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.files import write_atomically
from slimcut.deploy.int8.distil import Lessons
from slimcut.deploy.measure import torch_timings
from slimcut.deploy.onnx.file import outputs_of, require_same_outputs
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.store import load
from slimcut.deploy.ultralytics import checkpoint_of
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record_eval
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import owner
from slimcut.metric import ACCURACY
from slimcut.models.yolo.opening import open_yolo
from slimcut.pruning.costs import count_params, macs_on
from slimcut.pruning.plan import plan_of
from slimcut.result import Figures, Latency, Scores
from slimcut.tasks.base import Predict
from slimcut.tasks.evaluation import Evaluation, evaluate
from slimcut.training.sparsity import gamma_histogram
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.lowering import within_two_points
from slimcut.workflow.rundir.journal import Journal

_MOST_LOST = {"fp16": 0.002, "int8": 0.005}  # of the score
_HURRIED = 0.5  # strictness
_GLANCE = 128  # images


@dataclass(frozen=True)
class Measured:
    figures: Figures  # not yet timed
    counts: list[int]  # the reported images of each class
    runtime: Runnable
    model: nn.Module  # as read back
    suffixes: list[str]  # of its files


def scores_of(found: Evaluation) -> Scores:
    pairs = zip(found.by_class, found.counts, strict=True) if found.task.metric == ACCURACY else ()
    right = [round((score or 0) * count) for score, count in pairs]
    return Scores(
        score=found.score,
        score_error=found.error,
        by_class=found.by_class,
        breakdown=found.breakdown,
        right_by_class=right,
        near_chance=found.near_chance,
    )


def lowered(
    model: nn.Module, inputs: Inputs, exporter: Exporter, hurried: bool, lessons: Lessons | None = None
) -> Export:
    """The runtime's files. In fp16, a `hurried` export trusts the search for layers in float from before the cut."""
    inputs = inputs.at(model)
    scored = inputs.labelled and not inputs.task.metric.is_agreement
    will_do = within_two_points(inputs.task, model, inputs.validation, inputs.training) if scored else None
    care = Care(_HURRIED if hurried else 1, will_do, lessons)
    return exporter.exported(model, inputs.calibration, inputs.task.distance(inputs.card.activation), care)


def write_for_ultralytics(model: nn.Module, stem: Path) -> nn.Module:
    """Returns the model as it is read back."""
    write_atomically(path := stem.with_name(f"{stem.name}.pt"), checkpoint_of(model))
    read = open_yolo(path)
    assert read
    return read


def measure_files(
    model: nn.Module,
    stem: Path,
    key: str,
    inputs: Inputs,
    exporter: Exporter,
    journal: Journal,
    hurried: bool = False,
    lessons: Lessons | None = None,
) -> Measured:
    """Write all the files. The runtime's are exported from the reloaded model, so their score vouches for it too."""
    inputs = inputs.at(model)
    write_atomically(saved := stem.with_name(f"{stem.name}.safetensors"), exporter.saved(model))
    reloaded, task, precision = load(saved, inputs.uncut), inputs.task, exporter.target.precision
    export = lowered(reloaded, inputs, exporter, hurried and inputs.card.trained, lessons)
    for suffix, content in {".onnx": export.onnx, **export.files}.items():
        write_atomically(stem.with_name(stem.name + suffix), content)
    runtime, engine = exporter.opened(export), exporter.target.engine
    if precision != "fp16":  # the one case in which the saved weights are rounded
        copy = runtime if precision == "fp32" else partial(outputs_of, reloaded)
        require_same_outputs(model.eval(), copy, next(inputs.validation.in_order())[0].cpu())

    scored: Predict = runtime
    splits = inputs.reported.at_one_size(), inputs.validation.at_one_size()
    if inputs.card.detector:
        theirs = write_for_ultralytics(model, stem)
        if precision == "fp32" and not engine.convert:  # the figure that Ultralytics gives for that file
            scored, splits = theirs, (inputs.reported, inputs.validation)

    def score() -> tuple[Scores, list[int]]:
        glance = key == "before" and not card_of(model).trained  # it only guesses, which a few images show
        reported, decided = (evaluate(task, scored, each.drawn(_GLANCE) if glance else each) for each in splits)
        unrounded = None if precision == "fp32" else evaluate(task, model, splits[0]).score
        return replace(scores_of(reported), val_score=decided.score, fp32_score=unrounded), reported.counts

    own = f"{key}_{zlib.crc32(export.onnx)}" if precision == "int8" else key  # another attempt may round otherwise
    scores, counts = journal.once(journal.record.scores, own, score)
    figures = Figures(
        **asdict(scores),
        params=count_params(reloaded),
        macs=macs_on(reloaded, inputs.example),
        bytes=exporter.counted(saved.stat().st_size, export.size),
        latency_ms=0,
        image_size=inputs.card.image_size,
        safetensors_bytes=saved.stat().st_size,
        onnx_bytes=len(export.onnx),
        distilled_steps=export.steps if lessons else None,
        precision=precision,
        kept_in_float=dict(export.kept),
        gammas=gamma_histogram(reloaded),
    )
    return Measured(figures, counts, runtime, reloaded, list(dict.fromkeys((".safetensors", ".onnx", *engine.written))))


def precision_warnings(figures: Figures, inputs: Inputs) -> list[str]:
    metric, unrounded = inputs.task.metric, figures.fp32_score
    least = max(_MOST_LOST.get(str(figures.precision), 0), 1 / len(inputs.reported))  # one image shows nothing
    if unrounded is None or metric.fall(unrounded, figures.score) <= least + 1e-9:
        return []
    lost = metric.show_points(metric.lost(unrounded, figures.score))
    remedy = "--time may win a little back, and " * (figures.precision == "int8" and figures.distilled_steps is None)
    return [
        f"{figures.precision} costs {lost} on the {inputs.split} images. {remedy}--keep-float keeps layers in fp32."
    ]


def timed(models: Sequence[Measured], exporter: Exporter) -> tuple[list[Figures], Latency, float]:
    """Each model's figures with its latency, all timed side by side. The first is the uncut one.

    Last comes how many times slower than in the plan the machine is now, which a share of its latency must follow.
    """
    inputs = [exporter.timed_inputs(each.model)[0] for each in models]
    if device := exporter.profile:
        predicted = [device.fp32_ms, *(exporter.latency(each.model) for each in models[1:])]
        figures = [replace(each.figures, latency_ms=ms) for each, ms in zip(models, predicted, strict=True)]
        return figures, Latency(exporter.target.engine.title, len(inputs[0]), device.threads, device.name), 1
    uncut = [exporter.uncut] if exporter.uncut and exporter.target.precision != "fp32" else []
    times = exporter.timings([*(each.runtime.timed(given) for each, given in zip(models, inputs, strict=True)), *uncut])
    in_torch = torch_timings(
        [(each.model, given) for each, given in zip(models, inputs, strict=True)], exporter.threads
    )
    figures = [
        replace(
            each.figures, latency_ms=time.median, latency_quartiles_ms=time.quartiles, torch_latency_ms=other.median
        )
        for each, time, other in zip(models, times, in_torch, strict=False)
    ]
    drift = times[-1 if uncut else 0].median / exporter.uncut_ms if exporter.uncut else 1
    return figures, Latency(exporter.target.engine.title, len(inputs[0]), exporter.threads), drift


def keep_masks(given: nn.Module, model: nn.Module, inputs: Inputs) -> dict[str, str]:
    """For each layer of the model as given, in forward order, a 1 for each output channel that stays and else a 0."""
    masks, plans, tensors = {}, (plan_of(given), plan_of(model)), stored_tensors(model)
    for op in record_eval(given, inputs.example).ops:
        if call := layer_call(op):
            axis = 0 if call.depthwise else call.out_axis
            earlier, now = (each.axis(call.weight, axis) for each in plans)
            positions = np.array(earlier.keep) if earlier else np.arange(op.outputs[0].shape[1])
            stays = np.isin(positions, now.keep) if now else np.ones(len(positions), bool)
            masks[owner(call.weight)] = "".join(map(str, stays.astype(int) * (call.weight in tensors)))
    return masks
