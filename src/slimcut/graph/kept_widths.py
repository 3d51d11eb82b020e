"""Widths that a module keeps for later, such as `num_features`, or the `c` by which its export code splits.

The forward pass does not use them, so no replay can find them. An attribute qualifies by its name, or because another
method of its class sizes something with it; its value must be a width that the module really sees.
"""

import dis
import re
from collections.abc import Iterator
from functools import cache
from types import FunctionType

from torch import nn

from slimcut.graph._dispatch import Conv, Norm
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Ids
from slimcut.graph.state import is_size
from slimcut.graph.trace import ModuleCall, Value, owner

_WIDTH = re.compile(r"chan|feat|planes|filters|hidden|width|(^|_)(c\d?|chs?|dims?|inp|oup|n[if]|mid)(_|$)")
_OTHER = re.compile(
    r"im(age|g)|patch|kernel|window|stride|depth|head(s|_dim)|class|group|base_|mult|div|ratio|max|min_"
)
_INPUT = re.compile(r"(^|_)(in|inp|input|ni|c1)(_|$|planes|chan)")
_OUTPUT = re.compile(r"(^|_)(out|oup|output|nf|c2)(_|$|planes|chan)")
_LAST = re.compile(r"num_features|head_hidden|last|feat(ure)?_dim")  # what the head reads
_SIZING = {"split", "narrow", "view", "reshape", "unflatten", "zeros", "Linear", "Conv1d", "Conv2d", "BatchNorm2d"}
_SMALLEST = 4  # less is more likely an axis or a count of layers


def kept_widths(model: nn.Module, graph: ChannelGraph) -> dict[str, list[Ids]]:
    """For each such attribute, by its dotted name, the channels that it or each of its entries counts."""
    found: dict[str, list[Ids]] = {}
    modules = dict(model.named_modules())
    for call in graph.traces[0].calls:
        module = modules[call.name]
        for key, value in () if isinstance(module, Conv | nn.Linear | Norm) else vars(module).items():
            name = f"{call.name}.{key}".lstrip(".")
            if name in graph.sizes or name in found or not is_size(value) or _OTHER.search(key):
                continue
            if _WIDTH.search(key) or key in _used_as_sizes(type(module).__mro__):
                counted = _counted(graph, call, key, value if isinstance(value, list | tuple) else [value])
                if counted and not all(graph.pinned[ids].all() for ids in counted):
                    found[name] = counted
    return found


def _counted(graph: ChannelGraph, call: ModuleCall, key: str, widths: list[int] | tuple[int, ...]) -> list[Ids]:
    """Empty unless every one of the widths is seen."""
    layouts = graph.layouts[0]
    seen = [layouts[value.id].ids for value in _candidates(graph, call, key, len(widths) > 1) if value.id in layouts]
    counted = [next((ids for ids in seen if len(ids) == width >= _SMALLEST), None) for width in widths]
    return [] if any(ids is None for ids in counted) else [ids for ids in counted if ids is not None]


def _candidates(graph: ChannelGraph, call: ModuleCall, key: str, several: bool) -> Iterator[Value]:
    """The likeliest first. Several tensors may have the same width now, and differ after a cut."""
    trace = graph.traces[0]
    ops = trace.ops[call.start : call.stop]
    made = [value for op in ops for value in op.outputs[:1]]
    if _INPUT.search(key):
        yield from call.inputs
    elif _OUTPUT.search(key) or _LAST.search(key):
        yield from reversed(made)
    else:
        children = [each for each in trace.calls if call.start <= each.start < each.stop <= call.stop]
        ends = [
            value for each in children if owner(each.name) == call.name for value in trace.ops[each.stop - 1].outputs
        ]
        own = [value for op in ops if op.module == call.name for value in op.outputs]
        yield from (*ends * several, *own, *ends, *made, *call.inputs)


@cache
def _used_as_sizes(bases: tuple[type, ...]) -> frozenset[str]:
    """The attributes that the class's methods read on a line that splits, slices, reshapes or builds a layer."""
    names: set[str] = set()
    for base in (each for each in bases if not each.__module__.startswith(("torch.nn", "builtins"))):
        for method in (
            each for key, each in vars(base).items() if isinstance(each, FunctionType) and key != "__init__"
        ):
            steps = [(each.positions.lineno, each) for each in dis.get_instructions(method) if each.positions]
            sizing = {line for line, each in steps if "_SLICE" in each.opname or str(each.argval) in _SIZING}
            names.update(each.argval for line, each in steps if line in sizing and each.opname == "LOAD_ATTR")
    return frozenset(names)
