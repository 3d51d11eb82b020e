"""Read the journals of earlier format versions. In 1 and 2, the answers are filed under English phrases."""

import re
import sys
from typing import Any

from slimcut.result import read_accuracies
from slimcut.units import parse_duration
from slimcut.workflow.speeds import AUTO_LIMIT

_STAGE = r"(sparse training|slimming|cut|fine-tune|trial|level|trim)\b.*"
_UNREGULARISED = {"distort": 0, "self_distill": 0}


def key_of(name: str) -> str:
    """ "trial 2 fine-tune" is `trial_2_finetune`. A key stays as it is."""
    return re.sub(r"[ .]", "_", re.sub(r" training| on the| model|[-%]", "", name))


def migrated(old: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are those of the command that may resume it."""
    record = old if old["format_version"] >= 3 else _from_phrases(old, settings)
    if old["format_version"] < 4:
        record["speeds"] = record["speeds"] and record["speeds"] | {"start_rule": 1}
    record["inherited"]["train"] = record["inherited"].get("train", {}) | _UNREGULARISED
    return record | {"format_version": 5}


def _from_phrases(old: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Exported files are scored again."""
    answers, first = old["answers"], old["format_version"] == 1

    def matching(pattern: str) -> dict[str, Any]:
        return {found[1]: each for phrase, each in answers.items() if (found := re.fullmatch(pattern, phrase))}

    stages = {name: each for name, each in matching(f"({_STAGE})").items() if isinstance(each, dict)}
    # Version 1 did not count images, and so never chose smaller batches or skipped a stage.
    images = dict.fromkeys(ends := matching("end of (.*)"), sys.maxsize) | matching("images of (.*)")
    return {
        "settings": old["settings"],
        "seconds": old["seconds"],
        "files": old.get("files") or [each["model"] for each in stages.values()],
        "inherited": _inherited(old["settings"], settings) if first else answers.get("inherited settings", {}),
        "head_images": answers.get("images for the head"),
        "speeds": _speeds(old, matching(r"seconds for an epoch with (\d+) parameters")),
        "allotments": {key_of(name): {"end": ends.get(name), "images": count} for name, count in images.items()},
        "finished": {key_of(name): (each["model"], _made(each, answers)) for name, each in stages.items()},
        "reported": {key_of(name): score for name, score in matching("accuracy after (.*)").items()},
        "late": {
            "trials_{1}_{0}".format(*both.split(" of ")): late
            for both, late in matching("late with (.*) trials left").items()
        },
    }


def _made(stage: dict[str, Any], answers: dict[str, Any]) -> dict[str, Any]:
    details, load = stage["details"] | stage["notes"], answers.get(stage["name"].replace("cut", "load after round"))
    return {
        **stage["notes"],
        "details": read_accuracies(details),
        "val_score": stage["val_accuracy"],
        "load": load if isinstance(load, int | float) else 0,
    }


def _speeds(old: dict[str, Any], epochs: dict[str, float]) -> dict[str, Any] | None:
    """Such that the planner starts at the same widths."""
    answers, time = old["answers"], old["settings"]["recipe"]["time"]
    if not (trial := answers.get("the rehearsal")):
        return None
    limit = AUTO_LIMIT if time in ("auto", "none") else parse_duration(time, "the time")
    (_, whole), *narrow = epochs.items() or [("", 0)]
    return {
        "trial": trial | ({"planning": 0} if old["format_version"] == 1 else {}),
        "loading": 0,
        "elapsed": limit - answers.get("seconds for training", limit),
        "scoring": answers.get("seconds to score an image"),
        "epoch": whole,
        "narrow": next(((int(params), epoch) for params, epoch in narrow), None),
    }


def _inherited(old: dict[str, Any], new: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The run goes on with the defaults that it was begun under. They leave `old`, since they are no difference."""
    inherited = {}
    for table in ("train", "finetune"):
        keys = [
            key for key, value in new["recipe"][table].items() if value == "auto" and key not in ("l1", *_UNREGULARISED)
        ]
        inherited[table] = {"fewest_steps": 0, **{key: old["recipe"][table].pop(key) for key in keys}}
    return inherited | {"card": {key: old["preprocessing"].pop(key) for key in ("crop", "interpolation")}}
