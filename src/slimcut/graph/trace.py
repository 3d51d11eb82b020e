"""A recorded forward pass as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

Site = tuple[str, str]
"""An operation's name and source line. Calls from one site are taken to treat sizes the same way."""

STILL_STORED = {"t", "detach", "alias", "clone", "_to_copy"}
"""Operations whose result, on a parameter or buffer, is followed as that same tensor."""


class Part(NamedTuple):
    """Rows from `start / of` to `stop / of`, as when one weight holds the projections to queries, keys and values."""

    start: int
    stop: int
    of: int


def rows_of(part: Part | None, size: int) -> slice:
    return slice(size * part.start // part.of, size * part.stop // part.of) if part else slice(0, size)


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor at one moment of the pass: an in-place operation makes a new Value on the same storage."""

    id: int
    shape: tuple[int, ...]
    storage: int
    name: str | None = None  # the parameter or buffer that this is, or is a cast or transpose of
    transposed: bool = False
    part: Part | None = None  # if it is only some of that tensor's rows


@dataclass(frozen=True, slots=True)
class Op:
    """One dispatched operation. `args` goes by the schema's names and holds a Value in place of each tensor."""

    name: str  # "convolution" or "add" for ATen, in place or not; "library::name" for the rest
    args: Mapping[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]  # empty if the operation returned no tensor or raised
    module: str
    source: str
    pointwise: bool = False
    data_dependent: bool = False  # from here on, shapes and control flow may depend on tensor values
    attributes: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)  # whole numbers that its call read
    gamma: str | None = None  # the stored scale, if this is a step of a BatchNorm that is written out as arithmetic

    @property
    def site(self) -> Site:
        return self.name, self.source


@dataclass(frozen=True, slots=True)
class ModuleCall:
    """One call of a module, which ran `ops[start:stop]`."""

    name: str
    inputs: tuple[Value, ...]
    start: int
    stop: int
    results: int | None = None  # 0 if it gave a tensor, or the length of a tuple that starts with one


@dataclass(frozen=True)
class Trace:
    ops: tuple[Op, ...]
    calls: tuple[ModuleCall, ...]
    outputs: tuple[Value, ...]
    train: bool
    error: str | None = None  # why the pass stopped early
    shapes: tuple[tuple[int, ...], ...] | None = None  # of the inputs, if not the example's own
    shape_readers: frozenset[tuple[str, CodeType]] = frozenset()  # the modules and their functions that asked for one

    @cached_property
    def makers(self) -> dict[int, int]:
        """By Value.id, the number of the operation that gave it."""
        return {value.id: at for at, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """By Value.id, the numbers of the operations that take it, and -1 if the model returns it."""
        readers = {value.id: [-1] for value in self.outputs}
        for at, op in enumerate(self.ops):
            for value in op.inputs:
                readers.setdefault(value.id, []).append(at)
        return readers

    def maker(self, value: Value) -> Op | None:
        return self.ops[self.makers[value.id]] if value.id in self.makers else None

    def only_reader(self, value: Value) -> Op | None:
        found = self.readers.get(value.id, ())
        return self.ops[found[0]] if len(found) == 1 and found[0] >= 0 else None

    def values_in(self, call: ModuleCall) -> Iterator[Value]:
        """Every tensor that a module call was given or touched."""
        yield from call.inputs
        for op in self.ops[call.start : call.stop]:
            yield from op.inputs
            yield from op.outputs


def within(name: str, module: str) -> bool:
    """Whether a dotted name is the module or lies inside it. The empty name is the whole model."""
    return not module or name == module or name.startswith(module + ".")


def owner(name: str) -> str:
    """The module that holds the named tensor or submodule."""
    return name.rpartition(".")[0]
