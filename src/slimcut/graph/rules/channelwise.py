"""Rules for operations that treat each channel on its own, as long as they work along other axes."""

from slimcut.graph.flow import Flow, Layout
from slimcut.graph.trace import Op

_MIXES = "works across channels"


def elementwise(flow: Flow, op: Op) -> None:
    """Inputs broadcast against each other, and channels that meet become one."""
    rank = len(op.outputs[0].shape)
    for leader in flow.surest(op.inputs):
        if layout := flow.layout(op, leader):
            break
    else:
        return
    back = len(leader.shape) - layout.axis
    for value in op.inputs:
        if len(value.shape) >= back and value.shape[-back] > 1:
            flow.tie(layout.ids, flow.channels(op, value, len(value.shape) - back))
        else:
            flow.pin(op, flow.identities(value), "takes another axis for the channels")
    for output in op.outputs:
        if output.shape == op.outputs[0].shape:
            flow.assign(op, output, rank - back, layout.ids)


def per_channel(flow: Flow, op: Op) -> None:
    """Channel c of each output depends on channel c of the first input alone, both on axis 1."""
    _keep_axis(flow, op, 1)


def _keep_axis(flow: Flow, op: Op, axis: int) -> None:
    ids = flow.channels(op, op.inputs[0], axis)
    for other in op.inputs[1:]:
        flow.pin(op, flow.identities(other), _MIXES)
    for output in op.outputs:
        flow.assign(op, output, axis, ids)


def spatial(flow: Flow, op: Op) -> None:
    """Pooling, resampling or padding of the last axes; the name says how many, as in `avg_pool2d`."""
    axes = next(count for count in (1, 2, 3) if f"{count}d" in op.name)
    layout = flow.layout(op, op.inputs[0])
    if layout and layout.axis < len(op.inputs[0].shape) - axes:
        _keep_axis(flow, op, layout.axis)
    else:
        flow.pin_inputs(op, _MIXES)


def unpool(flow: Flow, op: Op) -> None:
    """Each channel is placed by the same channel of the pooling's indices."""
    values, indices = (flow.channels(op, value, 1) for value in op.inputs)
    flow.tie(values, indices)
    flow.assign(op, op.outputs[0], 1, values)


def axes_of(op: Op) -> set[int]:
    """The axes that an operation works along. None given means all."""
    rank = len(op.inputs[0].shape)
    dims = op.args.get("dim", op.args.get("dims"))
    dims = (dims,) if isinstance(dims, int) else dims or range(rank)
    return {dim % rank for dim in dims}


def along(flow: Flow, op: Op) -> None:
    """Reductions, softmax, flips and the like, along the axes in `dim` or `dims`, which may disappear."""
    layout = flow.layout(op, op.inputs[0])
    if not layout or len(op.inputs) > 1 or layout.axis in axes_of(op):
        return flow.pin_inputs(op, _MIXES)
    dropped = len(op.outputs[0].shape) < len(op.inputs[0].shape)
    axis = layout.axis - sum(dropped and dim < layout.axis for dim in axes_of(op))
    for output in op.outputs:
        flow.assign(op, output, axis, layout.ids)


def lookup(flow: Flow, op: Op) -> None:
    """Indexing by tensors, as in an embedding or a table of relative positions. Channels lie on another axis."""
    table, result = op.inputs[0], op.outputs[0]
    for index in op.inputs[1:]:
        flow.pin(op, flow.identities(index), "takes them for positions")
    rank = len(table.shape)
    indexed = [op.args.get("dim", 0) % rank]
    if op.name == "index":
        indexed = [axis for axis, index in enumerate(op.args["indices"]) if index]
    others = [axis for axis in range(rank) if table.shape[axis] > 1 and not indexed[0] <= axis <= indexed[-1]]
    layout = Layout(others[-1], flow.channels(op, table, others[-1])) if table.name and others else None
    layout = layout or flow.layouts.get(table.id)
    if not layout or layout.axis not in others or len(indexed) <= indexed[-1] - indexed[0]:
        return flow.pin_inputs(op, "picks among them")
    if table.name:
        flow.blend(layout.ids)
    flow.assign(op, result, layout.axis + (len(result.shape) - rank) * (layout.axis > indexed[0]), layout.ids)


def factory(flow: Flow, op: Op) -> None:
    """A new tensor, taken to be sized after the channels that it will meet on axis 1."""
    if shape := op.outputs[0].shape:
        axis = min(1, len(shape) - 1)
        flow.assign(op, op.outputs[0], axis, flow.fresh(shape[axis]))
