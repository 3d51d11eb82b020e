"""Find the softmax or sigmoid that a model ends in, and undo it."""

from typing import Any

import torch
from torch import nn

from slimcut.graph.record import record
from slimcut.graph.rules import COPIES, VIEWS
from slimcut.graph.state import copy_with

_UNCHANGING = {*f"{COPIES} {VIEWS} select clamp".split()}
_LEAST_CHANCE = 1e-30


def are_probabilities(output: torch.Tensor) -> bool:
    """Whether each row is a distribution, as after a softmax. Other scores are not, except by a freak."""
    rows = output.detach().float()
    return rows.ndim == 2 and rows.shape[1] > 1 and bool((rows >= 0).all() & ((rows.sum(1) - 1).abs() < 2e-3).all())


def final_activation(model: nn.Module, example: Any, train: bool = False) -> str | None:
    """The name of the softmax or sigmoid that the model's first output has been through, if any."""
    results: list[torch.Tensor] = []
    trace = record(copy_with(model, {}, share=True), example, train, results=results)
    wanted = [value.id for value in trace.outputs[:1]]
    for op in reversed(trace.ops):
        if any(value.id in wanted for value in op.outputs):
            if op.name == "sigmoid":
                return "sigmoid"
            wanted = [value.id for value in op.inputs[:1] if op.name in _UNCHANGING]
    return "softmax" if results and ends_in_softmax(results[0]) else None


def ends_in_softmax(output: torch.Tensor) -> bool:
    """Over all of a sample's scores, or over the channels at each position of a map."""
    return output.ndim > 1 and any(map(are_probabilities, (output.flatten(1), output.movedim(1, -1).flatten(0, -2))))


def log_chances(chances: torch.Tensor) -> torch.Tensor:
    return (chances.float().clamp_min(0) + _LEAST_CHANCE).log()


def logits_of(scores: torch.Tensor, activation: str | None) -> torch.Tensor:
    return log_chances(scores) - (log_chances(1 - scores) if activation == "sigmoid" else 0) if activation else scores
