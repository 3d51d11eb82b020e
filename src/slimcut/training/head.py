"""A model's last layer: fit a new one to the frozen features, and train any in the units of its outputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from slimcut.data.batches import Batch
from slimcut.graph._dispatch import Conv
from slimcut.graph.layout import fast_copy
from slimcut.models.heads import find_heads
from slimcut.tasks import Task

_FOLDS = 4  # one part in this many chooses the penalty
_ITERATIONS = 200
_PIXELS = 128  # of each image, where every pixel has a label


def _scaled_head(model: nn.Module, example: torch.Tensor, task: Task) -> tuple[Any, torch.Tensor, torch.Tensor] | None:
    """The head with the centre and spread of its outputs, if the task has them."""
    if scale := task.output_scale():
        for head in map(model.get_submodule, find_heads(model, example)[:1]):
            if isinstance(head, Conv | nn.Linear) and head.bias is not None and len(head.bias) == len(scale[0]):
                return head, scale[0].to(head.bias), scale[1].to(head.bias)
    return None


@torch.no_grad()
def _rescale(head: Any, centre: torch.Tensor, spread: torch.Tensor) -> None:
    head.weight.mul_(spread.view(-1, *[1] * (head.weight.ndim - 1)))
    head.bias.mul_(spread).add_(centre)


def start_in_own_units(model: nn.Module, example: torch.Tensor, task: Task) -> None:
    """In place, for an untrained model, whose outputs lie around 0."""
    if found := _scaled_head(model, example, task):
        _rescale(*found)


@contextmanager
def in_own_units(model: nn.Module, example: torch.Tensor, task: Task) -> Iterator[None]:
    """The model computes the same, but its head's weights are for outputs around 0, and so train at the usual rate."""
    if not (found := _scaled_head(model, example, task)):
        yield
        return
    head, centre, spread = found

    def restore(_head: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        shape = (-1, *[1] * (output.ndim - 2)) if isinstance(head, Conv) else (-1,)
        return output * spread.to(output.device).view(shape) + centre.to(output.device).view(shape)

    _rescale(head, -centre / spread, 1 / spread)
    try:
        with head.register_forward_hook(restore):
            yield
    finally:
        _rescale(*found)


def fit_head(
    model: nn.Module, example: torch.Tensor, task: Task, batches: Iterable[Batch], device: torch.device
) -> None:
    """In place, by the task's own loss."""
    head = model.get_submodule(find_heads(model, example)[0])
    features, targets = head_inputs(model, example, batches, device)
    old_weight, old_bias = head.get_parameter("weight"), dict(head.named_parameters()).get("bias")
    mean = features.flatten(0, -2).mean(0) * (old_bias is not None)
    size = (features - mean).square().mean().sqrt() + 1e-12
    features = (features - mean) / size
    centre, spread = task.output_scale() or (torch.zeros(1), torch.ones(1))

    def loss(weight: torch.Tensor, bias: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        outputs = F.linear(features[rows], spread[:, None] * weight, (spread * bias + centre) * (old_bias is not None))
        return task.loss(task.read(outputs := outputs.movedim(-1, 1), outputs, None), targets[rows])

    def fitted(penalty: float, rows: torch.Tensor | slice) -> tuple[torch.Tensor, torch.Tensor]:
        weight = torch.zeros(len(old_weight), features.shape[-1], requires_grad=True)
        bias, count = torch.zeros(len(old_weight), requires_grad=True), features[rows][..., 0].numel()
        optimiser = torch.optim.LBFGS([weight, bias], 1, _ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def penalised() -> torch.Tensor:
            optimiser.zero_grad()
            total = loss(weight, bias, rows) + (penalty * weight.square().sum() + bias.square().sum()) / count
            total.backward()
            return total

        optimiser.step(penalised)
        return weight.detach(), bias.detach()

    held, penalties = torch.arange(len(features)) % _FOLDS == 0, task.head_penalties
    if len(penalties) > 1:
        penalties = (min(penalties, key=lambda each: float(loss(*fitted(each, ~held), held))),)
    weight, bias = fitted(penalties[0], slice(None))
    with torch.no_grad():
        matrix, taps = spread[:, None] * weight / size, old_weight[0, 0].numel()
        old_weight.copy_((matrix / taps).view(*matrix.shape, *[1] * (old_weight.ndim - 2)))
        if old_bias is not None:
            old_bias.copy_(spread * bias + centre - matrix @ mean)


def head_inputs(model: nn.Module, example: torch.Tensor, batches: Iterable[Batch], device: torch.device) -> Batch:
    """Channels last, with the targets: averaged over any map, or at some of its positions if the targets are maps."""
    runner, seen, rows = fast_copy(model, example).to(device), list[torch.Tensor](), []
    generator = torch.Generator().manual_seed(0)

    def note(head: nn.Module, args: tuple[Any, ...]) -> None:
        seen[:] = [(args[0].movedim(1, -1) if isinstance(head, Conv) else args[0]).float()]

    with torch.no_grad(), runner.get_submodule(find_heads(model, example)[0]).register_forward_pre_hook(note):
        for images, targets in batches:
            runner(images)
            features = seen[0].reshape(len(images), -1, seen[0].shape[-1])
            if targets.ndim == 3:
                targets = F.interpolate(targets[:, None].float(), seen[0].shape[1:3], mode="nearest-exact").long()
                places = torch.randperm(features.shape[1], generator=generator)[:_PIXELS].to(device)
                rows.append((features[:, places, None].cpu(), targets.flatten(1)[:, places, None].cpu()))
            else:
                rows.append((features.mean(1).cpu(), targets.cpu()))
    return torch.cat([each for each, _ in rows]), torch.cat([each for _, each in rows])
