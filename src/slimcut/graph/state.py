"""A model's stored tensors and modes: list them, copy them, set them for a while."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.graph._dispatch import BatchNorm, Conv
from slimcut.graph.trace import owner


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, once each, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def constants(model: nn.Module) -> set[str]:
    """The tensors that hold a fixed computation and nothing learnt, such as a blur or a weighted sum of bins.

    They are the buffers, and the weight of a frozen layer that is depthwise or has one output.
    """
    names = {name for name, _ in model.named_buffers()}
    for name, weight in model.named_parameters():
        layer = model.get_submodule(owner(name))
        transposed = getattr(layer, "transposed", False)
        if not weight.requires_grad and weight.ndim > 1:
            grouped = getattr(layer, "groups", 1) > 1 or not isinstance(layer, Conv | nn.Linear)
            single = weight.shape[0] == 1 or (weight.shape[1] == 1 and (grouped or transposed))
            names.update([name] * single)
    return names


def is_size(value: object) -> bool:
    """Whether an attribute is a whole number, or a list or tuple of them."""
    return all(type(each) is int for each in (value if isinstance(value, list | tuple) else [value]))


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def has_layer_norms(model: nn.Module) -> bool:
    """Whether it has more of those, or of GroupNorm, than of BatchNorm."""
    return sum(isinstance(each, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm) for each in model.modules()) > len(
        batch_norms(model)
    )


def gammas(model: nn.Module) -> list[nn.Parameter]:
    """The scale of every BatchNorm, found by type."""
    return list(dict.fromkeys(norm.weight for norm in batch_norms(model) if norm.weight is not None))


def copy_with(model: nn.Module, replacements: Mapping[str, torch.Tensor], share: bool = False) -> nn.Module:
    """Copy a model with some stored tensors replaced wherever they are used, so that weight sharing survives.

    With `share`, the other parameters are the original's own: right for a copy that is only run.
    """
    memo: dict[int, object] = {}
    with torch.inference_mode(False):
        for name, tensor in stored_tensors(model).items():
            if isinstance(tensor, nn.Parameter) and name in replacements:
                memo[id(tensor)] = nn.Parameter(replacements[name], tensor.requires_grad)
            elif name in replacements:
                memo[id(tensor)] = replacements[name]
            elif isinstance(tensor, nn.Parameter) and share:
                memo[id(tensor)] = tensor
            elif not isinstance(tensor, nn.Parameter):
                memo[id(tensor)] = tensor.detach().clone()
        for module in model.modules():
            for held in vars(module).values():
                if type(held) is OrderedDict and not held:  # a dozen hook tables a module are most of deepcopy's work
                    memo[id(held)] = OrderedDict()
                elif isinstance(held, torch.Tensor) and not held.is_leaf:  # deepcopy refuses these
                    memo.setdefault(id(held), held.detach().clone())
        try:
            return copy.deepcopy(model, memo)
        except Exception as error:
            raise_if_out_of_memory(error)
            raise SlimcutError(f"The model cannot be copied with copy.deepcopy ({first_line(error)}).") from error


@contextmanager
def modes(model: nn.Module, *, train: bool, train_norms: bool = False) -> Iterator[None]:
    """Set train or eval mode, separately for BatchNorm, and afterwards give each module its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    model.train(train)
    for norm in batch_norms(model):
        norm.training = train_norms
    try:
        yield
    finally:
        for module, training in before:
            module.training = training
