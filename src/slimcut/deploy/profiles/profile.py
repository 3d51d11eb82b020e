"""The file that a device sends back, and the latencies that it predicts. See docs/formats.md."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from torch import nn

from slimcut.deploy.layer_shapes import LayerShape, by_weight, time_between
from slimcut.deploy.profiles.work import Outline, Work, fitted, work_of
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError, first_line
from slimcut.graph.trace import Trace
from slimcut.pruning.costs import LayerTime
from slimcut.units import format_image_size

VERSION = 1
_LARGEST = 50_000_000  # bytes
_MOST_ERROR = 0.1  # the median; an idle device gives a few percent


@dataclass(frozen=True)
class Timed(Outline):
    precision: str


class ProbePlan(Struct, frozen=True):
    """probe.json. The first cut is the whole model in fp32, and the second the whole model at the precision."""

    version: int
    runtime: str
    suffixes: tuple[str, ...]
    symmetric: bool
    batch: int
    threads: int | None
    cuts: tuple[Timed, ...]
    sha256: str = ""  # of the rest

    def signed(self) -> "ProbePlan":
        content = msgspec.json.encode(msgspec.structs.replace(self, sha256=""))
        return msgspec.structs.replace(self, sha256=hashlib.sha256(content).hexdigest())


@dataclass(frozen=True)
class Device:
    """What a profile says of one model's cuts."""

    name: str
    threads: int
    fp32_ms: float  # of the uncut model
    multiple: int
    prices: Work

    def _ms(self, work: Work) -> float:
        return sum(amount * self.prices.get(kind, 0) for kind, amount in work.items())

    def latency(self, model: nn.Module, example: Any) -> float:
        return self._ms(Outline.of(model, example).work(self.multiple))

    def layer_times(self, trace: Trace, samples: int) -> dict[str, LayerTime]:
        def time_of(shape: LayerShape) -> LayerTime:
            return time_between(shape, *(self._ms(work_of(each, self.multiple)) for each in (shape, shape.halved())))

        return by_weight(trace, samples, time_of)


class Profile(Struct, frozen=True):
    slimcut_profile: Literal[1]
    device: Annotated[str, Meta(max_length=200)]
    threads: Annotated[int, Meta(ge=1, le=1024)]
    vector_floats: Literal[4, 8, 16]
    ms: tuple[Annotated[float, Meta(gt=1e-6, lt=1e8)], ...]
    plan: ProbePlan

    @property
    def settings(self) -> dict[str, Any]:
        """Those of a Target that it was taken with."""
        plan = self.plan
        own = {"runtime": plan.runtime, "precision": plan.cuts[1].precision, "symmetric": plan.symmetric}
        return own | {"latency_batch": plan.batch, "latency_threads": self.threads}

    def of(self, model: nn.Module, example: Any, target: Target) -> Device:
        for key, theirs in self.settings.items():
            if (ours := getattr(target, key)) not in (theirs, None):
                name = key.replace("_", " ")
                raise SlimcutError(
                    f"The profile was taken with the {name} {theirs}, not {ours}. Take another, or change that."
                )
        ours, theirs = Outline.of(model, example), self.plan.cuts[1]
        if ours.input != theirs.input:
            old, new = (format_image_size(each.input[1:]) for each in (theirs, ours))
            raise SlimcutError(
                f"The profile is of a model for {old} px, and this one takes {new}. Profile it with --image-size {new}."
            )
        if not _same_but_for_classes(ours, theirs):
            raise SlimcutError(
                "The profile is of another model: their layers differ. Run `slimcut profile` on this one."
            )
        multiple = target.engine.multiples[self.vector_floats]
        prices, error = fitted([each.work(multiple) for each in self.plan.cuts[1:]], self.ms[1:])
        if error > _MOST_ERROR:
            raise SlimcutError(
                f"The profile's times do not fit together: a cut is typically {error:.0%} off what the others predict. "
                f"Run probe.py again while the device is idle."
            )
        return Device(self.device, self.threads, self.ms[0], multiple, prices)


def _same_but_for_classes(ours: Outline, theirs: Outline) -> bool:
    """The data may give the last layers another width. No layer then reads a width that has changed."""
    return len(ours.layers) == len(theirs.layers) and all(
        replace(old, outputs=new.outputs) == new for old, new in zip(theirs.layers, ours.layers, strict=True)
    )


def read_profile(name: str) -> Profile:
    if not (path := Path(name).expanduser()).is_file():
        raise SlimcutError(f"There is no profile {name}. Give the profile.json that probe.py wrote on the device.")
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError("it is too large")
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and "cuts" in record:
            raise SlimcutError(
                f"{name} has no times yet. Run probe.py on the device, and give the profile.json that it writes."
            )
        profile = msgspec.convert(record, Profile)
        if profile.plan.signed() != profile.plan or len(profile.ms) != len(profile.plan.cuts) or len(profile.ms) < 2:
            raise ValueError("its cuts are not those that slimcut wrote")
    except (ValueError, RecursionError) as error:
        raise SlimcutError(
            f"{name} is damaged, or no profile ({first_line(error)}). Copy it from the device again."
        ) from error
    return profile
