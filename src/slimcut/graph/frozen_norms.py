"""Recognise a frozen BatchNorm, which torchvision, timm and others write out as `x * scale + shift`."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from slimcut.graph._dispatch import Norm
from slimcut.graph.trace import Op


def with_frozen_gammas(model: nn.Module, ops: Sequence[Op]) -> tuple[Op, ...]:
    """The operations, with `gamma` set on those that apply such a module's weight or bias to a feature map."""
    frozen = {
        name
        for name, module in model.named_modules()
        if not isinstance(module, Norm) and all(hasattr(module, key) for key in ("running_var", "weight", "bias"))
    }
    if not frozen:
        return tuple(ops)
    marked = []
    made_of: dict[int, set[str]] = {}  # for a value that is computed from stored tensors alone
    scaled: set[int] = set()
    for op in ops:
        sources = [{value.name} if value.name else made_of.get(value.id) for value in op.inputs]
        names = set[str]().union(*filter(None, sources))
        if op.inputs and all(sources):
            made_of.update({value.id: names for value in op.outputs})
        elif op.module in frozen and op.outputs:
            scales = op.name == "mul" and f"{op.module}.weight" in names
            shifts = op.name == "add" and f"{op.module}.bias" in names and any(v.id in scaled for v in op.inputs)
            if scales or shifts:
                scaled.add(op.outputs[0].id)
                op = replace(op, gamma=f"{op.module}.weight")
        marked.append(op)
    return tuple(marked)
