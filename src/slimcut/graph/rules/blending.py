"""Rules for operations in which each channel acts on all the others: statistics over channels, and attention.

A cut leaves these working on the channels that stay. That is checked, but it is not the same function.
"""

from slimcut.graph.flow import Flow, Layout
from slimcut.graph.layers import PRODUCTS
from slimcut.graph.rules.channelwise import along, axes_of
from slimcut.graph.trace import Op


def reduction(flow: Flow, op: Op) -> None:
    layout = flow.layouts.get(op.inputs[0].id)
    if op.name in ("max", "min") and len(op.outputs) > 1 and op.outputs[1].id in flow.used and layout:
        return along(flow, op)  # an index into the channels would change with their numbers
    return flow.blend(layout.ids) if layout and layout.axis in axes_of(op) else along(flow, op)


def layer_norm(flow: Flow, op: Op) -> None:
    source, *vectors = op.inputs
    first = len(source.shape) - len(op.args["normalized_shape"])
    layout = flow.layout(op, source)
    for vector in vectors:
        if layout and layout.axis >= first:
            flow.tie(layout.ids, flow.channels(op, vector, layout.axis - first))
        else:
            flow.pin(op, flow.identities(vector), "joins them to a tensor of fixed width")
    if layout:
        flow.blend(layout.ids[: None if layout.axis >= first else 0])
        flow.assign(op, op.outputs[0], *layout)


def group_norm(flow: Flow, op: Op) -> None:
    """With one channel in each group, the number of groups follows the cut."""
    ids = flow.channels(op, op.inputs[0], 1)
    for vector in op.inputs[1:]:
        flow.tie(ids, flow.channels(op, vector, 0))
    flow.balance(ids, op.args["group"] % len(ids))
    flow.blend(ids)
    flow.assign(op, op.outputs[0], 1, ids)


def product(flow: Flow, op: Op) -> None:
    """Channels that meet, along the batch or in the sum, become one. Others pass on, and a result holds one axis."""
    operands = [op.args[key] for key in PRODUCTS[op.name]]
    left, right = (flow.layout(op, each) for each in operands)
    result: Layout | None = None
    if left and right and (left.axis, right.axis) in ((0, 0), (2, 1)):
        flow.tie(left.ids, right.ids)
        if left.axis:
            flow.blend(left.ids)
            flow.contracted.append(left.ids)
        else:
            result = left
    else:
        found = sorted(zip(operands, (left, right), (1, 2), strict=True), key=lambda each: -flow.how_sure(each[0]))
        for _, layout, free in found:
            if layout and layout.axis == free and not result:
                result = layout
            elif layout:
                flow.pin(op, layout.ids, "joins them to a tensor of fixed width")
    if op.name == "baddbmm":
        added = op.args["self"]
        if result and len(added.shape) == 3 and added.shape[result.axis] > 1:
            flow.tie(result.ids, flow.channels(op, added, result.axis))
        else:
            flow.pin(op, flow.identities(added), "takes another axis for the channels")
    if result:
        flow.assign(op, op.outputs[0], *result)
