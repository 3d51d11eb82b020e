"""A sweep's levels and the scores by class, as CSV."""

import csv
import io
from collections.abc import Iterable

from slimcut.metric import ACCURACY
from slimcut.report.run import Run

_SWEEP = (
    *("level", "params_removed", "channels_removed", "score", "points_lost"),
    *("params", "compression", "macs", "bytes", "latency_ms"),
)
_CLASSES = ("output", "class", "images")
CSV_HEADINGS = (",".join(_SWEEP[:3]), ",".join(_CLASSES))


def _csv(rows: Iterable[Iterable[object]], encoding: str) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(encoding, "backslashreplace")


def sweep_csv(run: Run) -> bytes:
    """The first row is the uncut model. Empty if the run is no sweep."""
    if not run.levels:
        return b""
    headings = [ACCURACY.name if key == "score" and run.metric == ACCURACY else key for key in _SWEEP]
    return _csv(
        [headings, *([round(getattr(row, key), 6) for key in _SWEEP] for row in (run.before, *run.levels))], "utf-8"
    )


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name


def classes_csv(run: Run) -> bytes:
    """With a byte order mark, without which Excel misreads any name that is not ASCII."""
    classes = sorted(run.classes, key=lambda row: row.number)
    if not classes:
        return b""
    rows = (
        [row.number, _as_text(row.name), row.images, *(round(each, 6) for each in row.scores.values())]
        for row in classes
    )
    return _csv([[*_CLASSES, *classes[0].scores], *rows], "utf-8-sig")
