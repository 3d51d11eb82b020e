"""Pair a model with its classes and its data: one output for each class, in the model's own order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from slimcut.card import Card, card_of, with_card
from slimcut.data.dataset import Dataset, composed
from slimcut.data.sources import open_data
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.errors import SlimcutError
from slimcut.graph.activation import are_probabilities
from slimcut.graph.record import record_eval
from slimcut.loading import (
    ModelOptions,
    complete,
    example_for,
    open_for_classes,
    open_model,
    settle_preprocessing,
)
from slimcut.models.heads import add_head, find_heads, is_headless, keep_rows, resize_heads
from slimcut.models.imagenet import imagenet_rows
from slimcut.progress import log


@dataclass(frozen=True)
class Matched:
    model: nn.Module
    dataset: Dataset
    new_head: bool  # and not yet fitted
    stated: Card  # what the model said before any flag or guess
    weight_keys: tuple[str, ...]
    by_wordnet: bool  # whether the folders' ids chose its outputs


def open_with_data(options: ModelOptions, data: str) -> Matched:
    if options.is_saved_file:
        opened, dataset = open_for_classes(options, None), None
    else:
        dataset = None if options.classes else open_data(data)
        opened = open_for_classes(options, len(dataset.classes if dataset else options.classes or ()))
    model, stated = opened.model, card_of(opened.model)
    if dataset is None or stated.classes:
        chosen = _picked(stated.classes, options.classes) or imagenet_rows(options.classes or ("",), 1000)
        dataset = open_data(data, options.classes or stated.classes, select=bool(chosen))
    settle_preprocessing(model, options, dataset.typical_size() or example_for(stated).shape[-1])
    new_head = match_head(model, dataset.classes) or opened.blank_head
    by_wordnet = options.pretrained and not new_head and imagenet_rows(dataset.classes, 1000) is not None
    return Matched(model, dataset, new_head, stated, opened.weight_keys, by_wordnet)


def open_runnable(options: ModelOptions, threads: int | None = None) -> tuple[nn.Module | OnnxModel, Card]:
    """An ONNX file or any MODEL, with its complete preprocessing."""
    path = Path(options.name).expanduser()
    if path.suffix.lower() != ".onnx":
        model = open_classifier(options)
        return model, card_of(model)
    if not path.is_file():
        raise SlimcutError(f"The model file {path} does not exist.")
    runtime = OnnxModel(path, threads)
    card = complete(runtime.card, options, len(runtime.card.mean or options.mean or "rgb"))
    if (rows := _picked(card.classes, options.classes)) and len(rows) < len(card.classes or ()):
        raise SlimcutError("An ONNX file's classes cannot be dropped. Give --classes with the .safetensors file.")
    softmax = are_probabilities(runtime(example_for(card))[0].squeeze())  # a file from elsewhere does not say
    classes = card.classes if rows else options.classes or card.classes
    return runtime, replace(card, classes=classes, activation=card.activation or ("softmax" if softmax else None))


def open_classifier(options: ModelOptions) -> nn.Module:
    """With no data to say what its classes and its image size are."""
    model = open_model(options)
    settle_preprocessing(model, options, None)
    if options.classes and match_head(model, options.classes):
        raise wrong_outputs(options.classes)
    return model


def wrong_outputs(classes: Sequence[str]) -> SlimcutError:
    return SlimcutError(f"The model does not have one trained output for each of the {len(classes)} classes.")


def _picked(own: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """Where the wanted classes are among the model's own, if it has them all."""
    row_of = {composed(name): row for row, name in enumerate(own or ())}
    rows = [row_of[name] for name in map(composed, wanted or ()) if name in row_of]
    return rows if wanted and len(rows) == len(wanted) else None


def class_count(shape: Sequence[int]) -> int | None:
    """How many classes an output of this shape, for a batch of two, stands for. One score tells two apart."""
    return max(2, math.prod(shape[1:])) if tuple(shape[:1]) == (2,) and math.prod(shape[2:]) == 1 else None


def match_head(model: nn.Module, classes: tuple[str, ...]) -> bool:
    """Give the model one output for each class. Returns whether that took a new head, which is not yet fitted."""
    example, card, blank = example_for(card_of(model)), card_of(model), is_headless(model)
    if blank:
        add_head(model, len(classes))
    shapes = [value.shape for value in record_eval(model, example).outputs]
    outputs = class_count(shapes[0]) if shapes else None
    if outputs is None:
        raise SlimcutError(
            f"The command line trains classifiers, but this model's outputs have the shapes {shapes}. "
            f"Use slimcut.prune from Python for other models."
        )
    rows = _picked(card.classes, classes)
    if card.trained and not card.classes and not blank and (rows := imagenet_rows(classes, outputs)):
        log.info(f"The class folders are WordNet ids, so the model keeps its own classifier for those {len(rows)}.")
    if card.classes and not rows and len(classes) != len(card.classes):
        raise SlimcutError(
            f"--classes must name some of the model's own ({', '.join(card.classes[:5])}, ...), or give new names "
            f"to all {len(card.classes)}."
        )
    rows = None if rows == list(range(outputs)) else rows
    if rows or outputs != len(classes):
        width = math.prod(shapes[0][1:])
        heads = [
            name
            for name in find_heads(model, example)
            if len(getattr(model.get_submodule(name), "weight", ())) == width
        ]
        if rows and width == 1:
            raise SlimcutError(f"The model's one output stands for {classes[0]!r}, so --classes cannot reorder it.")
        if rows:
            keep_rows(model, heads, rows)
        else:
            resize_heads(model, dict.fromkeys(heads, len(classes)))
        if class_count(record_eval(model, example).outputs[0].shape) != len(classes):
            raise SlimcutError(f"The model has {width} outputs, and cannot be given {len(classes)} for this data.")
    with_card(model, replace(card_of(model), classes=classes))
    return blank or (not rows and outputs != len(classes))
