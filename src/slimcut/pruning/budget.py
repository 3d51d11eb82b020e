"""A budget says what may remain. Find the steps that land just under it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slimcut.graph.flow import Mask
from slimcut.pruning.costs import Cost
from slimcut.pruning.steps import Steps
from slimcut.units import format_count, format_size, parse_count, parse_size

TOLERANCE = 0.03  # a cut may land this far under its budget
_AIM = 0.01
_LOOK_AHEAD = 300
_NAMES = {"params": "parameters", "macs": "MACs", "bytes": "size"}

Amount = int | float | str


@dataclass(frozen=True)
class Budget:
    limits: Mapping[str, int]  # by field of Cost

    @classmethod
    def parse(
        cls, whole: Cost, max_size: Amount | None, max_params: Amount | None, max_macs: Amount | None
    ) -> "Budget":
        """Percentages are shares of `whole`."""
        given = (
            ("bytes", parse_size, "the size budget", max_size),
            ("params", parse_count, "the parameter budget", max_params),
            ("macs", parse_count, "the MAC budget", max_macs),
        )
        return cls(
            {key: parse(value, name, whole.as_dict()[key]) for key, parse, name, value in given if value is not None}
        )

    def as_arguments(self) -> dict[str, str]:
        """The same limits as a Request takes them, no longer relative to any model."""
        return {
            "max_size" if key == "bytes" else f"max_{key}": f"{limit}B" if key == "bytes" else f"{limit / 1000:.3f}k"
            for key, limit in self.limits.items()
        }

    def load(self, cost: Cost) -> float:
        """The share of the tightest limit that `cost` takes. The budget is met up to 1."""
        return max(cost.as_dict()[key] / max(limit, 1) for key, limit in self.limits.items())

    def describe(self, cost: Cost | None = None) -> str:
        """The limits, or `cost` in the same terms, rounded up so that the figure can be typed as a budget."""
        return " and ".join(
            f"{(format_size if key == 'bytes' else format_count)(cost.as_dict()[key] if cost else limit, True)}"
            + ("" if key == "bytes" else f" {_NAMES[key]}")
            for key, limit in self.limits.items()
        )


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
