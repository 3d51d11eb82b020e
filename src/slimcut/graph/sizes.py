"""Widths that a module stores as attributes, as in `x.split(self.sizes, 1)`, and the channels that they count.

Such an attribute is updated with the cut, like a convolution's `in_channels`. It qualifies only if the very
expression that failed a replay reads it, and its value is a width of that operation; the next replay is the proof.
"""

import numpy as np
from torch import nn

from slimcut.graph._dispatch import BatchNorm
from slimcut.graph.flow import Flow, Ids
from slimcut.graph.rules import SPLITS, VIEWS
from slimcut.graph.rules.joining import slice_of
from slimcut.graph.state import is_size
from slimcut.graph.trace import ModuleCall, Op, Trace


def stored_sizes(flow: Flow, op: Op) -> dict[str, list[Ids]]:
    """For each such attribute, by its dotted name, the channels that it or each of its entries counts."""
    if not op.attributes or not op.outputs:
        return {}
    inputs, outputs = (
        [flow.layouts[value.id].ids for value in values if value.id in flow.layouts]
        for values in (op.inputs, op.outputs)
    )
    widths = [*outputs, *inputs]
    if op.name == "slice" and inputs:
        start, end, _ = slice_of(op).indices(len(inputs[0]))
        widths = [inputs[0][:start], inputs[0][:end], *widths]
    found = {}
    for name, value in op.attributes.items():
        if isinstance(value, int):
            counted = [ids for ids in widths if len(ids) == value > 1][:1]
        elif op.args.get("size") == value and (layout := flow.layouts.get(op.outputs[0].id)) and -1 not in value:
            counted = [layout.ids if axis == layout.axis else flow.fresh(size) for axis, size in enumerate(value)]
        else:
            counted = outputs if op.name in SPLITS.split() and tuple(map(len, outputs)) == value else []
        if counted:
            found[f"{op.module}.{name}".lstrip(".")] = counted
    return found


def norm_sizes(flow: Flow, call: ModuleCall, module: nn.Module) -> dict[str, list[Ids]]:
    """Those of a normalisation layer, which may store no tensor from which to read its new width."""
    layout = flow.layouts.get(call.inputs[0].id) if call.inputs else None
    if not layout:
        return {}
    names = ["num_features"] if isinstance(module, BatchNorm) and not list(module.state_dict()) else []
    names += ["num_channels", "num_groups"] * isinstance(module, nn.GroupNorm)
    found = {name: [layout.ids] for name in names if getattr(module, name) == len(layout.ids)}
    if is_size(shape := vars(module).get("normalized_shape")) and shape:
        sizes = [shape] if isinstance(shape, int) else list(shape)
        # One size may be that of another axis than the last, as in a LayerNorm over the channels of a map.
        axis = layout.axis - len(call.inputs[0].shape) + len(sizes) if len(sizes) > 1 else 0
        if axis >= 0 and sizes[axis] == len(layout.ids):
            found["normalized_shape"] = [
                layout.ids if at == axis else flow.fresh(size) for at, size in enumerate(sizes)
            ]
    return {f"{call.name}.{name}".lstrip("."): ids for name, ids in found.items()}


def tie_to_inputs(flow: Flow, trace: Trace, call: ModuleCall) -> None:
    """The second reading of a module's reshapes: that they take the width of its input for other channels'."""
    given = flow.layouts.get(call.inputs[0].id) if call.inputs else None
    for op in trace.ops[call.start : call.stop] if given else ():
        if op.module == call.name and op.name in VIEWS.split() and op.outputs:
            old, new = (flow.layouts.get(each[0].id) for each in (op.inputs, op.outputs))
            if given and old and new and len(given.ids) == len(old.ids) == len(new.ids) and flow.falls_back(op):
                flow.balance(np.concatenate([given.ids, old.ids]), 2)
