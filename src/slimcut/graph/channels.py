"""The channel graph: which channels of a model can be removed, with what, and why the rest must stay."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slimcut.graph.flow import Ids, Layout, Mask, Pin, StoredAxis, components
from slimcut.graph.layers import layer_call
from slimcut.graph.trace import Site, Trace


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
    """Channels are numbered from 0. One number stands for every tensor position that is cut with it."""

    traces: tuple[Trace, ...]
    layouts: tuple[Mapping[int, Layout], ...]  # for each trace, by Value.id
    stored: Mapping[tuple[str, int], StoredAxis]  # by tensor name and axis
    balances: tuple[Ids, ...]  # each row of one must lose as many channels as its other rows
    producers: Mapping[str, Ids]  # output channels of each convolution and linear layer that makes new ones
    depthwise: Mapping[str, Ids]
    norms: Mapping[str, Ids]
    consumers: Mapping[str, Ids]  # input channels
    pins: tuple[Pin, ...]
    pin_of: Ids  # for each channel, an index into `pins`, or -1
    ambiguous: frozenset[Site]  # operations whose rule has a second reading
    resizable: frozenset[Site]  # operations that read their sizes from attributes
    sizes: Mapping[str, list[Ids]]  # the attributes that follow the cut, and the channels that their entries count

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
        return mask

    @cached_property
    def layers(self) -> dict[str, Ids]:
        """The output channels of every convolution and linear layer, depthwise ones too, in forward order."""
        made = {**self.producers, **self.depthwise}
        calls = (layer_call(op) for trace in self.traces for op in trace.ops if op.outputs)
        return {name: made[name] for name in (call.weight.removesuffix(".weight") for call in calls if call)}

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

    def __str__(self) -> str:
        lines = [f"{len(self.groups)} groups; {self.prunable_share:.0%} of channels are prunable"]
        for group in self.groups:
            lines.append(f"{', '.join(group.layers)}: {group.prunable} of {group.channels} channels prunable")
            lines += [f"    {count} pinned: {pin}" for pin, count in group.pins.items()]
        return "\n".join(lines)

    __repr__ = __str__
