"""Watch a float program's tensors, with how much a small error in each value moves the outputs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch

from slimcut.deploy.onnx.file import Inputs, in_parts
from slimcut.deploy.onnx.program import Node, Program, Value
from slimcut.pruning.distance import Distance

_ALIKE = 0.03  # the correlation of a channel's rounding errors within a map
_BATCH_VALUES = 650_000  # of the input, since every tensor of a batch is held at once


def small(batches: Iterable[Inputs]) -> Iterator[Inputs]:
    return in_parts(batches, _BATCH_VALUES)


def sensitivities(
    program: Program, names: Collection[str], batches: Sequence[Inputs], distance: Distance | None
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor | None]]:
    """For each batch and name, the values and their Fisher information, unless no gradient reaches them.

    Independent errors then add `(information * error ** 2).sum()` to the distance for one sample.
    """
    generator, count = torch.Generator().manual_seed(0), sum(len(batch[0]) for batch in batches)
    for batch in small(batches):
        seen: dict[str, torch.Tensor] = {}

        def step(node: Node, given: list[Value], seen: dict[str, torch.Tensor] = seen) -> Sequence[Value]:
            made = program.apply(node, given)
            for name, value in (*zip(node.inputs, given, strict=True), *zip(node.outputs, made, strict=False)):
                if name in names and name not in program.stored and torch.is_tensor(value):
                    seen[name] = value if value.requires_grad else value.requires_grad_()
            return made

        gradients: Sequence[torch.Tensor | None] = ()
        with torch.set_grad_enabled(distance is not None):
            outputs = program([each.clone().requires_grad_(each.is_floating_point()) for each in batch], step)
            if distance and seen and (probe := distance.probe(outputs, generator)) is not None:
                gradients = torch.autograd.grad(probe, [*seen.values()], allow_unused=True)
        for (name, value), gradient in zip_longest(seen.items(), gradients):
            yield name, value.detach(), None if gradient is None else _information(gradient).div_(count)


def _information(gradient: torch.Tensor) -> torch.Tensor:
    """Neighbours in a map are often alike, and are then rounded alike, so that their errors add up."""
    squares = gradient.square()
    if gradient.ndim == 4:
        own, together = squares.sum((0, 2, 3), True), gradient.sum((2, 3), True).square().sum(0, True)
        squares *= 1 + _ALIKE * together / (own + 1e-30)
    return squares


@dataclass(frozen=True)
class Channels:
    """For each channel of a tensor."""

    low: torch.Tensor
    high: torch.Tensor
    variance: torch.Tensor
    information: torch.Tensor  # summed over a sample's places


def survey_channels(
    program: Program, names: Collection[str], batches: Sequence[Inputs], distance: Distance
) -> dict[str, Channels]:
    parts: dict[str, list[torch.Tensor]] = {}
    for name, values, information in sensitivities(program, names, batches, distance):
        rows = values.movedim(1, -1).flatten(0, -2)
        summed = torch.zeros(rows.shape[1]) if information is None else information.movedim(1, -1).flatten(0, -2).sum(0)
        found = rows.amin(0), rows.amax(0), rows.mean(0), rows.square().mean(0), summed
        parts.setdefault(name, []).append(torch.stack(found))
    channels = {}
    for name, each in parts.items():
        low, high, mean, square, summed = torch.stack(each, 1)
        variance = (square.mean(0) - mean.mean(0) ** 2).clamp_min(0)
        channels[name] = Channels(low.amin(0).clamp_max(0), high.amax(0).clamp_min(0), variance, summed.sum(0))
    return channels
