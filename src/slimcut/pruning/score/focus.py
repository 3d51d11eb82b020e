"""Measure which places of each image's feature maps matter to the outputs, so that least squares attends to those.

A detector's objects cover a few of its anchors, and at the others its boxes mean nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from slimcut.graph.layers import layer_call
from slimcut.graph.trace import Op
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.linear.unfolding import Emphasis
from slimcut.pruning.score.taps import Tap

_EVEN = 0.1  # the share of the places that are spread evenly


class Focus:
    """For one batch. It costs a backward pass, so it is measured only if the distance `is_sparse`."""

    def __init__(self, model: nn.Module, batch: Any, calibration: Calibration) -> None:
        def note(op: Op, _args: dict[str, Any], _run: Callable[..., Any], output: torch.Tensor) -> str | None:
            return call.key if (call := layer_call(op)) and output.ndim == 4 else None

        self._usual, found = calibration.emphasis, defaultdict[str, list[torch.Tensor]](list)
        generator, size = torch.Generator().manual_seed(0), len(calibration.head[0])
        for part in batch.split(size) if calibration.distance.is_sparse else ():
            total = calibration.distance.probe(
                calibration.run(model, part, tap := Tap(note), gradients=True), generator
            )
            for key, gradient in tap.with_gradients(total):
                found[key].append(gradient.float().square().sum(1, keepdim=True).cpu())
        self._maps = {key: torch.cat(parts) for key, parts in found.items()}

    def on(self, key: str, values: torch.Tensor) -> Emphasis | None:
        """For the input or the output of a layer."""
        if (squares := self._maps.get(key)) is None or len(squares) != len(values):
            return self._usual.get(key)
        weights = F.interpolate(squares, values.shape[2:]).flatten().double()
        return Emphasis(_EVEN / len(weights) + (1 - _EVEN) * weights / weights.sum(), tokens_first=False)
