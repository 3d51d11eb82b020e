"""Solve each layer, in order, for the float network's outputs from the inputs that it really gets, and round it.

Each column's rounding error is then made up by the columns after it (Frantar et al., 2022), and what is left by each
channel's step and bias. Places count by how much they move the outputs, or the background of the pictures would decide.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from slimcut.deploy.int8.placement import Placement
from slimcut.deploy.int8.simulation import Grid, Simulation, weight_steps
from slimcut.deploy.int8.survey import sensitivities, small
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.layers import Layer
from slimcut.deploy.onnx.operations import padded
from slimcut.deploy.onnx.program import Program
from slimcut.progress import tracked
from slimcut.pruning.distance import Distance
from slimcut.pruning.linear.moments import Moments

_MOST_COLUMNS = 2048  # a wider layer takes seconds to solve, and its errors average out anyway
_ROWS, _ROWS_A_COLUMN = 8192, 16
_EVEN, _MOST_EMPHASIS = 0.3, 20  # the share that is spread over all places alike; a few places would give only noise
_MOST_GAIN, _PRIOR_ROWS, _FAINT = 0.25, 8, 1e-4  # of change; that speak for none; a variance beside its mean's square
_MOST_HELD = 70_000_000  # values of one tensor, over all samples
_FEWEST_ROWS = 4  # for each column; with fewer, least squares would fit the noise


def rounded(program: Program, placement: Placement, grids: Mapping[str, Grid]) -> Simulation:
    """With each weight simply at its nearest step."""
    stored, steps = dict(program.stored), dict[str, torch.Tensor]()
    for node, layer in placement.layers.items():
        weight, bias = program.stored[layer.weight], stored.get(layer.bias or "")
        own = weight_steps(layer, weight, bias, placement.limit(layer, weight), grids[placement.grids[node.inputs[0]]])
        steps[layer.weight] = own = own.maximum(steps.get(layer.weight, own))
        stored[layer.weight] = (weight / own).round() * own
    return Simulation(replace(program, stored=stored), placement, grids, steps)


def refitted(
    program: Program, placement: Placement, grids: Mapping[str, Grid], batches: Sequence[Inputs], distance: Distance
) -> Simulation:
    start = rounded(program, placement, grids)
    stored, steps = dict(start.program.stored), dict(start.steps)
    simulation = replace(start, program=replace(program, stored=stored), steps=steps)
    parts = [*small(batches)]  # both networks' values at one layer are held for all of them
    parts = parts[: max(1, _MOST_HELD // max(map(math.prod, program.shapes(parts[0]).values())))]
    emphasis = _emphasis(program, placement, parts, distance)
    exact, rough = ([program.start(each) for each in parts] for _ in range(2))
    for node in tracked(program.nodes, "refitting for int8"):
        for values in exact:
            program.advance(node, values, program.apply)
        layer, wanted = placement.layers.get(node), [values[node.output] for values in exact]
        if layer and layer.has_rows and node.inputs[0] in rough[0]:
            given = [values[node.inputs[0]] for values in rough]
            if layer.rows(weight := program.stored[layer.weight])[0].numel() <= _MOST_COLUMNS:
                grid, bias = simulation.grid(node.inputs[0]), stored.get(layer.bias or "")
                solved, precision = _solved(layer, weight, bias, grid, given, wanted, emphasis[node.output])
                limit = placement.limit(layer, weight)
                steps[layer.weight] = weight_steps(layer, solved, bias, limit, grid)
                stored[layer.weight] = _compensated(layer, solved, steps[layer.weight], limit, precision)
        for values in rough:
            simulation.program.advance(node, values, simulation.stepper())
        if layer and layer.bias and not layer.shared:
            made, sides = [values[node.output] for values in rough], [1] * (wanted[0].ndim - 2)
            gain, shift = _line(wanted, made, emphasis[node.output], layer.axis is not None)
            stored[layer.bias] = stored[layer.bias] * gain + shift
            for each in (stored, steps) if layer.axis is not None else ():
                each[layer.weight] = each[layer.weight] * gain.view_as(steps[layer.weight])
            for part in made:
                part.mul_(gain.view(-1, *sides)).add_(shift.view(-1, *sides))
    return simulation


def _emphasis(
    program: Program, placement: Placement, parts: Sequence[Inputs], distance: Distance
) -> dict[str, list[torch.Tensor]]:
    """For each layer's output and each part, a weight for each place. Every sample's have a mean of 1."""
    layers, found = {node.output: layer for node, layer in placement.layers.items()}, defaultdict(list)
    for name, values, information in sensitivities(program, layers, parts, distance):
        sums = (torch.zeros_like(values) if information is None else information).sum(layers[name].channels)
        sums = sums.reshape(len(values), -1).nan_to_num(0, 0, 0) + 1e-30
        weights = (_EVEN + (1 - _EVEN) * sums / sums.mean(1, True)).clamp_max(_MOST_EMPHASIS)
        found[name].append((weights / weights.mean(1, True)).flatten())
    return found


def _line(
    wanted: Sequence[torch.Tensor], made: Sequence[torch.Tensor], emphasis: Sequence[torch.Tensor], turns: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each channel, the gain and the shift that best take `made` to `wanted`. Unless it `turns`, the gain is 1.

    A shift alone undoes the feedback by which a network keeps its signal in size, and that then grows with depth.
    """
    sums = torch.zeros(4, made[0].shape[1], dtype=torch.float64)
    for old, new, weights in zip(wanted, made, emphasis, strict=True):
        rows, errors = (each.movedim(1, -1).flatten(0, -2) for each in (new, old - new))
        for at, each in enumerate((rows, errors, rows.square(), rows * errors) if turns else (rows, errors)):
            sums[at] += weights @ each
    mean, error, square, product = sums / (count := sum(map(len, emphasis)))
    variance = (square - mean**2).clamp_min(0) * (1 + _PRIOR_ROWS / count) + _FAINT * square + 1e-30
    change = ((product - mean * error) / variance * turns).clamp(-_MOST_GAIN, _MOST_GAIN)
    return (1 + change).float(), (error - change * mean).float()


def _sampled(
    layer: Layer, kernel: Sequence[int], given: torch.Tensor, wanted: torch.Tensor, places: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those places' patches and outputs, each as (groups, places, values)."""
    how, wanted = layer.node.settings, wanted.movedim(layer.channels, -1)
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
    emphasis: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The best weight, and the inverse covariance of its patches."""
    rows, chance = layer.rows(weight), torch.Generator().manual_seed(0)
    matrix = rows.reshape(layer.groups, len(rows) // layer.groups, -1)
    count = math.ceil(max(_ROWS, _ROWS_A_COLUMN * matrix.shape[2]) / len(given))
    chances = [(count * each / len(each)).clamp_max(1) for each in emphasis]
    places = [(torch.rand(len(each), generator=chance) < each).nonzero()[:, 0] for each in chances]
    shares = torch.cat([(each / own)[at] for each, own, at in zip(emphasis, chances, places, strict=True)])[:, None]
    pairs = [_sampled(layer, weight.shape[2:], *each) for each in zip(given, wanted, places, strict=True)]
    patches, targets = (torch.cat(each, 1) for each in zip(*pairs, strict=True))
    patches, shares, moments = grid(patches), shares / shares.mean(), Moments(centred=False)
    both = patches, targets - patches @ matrix.mT
    patches, errors = ((each - (shares * each).mean(1, True) * (bias is not None)) * shares.sqrt() for each in both)
    moments.add(patches, errors, distinct=1 / float(shares.square().mean()))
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
