"""Choose the memory format to run a model in."""

from typing import Any

import torch
from torch import nn

from slimcut.graph.record import record
from slimcut.graph.state import copy_with


def use_fast_format(model: nn.Module, example: Any) -> None:
    """Convert the model to channels_last, which convolutions run faster in, unless it calls `view` on a feature map.

    Batches can stay as they are: a convolution with channels_last weights gives a channels_last result.
    """
    for memory_format in (torch.channels_last, torch.contiguous_format):
        set_format(model, memory_format)
        if not any(record(model, example, train).error for train in (False, True)):
            return


def fast_copy(model: nn.Module, example: Any) -> nn.Module:
    """A copy in eval mode and the fastest format, whose weights all take gradients."""
    model = copy_with(model, {}).eval()
    use_fast_format(model, example)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model


def set_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.clone(memory_format=memory_format)
