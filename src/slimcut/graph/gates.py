"""Find how large a |gamma| stands between each channel and the layers that read it.

A channel's gate is the largest, over all paths to a consumer, of the smallest |gamma| on that path. If the gate is 0
the channel is a constant, and if some path passes no BatchNorm it is infinite.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Ids, Layout
from slimcut.graph.layers import BATCH_NORMS, layer_call
from slimcut.graph.rules import COPIES, FACTORIES, LIKE, RESAMPLING, SPLITS, VIEWS
from slimcut.graph.trace import Op, Trace, Value

Scores = NDArray[np.float64]

# A product is constant when both factors are, or when one is zero. So each tensor carries two rows: the gate, and
# the |gamma| that would make it zero along with beta. These operations turn zero into zero.
_KEEP_ZERO = {
    *f"{COPIES} {RESAMPLING} {SPLITS} {VIEWS} permute transpose expand slice select unbind cat stack mean sum".split(),
    *("relu", "hardtanh", "leaky_relu", "silu", "hardswish", "gelu", "mish", "elu", "tanh"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "native_dropout", "constant_pad_nd", "neg"),
}
_BLANK = set(f"{FACTORIES} {LIKE}".split())


def magnitudes(gamma: torch.Tensor) -> Scores:
    return gamma.detach().abs().cpu().double().numpy()


def gamma_name(op: Op) -> str | None:
    """The stored scale of a BatchNorm call."""
    weight = op.args.get("weight") if op.name in BATCH_NORMS else None
    return weight.name if weight else op.gamma


def channel_gates(
    graph: ChannelGraph, tensors: Mapping[str, torch.Tensor], homes: Collection[str] | None = None
) -> Scores:
    """Given `homes`, the weights of the layers that can take in a constant, the gates are those of an exact cut.

    Where a constant cannot be folded exactly, only BatchNorms that make the channel zero then count. At a padded
    border, for one, the shift of a later BatchNorm could not be removed without changing the output.
    """
    gates = np.zeros(len(graph.pin_of))
    for trace, layouts in zip(graph.traces, graph.layouts, strict=True):
        _follow(trace, layouts, tensors, gates, homes)
    gates[graph.pinned | graph.is_head] = gates[graph.blended] = np.inf
    return gates


def _follow(
    trace: Trace,
    layouts: Mapping[int, Layout],
    tensors: Mapping[str, torch.Tensor],
    gates: Scores,
    homes: Collection[str] | None,
) -> None:
    carried: dict[int, Scores] = {}
    aliases: dict[int, list[Value]] = defaultdict(list)
    uses = Counter(call.weight for call in map(layer_call, trace.ops) if call)
    for op in trace.ops:
        sources = [(layouts[value.id].ids, carried[value.id]) for value in op.inputs if value.id in carried]
        call = layer_call(op)
        # A layer that is called twice has one bias for two constants.
        no_home = call and (uses[call.weight] > 1 or not (call.depthwise or call.weight in (homes or ())))
        if homes is not None and (no_home or _depends_on_position(op)):
            sources = [(ids, rows[[1, 1]]) for ids, rows in sources]
        if call and not call.depthwise:
            for ids, rows in sources:
                np.maximum.at(gates, ids, rows[0])
        for output in (value for value in op.outputs if value.id in layouts):
            ids = layouts[output.id].ids
            carried[output.id] = rows = _through(op, [_at(ids, *source) for source in sources], len(ids), tensors)
            if len(op.inputs) > 1 and output.storage == op.inputs[0].storage:  # written in place: views see it too
                for alias in aliases[output.storage]:
                    carried[alias.id] = np.maximum(carried[alias.id], _at(layouts[alias.id].ids, ids, rows))
            aliases[output.storage].append(output)


def _depends_on_position(op: Op) -> bool:
    """Whether the operation turns a constant other than zero into a map that is not constant."""
    if op.name == "convolution":
        return bool(op.args["transposed"] or any(op.args["padding"]))
    padded = op.name == "constant_pad_nd" or (op.name.startswith("avg_pool") and any(op.args["padding"]))
    return padded or (op.pointwise and any(v.name and sum(size > 1 for size in v.shape) > 1 for v in op.inputs))


def _at(wanted: Ids, ids: Ids, rows: Scores) -> Scores:
    """Each wanted channel's largest value among the positions that hold it, or 0 if none does."""
    if np.array_equal(wanted, ids):
        return rows
    channels, inverse = np.unique(np.concatenate([ids, wanted]), return_inverse=True)
    largest = np.zeros((len(channels), 2))
    np.maximum.at(largest, inverse[: len(ids)], rows.T)
    return largest[inverse[len(ids) :]].T


def _through(op: Op, inputs: list[Scores], width: int, tensors: Mapping[str, torch.Tensor]) -> Scores:
    never = np.full(width, np.inf)
    call = layer_call(op)
    if call and not call.depthwise:
        return np.stack([never, never])
    if op.name in _BLANK:
        return np.stack([np.zeros(width), never])
    if op.name == "_prelu_kernel":  # the slopes turn zero into zero, whatever they are
        return inputs[0]
    # An operand that has no channels of its own, such as a spatial mask, may vary with the input.
    varies = sum(value.name is None and np.prod(value.shape) > 1 for value in op.inputs) > len(inputs)
    if varies and op.name not in ("cat", "constant_pad_nd") and op.name not in BATCH_NORMS:
        inputs = [*inputs, np.stack([never, never])]
    gate, zero = np.max(inputs, axis=0) if inputs else (np.zeros(width), never)
    if name := gamma_name(op):
        zero = magnitudes(tensors[name])
    elif op.name == "mul" and inputs:
        zero = np.min(inputs, axis=0)[1]
    elif not _keeps_zero(op, len(inputs)):
        zero = never
    return np.stack([np.minimum(gate, zero), zero])


def _keeps_zero(op: Op, operands: int) -> bool:
    if call := layer_call(op):
        return not call.bias
    if op.name == "div":
        return not isinstance(op.args["other"], Value)
    if op.name in ("add", "sub"):
        return operands == 2 or op.args["other"] == 0  # Python's sum() starts from 0
    return op.name in _KEEP_ZERO
