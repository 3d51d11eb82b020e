"""A recorded forward pass as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

Site = tuple[str, str]
"""An operation's name and source line. Calls from one site are taken to treat sizes the same way."""

STILL_STORED = {"t", "detach", "alias", "clone", "_to_copy"}
"""Operations whose result, on a parameter or buffer, is followed as that same tensor."""


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor at one moment of the pass: an in-place operation makes a new Value on the same storage."""

    id: int
    shape: tuple[int, ...]
    storage: int
    name: str | None = None  # the parameter or buffer that this is, or is a cast or transpose of
    transposed: bool = False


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


@dataclass(frozen=True)
class Trace:
    ops: tuple[Op, ...]
    calls: tuple[ModuleCall, ...]
    outputs: tuple[Value, ...]
    train: bool
    error: str | None = None  # why the pass stopped early
    shapes: tuple[tuple[int, ...], ...] | None = None  # of the inputs, if not the example's own
    shape_readers: frozenset[tuple[str, CodeType]] = frozenset()  # the modules and their functions that asked for one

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
