"""See any convolution or linear layer as a batch of matrix products: outputs = patches @ matrix.T."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slimcut.graph.layers import LayerCall
from slimcut.graph.trace import Op

MOST_COLUMNS = 4608  # a covariance this wide takes 85 MB; wider layers are treated in independent blocks


@dataclass(frozen=True)
class Unfolding:
    """The input channels are split evenly into parts: one for each group, or several if a group is too wide.

    Within a part, column `tap * width + channel` holds that channel at that position of the kernel.
    """

    call: LayerCall
    kernel: tuple[int, ...]
    width: int  # input channels in a part
    blocks: int  # parts in a group

    @classmethod
    def of(cls, op: Op, call: LayerCall, unfolds: bool = True) -> "Unfolding":
        """Unless it `unfolds`, a part may be as wide as if the kernel had one position."""
        kernel = op.args["weight"].shape[2:] if "weight" in op.args else ()
        channels = op.args[call.input_arg].shape[1] // call.groups
        most = max(1, MOST_COLUMNS // (math.prod(kernel) if unfolds else 1))
        width = next(width for width in range(min(channels, most), 0, -1) if channels % width == 0)
        return cls(call, kernel, width, channels // width)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def columns(self) -> int:
        return self.taps * self.width

    def _arranged(self, weight: torch.Tensor) -> torch.Tensor:
        """A view as (groups, blocks, outputs, *kernel, width)."""
        grouped = torch.unflatten(weight, 0, (self.call.groups, -1))
        grouped = grouped.transpose(1, 2) if self.call.out_axis else grouped
        return torch.unflatten(grouped, 2, (self.blocks, -1)).transpose(1, 2).movedim(3, -1)

    def matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """(parts, outputs of a group, columns), as a float32 copy."""
        return self._arranged(weight.detach()).flatten(0, 1).flatten(2).to(torch.float32, copy=True)

    def write(self, matrix: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        arranged = self._arranged(weight.detach())
        arranged.copy_(matrix.reshape(arranged.shape))
        return weight

    def by_part(self, outputs: torch.Tensor) -> torch.Tensor:
        """(rows, all outputs) as (parts, rows, outputs of a group)."""
        return torch.unflatten(outputs, 1, (self.call.groups, -1)).transpose(0, 1).repeat_interleave(self.blocks, 0)

    def summed(self, vectors: torch.Tensor) -> torch.Tensor:
        """(parts, outputs of a group) as (all outputs,)."""
        return torch.unflatten(vectors, 0, (-1, self.blocks)).sum(1).flatten()

    def patches(self, op: Op, inputs: torch.Tensor, shape: Sequence[int], places: torch.Tensor) -> torch.Tensor:
        """(parts, places, columns): what the layer read to make its output, of that shape, at these places."""
        flat, *coordinates = torch.unravel_index(places, (shape[0], *shape[2:]))
        flat, inside = flat[:, None], torch.ones_like(flat[:, None], dtype=torch.bool)
        for axis, (size, taps, at) in enumerate(zip(inputs.shape[2:], self.kernel, coordinates, strict=True)):
            stride, padding, dilation = (_along(op.args[key], axis) for key in ("stride", "padding", "dilation"))
            reach = torch.arange(taps, device=places.device) * dilation - padding
            if op.args["transposed"]:
                source, between = (at[:, None] - reach) // stride, (at[:, None] - reach) % stride
                source = source.masked_fill(between != 0, -1)
            else:
                source = at[:, None] * stride + reach
            flat = (flat[:, :, None] * size + source.clamp(0, size - 1)[:, None]).flatten(1)
            inside = (inside[:, :, None] & ((source >= 0) & (source < size))[:, None]).flatten(1)
        values = rows_at(inputs, flat.flatten())
        values.index_fill_(0, (~inside).flatten().nonzero()[:, 0], 0)
        return values.view(len(places), self.taps, -1, self.width).permute(2, 0, 1, 3).flatten(2)

    def sampled(self, inputs: torch.Tensor, run: Callable[..., Any], places: torch.Tensor) -> torch.Tensor:
        """The same for a deformable convolution: with a weight that picks each tap, it gives them itself."""
        channels = inputs.shape[1]
        picks = torch.eye(self.taps).to(inputs).view(self.taps, 1, *self.kernel).repeat(channels, 1, 1, 1)
        values = rows_at(run(weight=picks, bias=picks.new_zeros(len(picks)), groups=channels), places)
        return values.view(len(places), -1, self.width, self.taps).permute(1, 0, 3, 2).flatten(2)


def _along(setting: tuple[int, ...], axis: int) -> int:
    return setting[axis % len(setting)]  # one number may stand for all axes


def rows_at(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """(places, channels) in float32. A place counts over the batch and all spatial axes."""
    return tensor.detach().movedim(1, -1).flatten(0, -2).index_select(0, places).float()


@dataclass(frozen=True)
class Emphasis:
    shares: torch.Tensor  # of the places to sample, for each token
    tokens_first: bool  # whether a layer's rows go by token and then by sample


def sample_places(output: torch.Tensor, count: int, seed: int, emphasis: Emphasis | None = None) -> torch.Tensor:
    """Up to `count` places of a layer's output, spread evenly or by emphasis. They do not depend on the channels."""
    total = output.numel() // output.shape[1]
    if emphasis and total % len(emphasis.shares):
        emphasis = None
    if total <= count and not emphasis:
        return torch.arange(total, device=output.device)
    count = min(count, 4 * total)
    steps = torch.arange(count) + torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    places = (steps * (total / count)).long()
    if emphasis:
        samples = total // len(emphasis.shares)
        shares = (
            emphasis.shares.repeat_interleave(samples) if emphasis.tokens_first else emphasis.shares.repeat(samples)
        )
        places = torch.searchsorted(shares.cumsum(0), steps * (samples / count))
    return places.clamp(max=total - 1).to(output.device)


def distinct_share(places: torch.Tensor) -> float:
    """The effective sample size, over the number of places."""
    return len(places) / float(places.unique_consecutive(return_counts=True)[1].square().sum())


def places_per_sample(columns: int, samples: int) -> int:
    """Neighbouring places say much the same, so a few from each of many samples are enough."""
    return round(min(max(columns / 16, 24), 64) * min(max(1, 512 / samples), 16))
