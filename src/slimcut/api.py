"""The public functions. They know nothing of commands, recipes or run folders."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from slimcut.card import card_of, updated, with_card
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import torch_timings
from slimcut.deploy.store import to_bytes
from slimcut.deploy.target import Target
from slimcut.deploy.ultralytics import checkpoint_of
from slimcut.errors import SlimcutError
from slimcut.graph.example import beside
from slimcut.graph.masks import unmasked
from slimcut.graph.state import copy_with
from slimcut.loading import ModelOptions, open_model
from slimcut.pruning.budget import Amount, Budget
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.costs import count_params, macs_on
from slimcut.pruning.cut import require_rebuildable
from slimcut.pruning.distance import Distance
from slimcut.pruning.mixer import Mixer
from slimcut.pruning.pruner import Pruner, PruneResult
from slimcut.pruning.request import Request
from slimcut.tasks import Detect
from slimcut.units import format_image_size


def prune(
    model: nn.Module,
    example: Any,
    *,
    max_size: Amount | None = None,
    max_params: Amount | None = None,
    max_macs: Amount | None = None,
    max_latency: str | None = None,
    precision: str = "fp32",
    ratio: float | str | Mapping[str, float | str] | None = None,
    threshold: float | None = None,
    scope: str = "global",
    protect: Sequence[str] = (),
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    criterion: str | None = None,
    recovery: str | None = None,
    calibration: int | None = None,
    cut: str | Sequence[str] | None = None,
    unused: Collection[str] = (),
) -> PruneResult:
    """Return a smaller, checked copy of `model`, for a budget, a ratio or a threshold. See docs/python.md."""
    budget = Budget.parse(max_size=max_size, max_params=max_params, max_macs=max_macs, max_latency=max_latency)
    request = Request(budget, ratio, threshold, scope, protect, round_to, criterion, recovery, cut)
    _require_module(model)
    model, example = unmasked(model), beside(model, example)
    exporter = Exporter(model, example, Target(precision), onnx_optional=True)
    distance = _distance(model)
    samples = None if data is None else partial(Calibration, data, example, calibration, distance)
    pruner = Pruner(model, example, samples, unused, exporter.gauge)
    if max_latency is not None:
        exporter.anchor(model)
    return Mixer(pruner, distance=distance).prune(request)


def _distance(model: nn.Module) -> Distance | None:
    """Other models' outputs are judged by their shapes."""
    return Detect(card).distance(None) if (card := card_of(model)).detector else None


@dataclass(frozen=True)
class Measurement:
    params: int
    macs: int  # for one sample
    bytes: int  # of the file that `save` writes
    latency_ms: float  # of one PyTorch call on the example


def measure(model: nn.Module, example: Any) -> Measurement:
    _require_module(model)
    size, example = len(to_bytes(model)), beside(model, example)
    macs = macs_on(copy_with(model, {}, share=True).eval(), example)
    return Measurement(count_params(model), macs, size, torch_timings([(model, example)])[0].median)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise SlimcutError(f"Expected a torch.nn.Module, such as result.model, not {type(model).__name__}.")


def save(
    model: nn.Module,
    path: str | PathLike[str],
    *,
    precision: str = "fp32",
    keep_float: Sequence[str] = (),
    **preprocessing: Any,
) -> None:
    """Write the model, cut or not, as one safetensors file. The other keywords describe its classes and input."""
    _require_module(model)
    require_rebuildable(model := unmasked(model))
    if card_of(model).detector and Path(path).suffix.lower() == ".pt":
        return write_atomically(Path(path), checkpoint_of(model))
    target = Target(precision, keep_float=keep_float)
    if target.precision == "int8":
        raise SlimcutError("A safetensors file stays trainable, so it is fp32 or fp16. Use export_onnx for int8.")
    write_atomically(Path(path), Exporter(model, None, target).saved(model, **preprocessing))


def export_onnx(
    model: nn.Module,
    example: Any,
    path: str | PathLike[str],
    *,
    precision: str = "fp32",
    data: Iterable[Any] | None = None,
    keep_float: Sequence[str] = (),
    symmetric: bool = False,
    free_size: bool = False,
    **preprocessing: Any,
) -> dict[str, str]:
    """Write one ONNX file with a free batch size, after comparing it with the model on `data`, or else the example.

    Returns the layers that stay float32, with the reasons. The other keywords are those of `save`.
    """
    _require_module(model)
    model = with_card(copy_with(unmasked(model), {}, share=True), updated(card_of(model), preprocessing))
    target, example = Target(precision, symmetric, keep_float, free_size=free_size), beside(model, example)
    if (card := card_of(model)).full_size and tuple(getattr(example, "shape", ())[2:]) != card.shape:
        raise SlimcutError(f"The model was cut for {format_image_size(card.shape)} px. Give an example of that size.")
    if target.precision == "int8" and data is None:
        raise SlimcutError("int8 is calibrated on real inputs. Pass `data`: some batches of training samples.")
    export = Exporter(model, example, target).exported(model, data, _distance(model))
    write_atomically(Path(path), export.onnx)
    return dict(export.kept)


def create_model(name: str, *, pretrained: bool = False, weights: str | PathLike[str] | None = None) -> nn.Module:
    """Build what the command line takes as MODEL: a built-in, timm:NAME, torchvision:NAME, hf:NAME or a factory."""
    return open_model(ModelOptions(name, pretrained, Path(weights) if weights else None))
