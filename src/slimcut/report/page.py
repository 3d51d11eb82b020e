"""Fill in the report's one HTML page. It has no script and fetches nothing, and every name in it is escaped."""

import base64
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader

from slimcut.card import MAKER
from slimcut.report.advice import advice
from slimcut.report.run import Run
from slimcut.report.verdict import latency_note, verdict
from slimcut.result import Figures
from slimcut.units import format_count, format_duration, format_image_size, format_size

_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "bytes": ("File size", format_size),
    "params": ("Parameters", format_count),
    "macs": ("MACs", format_count),
    "latency_ms": ("Latency", "{:.3g} ms".format),
    "torch_latency_ms": ("Latency in PyTorch", "{:.3g} ms".format),
}

Cell = tuple[str, str]  # a figure, and a note under it


def _score(run: Run, model: Figures) -> Cell:
    if model.trained is False:
        return "untrained", ""
    return run.metric.show(model.score, 2), " to ".join(map(run.metric.show, run.interval(model) or ()))


def _cell(model: Figures, key: str) -> Cell:
    spread = model.latency_quartiles_ms if key == "latency_ms" else None
    return _COSTS[key][1](getattr(model, key)), "{:.3g} to {:.3g}".format(*spread) if spread else ""


def _comparison(run: Run) -> list[dict[str, Any]]:
    models, before, after, metric = (run.before, *run.afters.values()), run.before, run.after, run.metric
    change = metric.show_points(metric.points(after.score - before.score), sign="+") * run.starts_trained
    search, sign = run.result.max_drop, -1 if metric.higher_is_better else 1
    allowed = metric.show_points(sign * search.points, sign="+") if search else ""
    rows = [(metric.title, [_score(run, each) for each in models], change, allowed)]
    for name in after.breakdown:
        if len(parts := [part for each in models if (part := each.breakdown.get(name)) is not None]) == len(models):
            change = metric.show_points(metric.points(parts[-1] - parts[0]), sign="+")
            rows.append((f"\N{EM SPACE}{name}", [(metric.show(each, 2), "") for each in parts], change, ""))
    for key, (name, show) in _COSTS.items():
        if getattr(after, key) is not None:
            ratio, limit = getattr(before, key) / max(getattr(after, key), 1e-12), (run.result.budget or {}).get(key)
            change = f"{ratio:.2f}x less" if ratio >= 1 else f"{1 / max(ratio, 1e-12):.2f}x more"
            name += ", predicted" * bool(
                key == "latency_ms" and run.result.latency and run.result.latency.predicted_for
            )
            rows.append(
                (name, [_cell(each, key) for each in models], change * (ratio != 1), show(limit) if limit else "")
            )
    if len(set(sizes := [format_image_size(each.image_size) for each in models])) > 1:
        rows.append(("Input size", [(f"{each} px", "") for each in sizes], "", ""))
    return [dict(zip(("name", "cells", "change", "limit"), row, strict=True)) for row in rows]


def page(run: Run, plots: Mapping[str, bytes]) -> bytes:
    pages = Environment(loader=PackageLoader("slimcut.report", "."), autoescape=True, trim_blocks=True)
    text = pages.get_template("page.html").render(
        run=run,
        result=run.result,
        config=run.setup,
        metric=run.metric,
        maker=MAKER,
        verdict=verdict(run.result, "The goal is not met"),
        good=run.result.accepted if run.levels else run.result.met,
        rows=_comparison(run),
        classes=run.classes,
        advice=advice(run),
        plots={name: base64.b64encode(content).decode() for name, content in plots.items()},
        command=shlex.join(["slimcut", *run.setup.arguments]) if run.setup.arguments else None,
        duration=format_duration(run.result.seconds),
        latency_note=latency_note,
        format_size=format_size,
        format_count=format_count,
    )
    return text.encode(errors="backslashreplace")
