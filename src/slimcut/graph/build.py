"""Build the channel graph: apply the rules to recorded traces, then pin whatever they cannot vouch for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from slimcut.graph.attention import attended, find_attention
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.fallbacks import Fallback, reach
from slimcut.graph.flow import PIN_INPUTS, Flow, Ids, Layout, Pin, components
from slimcut.graph.heads import Heads, follow_heads
from slimcut.graph.layers import BATCH_NORMS, layer_call
from slimcut.graph.rules import apply_rule
from slimcut.graph.sizes import norm_sizes, stored_sizes, tie_to_inputs
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import Site, Trace, owner, within


def build_graph(
    model: nn.Module,
    traces: tuple[Trace, ...],
    fallbacks: Mapping[Site, Fallback],
    unused: Collection[str] = (),
    heads_of: ChannelGraph | None = None,
) -> ChannelGraph:
    """Given the usual graph as `heads_of`, this is the one that follows whole heads."""
    flow = Flow(
        {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()},
        dict(model.named_parameters()),
        {site: fallback.level for site, fallback in fallbacks.items()},
        heads_of is not None,
    )
    # No data will pass through a layer that runs only at another shape, so it could not be refitted.
    idle = _idle_layers(model, tuple(trace for trace in traces if trace.shapes is None), unused)
    modules = dict(model.named_modules())
    attentions = heads_of.attentions if heads_of else tuple(map(find_attention, traces))
    tied = {each.module for each in heads_of.heads if each.tied} if heads_of else set()
    layouts, heads = [], []
    for trace, found in zip(traces, attentions, strict=True):
        flow.begin(trace.readers, attended(trace, found))
        for op in trace.ops:
            apply_rule(flow, op)
            if sizes := stored_sizes(flow, op):
                flow.resizable.add(op.site)
                flow.sizes.update(sizes if flow.resized(op) else {})
            if layer_call(op) and op.outputs and isinstance(modules[op.module], nn.RNNBase | nn.RNNCellBase):
                flow.pins.append((flow.identities(op.outputs[0]), Pin("they are a recurrent state", module=op.module)))
        heads.append([follow_heads(flow, trace, each, model, each.module in tied) for each in found])
        for value in trace.outputs:
            flow.pins.append((flow.identities(value), Pin("they are an output of the model")))
        _pin_hidden_aliases(flow, trace)
        _pin_fallbacks(flow, trace, fallbacks)
        for call in trace.calls:
            flow.sizes.update(norm_sizes(flow, call, modules[call.name]))
            tie_to_inputs(flow, trace, call)
            if call.name in idle:
                flow.pins += [(flow.identities(value), idle[call.name]) for value in trace.values_in(call)]
        layouts.append(flow.layouts)
    return replace(_assemble(flow, traces, layouts, heads[0]), attentions=attentions)


def _idle_layers(model: nn.Module, traces: tuple[Trace, ...], unused: Collection[str]) -> dict[str, Pin]:
    """For each layer whose weights never ran, the nearest module around it that did: it may feed it anything."""
    used = {value.name for trace in traces for op in trace.ops for value in op.inputs}
    ran = {call.name for trace in traces for call in trace.calls}
    failure = next((f" (train mode stopped with {trace.error})" for trace in traces if trace.error), "")
    idle: dict[str, Pin] = {}
    for name, parameter in model.named_parameters():
        if name not in used and parameter.numel() > 1 and not any(within(name, module) for module in unused):
            layer = caller = owner(name)
            while caller and caller not in ran:
                caller = owner(caller)
            layer = name if layer == caller else layer
            reason = (
                f"{layer} never ran on the example{failure} and may read them; "
                f"give an example that runs it, delete it, or list it in `unused`"
            )
            idle.setdefault(caller, Pin(reason, module=caller))
    return idle


def _pin_hidden_aliases(flow: Flow, trace: Trace) -> None:
    """A tensor that no operation made, on the storage of one that an operation did, took a path we cannot see."""
    made = {value.id for op in trace.ops for value in op.outputs}
    strangers = {
        value.storage: op for op in trace.ops for value in op.inputs if value.id not in made and not value.name
    }
    for op in trace.ops:
        for value in op.outputs:
            if value.storage in strangers:
                flow.pin(strangers[value.storage], flow.identities(value), "reads them through an untraced alias")


def _pin_fallbacks(flow: Flow, trace: Trace, fallbacks: Mapping[Site, Fallback]) -> None:
    for index, op in enumerate(trace.ops):
        fallback = fallbacks.get(op.site)
        if fallback and fallback.level >= PIN_INPUTS:
            for value in reach(trace, index, fallback.level):
                flow.pin(op, flow.identities(value), fallback.why)


def _assemble(
    flow: Flow, traces: tuple[Trace, ...], layouts: Sequence[Mapping[int, Layout]], heads: Sequence[Heads]
) -> ChannelGraph:
    layers: dict[str, Ids] = {}
    producers: dict[str, Ids] = {}
    norms: dict[str, Ids] = {}
    consumers: dict[str, Ids] = {}
    for trace, layout in zip(traces, layouts, strict=True):
        for op in (op for op in trace.ops if op.outputs):
            if call := layer_call(op):
                name = _layer_name(call.weight)
                layers[name] = flow.stored[call.weight, 0 if call.depthwise else call.out_axis].ids
                if not call.depthwise:
                    producers[name], consumers[name] = layers[name], flow.stored[call.weight, call.in_axis].ids
            elif op.name == "embedding" and op.inputs[0].name and op.outputs[0].id in layout:
                name = _layer_name(op.inputs[0].name)
                layers[name] = producers[name] = layout[op.outputs[0].id].ids
            elif op.name in BATCH_NORMS and op.outputs[0].id in layout:
                norms[op.module] = layout[op.outputs[0].id].ids
    none, number = flow.fresh(0), components(flow.count, flow.ties)
    graph = ChannelGraph(
        traces=traces,
        layouts=tuple(layouts),
        stored=flow.stored,
        balances=tuple(flow.balances),
        layers=layers,
        producers=producers,
        norms=norms,
        consumers=consumers,
        blended=np.concatenate([none, *flow.blended]),
        contracted=np.concatenate([none, *flow.contracted]),
        heads=tuple(heads),
        pins=(),
        pin_of=none,
        ambiguous=frozenset(flow.ambiguous),
        resizable=frozenset(flow.resizable),
        sizes=flow.sizes,
    ).renumbered(number)

    everything = np.arange(number.max(initial=-1) + 1)
    pins = [(number[ids], pin) for ids, pin in flow.pins]
    made, read = graph.producers.values(), [*graph.consumers.values(), graph.contracted]
    for some, reason in ((made, "no layer makes them"), (read, "no layer reads them")):
        pins.append((np.setdiff1d(everything, np.concatenate([none, *some])), Pin(reason)))
    for ids in graph.axes():
        if len(ids) and ids[0] == ids[-1] and (ids == ids[0]).all():
            pins.append((ids[:1], Pin("they can only go all together, which would empty a layer")))
    index_of = {pin: index for index, pin in enumerate(dict.fromkeys(pin for _, pin in pins))}
    pin_of = np.full(len(everything), -1)
    for ids, pin in reversed(pins):  # the earliest reason wins
        pin_of[ids] = index_of[pin]
    return replace(graph, pins=tuple(index_of), pin_of=pin_of)


def _layer_name(weight: str) -> str:
    return weight.removesuffix(".weight")
