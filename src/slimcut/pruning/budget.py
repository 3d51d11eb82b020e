"""A budget says what may remain. Find the steps that land just under it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slimcut.graph.flow import Mask
from slimcut.pruning.costs import Cost
from slimcut.pruning.select.steps import Steps
from slimcut.units import format_count, format_latency, format_size, is_relative, parse_count, parse_latency, parse_size

TOLERANCE = 0.03  # a cut may land this far under its budget
_AIM = 0.01
_LOOK_AHEAD = 300
_TINY = 1e-9
_WHOLE = 10**12  # that a percentage is read against

Amount = int | float | str


@dataclass(frozen=True)
class _Metric:
    argument: str
    name: str
    parse: Callable[[Any, str, Any], float]
    show: Callable[[Any, bool], str]
    suffix: str = ""


_METRICS = {
    "bytes": _Metric("max_size", "size", parse_size, format_size),
    "params": _Metric("max_params", "parameter", parse_count, format_count, " parameters"),
    "macs": _Metric("max_macs", "MAC", parse_count, format_count, " MACs"),
    "latency_ms": _Metric("max_latency", "latency", parse_latency, format_latency),
}
ARGUMENTS = tuple(metric.argument for metric in _METRICS.values())


@dataclass(frozen=True)
class Budget:
    limits: Mapping[str, float] = field(default_factory=dict)  # by field of Cost
    shares: Mapping[str, float] = field(default_factory=dict)  # of a model's own cost, until `of` makes limits of them

    @classmethod
    def parse(cls, **amounts: Any) -> "Budget":
        """From those of ARGUMENTS that are given and not None."""
        limits, shares = {}, {}
        for key, metric in _METRICS.items():
            if (amount := amounts.get(metric.argument)) is not None:
                number = metric.parse(amount, f"the {metric.name} budget", _WHOLE)
                if is_relative(amount):
                    shares[key] = number / _WHOLE
                else:
                    limits[key] = number
        return cls(limits, shares)

    def __bool__(self) -> bool:
        return bool(self.limits or self.shares)

    def __contains__(self, key: str) -> bool:
        return key in self.limits or key in self.shares

    def of(self, whole: Cost) -> "Budget":
        """No longer relative to any model."""
        limits = {**self.limits, **{key: share * whole.as_dict()[key] for key, share in self.shares.items()}}
        return Budget({key: limits[key] for key in _METRICS if key in limits}).scaled(1)

    def scaled(self, factor: float) -> "Budget":
        scaled = {key: factor * limit for key, limit in self.limits.items()}
        return Budget({key: each if key == "latency_ms" else max(1, int(each + 1e-6)) for key, each in scaled.items()})

    def loads(self, cost: Cost) -> dict[str, float]:
        return {key: cost.as_dict()[key] / max(limit, _TINY) for key, limit in self.limits.items()}

    def load(self, cost: Cost) -> float:
        """The share of the tightest limit that `cost` takes. The budget is met up to 1."""
        return max(self.loads(cost).values())

    def describe(self, cost: Cost | None = None) -> str:
        """The limits, or `cost` in the same terms, rounded up so that the figure can be typed as a budget."""
        amounts = cost.as_dict() if cost else self.limits
        return " and ".join(_METRICS[key].show(amounts[key], True) + _METRICS[key].suffix for key in self.limits)


def land(steps: Steps, load: Callable[[Mask], float], reach: float) -> Mask:
    """Take steps until the load is at most 1, passing over any that would overshoot. Takes all if none is enough.

    A step that stands in for one passed over is worth at most `reach` times as much.
    """
    enough = bisect_left(range(steps.count), True, key=lambda taken: load(steps.keep_after(taken)) <= 1)
    best = steps.keep_after(enough)
    best_load = load(best)
    if not enough or best_load > 1 - _AIM:
        return best
    keep = steps.keep_after(enough - 1)
    passed_over = set()
    for step in range(enough - 1, min(steps.count, enough + _LOOK_AHEAD)):
        if reach < math.inf and steps.worth[step] > reach * steps.worth[enough - 1]:
            break
        if steps.family[step] in passed_over:  # a family's steps only align when taken in order
            continue
        trial = keep & (steps.step_of != step)
        trial_load = load(trial)
        if trial_load > 1:
            keep = trial
            continue
        passed_over.add(steps.family[step])
        if trial_load > best_load:
            best, best_load = trial, trial_load
        if best_load > 1 - _AIM:
            break
    return best
