"""Measure which tokens matter to the outputs, so that least squares attends to those.

A class token is one row in hundreds, is unlike the others, and in the last layers is all that counts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph.example import batch_size
from slimcut.graph.layers import layer_call
from slimcut.graph.trace import Op
from slimcut.progress import tracked
from slimcut.pruning.calibration import Calibration, take
from slimcut.pruning.linear.unfolding import Emphasis
from slimcut.pruning.score.taps import Tap

_SAMPLES = 32
_EVEN = 0.5  # the share of the rows that are spread evenly, which keeps a fit from memorising a few tokens
_POWER = 2


def measure_emphasis(model: nn.Module, calibration: Calibration) -> dict[str, Emphasis]:
    """By the key of each linear layer that has several rows for each sample."""

    def note(op: Op, _args: dict[str, Any], _run: Callable[..., Any], output: torch.Tensor) -> str | None:
        call = layer_call(op)
        return call.key if call and output.ndim == 2 and len(output) > count and not len(output) % count else None

    sums: dict[str, torch.Tensor] = {}
    generator = torch.Generator().manual_seed(0)
    for batch in tracked(list(take(calibration.head, _SAMPLES)), "weighing the tokens"):
        count, tap = batch_size(batch), Tap(note)
        try:
            total = calibration.distance.probe(calibration.run(model, batch, tap, gradients=True), generator)
        except SlimcutError:  # it runs only without gradients
            break
        for key, gradient in tap.with_gradients(total):
            norms = gradient.float().norm(dim=1).cpu()
            found = torch.stack([norms.view(count, -1).sum(0), norms.view(-1, count).sum(1)])
            sums[key] = found + sums[key] if key in sums and sums[key].shape == found.shape else found
    emphasis = {}
    for key, both in sums.items():
        order = int(both.square().sum(1).argmax())  # the wrong order of rows mixes tokens, and so evens them out
        weights = (both[order] / both[order].max()).double() ** _POWER
        emphasis[key] = Emphasis(_EVEN / len(weights) + (1 - _EVEN) * weights / weights.sum(), bool(order))
    return emphasis
