"""Find attention in a trace, however it is written: two products of feature maps, between layers.

Fused attention is recorded as the products that it stands for, so there is one form to read.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from slimcut.graph.layers import PRODUCTS, layer_call
from slimcut.graph.rules import COPIES, SPLITS, VIEWS
from slimcut.graph.rules.reshaping import axes_order
from slimcut.graph.trace import Op, Trace, Value

MOVES = {*f"{COPIES} {VIEWS} {SPLITS} permute transpose t expand select unbind slice".split()}

Operand = tuple[Value, int]
"""With the axis of the places in a head. Axis 0 counts the heads of each sample."""


@dataclass(frozen=True)
class Attention:
    """Operations are given by their numbers in the trace."""

    module: str  # the innermost one that holds both its scores and a layer
    scores: int
    mixing: int | None  # where the scores meet the values
    queries: Operand
    keys: Operand
    values: Operand | None
    around: frozenset[int]  # from the layers before it to the next one after it, without them
    scalings: tuple[int, ...]  # that multiply the scores by a number


def find_attention(trace: Trace) -> list[Attention]:
    found: list[Attention] = []
    products = [at for at, op in enumerate(trace.ops) if op.name in PRODUCTS and op.outputs]
    for scores in products:
        if any(scores == each.mixing for each in found):
            continue
        calls = (call for call in trace.calls if call.start <= scores < call.stop)  # innermost first
        call = next((each for each in calls if any(map(layer_call, trace.ops[each.start : scores]))), None)
        if not call:
            continue
        queries, keys = _operands(trace.ops[scores])
        mixing, values = None, None
        for later in (at for at in products if scores < at < call.stop and values is None):
            operands = _operands(trace.ops[later])
            for side in (side for side in (0, 1) if scores in _ancestors(trace, [operands[side]], scores, True)):
                mixing, values = later, (operands[1 - side], 2 - side)
        around = _ancestors(trace, [queries, keys, *([values[0]] if values else [])], call.start)
        around |= {trace.makers[each.id] for each in onward(trace, trace.ops[mixing or scores].outputs[0])}
        steps = [*way_to(trace, queries), *way_to(trace, keys), *onward(trace, trace.ops[scores].outputs[0])]
        scalings = (at for at in (scores, *(trace.makers[each.id] for each in steps)) if factor_of(trace.ops[at]))
        found.append(
            Attention(call.name, scores, mixing, (queries, 2), (keys, 1), values, frozenset(around), tuple(scalings))
        )
    return found


def _operands(op: Op) -> list[Value]:
    return [op.args[key] for key in PRODUCTS[op.name]]


def _ancestors(trace: Trace, values: Sequence[Value], first: int, through_layers: bool = False) -> set[int]:
    found, wanted = set[int](), list(values)
    while wanted:
        at = trace.makers.get(wanted.pop().id, -1)
        if at >= first and at not in found:
            call = layer_call(trace.ops[at])
            if through_layers or not call or call.depthwise:
                found.add(at)
                wanted += trace.ops[at].inputs
    return found


def factor_of(op: Op) -> float | None:
    """The number by which an operation multiplies its result, if it takes one."""
    other: Any = op.args.get("alpha" if op.name == "baddbmm" else "other")
    if op.name not in ("mul", "div", "baddbmm") or not isinstance(other, int | float) or not other:
        return None
    return 1 / other if op.name == "div" else other


def scale_of(ops: Iterable[Op]) -> float:
    return math.prod(factor_of(op) or 1 for op in ops)


def _passes_on(op: Op) -> bool:
    return op.name in MOVES or (op.name not in PRODUCTS and bool(factor_of(op)))


def way_to(trace: Trace, value: Value) -> list[Value]:
    """The results of the operations that only moved or scaled numbers to give this one, in order and with it."""
    op = trace.maker(value)
    return [*way_to(trace, op.inputs[0]), value] if op and _passes_on(op) and not value.name else []


def onward(trace: Trace, value: Value) -> Iterator[Value]:
    """The results of such operations on it, for as long as nothing branches."""
    while (op := trace.only_reader(value)) and _passes_on(op) and len(op.outputs) == 1:
        yield (value := op.outputs[0])


def attended(trace: Trace, attentions: Iterable[Attention]) -> dict[int, set[int]]:
    """By Value.id, the tensors around attention, each with its axes that are indexed away, as that of q, k and v is."""
    found: dict[int, set[int]] = defaultdict(set)
    for at in sorted((at for each in attentions for at in each.around), reverse=True):
        op = trace.ops[at]
        later = set[int]().union(*(found[value.id] for value in op.outputs))
        if not op.inputs or not op.outputs or not (rank := len(op.inputs[0].shape)):
            continue
        if op.name in ("select", "unbind") or (op.name in SPLITS.split() and op.outputs[0].shape[op.args["dim"]] == 1):
            found[op.inputs[0].id].add(op.args["dim"] % rank)
        elif op.name in ("permute", "transpose"):
            found[op.inputs[0].id].update(axes_order(op)[axis] for axis in later)
        elif op.inputs[0].shape == op.outputs[0].shape:
            found[op.inputs[0].id].update(later)
    return dict(found)
