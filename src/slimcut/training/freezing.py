"""Freeze a network's first conv blocks."""

import torch
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record_eval


def first_blocks(model: nn.Module, example: torch.Tensor, count: int) -> set[str]:
    """The parameters and buffers of the first `count` convolutions to run, and of what follows each, such as BN."""
    names: set[str] = set()
    started = 0
    for op in record_eval(model, example).ops if count else ():
        if layer_call(op):
            if started == count:
                return names
            started += 1
        if op.name != "t":  # a linear layer's weight is transposed just ahead of its call
            names.update(value.name for value in op.inputs if value.name)
    if count:
        raise SlimcutError(f"Freezing {count} conv blocks leaves nothing to train: the model has {started} layers.")
    return names
