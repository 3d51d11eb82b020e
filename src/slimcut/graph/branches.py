"""Record the code that a model runs only for inputs of another shape, so that cuts are proved for it too."""

import copy
import dis
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import nn

from slimcut.graph.example import batch_size, tensors_in
from slimcut.graph.record import record
from slimcut.graph.state import copy_with, stored_tensors
from slimcut.graph.trace import Op, Trace

_SMALLEST_SIDE, _LARGE_SIDE, _LARGEST_SIDE, _LARGEST_BATCH = 4, 768, 2049, 64
_CHEAP = 100_000  # numbers in an input
_MOST_VALUES = 2**28  # in one tensor
_MOST_NEAR = 9  # sizes near the numbers in the code
_INCIDENTAL = {"clone", "view", "_unsafe_view", "alias", "as_strided"}  # torch picks among these by the strides

Shapes = tuple[tuple[int, ...], ...]


def other_branches(model: nn.Module, example: Any, known: Sequence[Trace]) -> list[Trace]:
    """One eval-mode trace for each trial shape at which the model runs a line of its own code in a new way."""
    found: list[Trace] = []
    tried: list[Shapes] = []
    seen = set[tuple[str, ...]]().union(*map(_steps, known))
    largest = max(_CHEAP, 2 * sum(each.numel() for each in tensors_in(example)))
    for shapes in dict.fromkeys(_trial_shapes(model, example, known)):
        if sum(map(math.prod, shapes)) <= largest:
            steps = _glance(copy_with(model, {}, share=True), example, shapes)
        else:  # on the meta device, where size costs nothing but some operations have other names
            hollow = _hollow(model, example)
            steps = _glance(*hollow, shapes).difference(*(_glance(*hollow, each) for each in (None, *tried)))
        if not steps <= seen:
            seen |= steps
            tried.append(shapes)
            found.append(record(copy_with(model, {}, share=True), example, shapes=shapes))
    return [trace for trace in found if not trace.error]


def _glance(model: nn.Module, example: Any, shapes: Shapes | None) -> set[tuple[str, ...]]:
    try:
        trace = record(model, example, intercept=_within_memory, shapes=shapes, follow=False)
    except ValueError:  # its own `train` method refuses the meta device
        return set()
    return set() if trace.error else _steps(trace)


def _within_memory(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
    """Attention over a large image could not be recorded, and its tables are made on the CPU even for a meta model."""
    shapes = [value.shape for value in op.inputs]
    sizes = [*shapes, args.get("size") or (), torch.broadcast_shapes(*shapes) if op.pointwise else ()]
    if max(map(math.prod, sizes)) > _MOST_VALUES:
        raise RuntimeError("The input is too large to try.")
    return run()


def _hollow(model: nn.Module, example: Any) -> tuple[nn.Module, Any]:
    twin = copy_with(model, {name: each.detach().to("meta") for name, each in stored_tensors(model).items()})
    return twin, copy.deepcopy(example, {id(each): each.detach().to("meta") for each in tensors_in(example)})


def _steps(trace: Trace) -> set[tuple[str, ...]]:
    """Two slices of the channels on one line differ by their bounds. Other arguments follow the input's size."""
    return {
        (op.module, op.source, op.name, repr((op.args["start"], op.args["end"])) * (op.args["dim"] == 1))
        if op.name == "slice"
        else (op.module, op.source, op.name)
        for op in trace.ops
        if op.name not in _INCIDENTAL and not op.source.startswith("torch/")
    }


@cache
def _decisions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """The instructions on the lines where a function decides something, other than whether to raise."""
    steps = list(dis.get_instructions(code))
    lines = {
        each.positions.lineno
        for each, following in pairwise(steps)
        if each.positions
        and (each.opname == "COMPARE_OP" or each.opname.endswith(("IF_TRUE", "IF_FALSE", "OR_POP")))
        and following.opname not in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
    }
    return tuple(each for each in steps if each.positions and each.positions.lineno in lines)


def _bounds(model: nn.Module, readers: Iterable[tuple[str, CodeType]]) -> set[int]:
    """The numbers with which this code decides something."""
    numbers: list[Any] = []
    for module, code in readers:
        for each in _decisions(code):
            if each.opname == "LOAD_ATTR":
                numbers.append(getattr(model.get_submodule(module), each.argval, None))
            elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                numbers.append(each.argval)
    flat = (each for number in numbers for each in (number if isinstance(number, tuple) else [number]))
    return {each for each in flat if type(each) is int and each > 1}


def _trial_shapes(model: nn.Module, example: Any, traces: Sequence[Trace]) -> Iterator[Shapes]:
    """Other batch sizes; smaller, larger, odd and oblong maps; and sizes on both sides of each number in the code."""
    readers = {(module, code) for trace in traces for module, code in trace.shape_readers if _decisions(code)}
    if not readers:
        return
    bounds, modules = _bounds(model, readers), {module for module, _ in readers}
    shapes = [tuple(each.shape) for each in tensors_in(example)]
    maps = [shape for shape in shapes if len(shape) > 2]
    count, side = batch_size(example), maps[0][-1] if maps else 1

    def scaled(batch: int, *factors: float) -> Shapes:
        return tuple(
            (
                *([batch] if shape[:1] == (count,) else shape[:1]),
                *shape[1:2],
                *(max(1, round(size * factors[axis % len(factors)])) for axis, size in enumerate(shape[2:])),
            )
            if shape
            else ()
            for shape in shapes
        )

    for batch in sorted({1, 3, 1 + max((each for each in bounds if each <= _LARGEST_BATCH), default=2)}):
        if batch != count:
            yield scaled(batch, 1)
    if not maps:
        return
    # The code may be looking at a feature map, which is smaller than the input by the strides before it.
    values = (value for call in traces[0].calls if call.name in modules for value in call.inputs)
    strides = {max(1, round(side / value.shape[-1])) for value in values if len(value.shape) == len(maps[0])}
    near = {stride * (each + step) for each in bounds if each > 4 for step in (-1, 0, 1) for stride in strides}
    sizes = {side // 4, side // 2, side + 1, 2 * side, _LARGE_SIDE, *sorted(near)[:_MOST_NEAR], *sorted(near)[-1:]}
    for size in sorted(sizes):
        if _SMALLEST_SIDE <= size <= (_LARGEST_SIDE if len(maps[0]) < 5 else 2 * side) and size != side:
            yield scaled(1, size / side)
    yield from (scaled(1, 1, 2), scaled(1, 2, 1))
