"""One command's model, images, recipe and folder, and the record of its stages."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimcut.card import card_of, with_card
from slimcut.data.batches import Batches, read_splits
from slimcut.data.copies import reportable, without_copies
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.files import write_atomically
from slimcut.deploy.store import load, to_bytes
from slimcut.errors import SlimcutError
from slimcut.graph.layers import layer_call
from slimcut.graph.layout import best_device
from slimcut.graph.record import record_eval
from slimcut.graph.trace import owner
from slimcut.loading import ModelOptions, example_for
from slimcut.models.factory import from_factory
from slimcut.progress import log
from slimcut.pruning.calibration import default_samples
from slimcut.pruning.costs import count_params
from slimcut.report.verdict import verdict
from slimcut.training.team import Team
from slimcut.units import format_count
from slimcut.workflow.folder import RunFolder
from slimcut.workflow.journal import Journal
from slimcut.workflow.matching import open_with_data
from slimcut.workflow.noise import fewest_images
from slimcut.workflow.recipe import Settings, load_recipe
from slimcut.workflow.scoring import hits, score

_MODEL_FILES = {"run": (".safetensors", ".onnx"), "demo": (".safetensors", ".onnx"), "sweep": ()}


@dataclass(frozen=True)
class Order:
    """What the user asked for."""

    command: str
    model: ModelOptions
    data: str
    out: Path
    recipe: str | None
    flags: Settings
    seed: int = 0
    overwrite: bool = False
    teacher: Path | None = None
    arguments: tuple[str, ...] = ()  # of a command line that repeats it
    started: float | None = None  # time.monotonic() when the command began, so that start-up counts too


@dataclass(frozen=True)
class Stage:
    name: str
    model: nn.Module
    val_accuracy: float
    details: Mapping[str, Any]  # for the result
    notes: Mapping[str, Any] = field(default_factory=dict)  # for the caller


class Job:
    def __init__(self, order: Order, team: Team) -> None:
        """Checks everything that can be checked without running a stage, cheapest first, and writes nothing."""
        self.order, self.team = order, team
        self.loading = time.monotonic() - (order.started or time.monotonic())  # seconds
        load_recipe(order.recipe, order.flags)
        inputs = (order.model.name, order.model.weights, order.teacher)
        self.folder = RunFolder(order.out, _MODEL_FILES.get(order.command, (".safetensors",)), inputs)
        self.journal = Journal(self.folder.journal, order.started or time.monotonic())
        torch.manual_seed(order.seed)
        self.matched = open_with_data(order.model, order.data)
        self.model, dataset, self.new_head = self.matched.model, self.matched.dataset, self.matched.new_head
        self.split, self.made_split = dataset.reported[0], dataset.made_split
        self.card = card = card_of(self.model)
        self.example = example_for(card)
        # A saved file of the user's own class can only be reloaded onto a new instance of it.
        factory = order.model.factory or (None if order.model.is_saved_file else order.model.name)
        self.uncut = from_factory(factory, len(dataset.classes)) if factory and not card.architecture else None
        self.recipe = load_recipe(order.recipe, order.flags, trained=card.trained)
        self.recipe = replace(self.recipe, prune=replace(self.recipe.prune, protect=self._protected()))
        self.exporter = Exporter(self.model, self.example, self.recipe.deploy)
        points = self.recipe.prune.points if order.command in ("run", "prune") else None
        # Weights that arrive trained may know by heart the images that are held out of train/.
        self.validation_seen = card.trained and not self.new_head and not (dataset.val and dataset.test)
        if points and self.validation_seen:
            log.info(f"The model may know train/, so half of the {self.split} images decide and half report.")
            dataset, self.validation_seen = dataset.with_unseen_validation(), False
        self._validation_from_train = not (dataset.val and dataset.test)
        (training, validation), reported = dataset.for_training(), dataset.reported[1]
        if points and len(validation) < fewest_images(points):
            raise SlimcutError(
                f"{len(validation):,} images to decide on are too few to show a drop of at most {points:g} points: "
                f"that takes {fewest_images(points):,} at the least. Add images to val/ beside test/, or allow more."
            )
        self.calibration = min(self.recipe.prune.calibration or default_samples(self.example), len(training))
        self.cut_seconds: float | None = None  # an estimate, once there is one
        self.device = best_device()
        self.settings: dict[str, Any] = {}  # by which a later command is known to be the same
        self.figures: dict[str, Any] = {}
        self.stages: list[dict[str, Any]] = []
        self.warnings: list[str] = []
        log.info(
            f"{order.model.name}: {format_count(count_params(self.model))} parameters, {len(dataset.classes)} classes, "
            f"{card.image_size} px, on {self.device}. Images: {len(training):,} to train on, {len(validation):,} to "
            f"decide on, {len(reported):,} {self.split} images to report on."
        )
        if self.made_split and card.trained and not self.new_head:
            self.warn("The images came with no split. If the model was trained on them, its accuracy is overstated.")
        self.splits = training, validation, reported
        smallest = min(len(training), self.recipe.train.batch_size, self.recipe.finetune.batch_size)
        if smallest < 2 * team.size:
            raise SlimcutError(
                f"A batch of {smallest} images is too small to share among {team.size} processes: BatchNorm needs 2 in "
                f"each. Raise --batch-size, or start fewer."
            )

    def read_images(self) -> None:
        """Only the leader reads the reported images."""
        self.training, self.validation, *reported = read_splits(self.splits[: 2 + self.team.leads], self.card)
        self.card = self.training.card
        with_card(self.model, self.card)
        seen = [self.training.images, *[self.validation.images] * self._validation_from_train]
        self.validation = without_copies(self.validation, seen[:1]) or self.validation
        if reported:
            self.reported, note = reportable(reported[0], seen, self.split)
            if note:
                self.warn(note)

    def _protected(self) -> tuple[str, ...]:
        calls = filter(None, map(layer_call, record_eval(self.model, self.example).ops))
        first = list(dict.fromkeys(owner(call.weight) for call in calls))[: self.recipe.prune.protect_first]
        return (*self.recipe.prune.protect, *first)

    @property
    def elapsed(self) -> float:
        return self.journal.elapsed

    def by_class(self) -> list[int]:
        """How many of the reported images each class has."""
        return self.reported.images.labels.bincount(minlength=len(self.card.classes or ())).tolist()

    def hits(self, model: nn.Module, images: Batches) -> torch.Tensor:
        return hits(model, images.in_order(), self.device)

    def warn(self, message: str) -> None:
        if message in self.warnings:
            return
        self.warnings.append(message)
        log.warning(message)

    def once(self, name: str, work: Callable[[], Stage]) -> Stage:
        """The stage of this name, from the journal if an earlier attempt finished it."""
        if known := self.journal.recall(name):
            return Stage(**{**known, "model": load(self.journal.folder / known["model"], self.uncut)})
        stage, file = work(), self.journal.new_file()
        write_atomically(file, to_bytes(stage.model))
        self.journal.remember(name, lambda: {**vars(stage), "model": file.name})
        return stage

    def record(self, stage: Stage, file: str | None = None, **details: Any) -> None:
        """Add a stage to the result, and save its model under stages/ if given a name for it."""
        self.stages.append(
            {
                "name": stage.name,
                "file": file and self.folder.write(f"stages/{file}.safetensors", to_bytes(stage.model)),
                "params": count_params(stage.model),
                "accuracy": self.journal.remember(
                    f"accuracy after {stage.name}", lambda: score(stage.model, self.reported, self.device)
                ),
                "val_accuracy": stage.val_accuracy,
                **stage.details,
                **details,
            }
        )

    def conclude(self, failure: str | None = None, **figures: Any) -> dict[str, Any]:
        """Write and return the result."""
        result = {
            "met": failure is None,
            "failure": failure,
            "files": [self.folder.as_typed(path) for path in self.folder.models.values()],
            **self.figures,
            **figures,
            "split": self.split,
            "images": len(self.reported),
            "seconds": self.elapsed,
            "warnings": self.warnings,
            "stages": self.stages,
        }
        result["verdict"] = verdict(result)
        self.folder.write_json("result.json", result)
        return result
