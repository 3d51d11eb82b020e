"""What a model costs in parameters, MACs, bytes and time: measured on a model, or predicted for a cut."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import batch_size
from slimcut.graph.flow import Ids, Mask
from slimcut.graph.gates import Scores
from slimcut.graph.layers import PRODUCTS, count_macs, layer_call, macs_of
from slimcut.graph.record import record_eval
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import Op, Trace, owner

METRICS = ("params", "macs", "bytes", "latency_ms")


@dataclass(frozen=True)
class Cost:
    params: int
    macs: int  # for one sample, in convolutions, matrix products and attention
    bytes: int
    latency_ms: float = 0  # measured only under a latency budget

    def as_dict(self) -> Mapping[str, float]:
        return vars(self)


@dataclass(frozen=True)
class LayerTime:
    """With the share s of its weights left, a layer takes `ms * s ** exponent`."""

    ms: float
    exponent: float


@dataclass(frozen=True)
class Gauge:
    """How to measure what only the deployed files can tell. Each is called only under a budget that needs it."""

    size: Callable[[nn.Module], int] | None = None  # None counts the tensors
    weight_bytes: int | None = None  # that a weight takes in those files, if not its own type's
    latency: Callable[[nn.Module], float] | None = None
    layer_times: Callable[[Trace], Mapping[str, LayerTime]] | None = None
    in_float: Callable[[nn.Module], Collection[str]] = lambda _: ()  # the layers whose weights keep their own type
    lower: Callable[[nn.Module], object] | None = None  # writes a calibrated file, which may add to those layers
    multiple: int = 8  # the channels that the timed runtime works on at once, on its CPU

    def tensor_bytes(self, model: nn.Module) -> dict[str, int]:
        """What each stored tensor will take in the files."""
        floats = self.in_float(model) if self.weight_bytes else ()
        return {
            name: each.nbytes
            if not self.weight_bytes or each.ndim < 2 or owner(name) in floats
            else each.numel() * self.weight_bytes
            for name, each in stored_tensors(model).items()
        }


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def tensor_bytes(model: nn.Module, gauge: Gauge) -> int:
    return sum(gauge.tensor_bytes(model).values())


def macs_on(model: nn.Module, example: Any) -> int:
    return count_macs(record_eval(model, example), batch_size(example))


def _product_axes(graph: ChannelGraph, op: Op) -> list[Ids]:
    """The channels by whose number the work of a product of two feature maps grows."""
    left, right = (
        (graph.layouts[0].get(op.args[key].id) for key in PRODUCTS[op.name]) if op.name in PRODUCTS else (None, None)
    )
    return [each.ids for each in (left, right if right and right.axis == 2 else None) if each]


def values_written(graph: ChannelGraph, samples: int) -> Scores:
    """How many values the layers write into each channel, for one sample."""
    values = np.zeros(len(graph.pin_of))
    for op in graph.traces[0].ops:
        if op.outputs and (call := layer_call(op)):
            ids = graph.stored[call.weight, 0 if call.depthwise else call.out_axis].ids
            np.add.at(values, ids, math.prod(op.outputs[0].shape) / samples / len(ids))
    return values


class CostModel:
    """Every cost is a sum over tensors, and a tensor's part shrinks with the share kept along each of its axes."""

    def __init__(self, model: nn.Module, example: Any, graph: ChannelGraph, gauge: Gauge, latency_ms: float) -> None:
        """The layers' own times, if the whole model's `latency_ms` is known, are scaled to add up to it."""
        tensors, self.multiple = stored_tensors(model), gauge.multiple
        timed = gauge.layer_times(graph.traces[0]) if gauge.layer_times and latency_ms else {}
        times = [timed.get(name, LayerTime(0, 1)) for name in tensors]
        macs: Counter[str] = Counter()
        self._names, products = list(tensors), list[int]()
        row_of, weight = {name: row for row, name in enumerate(tensors)}, ""
        axes = [(row_of[name], axis.ids) for each in graph.readings for (name, _), axis in each.stored.items()]
        for op in graph.traces[0].ops:
            if call := layer_call(op):
                macs[weight := call.weight] += macs_of(op)
            elif macs_of(op):  # as in attention; it goes with the layer before it if their block does
                axes += [(len(self._names), ids) for each in graph.readings for ids in _product_axes(each, op)]
                self._names.append(weight)
                products.append(macs_of(op))
        samples, sizes = batch_size(example), gauge.tensor_bytes(model)
        self.values = partial(values_written, graph, samples)
        work = sum(macs.values())
        pace = sum(time.ms for time in times) / (work or 1)  # at which the products are taken to run
        scale = latency_ms / (pace * (work + sum(products)) or 1)
        rows = [
            (tensor.numel() * isinstance(tensor, nn.Parameter), macs[name] / samples, sizes[name], time.ms * scale)
            for (name, tensor), time in zip(tensors.items(), times, strict=True)
        ]
        self._full = np.array([*rows, *((0, each / samples, 0, each * pace * scale) for each in products)], float)
        self._exponents = np.ones_like(self._full)
        self._exponents[: len(times), -1] = [time.exponent for time in times]
        axes = [(row, ids) for row, ids in axes if not graph.pinned[ids].all()]
        self._rows = np.array([row for row, _ in axes], int)
        self._ids = np.concatenate([np.zeros(0, int), *(ids for _, ids in axes)])
        self._ends = np.cumsum([0, *(len(ids) for _, ids in axes)])

    def without(self, gone: Collection[str]) -> "CostModel":
        """For the network without these stored tensors."""
        other = copy.copy(self)
        other._full = self._full * np.array([name not in gone for name in self._names])[:, None]
        return other

    def _kept(self, keep: Mask) -> tuple[Ids, Scores]:
        """The positions that stay on each axis, and what stays of each tensor's part in each metric."""
        kept = np.diff(np.concatenate([[0], np.cumsum(keep[self._ids])])[self._ends])
        shares = np.ones(len(self._full))
        np.multiply.at(shares, self._rows, kept / np.diff(self._ends))
        return kept, self._full * shares[:, None] ** self._exponents

    def __call__(self, keep: Mask) -> Cost:
        params, macs, size, latency_ms = self._kept(keep)[1].sum(0).tolist()
        return Cost(int(params + 1e-3), int(macs + 1e-3), int(size + 1e-3), latency_ms)

    def prices(self, keep: Mask, metric: str) -> Scores:
        """What one more of each channel would cost, in the network that `keep` leaves."""
        kept, parts = self._kept(keep)
        each = (parts * self._exponents)[self._rows, METRICS.index(metric)] / np.maximum(kept, 1)
        return np.bincount(self._ids, np.repeat(each, np.diff(self._ends)), len(keep)).astype(float)
