"""A plan says which positions of which tensors stay. It is plain data, and is saved with the model."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from torch import nn

from slimcut.errors import SlimcutError, first_line
from slimcut.graph._dispatch import state_dict_hooks
from slimcut.graph.blocks import IDENTITY, ZEROS
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.flow import Mask
from slimcut.graph.gates import Scores

_HISTORY = ("tensors", "sizes", "removed", "scales")  # with `biases`, what rebuilds the shape of a cut model
NOTE = "slimcut"  # the key of a plan in what another library saves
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
    scales: Mapping[str, float] = field(default_factory=dict)  # new values of attributes that hold a softmax scale
    gains: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # for each row that stays, to make up for it

    def __post_init__(self) -> None:
        """What was cut inside a module goes with it."""

        def stays(name: str) -> bool:
            return self.removed.keys().isdisjoint(accumulate(name.split(".")[:-1], "{}.{}".format))

        for key in (*_HISTORY, "gains") if self.removed else ():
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
        gains = dict(later.gains)
        for name, earlier in self.gains.items():
            left = np.take(earlier, rows.keep) if (rows := later.axis(name, 0)) else np.array(earlier)
            gains[name] = tuple((left * gains.get(name, 1)).tolist())
        sizes, removed, scales = ({**getattr(self, key), **getattr(later, key)} for key in _HISTORY[1:])
        return Plan(tensors, sizes, self.biases + later.biases, removed, scales, gains)

    def to_json(self) -> dict[str, Any]:
        """Tensors that are cut alike share one bit mask, since the plan counts against a size budget."""
        masks: dict[tuple[int, str], int] = {}

        def entry(cut: AxisCut) -> list[int]:
            number = masks.setdefault((cut.size, np.packbits(cut.mask).tobytes().hex()), len(masks))
            return [cut.axis, number, cut.groups]

        tensors = {name: [entry(cut) for cut in cuts] for name, cuts in sorted(self.tensors.items())}
        runs = {name: [[gain, len(list(run))] for gain, run in groupby(each)] for name, each in self.gains.items()}
        rare = {"removed": dict(self.removed), "scales": dict(self.scales), "gains": runs}
        return {
            "masks": [list(mask) for mask in masks],
            "tensors": tensors,
            "sizes": {name: list(widths) for name, widths in self.sizes.items()},
            "biases": list(self.biases),
            **{key: each for key, each in rare.items() if each},
        }

    @cached_property
    def text(self) -> str:
        return json.dumps(self.to_json(), separators=(",", ":"))

    @classmethod
    def from_text(cls, text: Any, origin: object) -> "Plan":
        try:
            return cls.from_json(json.loads(text))
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise SlimcutError(f"The plan of the cuts in {origin} is damaged ({first_line(error)}).") from error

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
        if not set((removed := dict(data.get("removed", {}))).values()) <= {IDENTITY, *ZEROS} or "" in removed:
            raise ValueError("a removed module has no stand-in")
        scales, runs = {name: float(each) for name, each in data.get("scales", {}).items()}, data.get("gains", {})
        if any(sum(abs(count) for _, count in each) != len(tensors[name][0].keep) for name, each in runs.items()):
            raise ValueError("its gains do not match its rows")
        gains = {name: tuple(float(gain) for gain, count in each for _ in range(count)) for name, each in runs.items()}
        return cls(tensors, sizes, tuple(map(str, data["biases"])), removed, scales, gains)

    def __repr__(self) -> str:
        return f"Plan(cuts {len(self.tensors)} tensors{f', removes {len(self.removed)} modules' * bool(self.removed)})"


def plan_for(graph: ChannelGraph, keep: Mask) -> Plan:
    """The plan that keeps exactly these channels of the graph."""
    alive: dict[tuple[str, int], tuple[Mask, int]] = {}
    shares: dict[str, Scores] = {}
    for reading in graph.readings:
        for key, (ids, groups) in reading.stored.items():
            if not (mask := keep[ids]).all():
                alive[key] = mask & alive[key][0] if key in alive else mask, groups
        for name, counted in reading.sizes.items():
            if not all(keep[ids].all() for ids in counted):
                shares[name] = shares.get(name, np.array(list(map(len, counted)))) * [
                    keep[ids].mean() for ids in counted
                ]
    tensors: dict[str, tuple[AxisCut, ...]] = {}
    for (name, axis), (mask, groups) in alive.items():
        cut = AxisCut(axis, len(mask), tuple(np.flatnonzero(mask).tolist()), groups)
        tensors[name] = tuple(sorted((*tensors.get(name, ()), cut), key=lambda each: each.axis))
    factors: dict[str, Scores] = {}
    scales: dict[str, float] = {}
    for scale in (each.scale for each in graph.heads if each.scale and not keep[each.scale.dims].all()):
        scales |= {name: int(keep[scale.dims].sum()) ** power for name, power in scale.attributes.items()}
        for name, rows in (item for item in scale.rows.items() if (item[0], 0) in alive):
            factors.setdefault(name, np.ones(len(alive[name, 0][0])))[rows] = keep[scale.dims].mean() ** 0.5
    gains = {name: tuple(each[alive[name, 0][0]].tolist()) for name, each in factors.items()}
    sizes = {name: tuple(map(round, each.tolist())) for name, each in shares.items()}
    return Plan(tensors, sizes, scales=scales, gains=gains)


def plan_of(model: nn.Module) -> Plan:
    """Everything that has been cut from this model since it was built, whether as a whole or part by part."""
    return merged({name: own for name, module in model.named_modules() if (own := vars(module).get(_ATTRIBUTE))})


def merged(parts: Mapping[str, Plan]) -> Plan:
    """By module name. A part's history includes the cuts of what was around it, so it has the last word."""
    entries: dict[str, Any] = {key: {} for key in _HISTORY}
    biases: dict[str, None] = {}
    for module, own in sorted(parts.items(), key=lambda item: item[0].count(".") + bool(item[0])):
        prefix = f"{module}." * bool(module)
        for key in _HISTORY:
            entries[key] |= {prefix + name: each for name, each in vars(own).get(key, {}).items()}
        biases |= {(prefix + name).rstrip("."): None for name in own.biases}
    return Plan(**entries, biases=tuple(biases))


def _note_in_state_dict(module: nn.Module, _state: object, _prefix: str, metadata: dict[str, Any]) -> None:
    if own := vars(module).get(_ATTRIBUTE):
        metadata[NOTE] = own.text


def remember_plan(model: nn.Module, plan: Plan) -> None:
    """Add a cut to the history of the model and of each part that it touches, from which `save` writes the plan.

    It also goes wherever other libraries save the model: into its state dict's metadata, and a transformers config.
    """
    whole = plan_of(model).then(plan)
    parts: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    for kind in (*_HISTORY, "biases"):
        for name, entry in (dict.fromkeys(whole.biases) if kind == "biases" else getattr(whole, kind)).items():
            path = name.split(".")
            for depth in range(len(path) + (kind == "biases")):
                parts[".".join(path[:depth])][kind][".".join(path[depth:])] = entry
    for name, module in model.named_modules():
        if part := parts.get(name):
            vars(module)[_ATTRIBUTE] = Plan(**{**part, "biases": tuple(part["biases"])})
            if hasattr(module, "save_pretrained") and hasattr(config := vars(module).get("config"), "to_dict"):
                notes = {**getattr(config, NOTE, {}), type(module).__name__: vars(module)[_ATTRIBUTE].text}
                setattr(config, NOTE, notes)  # its parts share it
    if parts and _note_in_state_dict not in state_dict_hooks(model):
        model.register_state_dict_post_hook(_note_in_state_dict)
