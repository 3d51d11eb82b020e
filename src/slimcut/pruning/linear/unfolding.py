"""See any convolution or linear layer as a batch of matrix products: outputs = patches @ matrix.T."""

import math
from dataclasses import dataclass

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
        kernel = op.args["weight"].shape[2:] if op.name == "convolution" else ()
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

    def patches(self, op: Op, inputs: torch.Tensor, output: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """(parts, places, columns): what the layer read to make its output at these places."""
        flat, *coordinates = torch.unravel_index(places, (len(output), *output.shape[2:]))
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


def _along(setting: tuple[int, ...], axis: int) -> int:
    return setting[axis % len(setting)]  # one number may stand for all axes


def rows_at(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """(places, channels) in float32. A place counts over the batch and all spatial axes."""
    return tensor.detach().movedim(1, -1).flatten(0, -2).index_select(0, places).float()


def sample_places(output: torch.Tensor, count: int, seed: int) -> torch.Tensor:
    """Up to `count` places of a layer's output, spread evenly. They depend on the seed, not on the channels."""
    total = output.numel() // output.shape[1]
    if total <= count:
        return torch.arange(total, device=output.device)
    jitter = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return ((torch.arange(count) + jitter) * (total / count)).long().clamp(max=total - 1).to(output.device)


def places_per_sample(columns: int, samples: int) -> int:
    """Neighbouring places say much the same, so a few from each of many samples are enough."""
    return round(min(max(columns / 16, 24), 64) * min(max(1, 512 / samples), 16))
