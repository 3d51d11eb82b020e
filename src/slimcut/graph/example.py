"""Call a model on an example, whatever shape the example and the result have."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def arguments(model: nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is positional arguments. A list or dict is spread only if `forward` cannot take it whole."""
    if isinstance(example, tuple):
        return example, {}
    signature = inspect.signature(model.forward)
    if isinstance(example, Mapping) and set(example) <= set(signature.parameters):
        return (), dict(example)
    if isinstance(example, list):
        try:
            signature.bind(example)
        except TypeError:
            return tuple(example), {}
    return (example,), {}


def call(model: nn.Module, example: Any) -> Any:
    args, kwargs = arguments(model, example)
    return model(*args, **kwargs)


def tensors_in(nest: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """The tensors inside any nest of sequences, mappings and plain objects."""
    seen = set() if seen is None else seen
    if isinstance(nest, torch.Tensor):
        yield nest
    elif id(nest) not in seen and not isinstance(nest, nn.Module | type):
        seen.add(id(nest))
        if isinstance(nest, Mapping):
            items = list(nest.values())
        elif isinstance(nest, list | tuple):
            items = list(nest)
        else:
            items = [getattr(nest, slot, None) for slot in getattr(nest, "__slots__", ())]
            items += getattr(nest, "__dict__", {}).values()
        for item in items:
            yield from tensors_in(item, seen)


def batch_size(example: Any) -> int:
    """How many samples the example holds. A list of CHW images, as detectors take, holds one for each."""
    first = next(tensors_in(example))
    if isinstance(example, list) and first.ndim == 3:
        return len(example)
    return first.shape[0] if first.ndim else 1


def reshaped(example: Any, shapes: Sequence[Sequence[int]]) -> Any:
    """A copy in which each tensor is repeated or shortened to its new shape."""
    changed = {}
    for tensor, shape in zip(tensors_in(example), shapes, strict=True):
        result = tensor.detach().clone()
        for axis, size in enumerate(shape):
            result = result.index_select(axis, torch.arange(size, device=tensor.device) % max(1, tensor.shape[axis]))
        changed[id(tensor)] = result
    return copy.deepcopy(example, changed)


def beside(model: nn.Module, example: Any) -> Any:
    """The example on the model's device, unless the model has several, or part of the example is there already."""
    devices = {each.device for each in model.parameters()} if isinstance(model, nn.Module) else set()
    if len(devices) != 1 or any(each.device in devices for each in tensors_in(example)):
        return example
    [device] = devices
    return copy.deepcopy(example, {id(each): each.detach().to(device) for each in tensors_in(example)})


def resized(images: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """An NCHW batch at another size, much as Pillow's bicubic filter gives it."""
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return F.interpolate(images.float(), tuple(size), mode="bicubic", antialias=True).to(images.dtype)
