"""Compare a cut model's trace with the original's.

One trace cannot tell `x[:, :8]` from `x[:, :x.shape[1] // 2]`. A second one, at other widths, can: it must show the
same operations on the same tensors, the same scalars, and the surviving channels in their old order.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.fallbacks import Fault, loses_channels
from slimcut.graph.flow import Layout, Mask
from slimcut.graph.layers import BATCH_NORMS
from slimcut.graph.rules import FACTORIES, SPLITS, VIEWS
from slimcut.graph.rules.joining import channel_padding, slice_of
from slimcut.graph.trace import Op, Trace, Value

# Arguments that may follow the width. The shapes of the results, and `_in_order`, hold them to account.
_SIZE_ARGUMENTS = {
    **dict.fromkeys(f"{VIEWS} {FACTORIES} expand".split(), ("size",)),
    **dict.fromkeys(SPLITS.split(), ("split_size", "split_sizes")),
    "as_strided": ("size", "stride"),  # its rule admits only the form that moves nothing
    "slice": ("start", "end"),
    "constant_pad_nd": ("pad",),
    "convolution": ("groups",),
}


def first_divergence(graph: ChannelGraph, number: int, replayed: Trace, keep: Mask) -> Fault | None:
    """Where `replayed` departs from what trace `number` predicts for a cut that keeps `keep`."""
    trace, layouts = graph.traces[number], graph.layouts[number]
    for index, op in enumerate(trace.ops):
        new = replayed.ops[index] if index < len(replayed.ops) else None
        why = (
            _difference(op, new, layouts, keep)
            if new
            else f"is not reached at another width ({replayed.error or 'the pass ends'})"
        )
        if why:
            # Post-processing such as NMS runs differently on any new weights. That is harmless past the last cut.
            settled = any(earlier.data_dependent for earlier in trace.ops[: index + 1]) and not any(
                loses_channels(graph, number, value, keep) for later in trace.ops[index:] for value in later.inputs
            )
            return None if settled and bool(replayed.error) <= bool(trace.error) else Fault(number, index, why)
    ends = [(len(each.ops), bool(each.error), [value.id for value in each.outputs]) for each in (trace, replayed)]
    if ends[0] != ends[1] and not (any(op.data_dependent for op in trace.ops) and ends[1][1] <= ends[0][1]):
        return Fault(number, len(trace.ops) - 1, "is followed by code that depends on the width")
    return None


def _difference(old: Op, new: Op, layouts: Mapping[int, Layout], keep: Mask) -> str | None:
    if old.outputs and not new.outputs:
        return "fails at another width"
    if old.name != new.name:
        return "is replaced by other code at another width"
    sizes = _SIZE_ARGUMENTS.get(old.name, ())
    if any(key not in sizes and not _same(argument, new.args.get(key)) for key, argument in old.args.items()):
        return "takes a number computed from the width"
    results = 1 if old.name in BATCH_NORMS else None  # the others are statistics kept for the backward pass
    expected = [_shape_after(value, layouts, keep) for value in old.outputs[:results] if not value.name]
    if expected != [value.shape for value in new.outputs[:results] if not value.name]:
        return "uses a size that does not follow the cut"
    if not _in_order(old, new, layouts, keep):
        return "picks other channels at another width"
    return None


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Value):
        return isinstance(new, Value) and (old.id, old.name) == (new.id, new.name)
    if isinstance(old, tuple):
        return isinstance(new, tuple) and len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new or (old != old and new != new))  # NaN is a common fill value


def _shape_after(value: Value, layouts: Mapping[int, Layout], keep: Mask) -> tuple[int, ...]:
    if value.id not in layouts:
        return value.shape
    axis, ids = layouts[value.id]
    return (*value.shape[:axis], int(keep[ids].sum()), *value.shape[axis + 1 :])


def _in_order(old: Op, new: Op, layouts: Mapping[int, Layout], keep: Mask) -> bool:
    """Slices and pads can give the right shape from the wrong positions; no other operation with a rule can."""
    if old.name not in ("slice", "constant_pad_nd") or not old.outputs:
        return True
    rank = len(old.inputs[0].shape)
    result = layouts.get(old.outputs[0].id)
    if old.name == "constant_pad_nd":
        expected = [channel_padding(old, axis)[0] for axis in range(rank)]
        if result:
            expected[result.axis] = int(keep[result.ids[: expected[result.axis]]].sum())
        return expected == [channel_padding(new, axis)[0] for axis in range(rank)]
    dim = old.args["dim"] % rank
    positions = np.arange(old.inputs[0].shape[dim])
    source = layouts.get(old.inputs[0].id)
    if source and source.axis == dim:
        alive = keep[source.ids]
    elif result and result.axis == dim:  # a slice of a stored vector
        return bool(slice_of(old).start == slice_of(new).start)
    else:
        alive = np.ones(len(positions), bool)
    return np.array_equal(positions[alive][slice_of(new)], positions[slice_of(old)][alive[slice_of(old)]])
