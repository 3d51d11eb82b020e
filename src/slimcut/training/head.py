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
    """In place, by logistic regression on the layer's input. A convolution's input is averaged over the map."""
    head, runner = model.get_submodule(name), fast_copy(model, example).to(device)
    seen: list[torch.Tensor] = []

    def note(_layer: nn.Module, args: tuple[Any, ...]) -> None:
        inputs = args[0].movedim(1, -1) if isinstance(head, Conv) else args[0]
        seen.append(inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1).float().cpu())

    labels = []
    with torch.no_grad(), runner.get_submodule(name).register_forward_pre_hook(note):
        for images, some in batches:
            runner(images.to(device))
            labels.append(some)
    old_weight, old_bias = head.get_parameter("weight"), dict(head.named_parameters()).get("bias")
    features = torch.cat(seen)
    mean = features.mean(0) * (old_bias is not None)
    spread = (features - mean).square().mean().sqrt() + 1e-12
    weight, bias = _regress((features - mean) / spread, torch.cat(labels), len(old_weight), old_bias is not None)
    with torch.no_grad():
        taps = old_weight[0, 0].numel()
        old_weight.copy_((weight / spread / taps).view(*weight.shape, *[1] * (old_weight.ndim - 2)))
        if old_bias is not None:
            old_bias.copy_(bias - weight @ mean / spread)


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
