"""Find a classifier's output layers and give them another number of classes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from slimcut.card import card_of, with_card
from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record_modes
from slimcut.graph.trace import owner


def find_heads(model: nn.Module, example: torch.Tensor) -> list[str]:
    """The last weighted layer before each output, the main one first, then those that run only in training."""
    heads = []
    for trace in record_modes(model, example):
        wanted = {value.id for value in trace.outputs}
        for op in reversed(trace.ops):
            if not wanted.isdisjoint(value.id for value in op.outputs):
                if call := layer_call(op):
                    heads.append(owner(call.weight))
                else:
                    wanted.update(value.id for value in op.inputs)
    return list(dict.fromkeys(heads))


def is_headless(model: Any) -> bool:
    """Whether it is a timm model with no classifier, which gives its features."""
    return hasattr(model, "reset_classifier") and isinstance(model.get_classifier(), nn.Identity)


def add_head(model: Any, width: int) -> None:
    """In place, to a headless model."""
    before = dict(model.named_modules())
    model.reset_classifier(width)
    model.train(model.training)
    added = [name for name, each in model.named_modules() if each is not before.get(name) and hasattr(each, "weight")]
    with_card(model, replace(card_of(model), heads={**card_of(model).heads, **dict.fromkeys(added, width)}))


def resize_heads(model: nn.Module, widths: Mapping[str, int]) -> None:
    """In place. Each layer whose width changes gets new, random weights, and the model's card notes it."""
    layers = dict(model.named_modules())
    for name, width in widths.items():
        if isinstance(layers.get(name), nn.Identity) and is_headless(model):
            add_head(model, width)
            layers = dict(model.named_modules())
        layer = layers.get(name)
        if not isinstance(layer, Conv | nn.Linear) or getattr(layer, "transposed", False):
            raise SlimcutError(f"{name} is not a linear or convolution layer of this model, so it cannot be the head.")
        if len(layer.weight) == width:
            continue
        layer.weight = nn.Parameter(layer.weight.new_empty(width, *layer.weight.shape[1:]))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.weight.new_empty(width))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", width)
        layer.reset_parameters()
        card = card_of(model)
        with_card(model, replace(card, heads={**card.heads, name: width}))


def keep_rows(model: nn.Module, heads: Sequence[str], rows: Sequence[int]) -> None:
    """In place. The heads keep these classes, in this order, with their trained weights."""
    old = {name: dict(model.get_submodule(name).named_parameters()) for name in heads}
    resize_heads(model, dict.fromkeys(heads, len(rows)))
    with torch.no_grad():
        for name, parameters in old.items():
            for key, parameter in parameters.items():
                model.get_parameter(f"{name}.{key}").copy_(parameter[list(rows)])
