"""Fit a new head to a trained network's features, leaving the rest of it unchanged."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from slimcut.graph._dispatch import Conv
from slimcut.graph.layout import fast_copy

_PENALTY = 1.0  # on the squared weights, against the loss summed over images; features have unit mean variance
_ITERATIONS = 200


def fit_head(
    model: nn.Module,
    name: str,
    example: torch.Tensor,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    device: torch.device,
) -> None:
    """In place, by logistic regression on the layer's input."""
    head = model.get_submodule(name)
    features, labels = head_inputs(model, name, example, batches, device)
    old_weight, old_bias = head.get_parameter("weight"), dict(head.named_parameters()).get("bias")
    mean = features.mean(0) * (old_bias is not None)
    spread = (features - mean).square().mean().sqrt() + 1e-12
    weight, bias = _regress((features - mean) / spread, labels, max(2, len(old_weight)), old_bias is not None)
    if len(old_weight) == 1:  # one score for two classes
        weight, bias = weight.diff(dim=0), bias.diff()
    with torch.no_grad():
        taps = old_weight[0, 0].numel()
        old_weight.copy_((weight / spread / taps).view(*weight.shape, *[1] * (old_weight.ndim - 2)))
        if old_bias is not None:
            old_bias.copy_(bias - weight @ mean / spread)


def head_inputs(
    model: nn.Module,
    name: str,
    example: torch.Tensor,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's input for each image, averaged over any map, and the labels."""
    runner, seen, labels = fast_copy(model, example).to(device), [], []

    def note(head: nn.Module, args: tuple[Any, ...]) -> None:
        inputs = args[0].movedim(1, -1) if isinstance(head, Conv) else args[0]
        seen.append(inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1).float().cpu())

    with torch.no_grad(), runner.get_submodule(name).register_forward_pre_hook(note):
        for images, some in batches:
            runner(images.to(device))
            labels.append(some)
    return torch.cat(seen), torch.cat(labels)


def held_out_guesses(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each image's class by ridge regression on all the others, which takes one inverse."""
    features = features - features.mean(0)
    kernel, targets = features @ features.T, F.one_hot(labels).float()
    inverse = torch.linalg.inv(kernel / (kernel.diagonal().mean() + 1e-30) + 1 + torch.eye(len(kernel)))
    guesses: torch.Tensor = (targets - inverse @ targets / inverse.diagonal()[:, None]).argmax(1)
    return guesses


def _regress(
    features: torch.Tensor, labels: torch.Tensor, classes: int, with_bias: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        total = F.cross_entropy(F.linear(features, weight, bias * with_bias), labels)
        total = total + _PENALTY * (weight.square().sum() + bias.square().sum()) / len(labels)
        total.backward()
        return total

    optimiser.step(loss)
    return weight.detach(), bias.detach()
