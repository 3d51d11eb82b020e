"""Solve each layer, in order, for the float network's outputs from the inputs that it really gets, and round it.

Each column's rounding error is then made up by the columns after it (Frantar et al., 2022), and the mean error by the
bias.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from slimcut.deploy.int8.placement import Placement
from slimcut.deploy.int8.simulation import Grid, Simulation, weight_steps
from slimcut.deploy.int8.survey import small
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.layers import Layer
from slimcut.deploy.onnx.operations import padded
from slimcut.deploy.onnx.program import Program
from slimcut.progress import tracked
from slimcut.pruning.linear.moments import Moments

_MOST_COLUMNS = 2048  # a wider layer takes seconds to solve, and its errors average out anyway
_ROWS, _ROWS_A_COLUMN = 8192, 16
_MOST_HELD = 100_000_000  # values of one tensor, over all samples
_FEWEST_ROWS = 4  # for each column; with fewer, least squares would fit the noise


def rounded(program: Program, placement: Placement, grids: Mapping[str, Grid]) -> Simulation:
    """With each weight simply at its nearest step."""
    simulation, stored, steps = (
        Simulation(program, placement, grids, {}),
        dict(program.stored),
        dict[str, torch.Tensor](),
    )
    for node, layer in placement.layers.items():
        weight, bias = program.stored[layer.weight], stored.get(layer.bias or "")
        own = weight_steps(layer, weight, bias, placement.limit(layer, weight), simulation.grid(node.inputs[0]))
        steps[layer.weight] = own = own.maximum(steps.get(layer.weight, own))
        stored[layer.weight] = (weight / own).round() * own
    return Simulation(replace(program, stored=stored), placement, grids, steps)


def refitted(
    program: Program, placement: Placement, grids: Mapping[str, Grid], batches: Sequence[Inputs]
) -> Simulation:
    start = rounded(program, placement, grids)
    stored, steps = dict(start.program.stored), dict(start.steps)
    simulation = replace(start, program=replace(program, stored=stored), steps=steps)
    parts = [*small(batches)]  # both networks' values at one layer are held for all of them
    parts = parts[: max(1, _MOST_HELD // max(map(math.prod, program.shapes(parts[0]).values())))]
    exact, rough = ([program.start(each) for each in parts] for _ in range(2))
    for node in tracked(program.nodes, "refitting for int8"):
        for values in exact:
            program.advance(node, values, program.apply)
        layer, wanted = placement.layers.get(node), [values[node.output] for values in exact]
        if layer and layer.has_rows and node.inputs[0] in rough[0]:
            given = [values[node.inputs[0]] for values in rough]
            if layer.rows(weight := program.stored[layer.weight])[0].numel() <= _MOST_COLUMNS:
                grid, bias = simulation.grid(node.inputs[0]), stored.get(layer.bias or "")
                solved, precision = _solved(layer, weight, bias, grid, given, wanted)
                limit = placement.limit(layer, weight)
                steps[layer.weight] = weight_steps(layer, solved, bias, limit, grid)
                stored[layer.weight] = _compensated(layer, solved, steps[layer.weight], limit, precision)
        for values in rough:
            simulation.program.advance(node, values, simulation.stepper())
        if layer and layer.bias:
            made = [values[node.output] for values in rough]
            shift = _channel_means(wanted) - _channel_means(made)
            stored[layer.bias] = stored[layer.bias] + shift
            for each in made:
                each += shift.view(-1, *[1] * (each.ndim - 2))
    return simulation


def _channel_means(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    sums = torch.stack([each.movedim(1, -1).flatten(0, -2).sum(0) for each in parts])
    return sums.sum(0) * sums.shape[1] / sum(each.numel() for each in parts)


def _sampled(
    layer: Layer, kernel: Sequence[int], given: torch.Tensor, wanted: torch.Tensor, count: int, chance: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Some places' patches and outputs, each as (groups, places, values)."""
    how, wanted = layer.node.settings, wanted.movedim(layer.channels, -1)
    total = math.prod(wanted.shape[:-1])
    places = torch.arange(total) if total <= count else torch.randint(total, (count,), generator=chance)
    at = torch.unravel_index(places, wanted.shape[:-1])
    given = padded(given, how.get("pads", ()))
    for axis, size in enumerate(kernel):
        stride, dilation = (how.get(key, [1] * len(kernel))[axis] for key in ("strides", "dilations"))
        given = given.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = given.movedim(1, 1 + len(kernel))[at] if kernel else given[at]
    first, second = (each.reshape(len(places), layer.groups, -1).transpose(0, 1) for each in (patches, wanted[at]))
    return first, second


def _solved(
    layer: Layer,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    grid: Grid,
    given: Sequence[torch.Tensor],
    wanted: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The best weight, and the inverse covariance of its patches."""
    rows, chance = layer.rows(weight), torch.Generator().manual_seed(0)
    matrix = rows.reshape(layer.groups, len(rows) // layer.groups, -1)
    count = math.ceil(max(_ROWS, _ROWS_A_COLUMN * matrix.shape[2]) / len(given))
    pairs = [_sampled(layer, weight.shape[2:], *each, count, chance) for each in zip(given, wanted, strict=True)]
    patches, targets = (torch.cat(each, 1) for each in zip(*pairs, strict=True))
    patches, moments = grid(patches), Moments(centred=bias is not None)
    moments.add(patches, targets - patches @ matrix.mT)
    if moments.rows >= _FEWEST_ROWS * matrix.shape[2]:
        matrix = matrix + moments.solve(torch.zeros_like(matrix))[0]
    return layer.rows(matrix.reshape(rows.shape)), moments.precision()


def _compensated(
    layer: Layer, weight: torch.Tensor, steps: torch.Tensor, limit: int, precision: torch.Tensor
) -> torch.Tensor:
    rows = layer.rows(weight / steps)
    columns = rows.reshape(layer.groups, len(rows) // layer.groups, -1).mT.contiguous()
    factor, failed = torch.linalg.cholesky_ex(precision)
    shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).float().where(failed[:, None, None] == 0, 0)
    for at in range(columns.shape[1]):
        whole = columns[:, at].round().clamp_(-limit, limit)
        columns[:, at + 1 :].addcmul_(shares[:, at + 1 :, at, None], (whole - columns[:, at])[:, None])
        columns[:, at] = whole
    return layer.rows(columns.mT.reshape(rows.shape)) * steps
