"""One command's model, images, recipe and folder, with the stages that work on them."""

import time
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimcut.card import card_of, with_card
from slimcut.data.batches import Batches
from slimcut.data.sources import open_data
from slimcut.deploy.measure import accuracy
from slimcut.errors import SlimcutError
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record_eval
from slimcut.graph.state import copy_with
from slimcut.graph.trace import owner
from slimcut.models.factory import from_factory
from slimcut.progress import log
from slimcut.pruning.costs import count_params
from slimcut.pruning.prune import PruneResult, prune
from slimcut.pruning.recalibrate import CALIBRATION_SAMPLES, recalibrate
from slimcut.pruning.request import Request
from slimcut.training.layout import best_device, use_fast_format
from slimcut.training.loop import train
from slimcut.training.schedule import Schedule
from slimcut.units import format_count
from slimcut.workflow.folder import RunFolder
from slimcut.workflow.inputs import ModelOptions, example_for, fit_head, open_model, settle_preprocessing
from slimcut.workflow.recipe import Settings, load_recipe
from slimcut.workflow.store import file_size, to_bytes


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
    started: float | None = None  # time.monotonic() when the command began, so that start-up counts too


def score(model: nn.Module, images: Batches, device: torch.device) -> float:
    """Accuracy in PyTorch, on a copy."""
    model = copy_with(model, {}).eval()
    use_fast_format(model, example_for(card_of(model)))
    model.to(device)
    return accuracy(lambda batch: model(batch.to(device)), images.in_order())


class Job:
    def __init__(self, order: Order) -> None:
        """Checks everything that can be checked without running a stage, cheapest first, and writes nothing."""
        self.order = order
        self.started = order.started or time.monotonic()
        load_recipe(order.recipe, order.flags)
        suffixes = (".safetensors", ".onnx") if order.command in ("run", "demo") else (".safetensors",)
        self.folder = RunFolder(order.out, suffixes, order.overwrite, (order.model.name, order.model.weights))
        torch.manual_seed(order.seed)
        dataset = open_data(order.data)
        self.model = open_model(order.model, len(dataset.classes))
        if (classes := card_of(self.model).classes) and classes != dataset.classes:
            dataset = open_data(order.data, classes)
        self.split, reported = dataset.reported
        training, validation = dataset.for_training()
        settle_preprocessing(self.model, order.model, dataset)
        self.new_head = fit_head(self.model, dataset.classes)
        self.card = card = card_of(self.model)
        self.example = example_for(card)
        # A saved file of the user's own class can only be reloaded onto a new instance of it.
        factory = order.model.factory or (None if order.model.is_saved_file else order.model.name)
        self.uncut = from_factory(factory, len(dataset.classes)) if factory and not card.architecture else None
        self.recipe = load_recipe(order.recipe, order.flags, trained=card.trained)
        self.recipe = replace(self.recipe, prune=replace(self.recipe.prune, protect=self._protected()))
        self.device = best_device()
        self.stages: list[dict[str, Any]] = []
        self.warnings: list[str] = []
        log.info(
            f"{order.model.name}: {format_count(count_params(self.model))} parameters, {len(dataset.classes)} classes, "
            f"{card.image_size} px, on {self.device}. Images: {len(training):,} to train on, {len(validation):,} to "
            f"decide on, {len(reported):,} in {self.split}/ to report on."
        )
        self.training, self.validation, self.reported = (
            Batches(each, card) for each in (training, validation, reported)
        )

    def _protected(self) -> tuple[str, ...]:
        calls = filter(None, map(layer_call, record_eval(self.model, self.example).ops))
        first = list(dict.fromkeys(owner(call.weight) for call in calls))[: self.recipe.prune.protect_first]
        return (*self.recipe.prune.protect, *first)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def begin(self) -> None:
        """Start writing, with the settings that the run really uses."""
        self.folder.begin(
            {
                "command": self.order.command,
                "model": asdict(self.order.model),
                "data": self.order.data,
                "seed": self.order.seed,
                "device": str(self.device),
                "threads": torch.get_num_threads(),
                "preprocessing": self.card.preprocessing(),
                "recipe": self.recipe.as_dict(),
                "versions": {name: version(name) for name in ("slimcut", "torch", "onnxruntime")},
            }
        )

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        log.warning(message)

    def fit(
        self,
        model: nn.Module,
        schedule: Schedule,
        seconds: float | None,
        name: str,
        file: str | None = None,
        sparsity: float = 0.5,
    ) -> dict[str, Any]:
        """Train in place, and save the model under stages/ if given a name for it."""
        history = train(
            model,
            self.training,
            lambda each: accuracy(lambda batch: each.eval()(batch.to(self.device)), self.validation.in_order()),
            schedule,
            self.device,
            seconds,
            name,
            sparsity,
        )
        self.warnings += [epoch.advice for epoch in history if epoch.advice]
        with_card(model, replace(card_of(model), trained=True))
        return self._finish(model, name, file, history[-1].val_accuracy, epochs=[asdict(epoch) for epoch in history])

    def plan(self, model: nn.Module, request: Request) -> PruneResult:
        """A checked cut, not yet recalibrated or saved."""
        return prune(model, self.example, request, file_size=lambda each: file_size(each, self.example))

    def cut(self, result: PruneResult, number: int | None = None) -> dict[str, Any]:
        """Recalibrate a planned cut, unless that makes it worse. With a round's number, save it and its plan."""
        name = f"cut {number}" if number else "cut"
        for warning in result.warnings:
            self.warn(warning)
        folded = score(result.model, self.validation, self.device)
        batch = min(64, len(self.training))
        samples = zip(range(CALIBRATION_SAMPLES // batch), self.training.shuffled(batch), strict=False)
        recalibrated = copy_with(result.model, {})
        recalibrate(recalibrated, (images for _, (images, _) in samples))
        refreshed = score(recalibrated, self.validation, self.device)
        if refreshed >= folded:
            result.model.load_state_dict(recalibrated.state_dict())
        old, new = (sum(widths) for widths in zip(*result.widths.values(), strict=True))
        log.info(
            f"{name}: {old - new} of {old} channels go, {format_count(result.after.params)} parameters remain. "
            f"Validation accuracy is {folded:.1%} right after the cut and {refreshed:.1%} with BatchNorm recalibrated."
        )
        return self._finish(
            result.model,
            name,
            f"round{number}-cut" if number else None,
            max(folded, refreshed),
            val_accuracy_right_after_cut=folded,
            recalibrated=refreshed >= folded,
            widths=result.widths,
            plan=number and self.folder.write_json(f"stages/round{number}-plan.json", result.plan.to_json()),
        )

    def _finish(
        self, model: nn.Module, name: str, file: str | None, val_accuracy: float, **details: Any
    ) -> dict[str, Any]:
        stage = {
            "name": name,
            "file": file and self.folder.write(f"stages/{file}.safetensors", to_bytes(model)),
            "params": count_params(model),
            "accuracy": score(model, self.reported, self.device),
            "val_accuracy": val_accuracy,
            **details,
        }
        self.stages.append(stage)
        return stage

    def require_head(self) -> None:
        if self.new_head and self.card.trained:
            raise SlimcutError(
                f"The model's head does not have the data's {len(self.card.classes or ())} classes, and a new head "
                f"needs training before the cut. Use `slimcut run` with some time, or `slimcut train` first."
            )

    def conclude(self, failure: str | None = None, **figures: Any) -> dict[str, Any]:
        """Write and return the result."""
        result = {
            "met": failure is None,
            "failure": failure,
            **figures,
            "split": self.split,
            "images": len(self.reported),
            "seconds": self.elapsed,
            "files": [str(path) for path in self.folder.models.values()],
            "warnings": self.warnings,
            "stages": self.stages,
        }
        self.folder.write_json("result.json", result)
        return result
