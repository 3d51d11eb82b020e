"""Recover without data. A channel with gamma = 0 still emits act(beta); move that constant into its consumers."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from slimcut.graph._dispatch import Conv
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores, magnitudes
from slimcut.graph.layers import BATCH_NORMS, LayerCall, layer_call
from slimcut.graph.record import record
from slimcut.graph.state import copy_with, stored_tensors
from slimcut.graph.trace import Op, Trace, owner
from slimcut.pruning.check import kept_inputs, kept_outputs, without_chance
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import Plan, plan_for
from slimcut.pruning.scores import gamma_channels


def cut_and_fold(
    model: nn.Module, example: Any, graph: ChannelGraph, keep: Mask, gates: Scores
) -> tuple[nn.Module, Plan]:
    """Exact where the removed gammas are zero, except at padded borders."""
    plan = plan_for(graph, keep)
    tensors = stored_tensors(model)
    constant = ~keep & (gates < float("inf"))
    silenced = {}
    for name, ids in gamma_channels(graph).items():
        closed = torch.from_numpy(constant[ids] & (magnitudes(tensors[name]) <= gates[ids]))
        silenced[name] = tensors[name].detach().masked_fill(closed.to(tensors[name].device), 0)
    reference = copy_with(model, silenced, share=True)

    shifts: dict[str, list[torch.Tensor]] = defaultdict(list)
    for trace in reversed(graph.traces) if constant.any() else ():  # eval mode last, so that it has the last word
        shifts.update(_shifts(reference, example, trace.train, plan, plan_for(graph, ~constant)))
    totals = {name: torch.stack(each).mean(0) for name, each in shifts.items() if any(map(torch.any, each))}
    plan = replace(plan, biases=tuple(owner(name) for name in totals if name not in tensors))
    smaller = cut(model, plan)
    with torch.no_grad():
        for name, tensor in stored_tensors(smaller).items():
            if name in totals:
                tensor += totals[name]
    return smaller, plan


def _shifts(
    reference: nn.Module, example: Any, train: bool, plan: Plan, constants: Plan
) -> dict[str, list[torch.Tensor]]:
    """What to add to which stored vector, once for each call that feeds it."""
    lost: list[torch.Tensor | None] = []

    def intercept(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
        if call := layer_call(op):
            inputs = args[call.input_arg]
            lost.append(None)
            if (mask := kept_inputs(constants, call, inputs)) is not None:
                with_them, without = (run(**{call.input_arg: each}) for each in (inputs.where(~mask, 0), inputs * 0))
                lost[-1] = _typical(kept_outputs(plan, call, with_them - without))
        return without_chance(op, args, run)

    trace = record(reference, example, train, intercept)
    norm_after = _sole_norms(trace)
    shifts = defaultdict(list)
    calls = [(op, call) for op in trace.ops if (call := layer_call(op))]
    for (op, call), amount in zip(calls, lost, strict=True):
        if amount is None:
            continue
        if norm := norm_after.get(op.outputs[0].id):
            if (mean := norm.args.get("running_mean")) and mean.name:  # batch statistics remove a constant anyway
                shifts[mean.name].append(-amount)
        elif bias := _bias_name(reference, op, call):
            shifts[bias].append(amount)
    return shifts


def _typical(output: torch.Tensor) -> torch.Tensor:
    """Each channel's value away from the borders, or its mean on a map so small that it is mostly border."""
    values = output.movedim(1, 0).flatten(1)
    median = values.median(1, keepdim=True).values
    interior = torch.isclose(values, median, rtol=1e-3, atol=1e-6).float().mean() > 0.5
    return median[:, 0] if interior else values.mean(1)


def _sole_norms(trace: Trace) -> dict[int, Op]:
    """The BatchNorm call that is a tensor's only reader, by the tensor's id."""
    readers = Counter(value.id for values in (trace.outputs, *(op.inputs for op in trace.ops)) for value in values)
    return {op.inputs[0].id: op for op in trace.ops if op.name in BATCH_NORMS and readers[op.inputs[0].id] == 1}


def _bias_name(model: nn.Module, op: Op, call: LayerCall) -> str | None:
    """The layer's bias, or the name of the one that it can be given."""
    if call.bias:
        return call.bias.name if call.bias.shape == op.outputs[0].shape[1:2] else None
    layer = model.get_submodule(op.module)
    if not isinstance(layer, Conv | nn.Linear) or layer.bias is not None:
        return None
    own = layer.weight is getattr(model.get_submodule(owner(call.weight)), "weight", None)
    return f"{op.module}.bias" if own and call.weight.endswith("weight") else None
