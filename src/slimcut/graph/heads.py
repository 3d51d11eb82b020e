"""What a cut of attention must respect and update: the class's ties, its stored sizes, and the softmax scale."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from slimcut.graph.attention import Attention, scale_of
from slimcut.graph.flow import Flow, Ids, Pin
from slimcut.graph.layers import layer_call
from slimcut.graph.projections import query_rows
from slimcut.graph.rules import VIEWS
from slimcut.graph.trace import Trace

TIED = "its class ties the size of all heads together to its width"
_COUNT = re.compile(r"(^|_)(n|num|nb)_?([a-z_]+_)?heads?$|(^|_)heads(_|$)|^(n?h|head)$|head_(count|num)")
_SIZE = re.compile(r"head|key|val|qk|kv|attn|attention|inner|^d[hkv]?$|(^|_)(d_[kv]|kd|[qkv]_(dim|ch))")
_OF_VALUES = re.compile(r"val|(^|_)v(_|$)|^d[hv]?$")


@dataclass(frozen=True)
class Scale:
    """A softmax scale that follows the size of a head. The queries then shrink as much as it grows."""

    dims: Ids
    rows: Mapping[str, Ids]  # of the stored tensors that make the queries
    attributes: Mapping[str, float]  # that hold a power of the size, with the exponent


@dataclass(frozen=True)
class Heads:
    """One attention, as a flow has found it."""

    module: str
    ids: Ids  # of the places in a head's queries and keys; or in a flow by heads, of the heads
    values: Ids  # of the places in its values
    tied: bool  # whether the heads' size can only fall with the width of the layer's input
    scale: Scale | None


def follow_heads(flow: Flow, trace: Trace, attention: Attention, model: nn.Module, tied: bool = False) -> Heads:
    """Once the flow has been through the trace. `tied` is what an earlier flow has found."""
    op, none = trace.ops[attention.scores], flow.fresh(0)
    around = [trace.ops[at] for at in sorted(attention.around)]
    tied = tied or isinstance(model.get_submodule(attention.module), nn.MultiheadAttention)
    holders = {name: vars(model.get_submodule(name)) for name in {op.module, *(each.module for each in around)}}
    held = {f"{name}.{key}".lstrip("."): each for name, own in holders.items() for key, each in own.items()}
    operands = (attention.queries, attention.values or attention.keys)
    keys, values = (
        layout.ids if (layout := flow.layouts.get(value.id)) and layout.axis == axis * (not flow.by_heads) else none
        for value, axis in operands
    )
    sizes = [value.shape[axis] for value, axis in operands]
    if flow.by_heads:
        heads = keys[: _period(keys)]
        flow.pins.append((heads if tied else none, Pin(TIED, module=attention.module)))
        totals = [np.repeat(heads, size) for size in sizes]
        flow.sizes.update(_stored_sizes(held, [heads, np.unique(values)], totals))
        return Heads(attention.module, heads, none, tied, None)

    tied = any([tied, *(flow.falls_back(each) for each in around if each.name in VIEWS.split())])
    if len(keys) == len(values) > 0:  # one attribute may hold both, and fused kernels need them equal
        flow.balance(np.concatenate([keys, values]), 2)
    for trunk in _trunks(flow, trace, attention) if tied else ():
        for ids in (each for each in (keys, values) if len(each) and not len(trunk) % len(each)):
            flow.balance(np.concatenate([trunk, np.tile(ids, len(trunk) // len(ids))]), 2)
    counts = [1, *(each for name, each in held.items() if type(each) is int and each > 1 and _named(_COUNT, name))]
    flow.sizes.update(_stored_sizes(held, [], [np.tile(ids, count) for count in counts for ids in (keys, values)]))
    usual = math.isclose(scale_of(trace.ops[at] for at in attention.scalings), sizes[0] ** -0.5, rel_tol=1e-6)
    scale = None
    if len(keys) and usual != flow.falls_back(op) and (rows := query_rows(trace, attention)):
        floats = {
            name: each for name, each in held.items() if type(each) is float and not _named("drop|^p$|ratio", name)
        }
        powers = {
            name: power for name in floats for power in (-0.5, 0.5) if math.isclose(floats[name], sizes[0] ** power)
        }
        scale = Scale(keys, rows, powers)
    return Heads(attention.module, keys, values, tied, scale)


def _named(pattern: re.Pattern[str] | str, name: str) -> bool:
    return bool(re.search(pattern, name.rpartition(".")[2]))


def _period(ids: Ids) -> int:
    """The same heads recur for each sample and window."""
    lengths = (each for each in range(1, len(ids) + 1) if not len(ids) % each)
    return next((each for each in lengths if (ids.reshape(-1, each) == ids[:each]).all()), 0)


def _trunks(flow: Flow, trace: Trace, attention: Attention) -> Iterator[Ids]:
    """What the layer that makes the queries reads."""
    wanted = [attention.queries[0]]
    while wanted and (op := trace.maker(wanted.pop())):
        if call := layer_call(op):
            yield flow.identities(op.args[call.input_arg])
        else:
            wanted = list(op.inputs[:1])


def _stored_sizes(held: Mapping[str, object], counts: Sequence[Ids], sizes: Sequence[Ids]) -> dict[str, list[Ids]]:
    """By their names and values. Other lines than the reshape may compute with them, so no replay points at them."""
    found = {}
    for name, value in held.items():
        if type(value) is int and value > 1 and (_named(_COUNT, name) or _named(_SIZE, name)):
            fitting = [ids for ids in (counts if _named(_COUNT, name) else sizes) if len(ids) == value]
            if fitting:
                found[name] = [fitting[-1 if _named(_OF_VALUES, name) else 0]]
    return found
