"""Run 3x3 convolutions on small feature maps as matrix products, with a quarter of the multiplications.

On a CPU, a direct convolution is far from the machine's rate on such maps, and spends much of it on padding. This is
Winograd's minimal filtering (Lavin and Gray, 2016): y = A [(G w) * (B x)] along each side, with the tiling and the
padding written into A and B. It gives the same values and gradients, up to rounding.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from slimcut.devices import cpu_has

_WEIGHT_TRAFFIC, _FIXED = 50, 3_000_000  # in multiplications: for each transformed weight, and for each strip
# Likewise for each transformed value; and the most positions in a map, past which little is gained for the memory.
# AVX-512 makes the direct convolution harder to beat.
_VALUE_TRAFFIC, _LARGEST = (75, 64) if cpu_has("avx512_f") else (45, 256)


@cache
@torch.inference_mode(False)
def _along(side: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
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


Both = tuple[torch.Tensor, torch.Tensor]  # from places to products: down a strip's rows, and along its columns


def _strips(height: int, width: int) -> Iterator[tuple[slice, Both, slice, Both]]:
    """For each row of tiles, which stays in the cache: the input's rows and transform, and then the output's."""
    (after, _, before), (after_columns, _, before_columns) = _along(height), _along(width)
    for tile in range(after.shape[2]):
        read, written = slice(max(0, 4 * tile - 1), 4 * tile + 5), slice(4 * tile, 4 * tile + 4)
        into = before[:, tile, read], before_columns.flatten(0, 1)
        yield read, into, written, (after[written, :, tile].T, after_columns.flatten(1).T)


def _spread(strip: torch.Tensor, transform: Both, products: int) -> torch.Tensor:
    """From (rows, columns, images, channels) to (products, tiles of all images, channels)."""
    down, along = transform
    rows = (down @ strip.flatten(1)).view(len(down), strip.shape[1], -1)
    return torch.bmm(along.expand(len(down), -1, -1), rows).view(products, -1, strip.shape[3])


def _gathered(spread: torch.Tensor, transform: Both) -> torch.Tensor:
    """The transpose of `_spread`, with each row flat."""
    down, along = transform
    return down.T @ torch.bmm(along.T.expand(len(down), -1, -1), spread.view(len(down), len(along), -1)).flatten(1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
        (count, _, height, width), (products, _, outputs) = images.shape, kernels.shape
        result = torch.empty(count, outputs, height, width, memory_format=torch.channels_last)
        rows, spreads = images.permute(2, 3, 0, 1).contiguous(), []
        for read, into, written, out_of in _strips(height, width):
            spreads.append(_spread(rows[read], into, products))
            strip = _gathered(spreads[-1] @ kernels, out_of)
            result[:, :, written] = strip.view(-1, width, count, outputs).permute(2, 3, 0, 1)
        ctx.save_for_backward(kernels, *spreads)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (kernels, *spreads), (count, _, height, width) = ctx.saved_tensors, gradient.shape
        of_kernels, of_rows = torch.zeros_like(kernels), gradient.new_zeros(height, width, count, kernels.shape[1])
        for spread, (read, into, written, out_of) in zip(spreads, _strips(height, width), strict=True):
            back = _spread(gradient[:, :, written].permute(2, 3, 0, 1), out_of, len(kernels))
            of_kernels.baddbmm_(spread.mT, back)
            of_rows[read].flatten(1).add_(_gathered(back @ kernels.mT, into))
        return of_rows.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last), of_kernels


def convolve(images: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`conv2d(images, weight, padding=1)` in float32, in channels_last."""
    taps = torch.kron(*(_along(side)[1] for side in images.shape[2:]))
    kernels = (taps @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(len(taps), images.shape[1], len(weight))
    result: torch.Tensor = _Convolution.apply(images, kernels)
    return result


def pays(images: torch.Tensor, weight: torch.Tensor) -> bool:
    """By a count and not a timing, so that a run is repeatable. The model must be in channels_last."""
    (count, inputs, height, width), outputs = images.shape, len(weight)
    if height * width > _LARGEST or weight.shape[1:] != (inputs, 3, 3) or weight.stride(1) != 1:
        return False
    (_, down, strips), (_, along, tiles) = (_along(side)[0].shape for side in (height, width))
    each = tiles * count * (inputs * outputs + _VALUE_TRAFFIC * (inputs + outputs)) + _WEIGHT_TRAFFIC * inputs * outputs
    return strips * (down * along * each + _FIXED) < count * height * width * weight.numel()
