"""Recover with data: measure BatchNorm's running statistics again on the cut network."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from slimcut.errors import SlimcutError, first_line
from slimcut.graph.example import batch_size, call, tensors_in
from slimcut.graph.state import batch_norms, modes

CALIBRATION_SAMPLES = 1024
_BATCH = 64


def calibration_batches(data: Iterable[Any], example: Any) -> list[Any]:
    """The first samples of `data`, without labels, in the form of `example` and on its device."""
    device = next(tensors_in(example)).device
    batches, samples = [], 0
    for item in [data] if isinstance(data, torch.Tensor) else data:
        batches.append(_moved(_inputs(item, example), device))
        samples += batch_size(batches[-1])
        if samples >= CALIBRATION_SAMPLES:
            break
    if not batches:
        raise SlimcutError("`data` gave no batch. Pass a DataLoader or a list of batches, or leave it out.")
    if all(isinstance(batch, torch.Tensor) and batch.shape[1:] == batches[0].shape[1:] for batch in batches):
        # Tiny batches, or batches of one class, would understate the variance.
        pooled = torch.cat(batches)
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(0))[:CALIBRATION_SAMPLES]
        return list(pooled[order].tensor_split(max(1, len(order) // _BATCH)))
    return batches


def _inputs(item: Any, example: Any) -> Any:
    if not isinstance(item, list | tuple):
        return item
    if isinstance(example, list | tuple):
        inputs = item[0] if isinstance(item[0], list | tuple) else item
        return tuple(inputs[: len(example)]) if isinstance(example, tuple) else list(inputs)
    return item[0]


def _moved(nest: Any, device: torch.device) -> Any:
    if isinstance(nest, Mapping):
        return {key: _moved(item, device) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)(_moved(item, device) for item in nest)
    return nest.to(device) if isinstance(nest, torch.Tensor) else nest


def recalibrate(model: nn.Module, batches: Iterable[Any]) -> None:
    norms = batch_norms(model)
    momenta = [norm.momentum for norm in norms]
    seen = 0
    with torch.no_grad(), modes(model, train=False, train_norms=True):
        for batch in batches:
            seen += batch_size(batch)
            for norm in norms:
                norm.momentum = batch_size(batch) / seen  # a running mean in which every sample weighs the same
            try:
                call(model, batch)
            except Exception as error:
                raise SlimcutError(f"The model does not run on a batch of `data` ({first_line(error)}).") from error
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
