"""A sweep as a CSV table and as a plot of accuracy against compression."""

import csv
import io
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

_COLUMNS = (
    *("level", "params_removed", "channels_removed", "accuracy", "points_lost"),
    *("params", "compression", "macs", "bytes", "latency_ms"),
)


def sweep_csv(result: Mapping[str, Any]) -> bytes:
    """The first row is the uncut model."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows([round(row[key], 6) for key in _COLUMNS] for row in (result["before"], *result["levels"]))
    return text.getvalue().encode()


def sweep_plot(result: Mapping[str, Any]) -> bytes:
    """A PNG."""
    before, levels = result["before"], result["levels"]
    figure = Figure((7, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(*([row[key] for row in (before, *levels)] for key in ("compression", "accuracy")), "o-")
    axes.axhline(before["accuracy"], color="grey", linestyle=":", linewidth=1, label="uncut")
    for row in levels:
        label = "{accuracy:.1%}\n{params_removed:.0%} of parameters\n{channels_removed:.0%} of channels".format(**row)
        axes.annotate(label, (row["compression"], row["accuracy"]), (6, 4), textcoords="offset points", size=7)
    judged = [row for row in levels if row["limit"] is not None]
    if judged:
        floors = [before["accuracy"] - row["limit"] / 100 for row in judged]
        axes.plot([row["compression"] for row in judged], floors, "r_", markersize=22, label="acceptance limit")
    axes.margins(y=0.2)
    span = levels[-1]["compression"] - 1
    axes.set_xlim(1 - 0.05 * span, 1 + 1.25 * span)  # with room for the last label
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Compression (parameters before / after)")
    axes.set_ylabel(f"Accuracy on {result['images']:,} {result['split']} images")
    axes.set_title("Accuracy against compression, with the shares removed")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
