"""Find the residual blocks of a trace, and the modules to replace so that a block passes its input on unchanged."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from slimcut.graph.layers import layer_call
from slimcut.graph.rules import COPIES, SPLITS, VIEWS
from slimcut.graph.trace import ModuleCall, Op, Trace, Value, within

IDENTITY, ZEROS = "identity", ("zero", "zero, alone", "zero, None")  # by the length of the tuple that holds the zeros
_SAME = {"alias", "clone"}
_KEEP_SIGN = {*_SAME, "max_pool2d_with_indices", "avg_pool2d", "upsample_nearest2d"}
_VIEWING = {*f"{VIEWS} {SPLITS} alias detach permute transpose t slice select expand unbind as_strided".split()}
_KEEP_ZERO = {*f"{COPIES} {VIEWS} mul relu permute transpose native_dropout".split()}


@dataclass(frozen=True)
class Block:
    """One way to make `x + branch(x)` give `x`."""

    stand_ins: tuple[tuple[str, str], ...]  # modules, each with IDENTITY or one of ZEROS
    weights: frozenset[str]  # the stored tensors that only the branch reads

    @property
    def name(self) -> str:
        names = [name for name, _ in self.stand_ins]
        return " to ".join(dict.fromkeys((names[0], names[-1])))

    def holds(self, name: str) -> bool:
        return any(within(name, module) for module, _ in self.stand_ins)


def find_blocks(traces: Sequence[Trace]) -> list[list[Block]]:
    """In forward order, each with its ways, the cleanest first. A way must hold in every trace that runs the block."""
    found = [_Reading(trace).blocks() for trace in traces]
    used = [{value.name for op in trace.ops for value in op.inputs} for trace in traces]

    def holds(way: Block) -> bool:
        pairs = zip(found, used, strict=True)
        return all(way.weights.isdisjoint(names) or any(way in ways for ways in blocks) for blocks, names in pairs)

    return [kept for ways in found[0] if (kept := list(filter(holds, ways)))]


class _Reading:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._ops = trace, trace.ops
        self._makers, self._maker = trace.makers, trace.maker
        self._readers: dict[int | str, set[int]] = defaultdict(set, {value.id: {-1} for value in trace.outputs})
        for at, op in enumerate(trace.ops):
            for value in op.inputs:
                self._readers[value.name or value.id].add(at)
        counts = Counter(call.name for call in trace.calls)
        self._calls = [call for call in trace.calls if call.name and counts[call.name] == 1 and call.inputs]

    def blocks(self) -> list[list[Block]]:
        """Of blocks within blocks, the inner ones."""
        found, sums = [], set[int]()
        for at, op in enumerate(self._ops):
            if op.name != "add" or len(op.inputs) != 2 or op.args.get("alpha", 1) != 1 or not op.outputs:
                continue
            for skip, end in (op.inputs, op.inputs[::-1]):
                start = self._source(skip)
                branch = self._branch(start, end, at) if not skip.name and skip.shape == op.outputs[0].shape else None
                if branch and sums.isdisjoint(branch) and (ways := list(self._ways(start, end, branch, at))):
                    found.append(ways)
                    sums.add(at)
        return found

    def _source(self, value: Value, through: set[str] = _SAME) -> Value:
        while (op := self._maker(value)) and op.name in through:
            value = op.inputs[0]
        return value

    def _branch(self, start: Value, end: Value, add: int) -> set[int] | None:
        """The operations that make `end` of `start` alone, if they hold a layer and nothing else uses their results."""
        branch, wanted = set[int](), [end]
        while wanted:
            value = wanted.pop()
            at = self._makers.get(value.id)
            if self._source(value).id == start.id or at in branch or (value.name and at is None):
                continue
            if at is None or at < self._makers.get(start.id, -1):
                return None
            branch.add(at)
            wanted += self._ops[at].inputs
        ops = [self._ops[at] for at in branch]
        own = [value for op in ops for value in (*op.outputs, *(each for each in op.inputs if each.name))]
        private = all(self._readers[value.name or value.id] <= {*branch, add} for value in own)
        writes = any(_writes(op, start) for op in ops)
        return branch if private and not writes and any(map(layer_call, ops)) else None

    def _ways(self, start: Value, end: Value, branch: set[int], add: int) -> Iterator[Block]:
        weights = frozenset(value.name for at in branch for value in self._ops[at].inputs if value.name)
        whole = (call for call in self._calls if call.start <= min(branch) and add < call.stop)
        for stand_ins in (self._as_a_whole(next(whole, None), start, branch, add), self._in_parts(end, branch)):
            if stand_ins and all(map((block := Block(tuple(stand_ins.items()), weights)).holds, weights)):
                yield block

    def _is_scratch(self, op: Op) -> bool:
        """Such as the buffer that BatchNorm allocates."""
        return not op.inputs and not any(self._readers[value.id] for value in op.outputs)

    def _as_a_whole(self, call: ModuleCall | None, start: Value, branch: set[int], add: int) -> Mapping[str, str]:
        """A module that is the block and no more, but for a last ReLU where its input has been through one."""
        if not call or len(call.inputs) > 1 or call.results != 0 or self._source(call.inputs[0]).id != start.id:
            return {}
        others = [(at, self._ops[at]) for at in range(call.start, call.stop) if at not in branch and at != add]
        rectified = (op := self._maker(self._source(start, _KEEP_SIGN))) and op.name == "relu"
        result = self._ops[add].outputs[0]
        for at, op in others:
            if at > add and op.inputs == (result,) and (op.name in _SAME or (op.name == "relu" and rectified)):
                result = op.outputs[0]
            elif op.name not in _SAME and not self._is_scratch(op):
                return {}
        leaves = any(not call.start <= at < call.stop for at in self._readers[result.id])
        # Its output will be its input, so code that writes to the one must not still need the other.
        written = any(_writes(op, result) for op in self._ops[call.stop :])
        needed = any(not call.start <= at < call.stop for at in self._readers[start.id])
        return {call.name: IDENTITY} if leaves and not (written and needed) else {}

    def _in_parts(self, end: Value, branch: set[int]) -> Mapping[str, str]:
        """The outermost modules of the branch that hold weights. The last one's zeros must reach the sum as zeros."""
        spans = {call: range(call.start, call.stop) for call in self._calls}
        inner = [
            call
            for call, span in spans.items()
            if all(at in branch or self._is_scratch(self._ops[at]) for at in span)
            and call.results in range(len(ZEROS))
            and any(value.name for at in span for value in self._ops[at].inputs)
        ]
        outer = [
            each for each in inner if not any(other is not each and within(each.name, other.name) for other in inner)
        ]

        def is_zero(value: Value) -> bool:
            at = self._makers.get(value.id, -1)
            passed_on = at >= outer[-1].stop and self._ops[at].name in _KEEP_ZERO
            return at in spans[outer[-1]] or (passed_on and any(map(is_zero, self._ops[at].inputs)))

        return {each.name: ZEROS[each.results or 0] for each in outer} if outer and is_zero(end) else {}


def _writes(op: Op, value: Value) -> bool:
    return op.name not in _VIEWING and any(each.storage == value.storage for each in op.outputs)
