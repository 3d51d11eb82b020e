"""A table of runs, as Markdown between two marks in a page."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.figures.ledger import Run


@dataclass(frozen=True)
class Column:
    title: str
    figure: str
    form: str = "{:.1f}"
    run: int = 0  # which of the row's
    spread: bool = False  # whether the seeds' lowest and highest follow their mean


@dataclass(frozen=True)
class Table:
    name: str
    heading: str  # of the rows' names
    columns: tuple[Column, ...]
    rows: Mapping[str, tuple[Run, ...]]

    @property
    def runs(self):
        return [run for row in self.rows.values() for run in row]

    def markdown(self, found):
        """`found` gives a run's figures for each seed."""
        lines = [
            [self.heading, *(each.title for each in self.columns), "Runs"],
            ["---", *["--:"] * (len(self.columns) + 1)],
        ]
        for name, runs in self.rows.items():
            cells = [_cell(each, found(runs[each.run])) if each.run < len(runs) else "" for each in self.columns]
            missed = not all(each.get("met", True) for each in found(runs[0]))
            counts = dict.fromkeys(str(len(found(run))) for run in runs)
            lines.append([name + " (not met)" * missed, *cells, " and ".join(counts)])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def written_into(self, page, found, caption):
        pattern = f"(<!-- {self.name} -->\n).*?(<!-- end -->\n)"
        text, count = re.subn(
            pattern,
            lambda match: f"{match[1]}\n{self.markdown(found)}\n*{caption}*\n\n{match[2]}",
            page,
            flags=re.DOTALL,
        )
        if count != 1:
            raise SystemExit(f"The page needs the lines <!-- {self.name} --> and <!-- end --> once, around that table.")
        return text


def _cell(column, seeds):
    if not (values := [each[column.figure] for each in seeds if column.figure in each]):
        return ""
    mean, low, high = (column.form.format(way(values)) for way in (statistics.mean, min, max))
    return f"{mean} ({low} to {high})" if column.spread and low != high else mean
