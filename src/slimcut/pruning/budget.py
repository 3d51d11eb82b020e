"""A budget says what may remain. Find the steps that land just under it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from slimcut.graph.flow import Mask
from slimcut.pruning.costs import Cost
from slimcut.pruning.select.steps import Steps
from slimcut.units import format_count, format_latency, format_size, parse_count, parse_latency, parse_size

TOLERANCE = 0.03  # a cut may land this far under its budget
_AIM = 0.01
_LOOK_AHEAD = 300
_TINY = 1e-9

Amount = int | float | str


@dataclass(frozen=True)
class _Metric:
    argument: str
    name: str
    parse: Callable[[Any, str, Any], float]
    exactly: Callable[[float], str]
    show: Callable[[Any, bool], str]
    suffix: str = ""


_METRICS = {
    "bytes": _Metric("max_size", "size", parse_size, "{:.0f}B".format, format_size),
    "params": _Metric(
        "max_params", "parameter", parse_count, lambda n: f"{n / 1000:.3f}k", format_count, " parameters"
    ),
    "macs": _Metric("max_macs", "MAC", parse_count, lambda n: f"{n / 1000:.3f}k", format_count, " MACs"),
    "latency_ms": _Metric("max_latency", "latency", parse_latency, "{:.9f}ms".format, format_latency),
}
ARGUMENTS = tuple(metric.argument for metric in _METRICS.values())


@dataclass(frozen=True)
class Budget:
    limits: Mapping[str, float]  # by field of Cost

    @classmethod
    def parse(cls, whole: Cost, amounts: Mapping[str, Any]) -> "Budget":
        """From those of ARGUMENTS that are in `amounts` and not None. Percentages are shares of `whole`."""
        given = ((key, metric, amounts.get(metric.argument)) for key, metric in _METRICS.items())
        return cls(
            {
                key: metric.parse(amount, f"the {metric.name} budget", whole.as_dict()[key])
                for key, metric, amount in given
                if amount is not None
            }
        )

    def as_arguments(self) -> dict[str, Any]:
        """The same limits as a Request takes them, no longer relative to any model."""
        return {_METRICS[key].argument: _METRICS[key].exactly(limit) for key, limit in self.limits.items()}

    def scaled(self, factor: float) -> "Budget":
        scaled = {key: factor * limit for key, limit in self.limits.items()}
        return Budget({key: limit if key == "latency_ms" else max(1, int(limit)) for key, limit in scaled.items()})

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
