"""Keep the residual blocks that a model really runs without."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from slimcut.graph.blocks import Block, find_blocks
from slimcut.graph.record import record
from slimcut.graph.trace import Trace
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import Plan


def without(blocks: Iterable[Block]) -> Plan:
    return Plan(removed={name: kind for block in blocks for name, kind in block.stand_ins})


def removable_blocks(model: nn.Module, example: Any, traces: Sequence[Trace]) -> list[Block]:
    """The trace shows that the stand-ins pass a block's input on. A replay shows that nothing else has changed."""
    found = find_blocks(traces)
    cleanest = [ways[0] for ways in found]
    if not found or runs_without(cleanest, model, example, traces):
        return cleanest
    working = (next((way for way in ways if runs_without([way], model, example, traces)), None) for ways in found)
    return list(filter(None, working))


def runs_without(blocks: Sequence[Block], model: nn.Module, example: Any, traces: Sequence[Trace]) -> bool:
    """In every mode, each other stored tensor must be used as before, on the same shapes, and for the same outputs."""
    gone = frozenset[str]().union(*(block.weights for block in blocks))

    def outline(trace: Trace) -> list[object]:
        ops = (op for op in trace.ops if any(value.name and value.name not in gone for value in op.inputs))
        steps = [(op.name, [(value.name, value.shape) for value in op.inputs]) for op in ops]
        return [steps, [value.shape for value in trace.outputs], bool(trace.error)]

    return all(
        outline(record(cut(model, without(blocks), share=True), example, trace.train, shapes=trace.shapes))
        == outline(trace)
        for trace in traces
    )
