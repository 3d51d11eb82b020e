"""Rules for layers with weights: where channels are made, normalised and consumed."""

import numpy as np

from slimcut.graph.flow import Flow
from slimcut.graph.layers import DEFORMED, layer_call
from slimcut.graph.trace import Op


def weighted(flow: Flow, op: Op) -> None:
    """A convolution or linear layer consumes its input channels and makes new ones, unless it is depthwise."""
    call = layer_call(op)
    if call is None:
        return flow.pin_inputs(op, "has no stored weight to cut")
    inputs = flow.channels(op, op.args[call.input_arg], 1)
    width = op.outputs[0].shape[1]
    if call.depthwise:
        rows = flow.stored_axis(op, call.weight, 0)
        flow.tie(rows.reshape(len(inputs), -1), inputs[:, None])
        outputs = inputs if width == len(inputs) else np.repeat(inputs, width // len(inputs))
    else:
        flow.tie(inputs, flow.stored_axis(op, call.weight, call.in_axis, call.groups if call.in_axis else 1))
        outputs = flow.stored_axis(op, call.weight, call.out_axis, call.groups if call.out_axis else 1)
        flow.balance(inputs, call.groups)
        flow.balance(outputs, call.part.of if call.part else call.groups)
        outputs = call.own(outputs)
    if op.name == DEFORMED:
        flow.balance(inputs, op.args["offset_groups"])
        flow.blend(inputs)  # a constant is sampled outside the map too
        for key in ("offset", "mask"):
            flow.pin(op, flow.identities(op.args[key]), "takes them for positions")
    if call.bias and call.bias.shape[-1:] == (width,):
        flow.tie(outputs, flow.channels(op, call.bias, len(call.bias.shape) - 1))
    flow.assign(op, op.outputs[0], 1, outputs)


def batch_norm(flow: Flow, op: Op) -> None:
    ids = flow.channels(op, op.inputs[0], 1)
    for vector in op.inputs[1:]:
        flow.tie(ids, flow.channels(op, vector, 0))
    flow.assign(op, op.outputs[0], 1, ids)
