"""Choose which images train, decide and report, read them, and make the model ready for its first stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import nn

from slimcut.card import Card, card_of, example_for, with_card
from slimcut.data.batches import Batch, Batches, Mixed, read_splits
from slimcut.data.copies import apart_from, reportable, without_copies
from slimcut.data.images import Images
from slimcut.errors import SlimcutError
from slimcut.graph.activation import final_activation
from slimcut.graph.record import record_eval
from slimcut.loading import load_saved
from slimcut.models.factory import from_factory
from slimcut.progress import log, progress_bar
from slimcut.pruning.calibration import default_samples, take
from slimcut.tasks import Detect, Task
from slimcut.tasks.evaluation import Evaluation, evaluate
from slimcut.training.head import fit_head
from slimcut.workflow.config import Config
from slimcut.workflow.inputs.matching import Matched
from slimcut.workflow.inputs.unlabelled import model_labelled
from slimcut.workflow.rundir.folder import unpruned_beside

_HEAD_IMAGES = 30  # for each class, if the calibration images would be fewer
_SHARED = ("classes", "image_size", "mean", "std", "crop", "interpolation", "resize", "task", "mask_values")


@dataclass(frozen=True)
class Splits:
    training: Images
    validation: Images
    reported: Images
    validation_from_train: bool
    validation_seen: bool  # weights that arrive trained may know by heart the images that are held out of train/


@dataclass(frozen=True)
class Inputs:
    """What the stages work on. None of them changes it."""

    model: nn.Module  # as given, with any new head fitted
    task: Task
    training: Batches
    validation: Batches
    reported: Batches  # nothing is trained or decided on these
    split: str  # what they are called
    seed: int
    new_head: bool
    validation_seen: bool
    uncut: nn.Module | None  # a new instance of the user's own class, which its saved files need to load
    labelled: bool  # whether the training images are
    teacher: nn.Module | None = None  # if it is not the model before its cut
    _validated: WeakKeyDictionary[nn.Module, Evaluation] = field(default_factory=WeakKeyDictionary)
    _sizes: dict[tuple[int, int], "Inputs"] = field(default_factory=dict)  # the last one that was asked for

    @property
    def card(self) -> Card:
        return self.training.card

    @property
    def example(self) -> torch.Tensor:
        return example_for(self.card)

    @property
    def calibration(self) -> Mixed:
        return Mixed(self.training, self.seed)

    def at(self, model: nn.Module) -> "Inputs":
        """With the images at the size of this model, which a cut may have made smaller."""
        if (card := card_of(model)).shape == self.card.shape:
            return self
        if card.shape not in self._sizes:
            splits = {key: getattr(self, key).with_card(card) for key in ("training", "validation", "reported")}
            self._sizes.clear()
            self._sizes[card.shape] = replace(self, **splits, _sizes={self.card.shape: self})
        return self._sizes[card.shape]

    def validate(self, model: nn.Module) -> Evaluation:
        """Once for each model, since no stage changes one that it is given."""
        if model not in self._validated:
            self._validated[model] = evaluate(self.task, model, self.at(model).validation)
        return self._validated[model]


def choose_splits(matched: Matched, points: float | None) -> Splits:
    """`points` is the drop that the validation images must be able to show."""
    dataset = matched.dataset
    seen = card_of(matched.model).trained and not matched.new_head and not (dataset.val and dataset.test)
    seen = seen and "reported" not in dataset.unlabelled
    if points and seen:
        log.info(f"The model may know train/, so half of the {dataset.reported[0]} images decide and half report.")
        dataset, seen = dataset.with_unseen_validation(), False
    training, validation = dataset.for_training()
    if points and len(validation) < (fewest := matched.task.fewest_images(points)):
        raise SlimcutError(
            f"{len(validation):,} images to decide on are too few to show a drop of at most {points:g} points: "
            f"that takes {fewest:,} at the least. Add images to val/ beside test/, or allow more."
        )
    return Splits(training, validation, dataset.reported[1], not (dataset.val and dataset.test), seen)


def served(batches: Batches, task: Task, device: torch.device) -> Batches:
    return batches.served(device, None if type(task).prepare is Task.prepare else task.prepare)


def read_inputs(
    config: Config, matched: Matched, splits: Splits, device: torch.device, leads: bool
) -> tuple[Inputs, str | None]:
    """With what to say of copies among the reported images, which only the leading process reads."""
    model, task, split, note = matched.model, matched.task, matched.dataset.reported[0], None
    parts = [splits.training, splits.validation, splits.reported]
    training, validation, *others = read_splits(parts[: 2 + (leads or task.name == Detect.name)], card_of(model))
    with_card(model, card := training.card)
    if card.detector:  # its score must be the one that Ultralytics gives, on all of val
        (training, validation), note = apart_from([training, validation], others[0], split)
    known = [training.images, *[validation.images] * splits.validation_from_train]
    reported = validation = without_copies(validation, known[:1]) or validation
    if others:
        reported, note = (others[0], note) if card.detector else reportable(others[0], known, split)
    training, validation, reported = (served(each, task, device) for each in (training, validation, reported))
    unlabelled = matched.dataset.unlabelled
    if "reported" in unlabelled or (unlabelled and not splits.validation.classed):
        validation = model_labelled(validation, model, task)
    if "reported" in unlabelled and others:
        reported = model_labelled(reported, model, task)
    task = task.fitted(validation if unlabelled else training)
    factory = config.model.factory or (None if config.model.is_saved_file else config.model.name)
    uncut = from_factory(factory, len(card.classes or ())) if factory and not card.architecture else None
    images = training, validation, reported, split
    seen = splits.validation_seen and not unlabelled
    return Inputs(model, task, *images, config.seed, matched.new_head, seen, uncut, not unlabelled), note


def fit_new_head(inputs: Inputs, most: int | None, is_late: Callable[[], bool]) -> int:
    """In place, on `most` images, by default as many as calibrate a cut, or fewer if it gets late. Says how many."""
    fewest = _HEAD_IMAGES * (1 if inputs.task.dense else len(inputs.card.classes or ()))
    most, count = min(most or max(default_samples(inputs.example), fewest), len(inputs.training)), 0

    def batches() -> Iterator[Batch]:
        nonlocal count
        with progress_bar("fitting a new head") as advance:
            for batch in take(inputs.calibration, most):
                yield batch
                advance((count := count + len(batch[1])) / most)
                if count >= fewest and is_late():
                    break

    fit_head(inputs.model, inputs.example, inputs.task, batches(), inputs.training.device)
    log.info(f"A new head is fitted on {count:,} training images.")
    return count


def open_teacher(config: Config, inputs: Inputs) -> nn.Module | None:
    """The file that the user names, or else the one that the cut left beside MODEL."""
    path = config.teacher
    if path is None:
        path = unpruned_beside(Path(config.model.name).expanduser()) if config.model.is_saved_file else None
        if path is None or not path.is_file():
            log.info("There is no unpruned model beside MODEL to distil from, so labels alone are used. See --teacher.")
            return None
    teacher = load_saved(path, inputs.uncut)
    theirs, ours = card_of(teacher).preprocessing(), inputs.card.preprocessing()
    if ours["full_size"] and theirs["image_size"] == ours["full_size"]:  # it teaches from the larger images
        ours |= {key: theirs[key] for key in ("image_size", "interpolation", "full_size")}
    for key in (key for key in _SHARED if theirs[key] not in (None, ours[key])):
        raise SlimcutError(
            f"The teacher {path} and the model differ in their {key}. Name another, or pass --distill 0."
        )
    if (
        len({inputs.task.width(record_eval(each, inputs.example).outputs[0].shape) for each in (teacher, inputs.model)})
        > 1
    ):
        raise SlimcutError(f"The teacher {path} does not have one output for each class of the data.")
    log.info(f"The teacher is {path}.")
    ours["activation"] = final_activation(teacher, inputs.example)
    return with_card(teacher, replace(card_of(teacher), **ours))
