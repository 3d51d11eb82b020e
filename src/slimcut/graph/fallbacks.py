"""When a cut fails its replay or its check, decide how little must be given up for the next attempt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import PIN_INPUTS, PIN_MODULE, RESIZE, SECOND_READING, Mask
from slimcut.graph.trace import Trace, Value


@dataclass(frozen=True)
class Fault:
    """The first operation at which a cut model parts from the original."""

    trace: int
    index: int
    why: str  # completes "they reach <operation>, which ..."


@dataclass(frozen=True)
class Fallback:
    level: int
    why: str


def reach(trace: Trace, index: int, level: int) -> Iterator[Value]:
    """The tensors that a fallback at one operation pins."""
    op = trace.ops[index]
    yield from (value for value in op.inputs if value.name is None)
    if level == PIN_INPUTS:
        return
    if level == PIN_MODULE and any(earlier.data_dependent for earlier in trace.ops[: index + 1]):
        # The pass depends on tensor values by now, so nothing later can be replayed.
        yield from (value for later in trace.ops[index:] for value in (*later.inputs, *later.outputs))
        return
    around = [call for call in trace.calls if call.start <= index < call.stop]  # innermost first
    for call in around[: level - PIN_INPUTS][-1:]:
        yield from trace.values_in(replace(call, stop=index + 1))  # a size can only come from what ran before


def loses_channels(graph: ChannelGraph, trace: int, value: Value, keep: Mask) -> bool:
    if value.name is None:
        layout = graph.layouts[trace].get(value.id)
        return layout is not None and not keep[layout.ids].all()
    axes = (graph.stored.get((value.name, axis)) for axis in range(len(value.shape)))
    return any(not keep[axis.ids].all() for axis in axes if axis)


def next_fallback(graph: ChannelGraph, fault: Fault, keep: Mask, before: Fallback | None) -> Fallback | None:
    """The mildest new fallback that would change the failed cut. None if even pinning everything would not."""
    trace = graph.traces[fault.trace]
    op = trace.ops[fault.index]
    tried = before.level if before else -1
    for level, sites in ((RESIZE, graph.resizable), (SECOND_READING, graph.ambiguous)):
        if tried < level and op.site in sites:
            return Fallback(level, fault.why)
    depth = sum(call.start <= fault.index < call.stop for call in trace.calls)
    for level in range(max(tried + 1, PIN_INPUTS), PIN_MODULE + depth + 1):
        if any(loses_channels(graph, fault.trace, value, keep) for value in reach(trace, fault.index, level)):
            return Fallback(level, fault.why)
    return None
