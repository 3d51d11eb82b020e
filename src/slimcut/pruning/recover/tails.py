"""Find where each layer's error should be measured: past its BatchNorm, and past the residual add if it feeds one."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from slimcut.graph.layers import BATCH_NORMS, LayerCall, layer_call, macs_of
from slimcut.graph.rules.reshaping import axes_order
from slimcut.graph.trace import Op, Trace, Value

REARRANGING = {"view", "_unsafe_view", "clone", "alias", "permute", "transpose"}
_CHOOSING = {"topk", "sort", "argsort"}


@dataclass(frozen=True)
class Tail:
    """The operations after a layer that only scale and shift each channel, and that nothing else branches from."""

    norm: Op | None = None
    scale: str | None = None  # a stored vector, as in a transformer's layer scale
    add: Op | None = None
    axis: int = 1  # of the channels at its end, where the other axes are still in their order
    rectified: bool = False  # a ReLU follows, so negative values are all alike
    bias: str | None = None  # the layer's own, if no other layer uses it

    @property
    def steps(self) -> tuple[str, ...]:
        return ("norm",) * bool(self.norm) + ("mul",) * bool(self.scale) + ("add",) * bool(self.add)


def step_of(op: Op) -> str:
    return "norm" if op.name in BATCH_NORMS else op.name


def find_tails(trace: Trace, samples: int) -> dict[str, Tail]:
    """By the key of each layer's calls."""
    calls = _steady_calls(trace, samples)
    uses = Counter(value.name for op in trace.ops if layer_call(op) or op.name in BATCH_NORMS for value in op.inputs)
    tails: dict[str, Tail] = {}
    ends: dict[str, tuple[Value, int]] = {}
    adders: list[tuple[int, str, Op, str | None, int]] = []
    for layer, call in calls:
        own = call.bias and call.bias.shape == layer.outputs[0].shape[1:2] and uses[call.bias.name] == uses[call.weight]
        tail = tails[call.key] = Tail(bias=call.bias.name if call.bias and own else None)
        if uses[call.weight] > 1:
            continue
        following, value, axis = _next(trace, end := layer.outputs[0], 1)
        if following and axis == 1 and _is_private_norm(following, uses):
            tails[call.key] = replace(tail, norm=following)
            following, value, axis = _next(trace, end := following.outputs[0], 1)
        ends[call.key] = end, 1
        if scale := following and _vector_of(trace, following, value, axis):
            following, value, axis = _next(trace, following.outputs[0], axis)
        if following and _is_plain_add(following, value, layer.args[call.input_arg]):
            adders.append((macs_of(layer), call.key, following, scale or None, axis))
    # Of two branches that meet, the one with more to fit repairs the sum.
    by_sum = {adder[2].outputs[0].id: adder for adder in sorted(adders, key=lambda adder: adder[0])}
    for _, name, add, scale, axis in by_sum.values():
        tails[name], ends[name] = replace(tails[name], scale=scale, add=add, axis=axis), (add.outputs[0], axis)
    for name, place in ends.items():
        last = _next(trace, *place)[0]
        if last and (last.name == "relu" or (last.name == "hardtanh" and last.args["min_val"] == 0)):
            tails[name] = replace(tails[name], rectified=True)
    return tails


def _steady_calls(trace: Trace, samples: int) -> list[tuple[Op, LayerCall]]:
    """Without the layers whose rows the weights choose, as in a detector's second stage."""
    calls, learnt, chosen = [], set[int](), False
    for op in trace.ops:
        deciding = op.inputs[1:] if op.name == "index" else op.inputs
        if (call := layer_call(op)) and not (chosen and op.outputs[0].shape[0] != samples):
            calls.append((op, call))
        chosen |= (
            not call and (op.data_dependent or op.name in _CHOOSING) and any(each.id in learnt for each in deciding)
        )
        if call or any(each.id in learnt for each in op.inputs):
            learnt.update(each.id for each in op.outputs)
    return calls


def _next(trace: Trace, value: Value, axis: int) -> tuple[Op | None, Value, int]:
    """The only operation that computes with a tensor, past any that keep its rows in order, and what it takes."""
    while (op := trace.only_reader(value)) and op.name in REARRANGING:
        old, new = value.shape, op.outputs[0].shape
        if op.name in ("permute", "transpose"):
            others = [each for each in axes_order(op) if each != axis]
            moved = [axes_order(op).index(axis)] * (others == sorted(others))
        else:
            before = math.prod(old[:axis])
            moved = [at for at, size in enumerate(new) if size == old[axis] and math.prod(new[:at]) == before]
        if not moved:
            return None, value, axis
        value, axis = op.outputs[0], moved[0]
    return op, value, axis


def _vector_of(trace: Trace, op: Op, value: Value, axis: int) -> str | None:
    """The stored tensor by which the operation scales each channel, if that is what it does."""
    others = [each for each in op.inputs if each != value]
    if op.name != "mul" or len(others) != 1 or op.outputs[0].shape != value.shape:
        return None
    [vector], back = others, len(value.shape) - axis
    if len(vector.shape) < back or not math.prod(vector.shape) == vector.shape[-back] == value.shape[axis]:
        return None
    view = trace.maker(vector)
    return vector.name or (view.inputs[0].name if view and view.name == "view" else None)


def _is_private_norm(op: Op, uses: Counter[str | None]) -> bool:
    if op.name not in BATCH_NORMS or op.args.get("training") or not op.args.get("running_mean"):
        return False
    return all(value.name and uses[value.name] == 1 for value in op.inputs[1:])


def _is_plain_add(op: Op, source: Value, layer_input: Value) -> bool:
    """Not `x += layer(x)`, which overwrites what the layer read."""
    if op.name != "add" or op.args.get("alpha", 1) != 1:
        return False
    return op.outputs[0].shape == source.shape and op.outputs[0].storage != layer_input.storage
