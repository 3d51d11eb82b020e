"""A plan says which positions of which tensors stay. It is plain data, and is saved with the model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from torch import nn

from slimcut.graph.blocks import IDENTITY, ZERO
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask

_ATTRIBUTE = "_slimcut_plan"
_MOST_POSITIONS = 4_000_000  # in the distinct masks of a stored plan


@dataclass(frozen=True)
class AxisCut:
    """What stays of one axis. With groups, `keep` counts across all groups of a grouped convolution."""

    axis: int
    size: int
    keep: tuple[int, ...]
    groups: int = 1

    def __deepcopy__(self, memo: object) -> "AxisCut":
        return self

    @property
    def mask(self) -> Mask:
        mask = np.zeros(self.size, bool)
        mask[list(self.keep)] = True
        return mask


@dataclass(frozen=True, repr=False)
class Plan:
    tensors: Mapping[str, tuple[AxisCut, ...]] = field(default_factory=dict)
    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # new values of attributes that hold widths
    biases: tuple[str, ...] = ()  # layers given a bias, to hold the constant output of removed channels
    removed: Mapping[str, str] = field(default_factory=dict)  # the modules of residual blocks, with what stands in

    def __post_init__(self) -> None:
        """What was cut inside a module goes with it."""

        def stays(name: str) -> bool:
            return self.removed.keys().isdisjoint(accumulate(name.split(".")[:-1], "{}.{}".format))

        for key in ("tensors", "sizes", "removed") if self.removed else ():
            object.__setattr__(self, key, {name: each for name, each in getattr(self, key).items() if stays(name)})
        object.__setattr__(self, "biases", tuple(name for name in self.biases if stays(f"{name}.bias")))

    def axis(self, name: str, axis: int) -> AxisCut | None:
        return next((cut for cut in self.tensors.get(name, ()) if cut.axis == axis), None)

    def then(self, later: "Plan") -> "Plan":
        """One plan that does to the original what this one and then `later` do."""
        tensors = dict(self.tensors)
        added = {f"{layer}.bias" for layer in self.biases}  # such a bias is made at its layer's final width
        for name, cuts in (item for item in later.tensors.items() if item[0] not in added):
            axes = {cut.axis: cut for cut in tensors.get(name, ())}
            for cut in cuts:
                old = axes.get(cut.axis)
                keep = tuple(old.keep[index] for index in cut.keep) if old else cut.keep
                axes[cut.axis] = AxisCut(cut.axis, (old or cut).size, keep, (old or cut).groups)
            tensors[name] = tuple(axes[axis] for axis in sorted(axes))
        return Plan(
            tensors, {**self.sizes, **later.sizes}, self.biases + later.biases, {**self.removed, **later.removed}
        )

    def to_json(self) -> dict[str, Any]:
        """Tensors that are cut alike share one bit mask, since the plan counts against a size budget."""
        masks: dict[tuple[int, str], int] = {}

        def entry(cut: AxisCut) -> list[int]:
            number = masks.setdefault((cut.size, np.packbits(cut.mask).tobytes().hex()), len(masks))
            return [cut.axis, number, cut.groups]

        tensors = {name: [entry(cut) for cut in cuts] for name, cuts in sorted(self.tensors.items())}
        return {
            "masks": [list(mask) for mask in masks],
            "tensors": tensors,
            "sizes": {name: list(widths) for name, widths in self.sizes.items()},
            "biases": list(self.biases),
            **({"removed": dict(self.removed)} if self.removed else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Plan":
        """Raises KeyError, IndexError, TypeError, AttributeError or ValueError on malformed data."""
        masks = []
        if sum(len(digits) for _, digits in data["masks"]) > _MOST_POSITIONS // 4:
            raise ValueError(f"its masks cover over {_MOST_POSITIONS:,} positions")
        for size, digits in data["masks"]:
            bits = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8))
            if not 0 <= len(bits) - size < 8 or bits[size:].any() or not bits.any():
                raise ValueError(f"a mask does not describe {size} channels")
            masks.append((size, tuple(np.flatnonzero(bits).tolist())))
        tensors = {
            name: tuple(AxisCut(int(axis), masks[mask][0], masks[mask][1], int(groups)) for axis, mask, groups in cuts)
            for name, cuts in data["tensors"].items()
        }
        sizes = {name: tuple(map(int, widths)) for name, widths in data["sizes"].items()}
        if not set((removed := dict(data.get("removed", {}))).values()) <= {IDENTITY, ZERO} or "" in removed:
            raise ValueError("a removed module has no stand-in")
        return cls(tensors, sizes, tuple(map(str, data["biases"])), removed)

    def __repr__(self) -> str:
        return f"Plan(cuts {len(self.tensors)} tensors{f', removes {len(self.removed)} modules' * bool(self.removed)})"


def plan_for(graph: ChannelGraph, keep: Mask) -> Plan:
    """The plan that keeps exactly these channels of the graph."""
    tensors: dict[str, tuple[AxisCut, ...]] = {}
    for (name, axis), (ids, groups) in graph.stored.items():
        if not (alive := keep[ids]).all():
            cut = AxisCut(axis, len(ids), tuple(np.flatnonzero(alive).tolist()), groups)
            tensors[name] = tuple(sorted((*tensors.get(name, ()), cut), key=lambda each: each.axis))
    sizes = {
        name: tuple(int(keep[ids].sum()) for ids in counted)
        for name, counted in graph.sizes.items()
        if not all(keep[ids].all() for ids in counted)
    }
    return Plan(tensors, sizes)


def plan_of(model: nn.Module) -> Plan:
    """Everything that has been cut from this model since it was built, whether as a whole or part by part."""
    tensors: dict[str, tuple[AxisCut, ...]] = {}
    sizes: dict[str, tuple[int, ...]] = {}
    biases: dict[str, None] = {}
    removed: dict[str, str] = {}
    for module_name, module in model.named_modules():  # a part's history includes the cuts of what was around it
        if own := vars(module).get(_ATTRIBUTE):
            prefix = f"{module_name}." * bool(module_name)
            tensors |= {prefix + name: cuts for name, cuts in own.tensors.items()}
            sizes |= {prefix + name: widths for name, widths in own.sizes.items()}
            biases |= {(prefix + name).rstrip("."): None for name in own.biases}
            removed |= {prefix + name: kind for name, kind in own.removed.items()}
    return Plan(tensors, sizes, tuple(biases), removed)


def remember_plan(model: nn.Module, plan: Plan) -> None:
    """Add a cut to the history of the model and of each part that it touches, from which `save` writes the plan."""
    whole = plan_of(model).then(plan)
    parts: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for kind, entries in {**vars(whole), "biases": dict.fromkeys(whole.biases)}.items():
        for name, entry in entries.items():
            path = name.split(".")
            for depth in range(len(path) + (kind == "biases")):
                parts[".".join(path[:depth])][kind][".".join(path[depth:])] = entry
    for name, module in model.named_modules():
        if part := parts.get(name):
            vars(module)[_ATTRIBUTE] = Plan(part["tensors"], part["sizes"], tuple(part["biases"]), part["removed"])
