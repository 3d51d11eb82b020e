"""Score and time a model as it is: the `eval` command, and the figures that `export` gives."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimcut.card import Card, card_of, example_for, with_card
from slimcut.data.batches import Batches, read_splits
from slimcut.data.colours import with_colours_of
from slimcut.data.copies import reportable
from slimcut.data.dataset import Dataset
from slimcut.data.images import Images
from slimcut.deploy.measure import timings, torch_timings
from slimcut.deploy.onnx.tracing import require_within_limit
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.runtimes.converted import paths_of
from slimcut.deploy.runtimes.table import runtime_of
from slimcut.deploy.store import to_bytes
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.loading import ModelOptions
from slimcut.progress import log
from slimcut.pruning.costs import count_params, macs_on
from slimcut.result import Evaluated, Latency, metric_keys
from slimcut.tasks import Detect, Task
from slimcut.tasks.evaluation import evaluate
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.checks import check_task, choose_weights, find_misfeeding
from slimcut.workflow.inputs.detectors import boxes_for
from slimcut.workflow.inputs.matching import (
    Matched,
    dataset_for,
    named_task,
    open_exported,
    open_with_data,
    wrong_outputs,
)
from slimcut.workflow.inputs.reading import served
from slimcut.workflow.inputs.unlabelled import model_labelled

_SAMPLE = 1152  # images


def _read(dataset: Dataset, card: Card) -> tuple[Images, Batches]:
    """A sample of the training images if there are any, and the reported images without copies of those."""
    split, images = dataset.reported
    train = dataset.train and (dataset.train if card.detector else dataset.train.surveyed())
    if train and not card.detector:
        card = with_colours_of(card, train.own_traits())
        readable = torch.ones(len(train), dtype=torch.bool)
        readable[train.among(train.problems)] = False
        train = train.subset(readable.nonzero()[:, 0])
    [reported] = read_splits([images], card)
    reported, note = reportable(reported, [train] if train and not card.detector else [], split)
    if note:
        log.warning(note)
    pool = train or reported.images
    return pool.subset(pool.draw(_SAMPLE)), reported


def open_checked(
    options: ModelOptions, data: DataOptions, device: torch.device, strict: bool
) -> tuple[Matched, Images, Batches]:
    """With a sample and the reported images.

    `strict` is for an export. Otherwise they need labels, and a setting that the user typed only gets a warning.
    """
    matched = open_with_data(options, data)
    if strict:
        require_within_limit(matched.model)
    if matched.new_head:
        raise wrong_outputs(matched.dataset.classes)
    if "reported" in matched.dataset.unlabelled and not strict:
        raise SlimcutError(f"{matched.dataset.no_labels} A model is scored on images that have labels.")
    sample, reported = _read(matched.dataset, card_of(matched.model))
    card, stated, reported = reported.card, matched.stated, served(reported, matched.task, device)
    with_card(matched.model, card)
    check_task(matched, reported)
    if "reported" in matched.dataset.unlabelled:
        return matched, sample, model_labelled(reported, matched.model, matched.task)
    untouched = (stated.classes or stated.task) and replace(
        stated, task=card.task
    ).preprocessing() == card.preprocessing()
    if card.trained and not untouched:
        tried = reported if matched.dataset.unlabelled else served(Batches(sample, card), matched.task, device)
        choose_weights(matched, options, data, tried if matched.dataset.train else None)
        found = find_misfeeding(matched, options, tried, reported)
        if found and (strict or not found.typed):
            raise SlimcutError(found.message)
        if found:
            log.warning(found.message)
    return matched, sample, reported


def figures_of(model: nn.Module | Runnable, task: Task, images: Batches, split: str, target: Target) -> dict[str, Any]:
    """The fields of Evaluated that take data. `target` says how to time it."""
    images = images.at_one_size() if isinstance(model, Runnable) else images
    found, example = evaluate(task, model, images), example_for(images.card, target.latency_batch)
    if isinstance(model, Runnable):
        runtime, [timing] = model.runtime, timings([model.timed(example)])
    else:
        runtime, [timing] = "PyTorch", torch_timings([(model, example)], target.threads)
    return {
        **metric_keys(task.metric),
        "score": found.score,
        "by_class": dict(zip(images.card.classes or (), found.by_class, strict=False)),
        "breakdown": found.breakdown,
        "latency_ms": timing.median,
        "latency_quartiles_ms": timing.quartiles,
        "latency": Latency(runtime, target.latency_batch, target.threads),
        "runtime": runtime,
        "split": split,
        "images": len(images),
    }


def evaluate_file(options: ModelOptions, data: DataOptions, target: Target, device: torch.device) -> Evaluated:
    path = Path(options.name).expanduser()
    if not (engine := runtime_of(path.name)):
        matched, _, images = open_checked(options, data, device, strict=False)
        model = matched.model
        figures = figures_of(model, matched.task, images, matched.dataset.reported[0], target)
        size = path.stat().st_size if options.is_saved_file else len(to_bytes(model))
        return Evaluated(
            bytes=size, params=count_params(model), macs=macs_on(model, example_for(images.card)), **figures
        )
    runtime, card = open_exported(options, engine, target.threads)
    task: Task
    if card.detector:
        card, dataset = boxes_for(card, data)
        task = Detect(card)
    else:
        task, dataset = dataset_for(card, replace(options, classes=None), data, named_task(data.task))
    outputs = task.width(runtime(example_for(card))[0].shape)
    if dataset.mask_values and outputs:
        dataset = dataset.with_outputs(outputs, card.mask_values, card.classes)
        card = replace(
            card, mask_values=dataset.mask_values, ignore=card.ignore if data.ignore is None else data.ignore
        )
    if outputs not in (0, len(dataset.classes)):
        raise wrong_outputs(dataset.classes)
    images = served(_read(dataset, replace(card, classes=dataset.classes))[1], task, torch.device("cpu"))
    size = sum(each.stat().st_size for each in paths_of(path, engine).values())
    return Evaluated(bytes=size, **figures_of(runtime, task, images, dataset.reported[0], target))
