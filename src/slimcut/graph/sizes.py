"""Widths that a module stores as attributes, as in `x.split(self.sizes, 1)`, and the channels that they count.

Such an attribute is updated with the cut, like a convolution's `in_channels`. It qualifies only if the very
expression that failed a replay reads it, and its value is a width of that operation; the next replay is the proof.
"""

from slimcut.graph.flow import Flow, Ids
from slimcut.graph.rules import SPLITS
from slimcut.graph.rules.joining import slice_of
from slimcut.graph.trace import Op


def stored_sizes(flow: Flow, op: Op) -> dict[str, list[Ids]]:
    """For each such attribute, by its dotted name, the channels that it or each of its entries counts."""
    if not op.attributes:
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
        else:
            counted = outputs if op.name in SPLITS.split() and tuple(map(len, outputs)) == value else []
        if counted:
            found[f"{op.module}.{name}".lstrip(".")] = counted
    return found
