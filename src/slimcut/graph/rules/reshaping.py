"""Rules for operations that move the channel axis, merge it with others or split it."""

import math

import numpy as np

from slimcut.graph.flow import Flow, Ids
from slimcut.graph.trace import Op


def view(flow: Flow, op: Op) -> None:
    """Any reshape. A merged axis repeats identities; a split axis ties them, so that only one new axis shrinks."""
    source, result = op.inputs[0], op.outputs[0]
    layout = flow.layout(op, source)
    if not layout:
        return
    # In the flattened tensor, the identity changes every `inner` elements and repeats every `span`.
    inner = math.prod(source.shape[layout.axis + 1 :])
    span = inner * len(layout.ids)
    strides = [math.prod(result.shape[axis:]) for axis in range(len(result.shape) + 1)]
    axes = [
        axis
        for axis, size in enumerate(result.shape)
        if size > 1 and strides[axis + 1] < span and strides[axis] > inner
    ]
    if not axes or strides[0] != math.prod(source.shape) or inner % strides[axes[-1] + 1] or strides[axes[0]] % span:
        return flow.pin_inputs(op, "scatters them over other axes")
    sizes = [result.shape[axis] for axis in axes]
    if sizes == [len(layout.ids)]:
        return flow.assign(op, result, axes[0], layout.ids)
    block = np.tile(np.repeat(layout.ids, inner // strides[axes[-1] + 1]), strides[axes[0]] // span).reshape(sizes)
    varying = [index for index in range(len(sizes)) if np.diff(block, axis=index).any()] or [0]
    if result.id in flow.attended:  # into heads, then places in a head, and maybe into queries, keys and values
        varying = [index for index in varying if axes[index] not in flow.attended[result.id]] or varying
        chosen = varying[-2:][0 if flow.by_heads else -1]
    else:  # view(n, 2, -1) shrinks the last axis and view(n, -1, 2) the first; only a replay can tell them apart
        varying.sort(key=sizes.__getitem__)  # the longest is the likeliest
        chosen = varying[-2] if len(varying) > 1 and flow.falls_back(op) else varying[-1]
    flow.assign(op, result, axes[chosen], _tie_rows(flow, np.moveaxis(block, chosen, 0)))


def restride(flow: Flow, op: Op) -> None:
    """`as_strided`, only as global pooling uses it in channels_last: to set the strides of axes of size 1."""
    shape = op.inputs[0].shape
    same = op.outputs[0].shape == shape and math.prod(shape[2:]) == 1 and op.args["stride"][:2] == (shape[1], 1)
    return view(flow, op) if same and not op.args["storage_offset"] else flow.pin_inputs(op, "has no rule")


def _tie_rows(flow: Flow, block: Ids) -> Ids:
    """Make each `block[i]` one identity, and return those."""
    rows = block.reshape(len(block), -1)
    flow.tie(rows, rows[:, :1])
    return rows[:, 0]


def axes_order(op: Op) -> list[int]:
    """For each axis of a permutation's result, the input's axis that it was."""
    rank = len(op.inputs[0].shape)
    order = list(op.args.get("dims", range(rank)))
    if op.name != "permute":
        first, second = op.args.get("dim0", 0), op.args.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return [dim % rank for dim in order]


def permute(flow: Flow, op: Op) -> None:
    if layout := flow.layout(op, op.inputs[0]):
        flow.assign(op, op.outputs[0], axes_order(op).index(layout.axis), layout.ids)


def expand(flow: Flow, op: Op) -> None:
    """`expand` and `repeat`. One value spread over an axis is taken to follow the channels that it will meet."""
    source, result = op.inputs[0], op.outputs[0]
    added = len(result.shape) - len(source.shape)
    if layout := flow.layout(op, source):
        axis = layout.axis + added
        flow.assign(op, result, axis, np.tile(layout.ids, result.shape[axis] // len(layout.ids)))
    elif op.name == "expand" and not added:
        spread = [axis for axis in range(1, len(source.shape)) if source.shape[axis] < result.shape[axis]]
        for axis in spread[:1]:
            flow.assign(op, result, axis, flow.fresh(result.shape[axis]))


def pixel_shuffle(flow: Flow, op: Op) -> None:
    axis = len(op.inputs[0].shape) - 3
    ids = flow.channels(op, op.inputs[0], axis)
    flow.assign(op, op.outputs[0], axis, _tie_rows(flow, ids.reshape(op.outputs[0].shape[axis], -1)))


def pixel_unshuffle(flow: Flow, op: Op) -> None:
    axis = len(op.inputs[0].shape) - 3
    ids = flow.channels(op, op.inputs[0], axis)
    flow.assign(op, op.outputs[0], axis, np.repeat(ids, op.args["downscale_factor"] ** 2))


def channel_shuffle(flow: Flow, op: Op) -> None:
    groups = op.args["groups"]
    columns = flow.channels(op, op.inputs[0], 1).reshape(groups, -1).T
    flow.assign(op, op.outputs[0], 1, np.repeat(_tie_rows(flow, columns), groups))
