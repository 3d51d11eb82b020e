"""Fill in the report's one HTML page. It has no script and fetches nothing, and every name in it is escaped."""

import base64
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader

from slimcut.card import MAKER
from slimcut.report.advice import advice
from slimcut.report.run import Figures, Run, interval
from slimcut.report.verdict import verdict
from slimcut.units import format_count, format_duration, format_size

_METRICS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "bytes": ("File size", format_size),
    "params": ("Parameters", format_count),
    "macs": ("MACs", format_count),
    "latency_ms": ("Latency", "{:.3g} ms".format),
    "torch_latency_ms": ("Latency in PyTorch", "{:.3g} ms".format),
}

Cell = tuple[str, str]  # a figure, and a note under it


def _accuracy(run: Run, model: Figures) -> Cell:
    if not model.get("trained", True):
        return "untrained", ""
    return f"{model['accuracy']:.2%}", "{:.1%} to {:.1%}".format(*interval(model["accuracy"], run.result["images"]))


def _cell(model: Figures, key: str) -> Cell:
    spread = model.get("latency_quartiles_ms") if key == "latency_ms" else None
    return _METRICS[key][1](model[key]), "{:.3g} to {:.3g}".format(*spread) if spread else ""


def _comparison(run: Run) -> list[dict[str, Any]]:
    models, before, after = (run.before, *run.afters.values()), run.before, run.after
    points = f"{100 * (after['accuracy'] - before['accuracy']):+.2f} points" * run.starts_trained
    allowed = run.result.get("max_drop", {}).get("points")
    rows = [("Accuracy", [_accuracy(run, each) for each in models], points, f"-{allowed:g} points" if allowed else "")]
    for key, (name, show) in _METRICS.items():
        if key in after:
            ratio, limit = before[key] / max(after[key], 1e-12), run.result.get("budget", {}).get(key)
            change = f"{ratio:.2f}x less" if ratio >= 1 else f"{1 / max(ratio, 1e-12):.2f}x more"
            rows.append((name, [_cell(each, key) for each in models], change, show(limit) if limit else ""))
    return [dict(zip(("name", "cells", "change", "limit"), row, strict=True)) for row in rows]


def page(run: Run, plots: Mapping[str, bytes]) -> bytes:
    pages = Environment(loader=PackageLoader("slimcut.report", "."), autoescape=True, trim_blocks=True)
    text = pages.get_template("page.html").render(
        run=run,
        result=run.result,
        config=run.config,
        maker=MAKER,
        verdict=verdict(run.result, "The goal is not met"),
        good=run.result["accepted" if run.levels else "met"],
        rows=_comparison(run),
        classes=run.classes,
        advice=advice(run),
        plots={name: base64.b64encode(content).decode() for name, content in plots.items()},
        command=shlex.join(["slimcut", *run.config["arguments"]]) if run.config.get("arguments") else None,
        duration=format_duration(run.result["seconds"]),
        format_size=format_size,
    )
    return text.encode(errors="backslashreplace")
