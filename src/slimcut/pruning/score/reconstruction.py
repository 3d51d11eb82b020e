"""Score each channel by how far the model's outputs move when it goes and the other channels stand in for it.

They stand in at the same position only. The refit also uses the neighbouring ones, but scoring with those takes
covariances 81 times the size.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import batch_size
from slimcut.graph.flow import Ids
from slimcut.graph.gates import Scores
from slimcut.graph.layers import layer_call
from slimcut.graph.layout import fast_copy
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import Op
from slimcut.progress import tracked
from slimcut.pruning.calibration import Calibration, joined, take
from slimcut.pruning.linear.moments import Moments
from slimcut.pruning.linear.unfolding import (
    MOST_COLUMNS,
    Unfolding,
    distinct_share,
    places_per_sample,
    rows_at,
    sample_places,
)
from slimcut.pruning.score.focus import Focus
from slimcut.pruning.score.sensitivity import Sensitivity, Trial, measure_sensitivities
from slimcut.pruning.score.surgeon import Reader, removal_errors

_TRIAL_SHARE = 0.4
_SHRINKAGE = 0.1  # of the gradients' covariance toward its diagonal


@dataclass
class _Seen:
    unfolding: Unfolding
    moments: Moments = field(default_factory=Moments)
    variances: torch.Tensor | float = 0  # of each output, summed over the batches
    batches: int = 0


@dataclass
class _Consumer:
    unfolding: Unfolding
    ids: Ids  # (readings of the graph, parts, width)
    mean: torch.Tensor
    precision: torch.Tensor
    dead: torch.Tensor  # (parts, width)
    matrix: torch.Tensor  # (parts, outputs, taps, width)
    variances: torch.Tensor  # of its outputs

    @classmethod
    def of(cls, seen: _Seen, weight: torch.Tensor, ids: Ids) -> "_Consumer":
        matrix, mean, variances = (
            torch.as_tensor(each).cpu().double()
            for each in (seen.unfolding.matrix(weight), seen.moments.mean, seen.variances / seen.batches)
        )
        precision, dead, matrix = (
            seen.moments.precision(),
            seen.moments.dead(),
            matrix.unflatten(2, (seen.unfolding.taps, -1)),
        )
        return cls(seen.unfolding, ids.reshape(len(ids), len(matrix), -1), mean, precision, dead, matrix, variances)


def reconstruction_errors(model: nn.Module, example: Any, graph: ChannelGraph, calibration: Calibration) -> Scores:
    """Infinite for channels that the data says nothing about, and 0 for those that eval mode does not read."""
    model = fast_copy(model, example)
    calls = {call.key: call for op in graph.traces[0].ops if (call := layer_call(op)) and not call.depthwise}
    reads = {
        name: np.stack([each.stored[call.weight, call.in_axis].ids for each in graph.readings])
        for name, call in calls.items()
    }
    reads = {name: ids for name, ids in reads.items() if not graph.pinned[ids].all()}
    # Sensitivity is measured on other samples than the covariance, so that it exposes a fit that only memorised.
    split = (len(calibration.head) + 1) // 2
    first, second = calibration.head[:split], calibration.head[split:]
    batches = joined(tracked(first, "covariances"), 4 * batch_size(first[0]))
    seen = _observe(model, reads, batches, sum(map(batch_size, first)), calibration)
    stored = stored_tensors(model)
    tensors = {name: call.own(stored[call.weight]) for name, call in calls.items()}
    consumers = {name: _Consumer.of(seen.pop(name), tensors[name], reads[name]) for name in list(seen)}
    trials = {
        name: _trial_cut(consumer, tensors[name], graph)
        for name, consumer in tracked(consumers.items(), "trial cuts")
        if consumer.matrix.shape[1] <= MOST_COLUMNS
    }
    others: Iterable[Any] = tracked(second, "sensitivities")
    if calibration.distance.is_sparse:  # the few images that are held would not show every class
        others = chain(others, take(calibration.beyond(batch_size(first[0])), calibration.samples // 3))
    found, scores = measure_sensitivities(model, graph, trials, others, calibration)
    _weigh(consumers, trials, found)
    for channels, places in tracked(_families(consumers, graph), "ranking"):
        readers = [_reader(consumers[name], part, channels) for name, part in places]
        scores[channels] += removal_errors(readers).numpy()
    for name in reads.keys() - consumers.keys():
        scores[reads[name]] = np.inf
    # A detector's cheapest channels lie in a few layers of its head, whose errors compound as they get narrow.
    for group in graph.groups if calibration.distance.is_sparse else ():
        scores[group.ids[scores[group.ids].argsort()]] /= np.linspace(1, 0, len(group.ids), endpoint=False)
    return scores


def _observe(
    model: nn.Module, reads: Mapping[str, Ids], batches: Iterable[Any], samples: int, calibration: Calibration
) -> dict[str, _Seen]:
    found: dict[str, _Seen] = {}

    def intercept(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
        output, call = run(), layer_call(op)
        if call and call.key in reads and output.numel():
            seen, inputs = found.setdefault(call.key, _Seen(Unfolding.of(op, call, False))), args[call.input_arg]
            count = batch_size(batch) * places_per_sample(seen.unfolding.columns, samples)
            places = sample_places(inputs, count, seen.moments.rows, focus.on(call.key, inputs))
            rows = rows_at(inputs, places).unflatten(1, (-1, seen.unfolding.width)).transpose(0, 1)
            seen.moments.add(rows, rows[:, :, :0], distinct=distinct_share(places))
            seen.variances += rows_at(output, sample_places(output, count, seen.batches)).var(0, correction=0)
            seen.batches += 1
        return output

    for batch in batches:
        focus = Focus(model, batch, calibration)
        calibration.run(model, batch, intercept)
    return found


def _trial_cut(consumer: _Consumer, weight: torch.Tensor, graph: ChannelGraph) -> Trial:
    """The layer refitted without the live inputs that it seems to need least.

    Dead ones would do no harm, and so make the whole layer look free to cut.
    """
    unfolding, precision, matrix = consumer.unfolding, consumer.precision, consumer.matrix
    importance = unfolding.by_part(1 / (consumer.variances + 0.1 * consumer.variances.mean() + 1e-30)[None])
    needs = (importance @ matrix.square().sum(2))[:, 0] / precision.diagonal(dim1=1, dim2=2)
    change, errors = torch.zeros_like(matrix), matrix.new_zeros(unfolding.call.groups, *[matrix.shape[1]] * 2)
    for part, free in enumerate(~graph.pinned[consumer.ids].all(0) & ~consumer.dead.numpy()):
        ranked = torch.from_numpy(np.flatnonzero(free))[needs[part][free].argsort()]
        gone = ranked[: max(1, round(_TRIAL_SHARE * len(ranked)))]
        solved = (lost := matrix[part][..., gone]) @ torch.linalg.inv(precision[part][gone[:, None], gone])
        change[part] = -solved @ precision[part][gone]
        errors[part // unfolding.blocks] += lost.flatten(1) @ solved.flatten(1).T
    shift = -unfolding.summed((consumer.mean @ change.sum(2).mT)[:, 0]).to(weight.device, torch.float32)
    return Trial(unfolding.write(change, torch.empty_like(weight)), shift, errors)


def _weigh(consumers: Mapping[str, _Consumer], trials: Mapping[str, Trial], found: Mapping[str, Sensitivity]) -> None:
    """Scale each matrix so that the squared error of its outputs is the harm to the model's, and layers compare."""
    per_relative_error = []
    for name, sensitivity in found.items():
        consumer, gradients = consumers[name], sensitivity.gradients.cpu().double()
        diagonal = gradients.diagonal(dim1=1, dim2=2)
        diagonal += _SHRINKAGE * diagonal + 1e-3 * diagonal.mean() + 1e-300
        predicted = float((gradients * trials[name].errors).sum())
        # A trial with no live channel to cut shows nothing, and then the gradients have to speak alone.
        scale = sensitivity.harm / predicted if sensitivity.harm > 0 and predicted > 0 else 1.0
        roots = scale**0.5 * torch.linalg.cholesky(gradients).mT
        for part, rows in enumerate(consumer.matrix):
            rows.copy_((roots[part // consumer.unfolding.blocks] @ rows.flatten(1)).view(rows.shape))
        per_relative_error.append(scale * float(diagonal.sum() * consumer.variances.mean()))
    for name in consumers.keys() - found.keys():  # taken to be as sensitive as the most sensitive of the others
        consumer = consumers[name]
        consumer.matrix *= (max(per_relative_error, default=1) / (consumer.variances.sum() + 1e-30)) ** 0.5


def _families(consumers: Mapping[str, _Consumer], graph: ChannelGraph) -> list[tuple[Ids, list[tuple[str, int]]]]:
    """Channels that the same parts of the same layers read equally often, with those layers and parts."""
    read_by: dict[int, list[tuple[str, int, int]]] = defaultdict(list)
    for name, consumer in consumers.items():
        for part, ids in enumerate(consumer.ids.swapaxes(0, 1)):
            channels, counts = np.unique(ids[~graph.pinned[ids]], return_counts=True)
            for channel, count in zip(channels.tolist(), counts.tolist(), strict=True):
                read_by[channel].append((name, part, count))
    families: dict[tuple[tuple[tuple[str, int, int], ...], bool], list[int]] = defaultdict(list)
    for channel in sorted(read_by):
        families[tuple(read_by[channel]), bool(graph.is_head[channel])].append(channel)
    return [(np.array(channels), [place[:2] for place in places]) for (places, _), channels in families.items()]


def _reader(consumer: _Consumer, part: int, channels: Ids) -> Reader:
    ids = next(each for each in consumer.ids[:, part] if channels[0] in each)
    positions = np.flatnonzero(np.isin(ids, channels))
    columns = torch.from_numpy(positions[np.argsort(ids[positions], kind="stable")])
    weights = consumer.matrix[part].flatten(0, 1)[:, columns]
    if len(weights) > len(columns):  # only their Gram matrix counts
        weights = torch.linalg.qr(weights, "r").R
    return Reader(
        consumer.precision[part][columns[:, None], columns], weights.T.contiguous(), len(columns) // len(channels)
    )
