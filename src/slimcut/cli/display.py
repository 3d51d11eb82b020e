"""Show results to people. Names come from users' models and folders, so nothing is read as markup."""

from collections.abc import Callable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from slimcut.progress import printable
from slimcut.report.verdict import latency_note
from slimcut.result import DryRun, Evaluated, Figures, Result, metric_of
from slimcut.units import format_count, format_duration, format_image_size, format_size

_NAMED = 8
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "params": ("Parameters", format_count),
    "macs": ("MACs", format_count),
    "bytes": ("File size", format_size),
    "latency_ms": ("Latency", "{:.3g} ms".format),
    "torch_latency_ms": ("  in PyTorch", "{:.3g} ms".format),
    "onnx_latency_ms": ("  in ONNX Runtime", "{:.3g} ms".format),
    "runtime_latency_ms": ("  in the runtime", "{:.3g} ms".format),
    "predicted_latency_ms": ("  on the device, predicted", "{:.3g} ms".format),
}


def _print(*things: Any) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for thing in things:
        console.print(printable(thing) if isinstance(thing, str) else thing, soft_wrap=isinstance(thing, str))


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow = "fold"
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _conditions(result: Result | Evaluated, figures: Figures | Evaluated) -> list[str]:
    """How the figures were measured, and what the precision did."""
    lines = []
    if result.split:
        lines.append(f"{metric_of(result).title} is on the {result.images:,} {result.split} images.")
        if timed := result.latency:
            quartiles = None if isinstance(result, Result) and result.levels else figures.latency_quartiles_ms
            spread = "; the middle half of the calls took {:.3g} to {:.3g} ms".format(*quartiles) if quartiles else ""
            lines.append(f"{latency_note(timed)}{spread}.")
        else:
            lines.append("Latency is the median for one image in PyTorch.")
    if figures.fp32_score is not None:
        lines.append(f"In fp32, the same model scores {metric_of(result).show(figures.fp32_score, 2)}.")
    if kept := figures.kept_in_float:
        names = ", ".join([*kept][:_NAMED]) + f" and {len(kept) - _NAMED} more" * (len(kept) > _NAMED)
        lines.append(
            f"The file is {'mixed' if figures.precision == 'int8' else figures.precision}. These stay fp32: {names}."
        )
    if figures.precision == "int8" and isinstance(figures, Figures) and figures.safetensors_bytes:
        size = format_size(figures.safetensors_bytes)
        lines.append(f"The size is that of the int8 model. The safetensors file stays fp32 and trainable, at {size}.")
    return lines


def show_result(result: Result | DryRun) -> None:
    if isinstance(result, DryRun):
        return _show_plan(result)
    lines = _comparison(result, result.after) if result.after else _sweep(result)
    return _print(*lines, f"Wrote {', '.join(result.files)} in {format_duration(result.seconds)}.")


def _show_plan(plan: DryRun) -> None:
    table = _table("Stage", "Time", "Epochs")
    for stage in plan.stages:
        table.add_row(stage.name, format_duration(stage.seconds), "" if stage.epochs is None else f"{stage.epochs:.3g}")
    _print(f"The plan takes about {format_duration(plan.seconds)}. Nothing was written.", table, *plan.notes)


def _comparison(result: Result, after: Figures) -> list[Any]:
    before, metric = result.before, metric_of(result)
    stages, table = _table("Stage", "Parameters", metric.title), _table("", "Before", "After", "Change")
    for stage in result.stages:
        stages.add_row(
            stage.name + " (not kept)" * (stage.kept is False), format_count(stage.params), metric.show(stage.score, 2)
        )
    change = metric.show_points(metric.points(after.score - before.score), sign="+")
    cells = (metric.show(before.score, 2), change) if before.trained else ("untrained", "")
    table.add_row(printable(metric.title), cells[0], metric.show(after.score, 2), cells[1])
    for name, now in after.breakdown.items():
        if now is not None and (was := before.breakdown.get(name)) is not None:
            table.add_row(f"  {name}", metric.show(was, 2), metric.show(now, 2), "")
    for key, (name, show) in _ROWS.items():
        if (old := getattr(before, key)) is not None and (new := getattr(after, key)) is not None:
            name += ", predicted" * bool(key == "latency_ms" and result.latency and result.latency.predicted_for)
            table.add_row(name, show(old), show(new), f"{old / new:.1f}x less" if 0 < new < 0.98 * old else "")
    verdict = f"{result.verdict}: {result.failure}" if result.failure else f"{result.verdict}."
    return [verdict, *[stages] * (len(result.stages) > 1), table, *_conditions(result, after)]


def _sweep(result: Result) -> list[Any]:
    metric = metric_of(result)
    headings = ("Channels\nremoved", metric.title, "Points\nlost", "Params", "Compres-\nsion", "MACs", "Latency")
    table = _table("Params\nremoved", *headings)
    table.padding = (0, 0, 0, 1)
    for row in (result.before, *result.levels):
        params, macs, latency = (_ROWS[key][1](getattr(row, key)) for key in ("params", "macs", "latency_ms"))
        shares = (f"{each:.1%}" for each in (row.params_removed, row.channels_removed))
        score, lost = metric.show(row.score, 2), metric.show_points(row.points_lost or 0).split()[0]
        table.add_row(*shares, score, lost, params, f"{row.compression:.2f}x", macs, latency)
    unit = {"params": "parameters", "macs": "MACs", "latency_ms": "latency"}.get(str(result.levels_of), "channels")
    sizes = {row.level: row.image_size for row in result.levels if row.image_size != result.before.image_size}
    verdicts = {True: "passed", False: "FAILED", None: "not run"}
    verdict = "incomplete" if result.accepted is None else verdicts[bool(result.accepted)]
    return [
        table,
        *(f"Level {level:.0%} takes a {format_image_size(size)} px input." for level, size in sizes.items()),
        *_conditions(result, result.levels[-1]),
        f"Acceptance test, by share of {unit} removed: {verdict}",
        *(f"  {check.check}: {verdicts[check.passed]}" for check in result.checks),
    ]


def show_figures(result: Evaluated) -> None:
    if result.score is not None:
        _print(f"{metric_of(result).title:<10} {metric_of(result).show(result.score, 2)}")
    _print(
        *(f"{name:<11}{show(found)}" for key, (name, show) in _ROWS.items() if (found := getattr(result, key, None)))
    )
    _print(*_conditions(result, result), *[f"Wrote {', '.join(result.files)}."] * bool(result.files))


def show_file(result: Mapping[str, str]) -> None:
    _print(f"Wrote {result['file']}.")


def show_probe(result: Mapping[str, Any]) -> None:
    _print(
        f"Wrote {result['folder']} ({format_size(result['bytes'])}). Copy that folder to the device, and run in it:",
        f"  pip install numpy {result['library']}\n  python probe.py",
        "Bring back profile.json, and give it as --profile.",
    )


def show_predictions(result: Mapping[str, Any]) -> None:
    for each in result["predictions"]:
        values = each.get("values", {})
        parts = [
            f"{name} = {value:.5g}"
            for name, value in (values.items() if isinstance(values, dict) else enumerate(values))
        ]
        for one in each.get("top", ()):
            parts.append(
                f"{one['class']} "
                + (f"({one['share']:.1%} of pixels)" if "share" in one else f"({one['probability']:.1%})")
                + (" at {:.0f},{:.0f} to {:.0f},{:.0f}".format(*one["box"]) if "box" in one else "")
            )
        parts += [f"written to {each['file']}"] if "file" in each else []
        nothing = "nothing found" if "top" in each else "give --out DIR for its output"
        _print(f"{each['image']}: {', '.join(parts) or nothing}".replace("\n", "\\n"))


def show_inspection(result: Mapping[str, Any]) -> None:
    table = _table("Group of layers", "Channels", "Prunable", "BNs")
    pins = []
    for group in result["groups"]:
        table.add_row(
            printable(", ".join(group["layers"])),
            *map(str, (group["channels"], group["prunable"], len(group["norms"]))),
        )
        pins += [
            f"{group['layers'][0]} keeps {pin['channels']} of {group['channels']} channels: {pin['text']}"
            for pin in group["pins"]
        ]
    gamma, size = result["gamma"], format_image_size(result["image_size"])
    _print(
        table,
        "Pinned:",
        *(f"  {line}" for line in pins),
        f"\n{result['params']:,} parameters and {format_count(result['macs'])} MACs at {size} px; "
        f"{result['prunable_share']:.0%} of channels are prunable.",
        f"Gamma health: {gamma['health']}. {gamma['near_zero']:.1%} of {gamma['count']:,} gammas are under 0.01, where "
        f"sparse training aims for 10 to 60%."
        if gamma["count"]
        else "The model has no BatchNorm scales, so channels are scored by weight norm.",
    )
