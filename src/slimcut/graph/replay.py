"""Compare a cut model's trace with the original's.

One trace cannot tell `x[:, :8]` from `x[:, :x.shape[1] // 2]`. A second one, at other widths, can: it must show the
same operations on the same tensors, the same scalars, and the surviving channels in their old order.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slimcut.graph.attention import scale_of
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.fallbacks import Fault, loses_channels
from slimcut.graph.flow import Mask
from slimcut.graph.layers import BATCH_NORMS, LAYER_NORMS, WEIGHTED
from slimcut.graph.rules import FACTORIES, SPLITS, VIEWS
from slimcut.graph.rules.joining import channel_padding, slice_of
from slimcut.graph.trace import Op, Trace, Value

Kept = Mapping[int, Mask]  # by axis

# Arguments that may follow the width. The shapes of the results, and `_in_order`, hold them to account.
_SIZE_ARGUMENTS = {
    **dict.fromkeys(f"{VIEWS} {FACTORIES} expand".split(), ("size",)),
    **dict.fromkeys(SPLITS.split(), ("split_size", "split_sizes")),
    "as_strided": ("size", "stride"),  # its rule admits only the form that moves nothing
    "slice": ("start", "end"),
    "constant_pad_nd": ("pad",),
    **dict.fromkeys(WEIGHTED, ("groups",)),
    **dict.fromkeys(LAYER_NORMS, ("normalized_shape",)),
    "native_group_norm": ("C", "group"),
}
_NORMS = {*BATCH_NORMS, *LAYER_NORMS, "native_group_norm"}  # all but their first result serve the backward pass


class _Steps:
    """A trace without its copies. A reshape needs one or not by the strides, which change where one head is left."""

    def __init__(self, trace: Trace) -> None:
        self._numbers: dict[int, int] = {}
        self._count = 0
        self.ops = dict(self._without_copies(trace))
        self.end = len(self.ops), bool(trace.error), [self.number(value) for value in trace.outputs]

    def _without_copies(self, trace: Trace) -> Iterator[tuple[int, Op]]:
        for index, op in enumerate(trace.ops):
            if op.name == "clone" and op.outputs:
                self._numbers[op.outputs[0].id] = self.number(op.inputs[0])
                continue
            for value in (*op.inputs, *op.outputs):
                self.number(value)
            yield index, op

    def number(self, value: Value) -> int:
        if value.id not in self._numbers:
            self._numbers[value.id], self._count = self._count, self._count + 1
        return self._numbers[value.id]

    def plain(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.number(argument), argument.name, argument.part
        if isinstance(argument, tuple):
            return tuple(map(self.plain, argument))
        return argument if argument == argument else "NaN"  # a common fill value


def first_divergence(graph: ChannelGraph, number: int, replayed: Trace, keep: Mask) -> Fault | None:
    """Where `replayed` departs from what trace `number` predicts for a cut that keeps `keep`."""
    trace = graph.traces[number]
    ours, theirs = _Steps(trace), _Steps(replayed)
    met = dict(zip(ours.ops, theirs.ops.values(), strict=False))
    scalings = {at for each in graph.attentions[number] for at in each.scalings}
    for index, op in ours.ops.items():
        why: str | None = f"is not reached at another width ({replayed.error or 'the pass ends'})"
        if new := met.get(index):
            free = ("other", "alpha") if index in scalings else _SIZE_ARGUMENTS.get(op.name, ())
            same = all(
                key in free or ours.plain(each) == theirs.plain(new.args.get(key)) for key, each in op.args.items()
            )
            kept = {value.id: graph.kept(number, value, keep) for value in (*op.inputs[:1], *op.outputs)}
            why = _difference(op, new, same, kept)
        if why:
            # Post-processing such as NMS runs differently on any new weights. That is harmless past the last cut.
            settled = any(earlier.data_dependent for earlier in trace.ops[: index + 1]) and not any(
                loses_channels(each, number, value, keep)
                for later in trace.ops[index:]
                for value in later.inputs
                for each in graph.readings
            )
            return None if settled and bool(replayed.error) <= bool(trace.error) else Fault(number, index, why)
    if ours.end != theirs.end and not (any(op.data_dependent for op in trace.ops) and theirs.end[1] <= ours.end[1]):
        return Fault(number, len(trace.ops) - 1, "is followed by code that depends on the width")
    return _other_scale(graph, number, met, keep)


def _other_scale(graph: ChannelGraph, number: int, met: Mapping[int, Op], keep: Mask) -> Fault | None:
    """The scale of attention's scores must change by what the plan takes from the queries, and no more."""
    follows = {int(each) for heads in graph.heads if heads.scale for each in heads.scale.dims}
    for attention in graph.attentions[number]:
        layout = graph.layouts[number].get(attention.queries[0].id)
        share = keep[layout.ids].mean() if layout and layout.axis == 2 and layout.ids[0] in follows else 1
        old, new = (scale_of(ops[at] for at in attention.scalings) for ops in (graph.traces[number].ops, met))
        if not math.isclose(old, new * share**0.5, rel_tol=1e-6):
            return Fault(number, attention.scores, "is scaled by a number computed from the width")
    return None


def _difference(old: Op, new: Op, same_arguments: bool, kept: Mapping[int, Kept]) -> str | None:
    if old.outputs and not new.outputs:
        return "fails at another width"
    if old.name.removeprefix("_unsafe_") != new.name.removeprefix("_unsafe_"):
        return "is replaced by other code at another width"
    if not same_arguments:
        return "takes a number computed from the width"
    results = 1 if old.name in _NORMS else None
    expected = [_shape_after(value, kept[value.id]) for value in old.outputs[:results] if not value.name]
    if expected != [value.shape for value in new.outputs[:results] if not value.name]:
        return "uses a size that does not follow the cut"
    if old.outputs and old.name in ("slice", "constant_pad_nd"):  # only these can get a shape right by wrong positions
        in_order = _in_order(old, new, kept[old.inputs[0].id], kept[old.outputs[0].id])
        return None if in_order else "picks other channels at another width"
    if old.name == "native_group_norm" and old.args["group"] not in (old.args["C"], new.args["group"]):
        return "takes a number computed from the width"
    return None


def _shape_after(value: Value, kept: Kept) -> tuple[int, ...]:
    return tuple(int(kept[axis].sum()) if axis in kept else size for axis, size in enumerate(value.shape))


def _in_order(old: Op, new: Op, source: Kept, result: Kept) -> bool:
    rank = len(old.inputs[0].shape)
    if old.name == "constant_pad_nd":
        expected = [channel_padding(old, axis)[0] for axis in range(rank)]
        for axis, mask in result.items():
            expected[axis] = int(mask[: expected[axis]].sum()) if expected[axis] > 0 else expected[axis]
        return expected == [channel_padding(new, axis)[0] for axis in range(rank)]
    dim = old.args["dim"] % rank
    positions = np.arange(old.inputs[0].shape[dim])
    if dim in result and dim not in source:  # a slice of a stored vector
        return bool(slice_of(old).start == slice_of(new).start)
    alive = source.get(dim, np.ones(len(positions), bool))
    return np.array_equal(positions[alive][slice_of(new)], positions[slice_of(old)][alive[slice_of(old)]])
