"""Read a classifier's output as one logit for each class, whatever the model ends in."""

from typing import Any

import torch
from torch import nn

from slimcut.graph.example import tensors_in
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
    rows = results[0].flatten(1) if results and results[0].ndim > 2 else results[0] if results else None
    return "softmax" if rows is not None and are_probabilities(rows) else None


def log_chances(chances: torch.Tensor) -> torch.Tensor:
    return (chances.float().clamp_min(0) + _LEAST_CHANCE).log()


def class_logits(result: Any, count: int, activation: str | None) -> torch.Tensor:
    """(count, classes), from a model's result for `count` images. A single score is that of the second of two."""
    scores = next(tensors_in(result)).reshape(count, -1)
    if activation:
        scores = log_chances(scores) - (log_chances(1 - scores) if activation == "sigmoid" else 0)
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
