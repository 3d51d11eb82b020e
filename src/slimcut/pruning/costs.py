"""What a model costs in parameters, MACs, bytes and time: measured on a model, or predicted for a cut."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import batch_size
from slimcut.graph.flow import Ids, Mask
from slimcut.graph.gates import Scores
from slimcut.graph.layers import count_macs, layer_call, macs_of
from slimcut.graph.record import record_eval
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import Trace, owner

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


class CostModel:
    """Every cost is a sum over tensors, and a tensor's part shrinks with the share kept along each of its axes."""

    def __init__(self, model: nn.Module, example: Any, graph: ChannelGraph, gauge: Gauge, latency_ms: float) -> None:
        """The layers' own times, if the whole model's `latency_ms` is known, are scaled to add up to it."""
        tensors = stored_tensors(model)
        timed = gauge.layer_times(graph.traces[0]) if gauge.layer_times and latency_ms else {}
        times = [timed.get(name, LayerTime(0, 1)) for name in tensors]
        scale = latency_ms / (sum(time.ms for time in times) or 1)
        macs: Counter[str | None] = Counter()
        for op in graph.traces[0].ops:
            call = layer_call(op)
            macs[call.weight if call else None] += macs_of(op)
        samples, sizes = batch_size(example), gauge.tensor_bytes(model)
        rows = [
            (
                tensor.numel() * isinstance(tensor, nn.Parameter),
                macs[name] / samples,
                sizes[name],
                time.ms * scale,
            )
            for (name, tensor), time in zip(tensors.items(), times, strict=True)
        ]
        self._full = np.array([*rows, (0, macs[None] / samples, 0, 0)])
        self._exponents = np.ones_like(self._full)
        self._exponents[:-1, -1] = [time.exponent for time in times]
        axes = {key: axis.ids for key, axis in graph.stored.items() if not graph.pinned[axis.ids].all()}
        self._names = list(tensors)
        row_of = {name: row for row, name in enumerate(tensors)}
        self._rows = np.array([row_of[name] for name, _ in axes], int)
        self._ids = np.concatenate([np.zeros(0, int), *axes.values()])
        self._ends = np.cumsum([0, *map(len, axes.values())])

    def without(self, gone: Collection[str]) -> "CostModel":
        """For the network without these stored tensors."""
        other = copy.copy(self)
        other._full = self._full * np.array([*(name not in gone for name in self._names), True])[:, None]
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
