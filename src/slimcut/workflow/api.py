"""The Python verbs that need more than one layer of the package."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimcut.card import card_of, with_card
from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import latencies_ms
from slimcut.deploy.onnx_file import to_onnx
from slimcut.graph.example import call, tensors_in
from slimcut.graph.state import copy_with
from slimcut.pruning.budget import Amount
from slimcut.pruning.costs import count_params, macs_on
from slimcut.pruning.prune import Pruner, PruneResult
from slimcut.pruning.request import Request
from slimcut.workflow.inputs import ModelOptions, open_model
from slimcut.workflow.store import deployed_size, to_bytes, updated


def prune(
    model: nn.Module,
    example: Any,
    *,
    max_size: Amount | None = None,
    max_params: Amount | None = None,
    max_macs: Amount | None = None,
    ratio: float | str | Mapping[str, float | str] | None = None,
    threshold: float | None = None,
    scope: str = "global",
    protect: Sequence[str] = (),
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    criterion: str | None = None,
    recovery: str | None = None,
    calibration: int | None = None,
    unused: Collection[str] = (),
) -> PruneResult:
    """Return a smaller, checked copy of `model`, for a budget, a ratio or a threshold. See docs/python.md."""
    request = Request(max_size, max_params, max_macs, ratio, threshold, scope, protect, round_to, criterion, recovery)
    return Pruner(model, example, data, calibration, unused, partial(deployed_size, example=example)).prune(request)


@dataclass(frozen=True)
class Measurement:
    params: int
    macs: int  # for one sample
    bytes: int  # of the file that `save` writes
    latency_ms: float  # of one PyTorch call on the example


def measure(model: nn.Module, example: Any) -> Measurement:
    size = len(to_bytes(model))
    model = copy_with(model, {}, share=True).eval()
    macs = macs_on(model, example)

    def run() -> None:
        with torch.no_grad():
            call(model, example)
        if not next(tensors_in(example)).is_cpu:
            torch.accelerator.synchronize()

    return Measurement(count_params(model), macs, size, latencies_ms([run])[0])


def export_onnx(model: nn.Module, example: Any, path: str | PathLike[str], **preprocessing: Any) -> None:
    """Write one ONNX file with a free batch size, after checking its outputs in ONNX Runtime.

    The keywords are those of `save`. They go into its metadata, over what the model carries.
    """
    described = with_card(copy_with(model, {}, share=True), updated(card_of(model), preprocessing))
    write_atomically(Path(path), to_onnx(described, example))


def create_model(name: str, *, pretrained: bool = False, weights: str | PathLike[str] | None = None) -> nn.Module:
    """Build what the command line takes as MODEL: a built-in, timm:NAME, torchvision:NAME or file.py:factory."""
    return open_model(ModelOptions(name, pretrained, Path(weights) if weights else None))
