"""Run 3x3 convolutions on small feature maps as matrix products, with a quarter of the multiplications.

On a CPU, a direct convolution is far from the machine's rate on such maps, and spends much of it on padding. This is
Winograd's minimal filtering (Lavin and Gray, 2016): y = A [(G w) * (B x)] along each side, with the tiling and the
padding written into A and B. It gives the same values up to rounding, and autograd gives its gradients.
"""

from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LARGEST = 64  # positions in a map; past that, the transforms cost more than they save
_WEIGHT_TRAFFIC, _FIXED = 40, 10_000_000  # in multiplications: for each transformed weight, and for each call
_THIN = 1.5  # the transforms are thin products, which run this much slower

Transforms = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _along(side: int) -> Transforms:
    """A as (outputs, products, tiles), G as (products, taps) and B as (products, tiles, inputs)."""
    if side == 1:
        return torch.ones(1, 1, 1), torch.tensor([[0.0, 1, 0]]), torch.ones(1, 1, 1)
    if side == 2:  # with zeros on both sides, three products are enough
        shares = torch.tensor([[1.0, 1, 0], [1, 0, 1]])
        return shares[..., None], torch.tensor([[0.0, 1, 0], [0, -1, 1], [1, -1, 0]]), shares.flip(0).T[:, None]
    # Four outputs from six products: evaluate at these points and at infinity, then interpolate.
    points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)
    four, three, six = (
        torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]]) for terms in (4, 3, 6)
    )
    tiles = -(-side // 4)
    after, before = torch.zeros(4 * tiles, 6, tiles), torch.zeros(6, tiles, 4 * tiles + 2)
    for tile in range(tiles):
        after[4 * tile : 4 * tile + 4, :, tile] = four.T
        before[:, tile, 4 * tile : 4 * tile + 6] = six.inverse().T
    return after[:side], three.float(), before[..., 1 : side + 1]


@cache
@torch.inference_mode(False)
def _transforms(height: int, width: int) -> Transforms:
    """Both sides at once, as three matrices."""
    after, taps, before = (
        torch.kron(rows.contiguous(), columns.contiguous())
        for rows, columns in zip(_along(height), _along(width), strict=True)
    )
    return after.flatten(1), taps, before.flatten(0, 1)


def convolve(images: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`conv2d(images, weight, padding=1)`, in channels_last."""
    (count, inputs, height, width), outputs = images.shape, len(weight)
    after, taps, before = _transforms(height, width)
    spread = (before @ images.permute(2, 3, 0, 1).reshape(height * width, -1)).view(len(taps), -1, inputs)
    kernels = (taps @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(len(taps), inputs, outputs)
    result = after @ (spread @ kernels).view(len(before), -1)
    return result.view(height, width, count, outputs).permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


def _pays(images: torch.Tensor, weight: torch.Tensor) -> bool:
    """By a count and not a timing, so that a run is repeatable. The model must be in channels_last."""
    (count, inputs, height, width), outputs = images.shape, len(weight)
    if height * width > _LARGEST or weight.shape[1:] != (inputs, 3, 3) or weight.stride(1) != 1:
        return False
    after, taps, _ = _transforms(height, width)
    each = after.shape[1] * inputs * outputs + _THIN * after.numel() * (inputs + outputs)
    cost = count * each + _WEIGHT_TRAFFIC * len(taps) * inputs * outputs + _FIXED
    return cost < count * height * width * weight.numel()


class SmallMaps(TorchFunctionMode):
    """Within it, a model's float32 convolutions on the CPU take this route where it pays."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):  # stride, padding, dilation and groups
            images, weight, bias = args[:3]
            plain = images.ndim == 4 and images.is_cpu and images.dtype == weight.dtype == torch.float32
            if plain and not torch.is_autocast_enabled("cpu") and _pays(images, weight):
                result = convolve(images, weight)
                return result if bias is None else result + bias[:, None, None]
        return func(*args, **kwargs or {})
