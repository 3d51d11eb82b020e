"""The inputs that a lower precision is calibrated on, and the few others that it is compared on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from slimcut.deploy.onnx.file import Inputs
from slimcut.pruning.distance import Distance


@dataclass(frozen=True)
class Samples:
    batches: Sequence[Inputs]
    held_out: Sequence[Inputs]
    wanted: Sequence[Sequence[torch.Tensor]]  # the model's outputs for those
    distance: Distance

    def harm(self, other: Callable[[Inputs], Sequence[torch.Tensor]]) -> float:
        """For one sample."""
        total = sum(self.distance(old, other(each)) for old, each in zip(self.wanted, self.held_out, strict=True))
        return total / sum(len(each[0]) for each in self.held_out)
