"""What losing a channel does where no layer reads it: in attention's scores, and in statistics over channels.

Each function gives the first-order change of a scalar, as (rows, channels), from its gradient at an operation's result.
A change of the statistics that is the same for all rows does not count, since the refit takes it back.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from slimcut.graph.layers import LAYER_NORMS, PRODUCTS
from slimcut.graph.rules.channelwise import axes_of
from slimcut.graph.trace import Op

Blend = Callable[[Op, Mapping[str, Any], torch.Tensor, int], torch.Tensor]


def _centred(values: torch.Tensor) -> torch.Tensor:
    return values - values.mean(0)


def _product(op: Op, args: Mapping[str, Any], gradient: torch.Tensor, _axis: int) -> torch.Tensor:
    left, right = (args[key].to(gradient.dtype) for key in PRODUCTS[op.name])
    return torch.sum(left * (gradient @ right.mT), 1, dtype=torch.float32) * float(args.get("alpha", 1))


def _norm(op: Op, args: Mapping[str, Any], gradient: torch.Tensor, axis: int) -> torch.Tensor:
    """Without a channel, the others are centred on another mean, and divided by another deviation."""
    first = gradient.ndim - len(args["normalized_shape"]) if op.name in LAYER_NORMS else 1
    if (weight := args["weight"]) is not None:
        gradient = gradient * weight.view(*weight.shape, *[1] * (gradient.ndim - first - weight.ndim))
    groups, rows = args.get("group", 1), gradient.shape[:first].numel()
    values, gradient = (
        each.movedim(axis, first).reshape(rows, groups, each.shape[axis] // groups, -1).float()
        for each in (args["input"], gradient)
    )
    unit, width = F.layer_norm(values, values.shape[2:]), values.shape[2]
    growth, shift = (1 - unit.square().mean(3) / width).clamp_min(0.01).rsqrt(), unit.mean(3) / width
    along, total = (each.sum((2, 3))[..., None] for each in (gradient * unit, gradient))
    return (along * _centred(growth) + total * _centred(shift)).flatten(1)


def _reduction(op: Op, args: Mapping[str, Any], gradient: torch.Tensor, axis: int) -> torch.Tensor:
    values, axes = args["self"].float(), tuple(axes_of(op))
    shape = [1 if at in axes else size for at, size in enumerate(values.shape)]
    mean, count = values.mean(axes, True), values.numel() // gradient.numel()
    if op.name in ("mean", "sum"):
        shares = values if op.name == "sum" else (values - mean) / count
    elif op.name == "linalg_vector_norm":
        shares = values.square() / (2 * values.square().sum(axes, True).sqrt() + 1e-12)
    elif op.name in ("var", "std"):
        shares = (
            (values - mean).square() / count / (2 * values.std(axes, keepdim=True) + 1e-12 if op.name == "std" else 1)
        )
    else:
        shares = (values - mean) * (values == values.amax(axes, True))
    shares, gradient = (each.movedim(axis, -1) for each in (shares, gradient.reshape(shape).expand_as(values)))
    return _centred(shares.reshape(-1, values.shape[axis])) * gradient.reshape(-1, values.shape[axis])


BLENDS: dict[str, Blend] = {
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys((*LAYER_NORMS, "native_group_norm"), _norm),
    **dict.fromkeys(("mean", "sum", "linalg_vector_norm", "var", "std", "amax", "max"), _reduction),
}
