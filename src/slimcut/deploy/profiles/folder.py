"""Make the folder that goes to the device: random cuts of a model, in the runtime's files, and the script."""

import io
import math
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from slimcut.card import card_of, with_card
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.profiles.profile import VERSION, ProbePlan, Timed
from slimcut.deploy.profiles.work import Outline
from slimcut.deploy.target import Target
from slimcut.graph.example import resized
from slimcut.graph.record import record
from slimcut.graph.state import batch_norms, copy_with
from slimcut.progress import tracked
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import plan_for
from slimcut.pruning.select.selectors import by_threshold
from slimcut.pruning.select.sizes import smaller_sizes
from slimcut.pruning.verify.analysis import Analysis

FILES = "probe.json", "probe.py", "runners.py", "cuts.zip"
_CUTS, _SMALLER = 24, 6  # at the model's own size, and at each of two smaller ones
_DEEPEST, _SPREAD = 0.75, 0.3  # the share of channels that goes; how far a group's may be from that
_PERIOD, _GAIN, _BIAS = 251, 0.5, 0.1


def probe_folder(model: nn.Module, example: torch.Tensor, target: Target) -> dict[str, bytes]:
    """Contents by name. None of the model's parameters or class names is in them."""
    card = card_of(model)
    model = with_card(
        copy_with(model, {}, share=True),
        replace(card, classes=card.classes and tuple(map(str, range(len(card.classes))))),
    )
    exporter = Exporter(model, example, target)
    plain = Exporter(
        model, example, replace(target, precision="fp32", symmetric=False, keep_float=()), tracer=exporter.tracer
    )
    jobs, cuts, content = (
        [(plain, model, example), *((exporter, *each) for each in _cuts(model, example))],
        [],
        io.BytesIO(),
    )
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, (own, smaller, given) in enumerate(tracked(jobs, "writing cuts to time")):
            written = own.stand_in(_patterned(smaller)).files
            for suffix in target.engine.suffixes:
                archive.writestr(f"{number}{suffix}", written[suffix])
            cuts.append(Timed(**vars(Outline.of(smaller, given)), precision=own.target.precision))
    settings = target.symmetric, target.latency_batch, target.latency_threads
    plan = ProbePlan(VERSION, target.runtime, target.engine.suffixes, *settings, tuple(cuts)).signed()
    scripts = (
        files("slimcut.deploy").joinpath(name).read_bytes() for name in ("profiles/probe.py", "runtimes/runners.py")
    )
    return dict(zip(FILES, (msgspec.json.encode(plan), *scripts, content.getvalue()), strict=True))


def _cuts(model: nn.Module, example: torch.Tensor) -> Iterator[tuple[nn.Module, Any]]:
    """The whole model first. Each group's share varies by itself, so that the fit can tell the layers apart."""
    analysis, chance, shape = Analysis(model, example), np.random.default_rng(0), card_of(model).shape
    sizes = [
        each
        for each in smaller_sizes(*shape, False)
        if not record(copy_with(model, {}, share=True), resized(example, each)).error
    ]
    for size in (None, *dict.fromkeys(sizes[at * len(sizes) // 4] for at in (1, 2) if sizes)):
        for number, mean in enumerate(np.linspace(0, _DEEPEST, _SMALLER if size else _CUTS)):
            while True:
                graph = analysis.graph
                scores = np.full(len(graph.pinned), np.inf)
                for group in graph.groups if number else ():
                    share = np.clip(mean + chance.uniform(-_SPREAD, _SPREAD), 1e-9, 0.9)
                    scores[group.ids] = np.linspace(1, 0, len(group.ids), endpoint=False) / share
                if analysis.accepts(
                    keep := by_threshold(graph, scores, 1, 8 if number % 2 else 16, True), numerically=False
                ):
                    break
            smaller = cut(analysis.model, plan_for(graph, keep), share=True)
            yield (
                with_card(smaller, card_of(model).shrunk(shape, size) if size else card_of(model)),
                resized(example, size or shape),
            )


@torch.no_grad()
def _patterned(model: nn.Module) -> nn.Module:
    """Weights that repeat take no room in a zip file. Values stay near 1, since some CPUs are slow on tiny ones."""
    model, chance = copy_with(model, {}), torch.Generator().manual_seed(0)
    for norm in batch_norms(model):
        norm.reset_running_stats()
    for name, each in model.named_parameters():
        pattern = (
            torch.rand(_PERIOD, generator=chance)
            .repeat(math.ceil(each.numel() / _PERIOD))[: each.numel()]
            .view(each.shape)
        )
        if each.ndim > 1:
            each.copy_((2 * pattern - 1) * _GAIN * (3 / each[0].numel()) ** 0.5)
        else:
            each.copy_(_BIAS * (1 + pattern) if name.endswith("bias") else torch.ones_like(each))
    return model
