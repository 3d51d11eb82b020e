"""What the rules write on: an identity for each channel, and the ties, balances and pins between identities."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimcut.graph.trace import Op, Site, Value, rows_of

RESIZE, SECOND_READING, PIN_INPUTS, PIN_MODULE = range(4)
"""How far a site falls back, mildest first. Each level above the last pins one more enclosing module."""

GUESSED, OF_PARAMETER, OF_LAYER = range(3)
"""How sure it is that an axis holds channels."""

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Layout(NamedTuple):
    """Where a tensor holds channels: one axis, and the identity at each position along it."""

    axis: int
    ids: Ids


class StoredAxis(NamedTuple):
    """The identities along one axis of a parameter or buffer.

    With groups, the axis is a grouped convolution's: `ids` spans all groups and each block of axis 0 holds one.
    """

    ids: Ids
    groups: int


@dataclass(frozen=True)
class Pin:
    """Why some channels must stay."""

    reason: str
    operation: str = ""
    module: str = ""
    source: str = ""

    @classmethod
    def at(cls, op: Op, why: str) -> "Pin":
        return cls(f"they reach {op.name}, which {why}", op.name, op.module, op.source)

    def __str__(self) -> str:
        place = ", ".join(filter(None, (self.module, self.source)))
        return f"{self.reason} ({place})" if place else self.reason


class Flow:
    """Follows channels through traces. Identities that are tied are cut or kept together."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        parameters: Collection[str],
        fallbacks: Mapping[Site, int],
        by_heads: bool = False,
    ) -> None:
        """Where attention splits channels into heads, it follows the places in a head, or `by_heads` the heads."""
        self.count, self.by_heads = 0, by_heads
        self.begin((), {})
        self.blended: list[Ids] = []
        self.contracted: list[Ids] = []
        self.stored: dict[tuple[str, int], StoredAxis] = {}
        self.ties: list[tuple[Ids, Ids]] = []
        self.balances: list[Ids] = []
        self.pins: list[tuple[Ids, Pin]] = []
        self.ambiguous: set[Site] = set()
        self.resizable: set[Site] = set()
        self.sizes: dict[str, list[Ids]] = {}
        self._shapes, self._parameters, self._fallbacks = shapes, parameters, fallbacks

    def begin(self, used: Collection[int], attended: Mapping[int, Collection[int]]) -> None:
        """For a new trace, all by Value.id. `attended` lead to attention, each with its axes that get indexed away."""
        self.layouts: dict[int, Layout] = {}
        self.sureness: dict[int, int] = {}
        self.used, self.attended = used, attended

    def surest(self, values: Iterable[Value]) -> list[Value]:
        """Those that may hold channels, the surest first. A stored tensor adapts to the others, so it comes last."""
        holding = (value for value in values if value.name or value.id in self.layouts)
        return sorted(holding, key=lambda value: (bool(value.name), -self.how_sure(value)))

    def how_sure(self, value: Value) -> int:
        return OF_PARAMETER if value.name in self._parameters else self.sureness.get(value.id, GUESSED)

    def fresh(self, size: int) -> Ids:
        self.count += size
        return np.arange(self.count - size, self.count)

    def stored_axis(self, op: Op, name: str, axis: int, groups: int = 1) -> Ids:
        """The identities along an axis of a parameter or buffer: the same ones on every use."""
        size = self._shapes[name][axis] * groups
        if (name, axis) not in self.stored:
            self.stored[name, axis] = StoredAxis(self.fresh(size), groups)
        known = self.stored[name, axis]
        if known.groups == groups:
            return known.ids
        ids = self.fresh(size)
        self.pin(op, np.concatenate([known.ids, ids]), "shares its weight with a layer that groups it differently")
        return ids

    def layout(self, op: Op, value: Value) -> Layout | None:
        """Where `value` holds channels, if it does. A stored tensor is taken to hold them on its last long axis."""
        if value.name is None:
            return self.layouts.get(value.id)
        long = [axis for axis, size in enumerate(value.shape) if size > 1]
        if not long:
            self.pin(op, self.identities(value), "computes with a whole weight")
            return None
        axis = max(long, key=value.shape.__getitem__) if len(value.shape) == 4 else long[-1]  # NCHW or NHWC
        ids = self.channels(op, value, axis)
        if len(long) > 1:  # it differs from place to place, so no zero gamma makes such a channel constant
            self.blend(ids)
        return Layout(axis, ids)

    def channels(self, op: Op, value: Value, axis: int) -> Ids:
        """The identities along `axis`. Channels on another axis are pinned, and so is an axis that has none."""
        if value.name is not None:
            axis = 1 - axis if value.transposed else axis
            for other, size in enumerate(self._shapes[value.name]):
                if other != axis and size > 1:
                    self.pin(op, self.stored_axis(op, value.name, other), "computes with a whole weight")
            ids = self.stored_axis(op, value.name, axis)
            return ids[rows_of(None if axis else value.part, len(ids))]
        layout = self.layouts.get(value.id)
        if layout and layout.axis == axis:
            return layout.ids
        if layout:
            self.pin(op, layout.ids, "takes another axis for the channels")
        ids = self.fresh(value.shape[axis])
        self.pin(op, ids, "joins them to a tensor of fixed width")
        return ids

    def identities(self, value: Value) -> Ids:
        """Every identity that a tensor holds, on any axis."""
        if value.name is None:
            layout = self.layouts.get(value.id)
            return layout.ids if layout else self.fresh(0)
        for axis, size in enumerate(self._shapes[value.name]):
            if (value.name, axis) not in self.stored:
                self.stored[value.name, axis] = StoredAxis(self.fresh(size), 1)
        return np.concatenate([self.fresh(0), *(self.stored[value.name, axis].ids for axis in range(len(value.shape)))])

    def assign(self, op: Op, value: Value, axis: int, ids: Ids) -> None:
        """Say that `value` holds these identities along `axis`."""
        if len(ids) == 1:  # such an axis also broadcasts and squeezes, so it is no longer followed
            self.pin(op, ids, "has only that one channel")
        elif len(ids):
            self.layouts[value.id] = Layout(axis, ids)

    def tie(self, first: Ids, second: Ids) -> None:
        """Unite identities position by position, with broadcasting."""
        if first is not second:
            first, second = np.broadcast_arrays(first, second)
            self.ties.append((first.ravel(), second.ravel()))

    def balance(self, ids: Ids, parts: int) -> None:
        """Demand an equal cut in each of `parts` equal runs."""
        if parts > 1:
            self.balances.append(ids.reshape(parts, -1))

    def blend(self, ids: Ids) -> None:
        """These channels act on others even while they are zero, so that a cut of them is never exact."""
        self.blended.append(ids)

    def pin(self, op: Op, ids: Ids, why: str) -> None:
        """Keep these channels. `why` completes "they reach <operation>, which ..."."""
        if len(ids):
            self.pins.append((ids, Pin.at(op, why)))

    def pin_inputs(self, op: Op, why: str) -> None:
        for value in op.inputs:
            self.pin(op, self.identities(value), why)

    def falls_back(self, op: Op) -> bool:
        """For a rule that can read an operation's sizes two ways: has a replay refuted the first reading?"""
        self.ambiguous.add(op.site)
        return self._fallbacks.get(op.site, -1) >= SECOND_READING

    def resized(self, op: Op) -> bool:
        """Whether the attributes that hold this operation's sizes will be updated with the cut."""
        return self._fallbacks.get(op.site) == RESIZE


def components(size: int, ties: list[tuple[Ids, Ids]]) -> Ids:
    """Number the connected components of `size` nodes from 0, in order of their first node."""
    labels = np.arange(size)
    if ties:
        left, right = (np.concatenate(side) for side in zip(*ties, strict=True))
        while (apart := labels[left] != labels[right]).any():
            left, right = left[apart], right[apart]
            np.minimum.at(labels, np.maximum(labels[left], labels[right]), np.minimum(labels[left], labels[right]))
            while not np.array_equal(jumped := labels[labels], labels):
                labels = jumped
    return np.unique(labels, return_inverse=True)[1]
