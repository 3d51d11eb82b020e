"""Bring BatchNorm's running statistics in line with what a cut network gives it."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from slimcut.graph.example import batch_size
from slimcut.graph.record import watch
from slimcut.graph.state import batch_norms


def recalibrate(model: nn.Module, batches: Iterable[Any]) -> None:
    """Measure the statistics again, which changes what the model computes."""
    norms = batch_norms(model)
    momenta = [norm.momentum for norm in norms]
    seen = 0
    for batch in batches:
        seen += batch_size(batch)
        for norm in norms:
            norm.momentum = batch_size(batch) / seen  # a running mean in which every sample weighs the same
        watch(model, batch, train_norms=True)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def restate(model: nn.Module, batches: Iterable[Any]) -> None:
    """Measure the statistics again, and move gamma and beta so that eval mode computes the same as before.

    Train mode then agrees with it. Otherwise the first step of fine-tuning would normalise a refit away.
    """
    seen: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)

    def note(norm: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].numel():
            axes = [axis for axis in range(args[0].ndim) if axis != 1]
            mean = args[0].float().mean(axes, keepdim=True)
            variance = (args[0] - mean).square_().mean(axes)
            seen[norm].append(torch.stack([mean.flatten(), variance, torch.full_like(variance, len(args[0]))]))

    norms = [norm for norm in batch_norms(model) if norm.weight is not None and norm.bias is not None]
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(note))
        for batch in batches:
            watch(model, batch)
    with torch.no_grad():
        for norm in norms:
            if norm not in seen or norm.running_mean is None or norm.running_var is None:
                continue
            means, variances, sizes = torch.stack(seen[norm], 1)
            shares = sizes / sizes.sum(0)
            mean = (shares * means).sum(0)
            variance = (shares * (variances + (means - mean).square())).sum(0)
            factor = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias.add_(factor * (mean - norm.running_mean))
            norm.weight.copy_(factor * (variance + norm.eps).sqrt())
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
