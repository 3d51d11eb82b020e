"""Describe a network by amounts of work, and fit what each kind costs on a device to the times of whole networks.

Layers that are timed alone miss what a runtime fuses, and the changes of layout between them.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from slimcut.deploy.layer_shapes import LayerShape, shape_of
from slimcut.graph.example import batch_size
from slimcut.graph.layers import layer_call, macs_of
from slimcut.graph.record import record_eval

Work = Mapping[str, float]

_RIDGE = 2e-4  # on each kind's share of the time
_SPECIAL = 4096, 256, 32, 4  # how many times that on a kind for one size of map or kernel
_AS_GOOD = 1.25  # times the least error
_STEPS = 4000


@dataclass(frozen=True)
class Outline:
    input: tuple[int, ...]  # one sample's shape
    layers: tuple[LayerShape, ...]
    products: int  # MACs in attention

    @classmethod
    def of(cls, model: nn.Module, example: Any) -> "Outline":
        ops, samples = [op for op in record_eval(model, example).ops if op.outputs], batch_size(example)
        layers = tuple(shape_of(op, call, samples) for op in ops if (call := layer_call(op)))
        return cls(tuple(example.shape[1:]), layers, sum(macs_of(op) for op in ops if not layer_call(op)) // samples)

    def work(self, multiple: int) -> Work:
        total = Counter[str]({"call": 1, "products": self.products})
        for layer in self.layers:
            total.update(work_of(layer, multiple))
        return total


def work_of(layer: LayerShape, multiple: int) -> Work:
    """A runtime fills the last block of `multiple` channels, and often takes a slower way if it has to."""
    depthwise, taps, stride = layer.groups == layer.inputs > 1, math.prod(layer.kernel), math.prod(layer.stride)
    kind = "depthwise" if depthwise else "stem" if layer.inputs < 4 else "dense" if taps > 1 else "pointwise"
    given = math.prod(layer.places)
    made, outputs = (
        given * stride if layer.transposed else math.ceil(given / stride),
        math.ceil(layer.outputs / multiple) * multiple,
    )
    macs = (given if layer.transposed else made) * outputs * taps * layer.inputs // layer.groups
    work = {
        f"{kind} {name}": amount
        for name, amount in (("macs", macs), ("read", given * layer.inputs), ("written", made * outputs))
    }
    work |= {"layers": 1, f"{kind} weights": math.prod(layer.weight)}
    work |= {
        f"*{kind} macs at {round(math.log(made, 4))}": macs,
        f"*written at {round(math.log(made, 4))}": made * outputs,
    }
    work |= {f"*{kind} macs by {taps}/{stride}": macs}
    return work | ({f"*{kind} unaligned": macs} if layer.inputs % multiple or layer.outputs % multiple else {})


def fitted(works: Sequence[Work], times: Sequence[float]) -> tuple[dict[str, float], float]:
    """Milliseconds for a unit of each kind, and the median relative error for a network that the fit has not seen."""
    kinds = sorted({kind for work in works for kind, amount in work.items() if amount})
    rows = np.array([[work.get(kind, 0) for kind in kinds] for work in works]) / np.array(times)[:, None]
    units = np.sqrt(np.square(rows).mean(0))
    rows, counts, fits = rows / units, np.vstack([1 - np.eye(len(rows)), np.ones(len(rows))]), []
    for special in _SPECIAL:
        shares = _least_squares(
            rows, counts, _RIDGE * len(rows) * np.array([special if kind[0] == "*" else 1 for kind in kinds])
        )
        fits.append((shares[-1] / units, np.abs((rows * shares[:-1]).sum(1) - 1)))
    # The plainest that is about as good: a cut would seek out any price that is only noise.
    least = min(errors.mean() for _, errors in fits)
    prices, errors = next(each for each in fits if each[1].mean() <= _AS_GOOD * least)
    return dict(zip(kinds, prices.tolist(), strict=True)), float(np.median(errors))


def _least_squares(rows: NDArray[Any], counts: NDArray[Any], ridge: NDArray[Any]) -> NDArray[Any]:
    """For each way of counting the rows, the x >= 0 that best gives rows @ x = 1 (FISTA: Beck and Teboulle, 2009)."""
    rate = 1 / (np.linalg.norm(rows, 2) ** 2 + ridge)
    found = ahead = np.zeros((len(counts), rows.shape[1]))
    for step in range(_STEPS):
        last, found = found, np.maximum(ahead - rate * ((counts * (ahead @ rows.T - 1)) @ rows + ridge * ahead), 0)
        ahead = found + step / (step + 3) * (found - last)
    return found
