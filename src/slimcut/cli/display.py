"""Show results to people. Names come from users' models and folders, so nothing is read as markup."""

from collections.abc import Callable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from slimcut.progress import printable
from slimcut.units import format_count, format_duration, format_size

_NAMED = 8
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accuracy": ("Accuracy", "{:.2%}".format),
    "params": ("Parameters", format_count),
    "macs": ("MACs", format_count),
    "bytes": ("File size", format_size),
    "latency_ms": ("Latency", "{:.3g} ms".format),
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


def _conditions(result: Mapping[str, Any], figures: Mapping[str, Any]) -> list[str]:
    """How the figures were measured, and what the precision did."""
    lines = []
    if "split" in result:
        lines.append(f"Accuracy is on the {result['images']:,} {result['split']} images.")
        timed = "Latency is the median in {runtime}, for a batch of {batch} on {threads} thread(s)"
        if "latency" in result:
            spread = "; the middle half of the calls took {:.3g} to {:.3g} ms.".format(*figures["latency_quartiles_ms"])
            lines.append(timed.format(**result["latency"]) + ("." if "levels" in result else spread))
        else:
            lines.append("Latency is the median for one image in PyTorch.")
    if "fp32_accuracy" in figures:
        lines.append(f"In fp32, the same model scores {figures['fp32_accuracy']:.2%}.")
    if kept := figures.get("kept_in_float"):
        names = ", ".join([*kept][:_NAMED]) + f" and {len(kept) - _NAMED} more" * (len(kept) > _NAMED)
        lines.append(f"The ONNX file is {figures['precision']}. These stay fp32: {names}.")
    if figures.get("precision") == "int8" and "safetensors_bytes" in figures:
        size = format_size(figures["safetensors_bytes"])
        lines.append(f"The size is the ONNX file's. The safetensors file stays fp32 and trainable, at {size}.")
    return lines


def show_comparison(result: Mapping[str, Any]) -> None:
    before, after = result["before"], result["after"]
    stages = _table("Stage", "Parameters", "Accuracy")
    for stage in result["stages"]:
        stages.add_row(
            stage["name"] + " (not kept)" * (not stage.get("kept", True)),
            format_count(stage["params"]),
            f"{stage['accuracy']:.2%}",
        )
    table = _table("", "Before", "After", "Change")
    for key, (name, show) in _ROWS.items():
        old, new = before[key], after[key]
        if key == "accuracy":
            cells = (show(old), f"{100 * (new - old):+.2f} points") if before["trained"] else ("untrained", "")
        else:
            cells = show(old), f"{old / new:.1f}x less" if 0 < new < 0.98 * old else ""
        table.add_row(name, cells[0], show(new), cells[1])
    for key, name in (("torch_latency_ms", "  in PyTorch"), ("onnx_latency_ms", "  in ONNX Runtime")):
        if key in after:
            table.add_row(name, *(f"{side[key]:.3g} ms" for side in (before, after)))
    _print(
        f"{result['verdict']}: {result['failure']}" if result["failure"] else f"{result['verdict']}.",
        *([stages] if len(result["stages"]) > 1 else []),
        table,
        *_conditions(result, after),
        f"Wrote {', '.join(result['files'])} in {format_duration(result['seconds'])}.",
    )


def show_sweep(result: Mapping[str, Any]) -> None:
    headings = ("Channels\nremoved", "Accuracy", "Points\nlost", "Params", "Compres-\nsion", "MACs", "Latency")
    table = _table("Params\nremoved", *headings)
    table.padding = (0, 0, 0, 1)
    for row in (result["before"], *result["levels"]):
        accuracy, params, macs, latency = (
            _ROWS[key][1](row[key]) for key in ("accuracy", "params", "macs", "latency_ms")
        )
        shares = (f"{row[key]:.1%}" for key in ("params_removed", "channels_removed"))
        table.add_row(
            *shares, accuracy, f"{row['points_lost']:.2f}", params, f"{row['compression']:.2f}x", macs, latency
        )
    verdicts = {True: "passed", False: "FAILED", None: "not run"}
    verdict = "incomplete" if result["accepted"] is None else verdicts[result["accepted"]]
    unit = "parameters" if result["levels_of"] == "params" else "channels"
    _print(
        table,
        *_conditions(result, result["levels"][-1]),
        f"Acceptance test, by share of {unit} removed: {verdict}",
        *(f"  {check['check']}: {verdicts[check['passed']]}" for check in result["checks"]),
        f"Wrote {', '.join(result['files'])} in {format_duration(result['seconds'])}.",
    )


def show_figures(result: Mapping[str, Any]) -> None:
    _print(*(f"{name:<11}{show(result[key])}" for key, (name, show) in _ROWS.items() if key in result))
    _print(*_conditions(result, result))
    if "file" in result:
        _print(f"Wrote {' and '.join(result.get('files', [result['file']]))}.")


def show_predictions(result: Mapping[str, Any]) -> None:
    for each in result["predictions"]:
        line = f"{each['image']}: " + ", ".join(f"{one['class']} ({one['probability']:.1%})" for one in each["top"])
        _print(line.replace("\n", "\\n"))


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
    gamma = result["gamma"]
    _print(
        table,
        "Pinned:",
        *(f"  {line}" for line in pins),
        f"\n{result['params']:,} parameters and {format_count(result['macs'])} MACs at {result['image_size']} px; "
        f"{result['prunable_share']:.0%} of channels are prunable.",
        f"Gamma health: {gamma['health']}. {gamma['near_zero']:.1%} of {gamma['count']:,} gammas are under 0.01, where "
        f"sparse training aims for 10 to 60%."
        if gamma["count"]
        else "The model has no BatchNorm scales, so channels are scored by weight norm.",
    )
