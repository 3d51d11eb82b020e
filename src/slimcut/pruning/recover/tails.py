"""Find where each layer's error should be measured: past its BatchNorm, and past the residual add if it feeds one."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from slimcut.graph.layers import BATCH_NORMS, LayerCall, layer_call, macs_of
from slimcut.graph.trace import Op, Trace, Value


@dataclass(frozen=True)
class Tail:
    """The operations after a layer that only scale and shift each channel, and that nothing else branches from."""

    norm: Op | None = None
    add: Op | None = None
    rectified: bool = False  # a ReLU follows, so negative values are all alike
    bias: str | None = None  # the layer's own, if no other layer uses it

    @property
    def steps(self) -> tuple[str, ...]:
        return ("norm",) * bool(self.norm) + ("add",) * bool(self.add)


def step_of(op: Op) -> str:
    return "norm" if op.name in BATCH_NORMS else op.name


def find_tails(trace: Trace, samples: int) -> dict[str, Tail]:
    """By weight name. Layers whose rows the weights choose, as in a detector's second stage, are left out."""
    readers: dict[int, list[Op | None]] = defaultdict(list, {value.id: [None] for value in trace.outputs})
    for op in trace.ops:
        for value in op.inputs:
            readers[value.id].append(op)
    calls: list[tuple[Op, LayerCall]] = []
    chosen = False
    for op in trace.ops:
        chosen |= op.data_dependent
        if (call := layer_call(op)) and not (chosen and op.outputs[0].shape[0] != samples):
            calls.append((op, call))
    uses = Counter(value.name for op in trace.ops if layer_call(op) or op.name in BATCH_NORMS for value in op.inputs)

    def only_reader(op: Op) -> Op | None:
        found = readers[op.outputs[0].id]
        return found[0] if len(found) == 1 else None

    tails: dict[str, Tail] = {}
    ends: dict[str, Op] = {}
    adders: list[tuple[int, str, Op]] = []
    for layer, call in calls:
        op = layer
        own = call.bias and call.bias.shape == op.outputs[0].shape[1:2] and uses[call.bias.name] == uses[call.weight]
        tail = tails[call.weight] = Tail(bias=call.bias.name if call.bias and own else None)
        if uses[call.weight] > 1:
            continue
        following = only_reader(op)
        if following and _is_private_norm(following, uses):
            tails[call.weight] = replace(tail, norm=following)
            op, following = following, only_reader(following)
        ends[call.weight] = op
        if following and _is_plain_add(following, op, layer.args[call.input_arg]):
            adders.append((macs_of(layer), call.weight, following))
    # Of two branches that meet, the one with more to fit repairs the sum.
    by_sum = {add.outputs[0].id: (name, add) for _, name, add in sorted(adders, key=lambda adder: adder[0])}
    for name, add in by_sum.values():
        tails[name], ends[name] = replace(tails[name], add=add), add
    for name, end in ends.items():
        last = only_reader(end)
        if last and (last.name == "relu" or (last.name == "hardtanh" and last.args["min_val"] == 0)):
            tails[name] = replace(tails[name], rectified=True)
    return tails


def _is_private_norm(op: Op, uses: Counter[str | None]) -> bool:
    if op.name not in BATCH_NORMS or op.args.get("training") or not op.args.get("running_mean"):
        return False
    return all(value.name and uses[value.name] == 1 for value in op.inputs[1:])


def _is_plain_add(op: Op, source: Op, layer_input: Value) -> bool:
    """Not `x += layer(x)`, which overwrites what the layer read."""
    if op.name != "add" or op.args.get("alpha", 1) != 1:
        return False
    return op.outputs[0].shape == source.outputs[0].shape and op.outputs[0].storage != layer_input.storage
