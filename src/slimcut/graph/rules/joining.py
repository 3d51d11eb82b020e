"""Rules for operations that join tensors or take parts of them."""

import math
from itertools import accumulate, pairwise

import numpy as np

from slimcut.graph.flow import Flow, Ids
from slimcut.graph.trace import Op

_MOST_PARTS = 16  # sizes in a finer proportion than sixteenths are not taken for fractions of the width
_FIXED = "takes a fixed number of channels"


def cat(flow: Flow, op: Op) -> None:
    """`cat` and `stack`: along the channel axis identities line up, and along any other they meet."""
    result = op.outputs[0]
    dim = op.args["dim"] % len(result.shape)
    parts = [value for value in op.args["tensors"] if math.prod(value.shape)]
    layout = next(filter(None, (flow.layout(op, value) for value in flow.surest(parts))), None)
    if not layout:
        return
    ids = [flow.channels(op, value, layout.axis) for value in parts]
    if op.name == "cat" and dim == layout.axis:
        return flow.assign(op, result, dim, np.concatenate(ids))
    for other in ids[1:]:
        flow.tie(ids[0], other)
    flow.assign(op, result, layout.axis + (op.name == "stack" and dim <= layout.axis), ids[0])


def _keep_proportions(flow: Flow, ids: Ids, bounds: list[int]) -> None:
    """Cut so that bounds computed as fractions of the width, as by `chunk`, still fall between the same channels."""
    parts = len(ids) // math.gcd(len(ids), *bounds)
    if parts <= min(_MOST_PARTS, len(ids) // 2):
        flow.balance(ids, parts)


def _cut_axis(flow: Flow, op: Op) -> tuple[int, Ids] | None:
    """The channels, if the operation divides them. If it divides another axis, pass them on and return None."""
    layout = flow.layout(op, op.inputs[0])
    if not layout or layout.axis == op.args["dim"] % len(op.inputs[0].shape):
        return layout
    for output in op.outputs:
        flow.assign(op, output, *layout)
    return None


def split(flow: Flow, op: Op) -> None:
    """First read as following the width, then as stored sizes with a last part that takes the rest."""
    if divided := _cut_axis(flow, op):
        axis, ids = divided
        bounds = [0, *accumulate(output.shape[axis] for output in op.outputs)]
        if flow.falls_back(op):
            flow.pin(op, ids[: bounds[-2]], _FIXED)
        elif not (flow.resized(op) and op.args.get("split_sizes") in op.attributes.values()):
            _keep_proportions(flow, ids, bounds)
        for output, (start, end) in zip(op.outputs, pairwise(bounds), strict=True):
            flow.assign(op, output, axis, ids[start:end])


def glu(flow: Flow, op: Op) -> None:
    """The second half gates the first."""
    if divided := _cut_axis(flow, op):
        values, gates = divided[1].reshape(2, -1)
        flow.tie(values, gates)
        flow.assign(op, op.outputs[0], divided[0], values)


def slice_of(op: Op) -> slice:
    return slice(op.args["start"], op.args["end"], op.args["step"])


def slicing(flow: Flow, op: Op) -> None:
    """First read as following the width, then as stored bounds, which pin only the channels that they count."""
    if divided := _cut_axis(flow, op):
        axis, ids = divided
        taken = slice_of(op)
        start, end, step = taken.indices(len(ids))
        if step > 1 and len(ids) % step == 0:
            flow.tie(ids.reshape(-1, step), ids[::step, None])
        if step > 1 or flow.falls_back(op):
            for given, bound in ((taken.start, start), (taken.stop, end)):
                if step <= bound < len(ids):
                    flow.pin(op, ids[bound:] if given < 0 else ids[:bound], _FIXED)
        elif not (flow.resized(op) and {start, end} <= {0, len(ids), *op.attributes.values()}):
            _keep_proportions(flow, ids, [start, end])
        flow.assign(op, op.outputs[0], axis, ids[taken])


def select(flow: Flow, op: Op) -> None:
    """`select` and `unbind`, which drop an axis. An index into the channels pins those that it counts."""
    if layout := flow.layout(op, op.inputs[0]):
        dim = op.args["dim"] % len(op.inputs[0].shape)
        if dim == layout.axis:
            index = op.args.get("index", 0 if op.name == "select" else len(layout.ids))
            return flow.pin(op, layout.ids[index:] if index < 0 else layout.ids[: index + 1], _FIXED)
        for output in op.outputs:
            flow.assign(op, output, layout.axis - (dim < layout.axis), layout.ids)


def channel_padding(op: Op, axis: int) -> tuple[int, int]:
    """How much `constant_pad_nd` adds before and after on one axis."""
    first = 2 * (len(op.inputs[0].shape) - 1 - axis)
    before, after = op.args["pad"][first : first + 2] or (0, 0)
    return before, after


def pad(flow: Flow, op: Op) -> None:
    """Padded channels are first read as following the width that they are added to, then as a stored number."""
    layout = flow.layout(op, op.inputs[0])
    if not layout:
        return
    before, after = channel_padding(op, layout.axis)
    if not before and not after:
        return flow.assign(op, op.outputs[0], *layout)
    if min(before, after) < 0:
        return flow.pin_inputs(op, _FIXED)
    added = flow.fresh(before + after)
    if flow.falls_back(op):
        flow.pin(op, added, "pads a fixed number of channels")
    elif before == after:
        flow.balance(added, 2)
    flow.assign(op, op.outputs[0], layout.axis, np.concatenate([added[:before], layout.ids, added[before:]]))
