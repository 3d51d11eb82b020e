"""What a model costs in parameters, MACs and bytes: counted on a model, or predicted for a cut."""

from collections import Counter
from collections.abc import Mapping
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

METRICS = ("params", "macs", "bytes")


@dataclass(frozen=True)
class Cost:
    params: int
    macs: int  # for one sample, in convolutions, matrix products and attention
    bytes: int

    def as_dict(self) -> Mapping[str, int]:
        return vars(self)


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def tensor_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(model).values())


def macs_on(model: nn.Module, example: Any) -> int:
    return count_macs(record_eval(model, example), batch_size(example))


class CostModel:
    """Every cost is a sum over tensors, and a tensor's part shrinks with the share kept along each of its axes."""

    def __init__(self, model: nn.Module, example: Any, graph: ChannelGraph) -> None:
        tensors = stored_tensors(model)
        macs: Counter[str | None] = Counter()
        for op in graph.traces[0].ops:
            call = layer_call(op)
            macs[call.weight if call else None] += macs_of(op)
        samples = batch_size(example)
        rows = [
            (tensor.numel() * isinstance(tensor, nn.Parameter), macs[name] / samples, tensor.nbytes)
            for name, tensor in tensors.items()
        ]
        self._full = np.array([*rows, (0, macs[None] / samples, 0)])
        axes = {key: axis.ids for key, axis in graph.stored.items() if not graph.pinned[axis.ids].all()}
        row_of = {name: row for row, name in enumerate(tensors)}
        self._rows = np.array([row_of[name] for name, _ in axes], int)
        self._ids = np.concatenate([np.zeros(0, int), *axes.values()])
        self._ends = np.cumsum([0, *map(len, axes.values())])

    def _kept(self, keep: Mask) -> tuple[Ids, Scores]:
        """The positions that stay on each axis, and the share that stays of each tensor."""
        kept = np.diff(np.concatenate([[0], np.cumsum(keep[self._ids])])[self._ends])
        shares = np.ones(len(self._full))
        np.multiply.at(shares, self._rows, kept / np.diff(self._ends))
        return kept, shares

    def __call__(self, keep: Mask) -> Cost:
        return Cost(*(int(total + 1e-3) for total in self._kept(keep)[1] @ self._full))

    def prices(self, keep: Mask, metric: str) -> Scores:
        """What one more of each channel would cost, in the network that `keep` leaves."""
        kept, shares = self._kept(keep)
        each = (shares * self._full[:, METRICS.index(metric)])[self._rows] / np.maximum(kept, 1)
        return np.bincount(self._ids, np.repeat(each, np.diff(self._ends)), len(keep)).astype(float)
