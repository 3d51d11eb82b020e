"""Recover without data. A channel with gamma = 0 still emits act(beta); move that constant into its consumers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from slimcut.graph._dispatch import Conv
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores, magnitudes
from slimcut.graph.layers import BATCH_NORMS, layer_call
from slimcut.graph.record import record
from slimcut.graph.state import constants, copy_with, stored_tensors
from slimcut.graph.trace import Op, Trace, owner
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import Plan, plan_for
from slimcut.pruning.score.gamma import gamma_channels
from slimcut.pruning.verify.check import kept_inputs, kept_outputs, without_chance


class _Home(NamedTuple):
    """The stored vector that takes in a constant added to a layer's output."""

    name: str | None  # None where batch statistics remove it anyway
    sign: int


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
    traces = [trace for trace in graph.traces if trace.shapes is None and constant.any()]
    for trace in reversed(traces):  # eval mode last, so that it has the last word
        homes = _homes(model, example, trace)
        shifts.update(_shifts(reference, example, trace.train, plan, plan_for(graph, ~constant), homes))
    totals = {name: torch.stack(each).mean(0) for name, each in shifts.items() if any(map(torch.any, each))}
    plan = replace(plan, biases=tuple(owner(name) for name in totals if name not in tensors))
    smaller = cut(model, plan)
    with torch.no_grad():
        for name, tensor in stored_tensors(smaller).items():
            if name in totals:
                tensor += totals[name]
    return smaller, plan


def _shifts(
    reference: nn.Module, example: Any, train: bool, plan: Plan, removed: Plan, homes: Mapping[str, _Home]
) -> dict[str, list[torch.Tensor]]:
    """What to add to which stored vector, once for each call that feeds it."""
    lost: list[torch.Tensor | None] = []

    def intercept(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
        if call := layer_call(op):
            inputs = args[call.input_arg]
            lost.append(None)
            if (mask := kept_inputs(removed, call, inputs)) is not None:
                with_them, without = (run(**{call.input_arg: each}) for each in (inputs.where(~mask, 0), inputs * 0))
                lost[-1] = _typical(kept_outputs(plan, call, with_them - without))
        return without_chance(op, args, run)

    trace = record(reference, example, train, intercept)
    shifts = defaultdict(list)
    for call, amount in zip(filter(None, map(layer_call, trace.ops)), lost, strict=True):
        if amount is not None and (home := homes.get(call.weight)) and home.name:
            shifts[home.name].append(home.sign * amount)
    return shifts


def _typical(output: torch.Tensor) -> torch.Tensor:
    """Each channel's value away from the borders, or its mean on a map so small that it is mostly border."""
    values = output.movedim(1, 0).flatten(1)
    median = values.median(1, keepdim=True).values
    interior = torch.isclose(values, median, rtol=1e-3, atol=1e-6).float().mean() > 0.5
    return median[:, 0] if interior else values.mean(1)


def foldable(model: nn.Module, example: Any, graph: ChannelGraph) -> set[str]:
    """The weights of the layers that can take in a constant."""
    return {name for trace in graph.traces if trace.shapes is None for name in _homes(model, example, trace)}


def _homes(model: nn.Module, example: Any, trace: Trace) -> dict[str, _Home]:
    """By weight: the running mean of the layer's BatchNorm, its bias, or a new bias that it is seen to read."""
    fixed = constants(model)
    calls = [(op, call) for op in trace.ops if op.outputs and (call := layer_call(op))]
    users = Counter(name for _, name in {(call.weight, call.bias and call.bias.name) for _, call in calls})
    homes, bare = {}, {}
    for op, call in calls:
        layer = model.get_submodule(op.module)
        norm = trace.only_reader(op.outputs[0])
        if norm and norm.name in BATCH_NORMS and norm.inputs[0].id == op.outputs[0].id:
            mean = norm.args.get("running_mean")
            homes[call.weight] = _Home(mean.name if mean else None, -1)
        elif (bias := call.bias) and bias.name and bias.shape == op.outputs[0].shape[1:2]:
            if fixed.isdisjoint((call.weight, bias.name)) and users[bias.name] == 1:
                homes[call.weight] = _Home(bias.name, 1)
        elif isinstance(layer, Conv | nn.Linear) and layer.bias is None and call.weight not in fixed:
            bare[op.module] = call.weight
    if bare:
        given = record(cut(model, Plan(biases=tuple(bare)), share=True), example, trace.train)
        for op in () if given.error and not trace.error else given.ops:
            call = layer_call(op)
            if call and call.bias and bare.get(op.module) == call.weight and owner(call.bias.name or "") == op.module:
                homes[call.weight] = _Home(call.bias.name, 1)
    return homes
