"""Score and time a model as it is: the `eval` command, and the figures that `export` gives."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from slimcut.card import Card, card_of, with_card
from slimcut.data.batches import Batches, read_splits
from slimcut.data.colours import with_colours_of
from slimcut.data.copies import reportable
from slimcut.data.dataset import Dataset
from slimcut.data.images import Images
from slimcut.data.sources import open_data
from slimcut.deploy.measure import accuracy, right_answers, timings, torch_timings
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.store import to_bytes
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.graph.layout import best_device
from slimcut.loading import ModelOptions, example_for
from slimcut.progress import log
from slimcut.pruning.costs import count_params, macs_on
from slimcut.workflow.matching import (
    Matched,
    class_count,
    open_runnable,
    open_with_data,
    wrong_outputs,
)
from slimcut.workflow.scoring import score
from slimcut.workflow.vetting import choose_weights, find_misfeeding

_SAMPLE = 1152  # images


def open_trained(options: ModelOptions, data: str) -> Matched:
    matched = open_with_data(options, data)
    if matched.new_head:
        raise wrong_outputs(matched.dataset.classes)
    return matched


def _read(dataset: Dataset, card: Card) -> tuple[Images, Batches]:
    """A sample of the training images if there are any, and the reported images without copies of those."""
    split, images = dataset.reported
    train = dataset.train.surveyed() if dataset.train else None
    if train:
        card = with_colours_of(card, train.own_traits())
        readable = torch.ones(len(train), dtype=torch.bool)
        readable[train.among(train.problems)] = False
        train = train.subset(readable.nonzero()[:, 0])
    [reported] = read_splits([images], card)
    reported, note = reportable(reported, [train] if train else [], split)
    if note:
        log.warning(note)
    pool = train or reported.images
    return pool.subset(pool.draw(_SAMPLE)), reported


def vetted(matched: Matched, options: ModelOptions, data: str, strict: bool) -> tuple[Images, Batches]:
    """Unless `strict`, a setting that the user typed is measured as it is, with a warning."""
    sample, reported = _read(matched.dataset, card_of(matched.model))
    with_card(matched.model, reported.card)
    untouched = matched.stated.classes and matched.stated.preprocessing() == reported.card.preprocessing()
    if card_of(matched.model).trained and not untouched:
        tried = Batches(sample, reported.card)
        choose_weights(matched, options, data, tried if matched.dataset.train else None, best_device())
        found = find_misfeeding(matched, options, tried, reported, best_device())
        if found and (strict or not found.typed):
            raise SlimcutError(found.message)
        if found:
            log.warning(found.message)
    return sample, reported


def in_runtime(runtime: OnnxModel, images: Batches, split: str, target: Target) -> dict[str, Any]:
    example = example_for(images.card, target.latency_batch)
    return {
        "accuracy": accuracy(right_answers(runtime, images.in_order(), images.card.activation)),
        **timings([partial(runtime, example)])[0].figures(),
        **_conditions("ONNX Runtime", images, split, target),
    }


def threads_for(target: Target) -> int:
    return target.latency_threads or torch.get_num_threads()


def _conditions(runtime: str, images: Batches, split: str, target: Target) -> dict[str, Any]:
    latency = {"runtime": runtime, "batch": target.latency_batch, "threads": threads_for(target)}
    return {"runtime": runtime, "latency": latency, "split": split, "images": len(images)}


def evaluate(options: ModelOptions, data: str, target: Target) -> dict[str, Any]:
    """`target` says how to time it."""
    path = Path(options.name).expanduser()
    if path.suffix.lower() == ".onnx":
        runtime, card = open_runnable(options, threads_for(target))
        assert isinstance(runtime, OnnxModel)
        dataset = open_data(data, card.classes)
        if class_count(runtime(example_for(card))[0].shape) != len(dataset.classes):
            raise wrong_outputs(dataset.classes)
        images = _read(dataset, card)[1]
        return {"bytes": path.stat().st_size, **in_runtime(runtime, images, dataset.reported[0], target)}
    matched = open_trained(options, data)
    model, images = matched.model, vetted(matched, options, data, strict=False)[1]
    example = example_for(card_of(model), target.latency_batch)
    return {
        "accuracy": score(model, images, best_device()),
        "params": count_params(model),
        "macs": macs_on(model, example),
        "bytes": path.stat().st_size if options.is_saved_file else len(to_bytes(model)),
        **torch_timings([model], example, threads_for(target))[0].figures(),
        **_conditions("PyTorch", images, matched.dataset.reported[0], target),
    }
