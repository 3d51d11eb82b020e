"""Pair a model with its task and its data: one output for each class, in the model's own order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from slimcut.card import USUAL_SIZE, Card, card_of, example_for, with_card
from slimcut.data.dataset import Dataset, composed
from slimcut.data.sources import Labels, open_data
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.runtimes.converted import open_file
from slimcut.deploy.runtimes.table import Runtime
from slimcut.errors import SlimcutError
from slimcut.graph.activation import ends_in_softmax
from slimcut.graph.record import record_eval
from slimcut.graph.state import batch_norms
from slimcut.loading import ModelOptions, complete, has_statistics, open_for_classes, open_model, settle_preprocessing
from slimcut.models.factory import call_factory
from slimcut.models.heads import add_head, find_heads, is_headless, keep_rows, resize_heads
from slimcut.models.hugging_face import PREFIX
from slimcut.models.imagenet import imagenet_rows
from slimcut.progress import log
from slimcut.tasks import TASKS, Classify, Detect, Segment, Task
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.detectors import boxes_for, choose_classes


@dataclass(frozen=True)
class Matched:
    model: nn.Module
    task: Task
    dataset: Dataset
    new_head: bool  # on a trained body, and not yet fitted
    new_decoder: bool  # on a trained encoder; such a model counts as untrained
    stated: Card  # what the model said before any flag or guess
    weight_keys: tuple[str, ...]
    by_wordnet: bool  # whether the folders' ids chose its outputs


def named_task(name: str | None) -> Task | None:
    if name and name.lower() == Detect.name:
        raise SlimcutError("--task detect is for an Ultralytics model, given as its .pt file.")
    if name is None or (name.lower() in TASKS and name.lower() != Task.name):
        return TASKS[name.lower()]() if name else None
    if ":" not in name:
        raise SlimcutError(f"--task is {', '.join([*TASKS][:-1])} or file.py:factory; not {name!r}.")
    if not isinstance(task := call_factory("task", name), Task):
        raise SlimcutError(f"{name} returned {type(task).__name__}, not a slimcut.Task.")
    return task


def _stated_task(card: Card) -> str | None:
    return card.task or (Classify.name if card.classes else None)


def dataset_for(
    card: Card, options: ModelOptions, data: DataOptions, named: Task | None, optional: bool = False
) -> tuple[Task, Dataset]:
    """Labelled in the order of the outputs of a model with this card, unless labels are `optional` and absent."""
    hint = _stated_task(card)
    if hint == Task.name and not named:
        raise SlimcutError(f"{options.name} was made for a task of your own. Give it, as --task file.py:factory.")
    card = card if not named or named.name == hint else Card()
    of_file = named.label if named and named.name == Task.name else None
    ignore = card.ignore if data.ignore is None else data.ignore
    labels = Labels(named.name if named else None, hint, ignore, data.columns, of_file, optional)
    chosen = _picked(card.classes, options.classes) or imagenet_rows(options.classes or ("",), 1000)
    dataset = open_data(data.path, options.classes or card.classes, bool(chosen), labels)
    if data.ignore and dataset.task != Segment.name:
        raise SlimcutError(f"--ignore names values in masks, and {data.path} has none.")
    return named or TASKS[dataset.task](), dataset


def open_with_data(options: ModelOptions, data: DataOptions) -> Matched:
    saved = open_for_classes(options, None) if options.is_saved_file else None
    if saved and card_of(saved.model).detector:
        return _detector(saved.model, options, data)
    named = named_task(data.task)
    found = None if saved or options.classes else dataset_for(Card(), options, data, named, True)
    opened = saved or open_for_classes(options, len(found[1].classes if found else options.classes or ()))
    model, stated, blank = opened.model, card_of(opened.model), opened.blank_head
    theirs = found[1].classes if found and found[0].name != Segment.name else ()
    if options.name.startswith(PREFIX) and stated.classes and theirs and not _picked(stated.classes, theirs):
        blank, stated = not imagenet_rows(theirs, len(stated.classes)), replace(stated, classes=None)
    task, dataset = found if found and not stated.classes else dataset_for(stated, options, data, named, True)
    if dataset.unlabelled and (blank or not stated.trained or is_headless(model)):
        raise SlimcutError(f"{dataset.no_labels} Only a trained model with its own head can do without labels.")
    if "reported" in dataset.unlabelled:
        return _without_labels(model, options, dataset, named, opened.weight_keys)
    if _stated_task(stated) not in (None, task.name):
        stated, blank = replace(stated, classes=None, mask_values=None, ignore=()), True
    if dataset.task == Segment.name and not options.is_saved_file:  # a library's segmenter runs at any size
        stated = replace(stated, image_size=None)
    norms = batch_norms(model)
    new_decoder = task.dense and bool(has_statistics(model)) and has_statistics(norms[-1]) is False
    with_card(model, replace(stated, trained=stated.trained and not new_decoder))
    settle_preprocessing(model, options, task, dataset.typical_sides() or [(USUAL_SIZE, USUAL_SIZE)])
    if dataset.task == Segment.name:
        free = blank or bool(stated.architecture and not stated.classes and (options.pretrained or not stated.trained))
        dataset, resized = match_masks(model, task, dataset, options.classes, free)
        with_card(model, replace(card_of(model), ignore=stated.ignore if data.ignore is None else data.ignore))
    else:
        resized = bool(dataset.classes) and task.name != Task.name and match_head(model, task, dataset.classes)
    with_card(model, replace(card_of(model), task=task.name))
    if dataset.unlabelled and resized:
        raise SlimcutError(f"{dataset.no_labels} These classes take a new head, which cannot be fitted without labels.")
    new_head = (resized or blank) and task.name != Task.name
    by_wordnet = options.pretrained and not new_head and imagenet_rows(dataset.classes or ("",), 1000) is not None
    return Matched(model, task, dataset, new_head, new_decoder, stated, opened.weight_keys, by_wordnet)


def _detector(model: nn.Module, options: ModelOptions, data: DataOptions) -> Matched:
    whole = card_of(model).classes or ()
    _settled_task(model, options, None)
    card, dataset = boxes_for(card_of(model), data, whole)
    return Matched(with_card(model, card), Detect(card), dataset, False, False, card, (), False)


def _without_labels(
    model: nn.Module, options: ModelOptions, dataset: Dataset, named: Task | None, weight_keys: tuple[str, ...]
) -> Matched:
    """The model says what its task is, and its own outputs will be the labels."""
    stated = card_of(model)
    if not stated.image_size and not options.image_size:
        settle_preprocessing(model, options, named or Classify(), dataset.typical_sides())
    task = _settled_task(model, options, named)
    if task.name == Task.name or not (width := task.width(_output_shape(model))):
        raise SlimcutError(f"{dataset.no_labels} For outputs of this kind, give --task file.py:factory.")
    card = replace(card_of(model), task=task.name)
    if task.name == Segment.name:
        card = replace(card, mask_values=card.mask_values or tuple(range(width)))
    task.metric = task.metric.as_agreement()
    return Matched(with_card(model, card), task, dataset, False, False, stated, weight_keys, False)


def task_without_data(card: Card, shape: Sequence[int], named: Task | None) -> Task:
    """A model that does not say is taken for a segmenter if it gives maps."""
    return named or TASKS[card.task or (Segment.name if Segment().width(shape) else Classify.name)].for_model(card)


def open_exported(options: ModelOptions, engine: Runtime, threads: int | None = None) -> tuple[Runnable, Card]:
    """With its complete preprocessing."""
    runtime = open_file(Path(options.name).expanduser(), engine, threads or torch.get_num_threads())
    card = complete(runtime.card, options, len(runtime.card.mean or options.mean or "rgb"))
    if (rows := _picked(card.classes, options.classes)) and len(rows) < len(card.classes or ()):
        raise SlimcutError("An exported file's classes cannot be dropped. Give --classes with the .safetensors file.")
    softmax = ends_in_softmax(runtime(example_for(card))[0])  # a file from elsewhere does not say
    classes = card.classes if rows else options.classes or card.classes
    return runtime, replace(card, classes=classes, activation=card.activation or ("softmax" if softmax else None))


def open_without_data(options: ModelOptions, named: Task | None = None) -> tuple[nn.Module, Task]:
    """With nothing to say what its task, its classes and its image size are."""
    model = open_model(options)
    return model, _settled_task(model, options, named)


def _settled_task(model: nn.Module, options: ModelOptions, named: Task | None) -> Task:
    if card_of(model).detector:
        choose_classes(model, options.classes)
        return Detect(card_of(with_card(model, complete(card_of(model), options, len(card_of(model).mean or ())))))
    stated = card_of(model)
    settle_preprocessing(model, options, named or Classify())
    task = task_without_data(stated, _output_shape(model), named)
    if task.dense and not named:
        settle_preprocessing(with_card(model, stated), options, task)
    if options.classes and task.dense and task.width(_output_shape(model)) == len(options.classes):
        with_card(model, replace(card_of(model), classes=options.classes))
    elif options.classes and (task.dense or match_head(model, task, options.classes)):
        raise wrong_outputs(options.classes)
    return task


def wrong_outputs(classes: Sequence[str]) -> SlimcutError:
    return SlimcutError(f"The model does not have one trained output for each of the {len(classes)} classes.")


def _picked(own: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """Where the wanted classes are among the model's own, if it has them all."""
    row_of = {composed(name): row for row, name in enumerate(own or ())}
    rows = [row_of[name] for name in map(composed, wanted or ()) if name in row_of]
    return rows if wanted and len(rows) == len(wanted) else None


def _output_shape(model: nn.Module) -> Sequence[int]:
    outputs = record_eval(model, example_for(card_of(model))).outputs
    return outputs[0].shape if outputs else ()


def _width(model: nn.Module, task: Task) -> int:
    if width := task.width(shape := _output_shape(model)):
        return width
    raise SlimcutError(
        f"The labels are for the task {task.name}, but for 2 images this model gives the shape {tuple(shape)}. "
        f"A segmenter such as unet needs images/ and masks/. For other outputs, give --task file.py:factory."
    )


def _heads(model: nn.Module, width: int) -> list[str]:
    names = find_heads(model, example_for(card_of(model)))
    return [name for name in names if len(getattr(model.get_submodule(name), "weight", ())) == width]


def match_masks(
    model: nn.Module, task: Task, dataset: Dataset, names: tuple[str, ...] | None, free: bool
) -> tuple[Dataset, bool]:
    """The data by the model's outputs, and whether that took a new head. Only a `free` head is resized."""
    card, outputs, wanted = card_of(model), _width(model, task), len(names or dataset.classes)
    if not card.mask_values and len(dataset.mask_with) < 2:
        raise SlimcutError(f"The masks hold {len(dataset.mask_with)} value that is a class. A segmenter needs several.")
    if resized := free and outputs != wanted:
        resize_heads(model, dict.fromkeys(_heads(model, _output_shape(model)[1]), wanted))
    if names and len(names) != _width(model, task):
        raise wrong_outputs(names)
    dataset = dataset.with_outputs(_width(model, task), card.mask_values, names or card.classes)
    with_card(model, replace(card_of(model), classes=dataset.classes, mask_values=dataset.mask_values))
    return dataset, resized


def match_head(model: nn.Module, task: Task, classes: tuple[str, ...]) -> bool:
    """Give the model one output for each class. Returns whether that took a new head, which is not yet fitted."""
    card, blank = card_of(model), is_headless(model)
    if blank:
        add_head(model, len(classes))
    outputs = _width(model, task)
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
        width = math.prod(_output_shape(model)[1:])
        heads = _heads(model, width)
        if rows and width == 1:
            raise SlimcutError(f"The model's one output stands for {classes[0]!r}, so --classes cannot reorder it.")
        if rows:
            keep_rows(model, heads, rows)
        else:
            resize_heads(model, dict.fromkeys(heads, len(classes)))
        if _width(model, task) != len(classes):
            raise SlimcutError(f"The model has {width} outputs, and cannot be given {len(classes)} for this data.")
    with_card(model, replace(card_of(model), classes=classes))
    return blank or (not rows and outputs != len(classes))
