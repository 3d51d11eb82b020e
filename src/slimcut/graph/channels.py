"""The channel graph: which channels of a model can be removed, with what, and why the rest must stay."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from slimcut.graph.attention import Attention
from slimcut.graph.flow import Ids, Layout, Mask, Pin, StoredAxis, components
from slimcut.graph.heads import TIED, Heads
from slimcut.graph.trace import Site, Trace, Value


@dataclass(frozen=True)
class Group:
    """Layers that share output channels, such as all those that add into one residual trunk."""

    layers: tuple[str, ...]
    norms: tuple[str, ...]
    consumers: tuple[str, ...]
    ids: Ids
    pins: Mapping[Pin, int]  # how many channels each pin holds

    @property
    def name(self) -> str:
        return self.layers[0]

    @property
    def channels(self) -> int:
        return len(self.ids)

    @property
    def prunable(self) -> int:
        return self.channels - sum(self.pins.values())

    def describe_pins(self) -> list[str]:
        return [
            f"{self.name} keeps {'all' if count == self.channels else f'{count} of'} {self.channels} channels: {pin}"
            for pin, count in self.pins.items()
        ]


@dataclass(frozen=True)
class ChannelGraph:
    """Channels are numbered from 0. One number stands for every tensor position that is cut with it.

    In attention such a number is one place in all the heads. Each head has a number too, which `by_heads` follows
    through the same tensors, and a position stays only if both of its numbers do.
    """

    traces: tuple[Trace, ...]
    layouts: tuple[Mapping[int, Layout], ...]  # for each trace, by Value.id
    stored: Mapping[tuple[str, int], StoredAxis]  # by tensor name and axis
    balances: tuple[Ids, ...]  # each row of one must lose as many channels as its other rows
    layers: Mapping[str, Ids]  # output channels of each convolution, linear layer and embedding, in forward order
    producers: Mapping[str, Ids]  # the same without depthwise ones, which make no new channels
    norms: Mapping[str, Ids]
    consumers: Mapping[str, Ids]  # input channels
    blended: Ids  # a cut of these changes the others, as under LayerNorm
    contracted: Ids  # these are summed over in a product of two feature maps, as queries and keys are
    heads: tuple[Heads, ...]  # for each attention of the first trace
    pins: tuple[Pin, ...]
    pin_of: Ids  # for each channel, an index into `pins`, or -1
    ambiguous: frozenset[Site]  # operations whose rule has a second reading
    resizable: frozenset[Site]  # operations that read their sizes from attributes
    sizes: Mapping[str, list[Ids]]  # the attributes that follow the cut, and the channels that their entries count
    attentions: tuple[list[Attention], ...] = ()  # for each trace
    by_heads: "ChannelGraph | None" = None
    fewest: int = 1  # channels that a cut leaves on each axis

    def renumbered(self, number: Ids) -> "ChannelGraph":
        """Without regard to the pins."""

        def heads(old: Heads) -> Heads:
            scale = old.scale and replace(old.scale, dims=number[old.scale.dims])
            return replace(old, ids=number[old.ids], values=number[old.values], scale=scale)

        named: dict[str, Any] = {
            key: {name: number[ids] for name, ids in getattr(self, key).items()}
            for key in ("layers", "producers", "norms", "consumers")
        }
        return replace(
            self,
            **named,
            layouts=tuple(
                {key: Layout(axis, number[ids]) for key, (axis, ids) in each.items()} for each in self.layouts
            ),
            stored={key: StoredAxis(number[ids], groups) for key, (ids, groups) in self.stored.items()},
            balances=tuple(number[parts] for parts in self.balances),
            blended=np.unique(number[self.blended]),
            contracted=np.unique(number[self.contracted]),
            heads=tuple(map(heads, self.heads)),
            sizes={name: [number[ids] for ids in counted] for name, counted in self.sizes.items()},
        )

    def with_heads(self, other: "ChannelGraph") -> "ChannelGraph":
        """Of a graph that follows heads, the heads get new numbers, and one pinned number stands for all the rest."""
        # Where this graph has channels along the batch of a product, they are no heads.
        ours = (self.layouts[0].get(each.queries[0].id) for each in self.attentions[0])
        found = [each.ids for each, own in zip(other.heads, ours, strict=True) if not own or own.axis]
        heads, rest = np.unique(np.concatenate([self.pin_of[:0], *found])), len(self.pin_of)
        number = np.full(len(other.pin_of), rest)
        number[heads] = rest + 1 + np.arange(len(heads))
        theirs = np.where(other.pinned[heads], len(self.pins) + 1 + other.pin_of[heads], -1)
        pins: dict[str, Any] = {
            "pins": (*self.pins, Pin("they are not the heads of an attention"), *other.pins),
            "pin_of": np.concatenate([self.pin_of, [len(self.pins)], theirs]),
        }
        return replace(self, **pins, by_heads=replace(other.renumbered(number), **pins))

    @property
    def readings(self) -> tuple["ChannelGraph", ...]:
        return (self, self.by_heads) if self.by_heads else (self,)

    @cached_property
    def is_head(self) -> Mask:
        mask = np.zeros(len(self.pin_of), bool)
        for each in self.by_heads.heads if self.by_heads else ():
            mask[each.ids] = True
        return mask

    def head_sets(self) -> Iterator[tuple[Ids, bool]]:
        """The heads of each attention that can lose some, and whether those can be narrowed instead."""
        for places, heads in zip(self.heads, self.by_heads.heads if self.by_heads else (), strict=False):
            if len(free := np.unique(heads.ids[~self.pinned[heads.ids]])):
                yield free, not self.pinned[places.values].all()

    def axes(self) -> Iterator[Ids]:
        """The channels along every axis of every tensor that has some."""
        for each in self.readings:
            yield from (axis.ids for axis in each.stored.values())
            yield from (layout.ids for layouts in each.layouts for layout in layouts.values())

    def kept(self, trace: int, value: Value, keep: Mask) -> dict[int, Mask]:
        """For each axis of a feature map that holds channels, the positions that stay."""
        masks: dict[int, Mask] = {}
        for axis, ids in filter(None, (each.layouts[trace].get(value.id) for each in self.readings)):
            masks[axis] = keep[ids] & masks.get(axis, True)
        return masks

    @cached_property
    def pinned(self) -> Mask:
        return self.pin_of >= 0

    @cached_property
    def train_only(self) -> Mask:
        """The channels that no pass in eval mode has, such as an auxiliary head's."""
        mask = np.ones(len(self.pin_of), bool)
        for trace, layouts in zip(self.traces, self.layouts, strict=True):
            for layout in () if trace.train else layouts.values():
                mask[layout.ids] = False
        return mask & ~self.is_head

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """In forward order."""
        label = components(len(self.pin_of), [(ids, np.full_like(ids, ids[0])) for ids in self.producers.values()])
        members: dict[int, tuple[list[str], ...]] = {
            int(label[ids[0]]): ([], [], []) for ids in self.producers.values()
        }
        for role, layers in enumerate((self.producers, self.norms, self.consumers)):
            for name, ids in layers.items():
                for number in members.keys() & np.unique(label[ids]).tolist():
                    members[number][role].append(name)
        groups = []
        for layers_of, norms, consumers in members.values():
            ids = np.unique(np.concatenate([self.producers[name] for name in layers_of]))
            pins = Counter(self.pins[index] for index in self.pin_of[ids].tolist() if index >= 0)
            groups.append(Group(tuple(layers_of), tuple(norms), tuple(consumers), ids, dict(pins)))
        return tuple(groups)

    @property
    def prunable_share(self) -> float:
        """Of the output channels of all convolutions and linear layers, the share that nothing pins."""
        layers = list(self.layers.values())
        return float(1 - self.pinned[np.concatenate(layers)].mean()) if layers else 0.0

    def describe_heads(self) -> Iterator[str]:
        """For each attention that cannot lose heads, why."""
        for places, heads in zip(self.heads, self.by_heads.heads if self.by_heads else (), strict=False):
            if places.tied:
                yield f"{places.module} keeps its {len(heads.ids)} heads, which narrow only with its input: {TIED}"
            elif len(heads.ids) > 1 and self.pinned[heads.ids].all():
                yield f"{places.module} keeps all {len(heads.ids)} heads: {self.pins[self.pin_of[heads.ids[0]]]}"

    def __str__(self) -> str:
        lines = [f"{len(self.groups)} groups; {self.prunable_share:.0%} of channels are prunable"]
        for group in self.groups:
            lines.append(f"{', '.join(group.layers)}: {group.prunable} of {group.channels} channels prunable")
            lines += [f"    {count} pinned: {pin}" for pin, count in group.pins.items()]
        if self.heads:
            lines.append(f"{len(list(self.head_sets()))} of {len(self.heads)} attention layers can lose whole heads")
        return "\n".join([*lines, *(f"    {line}" for line in self.describe_heads())])

    __repr__ = __str__
