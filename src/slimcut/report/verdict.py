"""The one line that says how a command ended, on the terminal and at the top of the page."""

from collections.abc import Mapping
from typing import Any

_NOTABLE = 2.0  # accuracy points


def verdict(result: Mapping[str, Any], unmet: str = "Not met") -> str:
    if "levels" in result:
        passed = result["accepted"]
        return f"The acceptance test {'is incomplete' if passed is None else 'passed' if passed else 'failed'}"
    before, after, met = result["before"], result["after"], result["met"]
    asked = result.get("budget") or result.get("max_drop")
    line = unmet if not met else "The budget is met" if asked else "Done"
    lost = 100 * (before["accuracy"] - after["accuracy"])
    if before.get("trained", True) and lost > _NOTABLE + 1e-9:
        fall = f"accuracy fell by {lost:.1f} points, from {before['accuracy']:.1%} to {after['accuracy']:.1%}"
        return f"{line}, {'but' if met else 'and'} {fall}"
    return line
