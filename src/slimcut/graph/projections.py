"""Find which rows and columns of which layers make the queries, keys and values of each head, and read its output.

The operations in between are run again on the channels' numbers, so no layout has to be assumed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from slimcut.graph.attention import Attention, Operand, factor_of, onward, way_to
from slimcut.graph.flow import Ids
from slimcut.graph.layers import LAYER_NORMS, LayerCall, layer_call
from slimcut.graph.rules import COPIES, SPLITS, VIEWS
from slimcut.graph.trace import Op, Trace, Value, rows_of

Stretch = tuple[str, slice]
"""Some rows of a stored tensor. With no name, so many zeros."""


@dataclass(frozen=True)
class Projection:
    call: LayerCall
    bias: tuple[Stretch, ...]  # which make up its bias, in order
    places: Ids  # (heads, size): the outputs of the layer that make each head, or its inputs that read it
    reads: bool = False


def _moved(trace: Trace, numbers: torch.Tensor, results: Iterable[Value]) -> torch.Tensor:
    for value in results:
        op = trace.ops[trace.makers[value.id]]
        if op.name in VIEWS.split():
            numbers = numbers.reshape(value.shape)
        elif op.name not in COPIES.split() and not factor_of(op):
            settings = [each for key, each in op.args.items() if key not in ("self", "implicit")]
            moved = getattr(torch.ops.aten, op.name)(numbers, *settings)
            numbers = moved if isinstance(moved, torch.Tensor) else moved[op.outputs.index(value)]
    return numbers


def _source(trace: Trace, value: Value) -> Op | None:
    """The last operation that did more than move or scale."""
    way = way_to(trace, value)
    return trace.maker(trace.ops[trace.makers[way[0].id]].inputs[0] if way else value)


def _stretches(trace: Trace, bias: Value | None) -> tuple[Stretch, ...] | None:
    """None if it is not stored, or put together from what is."""
    if bias is None or (bias.name and len(bias.shape) == 1):
        return ((bias.name, slice(0, bias.shape[0])),) if bias and bias.name else ()
    op = trace.maker(bias)
    if op and op.name in COPIES.split():
        return _stretches(trace, op.inputs[0])
    if op and op.name in ("zeros", "zeros_like", "new_zeros") and len(bias.shape) == 1:
        return (("", slice(0, bias.shape[0])),)
    if op and op.name in SPLITS.split() and op.inputs[0].name:
        start = sum(each.shape[0] for each in op.outputs[: op.outputs.index(bias)])
        return ((op.inputs[0].name, slice(start, start + bias.shape[0])),)
    pieces = [_stretches(trace, each) for each in op.inputs] if op and op.name == "cat" else [None]
    return tuple(each for piece in pieces for each in piece or ()) if all(pieces) else None


def _plain_layer(op: Op | None) -> LayerCall | None:
    call = layer_call(op) if op else None
    return call if call and call.groups == 1 and not call.out_axis else None


def _making(trace: Trace, operand: Operand) -> Projection | None:
    """With one row of places for each matrix of the batch."""
    value, axis = operand
    op = _source(trace, value)
    if not op or not (call := _plain_layer(op)) or (bias := _stretches(trace, call.bias)) is None:
        return None
    shape = op.outputs[0].shape
    numbers = torch.arange(shape[1], dtype=torch.int32).view(-1, *[1] * (len(shape) - 2)).expand(shape)
    numbers = _moved(trace, numbers, way_to(trace, value)).movedim(axis, 2)
    return Projection(call, bias, numbers[:, 0].long().numpy()) if (numbers == numbers[:, :1]).all() else None


def _reading(trace: Trace, result: Value, axis: int) -> Projection | None:
    way = [result, *onward(trace, result)]
    op = trace.only_reader(way[-1])
    if not op or not (call := _plain_layer(op)) or op.args[call.input_arg] != way[-1]:
        return None
    count, size = result.shape[0], result.shape[axis]
    numbers = torch.arange(count * size).view(count, 1, size).expand(-1, result.shape[3 - axis], -1).movedim(2, axis)
    numbers = _moved(trace, numbers, way[1:]).movedim(1, -1).flatten(0, -2)
    columns = torch.arange(numbers.shape[1]).expand_as(numbers)
    places = torch.full((count * size,), -1).index_put_((numbers,), columns)
    alone = torch.equal(places[numbers], columns) and places.min() >= 0
    return Projection(call, (), places.view(count, size).numpy(), True) if alone else None


def free_bases(trace: Trace, attention: Attention) -> Iterator[tuple[Projection, Projection]]:
    """Pairs that act only through their product: queries with keys, and values with the layer that reads the heads.

    Any invertible matrix may be applied to each head of the first, if its inverse is applied to the second.
    """
    operands = filter(None, (attention.queries, attention.keys, attention.values))
    own = {trace.makers[each.id] for value, _ in operands for each in way_to(trace, value)}

    def private(operand: Operand) -> Projection | None:
        """Unless something else reads it on its way, as a convolution of the values does."""
        steps = (trace.ops[trace.makers[each.id]] for each in way_to(trace, operand[0]))
        readers = {at for op in steps for at in trace.readers[op.inputs[0].id]}
        return _making(trace, operand) if readers <= own and trace.only_reader(operand[0]) else None

    pairs = [(private(attention.queries), private(attention.keys))]
    if attention.values and attention.mixing:
        result = trace.ops[attention.mixing].outputs[0]
        pairs.append((private(attention.values), _reading(trace, result, attention.values[1])))
    for first, second in pairs:
        if first and second:
            one, other = np.split(np.unique(np.hstack([first.places, second.places]), axis=0), 2, 1)
            if len(np.unique(one)) == one.size == len(np.unique(other)):  # no head is shared
                yield replace(first, places=one), replace(second, places=other)


def query_rows(trace: Trace, attention: Attention) -> dict[str, Ids]:
    """The rows of the stored tensors that scale the queries and nothing else. Empty if there are none."""
    op, made = _source(trace, attention.queries[0]), _making(trace, attention.queries)
    if op and made:
        rows, part = np.unique(made.places), made.call.part
        whole = op.outputs[0].shape[1] * part.of // (part.stop - part.start) if part else 0
        found, done = {made.call.weight: rows + rows_of(part, whole).start}, 0
        for name, stretch in made.bias:
            own, done = rows - done, done + stretch.stop - stretch.start
            found[name] = own[(own >= 0) & (own < stretch.stop - stretch.start)] + stretch.start
        return {name: rows for name, rows in found.items() if name and len(rows)}
    vectors = [each for each in op.inputs if each.name] if op and op.name in (*LAYER_NORMS, "mul") else []
    return {str(each.name): np.arange(each.shape[0]) for each in vectors if len(each.shape) == 1}
