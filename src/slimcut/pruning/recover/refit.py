"""Recover by least squares: in forward order, give each layer the weights that best reproduce the original's output.

A layer reads what the cut and already refitted layers before it really give, so it also repairs their errors.
The data passes once, in large batches. Each layer adds a batch to its moments, is solved again if enough is new,
and hands on its new output. Memory therefore depends on the batch, not on the amount of data.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from slimcut.graph.example import batch_size, tensors_in
from slimcut.graph.layers import DEFORMED, LayerCall, applied, count_macs, epsilon_of, layer_call
from slimcut.graph.record import record_eval
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import Op
from slimcut.progress import progress_bar
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.linear.moments import Moments
from slimcut.pruning.linear.unfolding import Unfolding, distinct_share, places_per_sample, rows_at, sample_places
from slimcut.pruning.plan import Plan
from slimcut.pruning.recover.tails import REARRANGING, Tail, find_tails, step_of
from slimcut.pruning.score.focus import Focus
from slimcut.pruning.verify.check import kept_outputs

_BATCH, _BATCH_VALUES = 256, 52_000_000  # samples at most, and numbers in the largest feature map
_NOTED_VALUES = 70_000_000  # of the original's, for one batch
_FEWEST_NEW, _NEW_SHARE = 32, 1 / 16  # samples between solutions, which in a wide layer cost more than a pass
_CHEAP = 0.25  # of the work of a pass: solutions that cost less follow every batch
_RECENCY = 0.5  # a batch counts by this power of its number
_FAINT = 0.01  # of the typical BatchNorm factor: an output scaled by less cannot be steered
_OVERSHOOT = 1.5  # under a ReLU only some rows have an error, so a plain step would fall short


@dataclass(frozen=True)
class _Visit:
    """One call of a layer, on its way to the end of its tail."""

    op: Op
    call: LayerCall
    args: Mapping[str, Any]
    run: Callable[..., Any]
    shape: torch.Size  # of its output
    number: int  # of calls to this layer before it


class _Follower:
    """Calls `arrive` with each layer's visit and the tensor at the end of its tail, which it may change in place."""

    def __init__(self, tails: Mapping[str, Tail], arrive: Callable[[_Visit, torch.Tensor], None]) -> None:
        self._tails, self._arrive = tails, arrive
        self._calls: Counter[str] = Counter()
        self._pending: dict[int, tuple[torch.Tensor, _Visit, tuple[str, ...]]] = {}

    def __call__(self, op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
        result, call = run(), layer_call(op)
        if call and call.key in self._tails and result.numel():
            visit = _Visit(op, call, args, run, result.shape, self._calls[call.key])
            self._calls[call.key] += 1
            self._advance(result, visit, self._tails[call.key].steps)
        else:
            for _, visit, steps in [self._pending.pop(id(each)) for each in args.values() if id(each) in self._pending]:
                if steps[0] == step_of(op) or op.name in REARRANGING:
                    self._advance(next(tensors_in(result)), visit, steps[op.name not in REARRANGING :])
        return result

    def _advance(self, value: torch.Tensor, visit: _Visit, steps: tuple[str, ...]) -> None:
        if steps:
            self._pending[id(value)] = value, visit, steps
        else:
            self._arrive(visit, value.movedim(self._tails[visit.call.key].axis, 1))


class _Store:
    """Small tensors that outlive a pass would split the heap between its feature maps, and double the memory used."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._free = memory

    def kept(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.numel() > len(self._free):
            return rows
        place, self._free = self._free[: rows.numel()], self._free[rows.numel() :]
        return place.view(rows.shape).copy_(rows)


class _Fit:
    """One layer of the cut model, whose tensors it changes in place."""

    def __init__(self, op: Op, call: LayerCall, tail: Tail, tensors: Mapping[str, torch.Tensor]) -> None:
        self.unfolding, self._tail = Unfolding.of(op, call), tail
        self._weight = call.own(tensors[call.weight].detach())
        self._back = torch.zeros_like(self.unfolding.matrix(self._weight))  # the way to its old weights
        self.outputs = op.outputs[0].shape[1]
        self._factor = self._back.new_ones(self.outputs)
        self._bias, self._mean = tensors[tail.bias].detach() if tail.bias else None, None
        if norm := tail.norm:
            self._mean = tensors[norm.args["running_mean"].name]
            self._factor = (tensors[norm.args["running_var"].name].float() + epsilon_of(norm)).rsqrt()
            if gamma := norm.args["weight"]:
                self._factor = self._factor * tensors[gamma.name].detach().float()
        if tail.scale:
            self._factor = self._factor * tensors[tail.scale].detach().float().flatten()
        faint = (_FAINT * self._factor.abs().median()).square() + 1e-30
        self._inverse = self._factor / (self._factor.square() + faint)
        self._moments = Moments(centred=bool(tail.bias or tail.norm))

    def add(
        self, visit: _Visit, value: torch.Tensor, places: torch.Tensor, wanted: torch.Tensor, turn: int, views: int
    ) -> None:
        unfolding, actual = self.unfolding, rows_at(value, places)
        error = wanted - actual
        if self._tail.rectified and turn > 1:  # fit the output after the ReLU, as in Zhang et al. (2015)
            error = _OVERSHOOT * torch.where(wanted > 0, error, -actual.relu())
        inputs = visit.args[visit.call.input_arg]
        if visit.op.name == DEFORMED:
            patches = unfolding.sampled(inputs, visit.run, places)
        else:
            patches = unfolding.patches(visit.op, inputs, visit.shape, places)
        # Later batches met better layers upstream, so they weigh more.
        targets = unfolding.by_part(error * self._inverse) / unfolding.blocks
        self._moments.add(patches, targets, turn**_RECENCY, distinct_share(places) / views)

    def solve(self, visit: _Visit, value: torch.Tensor) -> None:
        """Also brings `value` up to date."""
        matrix, intercept = self._moments.solve(self._back)
        self._back -= matrix
        step, shift = self.unfolding.write(matrix, torch.empty_like(self._weight)), self.unfolding.summed(intercept)
        self._weight += step
        if self._bias is not None:
            self._bias += shift
        elif self._mean is not None:
            self._mean -= shift
        change, rows = applied(visit.call, visit.args, visit.run, step).movedim(1, -1), value.movedim(1, -1)
        rows.addcmul_(change.add_(shift.to(change.dtype)).reshape(rows.shape), self._factor.to(value.dtype))


def refit(
    original: nn.Module, student: nn.Module, plan: Plan, example: Any, calibration: Calibration, fixed: Collection[str]
) -> None:
    """Write new values into the tensors of `student`, which `plan` cut from `original`, except those in `fixed`."""
    trace, tensors = record_eval(student, example), stored_tensors(student)
    tails = find_tails(trace, batch_size(example))
    fits: dict[str, _Fit] = {}
    whole = record_eval(original, example)
    earlier = (call.weight for call in map(layer_call, whole.ops) if call)
    exact = True  # as the layers are, up to the first one that lost an input or follows a removed block
    for op, call in ((op, call) for op in trace.ops if (call := layer_call(op))):
        exact = exact and call.weight == next(earlier, None)
        exact = exact and (call.depthwise or not plan.axis(call.weight, call.in_axis))
        if not exact and (tail := tails.get(call.key)) and call.weight not in fixed:
            fits[call.key] = _Fit(op, call, replace(tail, bias=None) if tail.bias in fixed else tail, tensors)
    tails = {name: tails[name] for name in fits}
    counts = {
        key: places_per_sample(fit.unfolding.columns, calibration.count) * (2 if key in calibration.emphasis else 1)
        for key, fit in fits.items()
    }
    wanted: dict[tuple[str, int], tuple[torch.Size, torch.Tensor, torch.Tensor]] = {}

    def note(visit: _Visit, value: torch.Tensor) -> None:
        each = counts[visit.call.key]
        places = sample_places(value, each * batch_size(batch), turn, focus.on(visit.call.key, value))
        rows = kept_outputs(plan, visit.call, rows_at(value, places))
        wanted[visit.call.key, visit.number] = value[:, 0].shape, places, store.kept(rows)

    def update(visit: _Visit, value: torch.Tensor) -> None:
        noted = wanted.pop((visit.call.key, visit.number), None)
        if noted and noted[0] == value[:, 0].shape:
            fits[visit.call.key].add(visit, value, *noted[1:], turn, views)
            if due:
                fits[visit.call.key].solve(visit, value)

    maps = (value for op in whole.ops for value in op.outputs if not value.name)
    largest = max(math.prod(value.shape) for value in maps) * (1 + calibration.distance.is_sparse)  # beside a Focus
    noted = sum(counts[key] * fit.outputs for key, fit in fits.items())
    size = max(1, min(_BATCH, _BATCH_VALUES * batch_size(example) // largest, _NOTED_VALUES // (noted or 1)))
    views, memory = calibration.views, next(student.parameters()).new_empty(2 * size * noted, dtype=torch.float32)
    solving = sum(fit.unfolding.columns**2 * (fit.unfolding.columns / 3 + 2 * fit.outputs) for fit in fits.values())
    cheap = solving < _CHEAP * size * count_macs(whole, batch_size(example))
    with progress_bar("refitting") as advance:
        seen = solved = 0
        for turn, (batch, following) in enumerate(pairwise(chain(calibration.stream(size), [None])), 1):
            seen += batch_size(batch)
            if due := cheap or following is None or seen - solved >= max(_FEWEST_NEW, _NEW_SHARE * seen):
                solved = seen
            store, focus = _Store(memory), Focus(original, batch, calibration)
            calibration.run(original, batch, _Follower(tails, note))
            calibration.run(student, batch, _Follower(tails, update))
            advance(turn * size / calibration.samples / views)
