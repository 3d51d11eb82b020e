"""Build the channel graph: apply the rules to recorded traces, then pin whatever they cannot vouch for."""

from collections.abc import Collection, Mapping

import numpy as np
from torch import nn

from slimcut.graph._dispatch import BatchNorm
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.fallbacks import Fallback, reach
from slimcut.graph.flow import PIN_INPUTS, Flow, Ids, Layout, Pin, StoredAxis, components
from slimcut.graph.layers import BATCH_NORMS, layer_call
from slimcut.graph.rules import apply_rule
from slimcut.graph.sizes import stored_sizes
from slimcut.graph.state import stored_tensors
from slimcut.graph.trace import Site, Trace, owner, within


def build_graph(
    model: nn.Module, traces: tuple[Trace, ...], fallbacks: Mapping[Site, Fallback], unused: Collection[str] = ()
) -> ChannelGraph:
    flow = Flow(
        {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()},
        {site: fallback.level for site, fallback in fallbacks.items()},
    )
    # No data will pass through a layer that runs only at another shape, so it could not be refitted.
    idle = _idle_layers(model, tuple(trace for trace in traces if trace.shapes is None), unused)
    modules = dict(model.named_modules())
    layouts = []
    for trace in traces:
        flow.layouts = {}
        for op in trace.ops:
            apply_rule(flow, op)
            if sizes := stored_sizes(flow, op):
                flow.resizable.add(op.site)
                flow.sizes.update(sizes if flow.resized(op) else {})
            if op.name in BATCH_NORMS and len(op.inputs) == 1 and isinstance(modules[op.module], BatchNorm):
                # It stores no tensor from which to read its new width.
                flow.sizes[f"{op.module}.num_features"] = [flow.channels(op, op.inputs[0], 1)]
        for value in trace.outputs:
            flow.pins.append((flow.identities(value), Pin("they are an output of the model")))
        _pin_hidden_aliases(flow, trace)
        _pin_fallbacks(flow, trace, fallbacks)
        for call in trace.calls:
            if call.name in idle:
                flow.pins += [(flow.identities(value), idle[call.name]) for value in trace.values_in(call)]
        layouts.append(flow.layouts)
    return _assemble(flow, traces, layouts)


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


def _assemble(flow: Flow, traces: tuple[Trace, ...], layouts: list[dict[int, Layout]]) -> ChannelGraph:
    number = components(flow.count, flow.ties)
    numbered = tuple({key: Layout(axis, number[ids]) for key, (axis, ids) in each.items()} for each in layouts)
    stored = {key: StoredAxis(number[ids], groups) for key, (ids, groups) in flow.stored.items()}
    producers: dict[str, Ids] = {}
    depthwise: dict[str, Ids] = {}
    norms: dict[str, Ids] = {}
    consumers: dict[str, Ids] = {}
    for trace, layout in zip(traces, numbered, strict=True):
        for op in trace.ops:
            call = layer_call(op) if op.outputs else None
            if call and call.depthwise:
                depthwise[_layer_name(call.weight)] = stored[call.weight, 0].ids
            elif call:
                producers[_layer_name(call.weight)] = stored[call.weight, call.out_axis].ids
                consumers[_layer_name(call.weight)] = stored[call.weight, call.in_axis].ids
            elif op.name in BATCH_NORMS and op.outputs and op.outputs[0].id in layout:
                norms[op.module] = layout[op.outputs[0].id].ids

    everything = np.arange(number.max(initial=-1) + 1)
    pins = [(number[ids], pin) for ids, pin in flow.pins]
    for layers, reason in ((producers, "no layer makes them"), (consumers, "no layer reads them")):
        pins.append((np.setdiff1d(everything, np.concatenate([everything[:0], *layers.values()])), Pin(reason)))
    for ids in (*(axis.ids for axis in stored.values()), *(each.ids for one in numbered for each in one.values())):
        if len(ids) and ids[0] == ids[-1] and (ids == ids[0]).all():
            pins.append((ids[:1], Pin("they can only go all together, which would empty a layer")))
    index_of = {pin: index for index, pin in enumerate(dict.fromkeys(pin for _, pin in pins))}
    pin_of = np.full(len(everything), -1)
    for ids, pin in reversed(pins):  # the earliest reason wins
        pin_of[ids] = index_of[pin]
    return ChannelGraph(
        traces=traces,
        layouts=numbered,
        stored=stored,
        balances=tuple(number[parts] for parts in flow.balances),
        producers=producers,
        depthwise=depthwise,
        norms=norms,
        consumers=consumers,
        pins=tuple(index_of),
        pin_of=pin_of,
        ambiguous=frozenset(flow.ambiguous),
        resizable=frozenset(flow.resizable),
        sizes={name: [number[ids] for ids in counted] for name, counted in flow.sizes.items()},
    )


def _layer_name(weight: str) -> str:
    return weight.removesuffix(".weight")
