"""Tell what a table's columns of labels are for, and turn their text into tensors."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from slimcut.data.dataset import composed
from slimcut.errors import SlimcutError

_CLASS_HEADING = re.compile(r"(label|class|category)([-_ ]?(id|name|index))?", re.IGNORECASE)
_TICKS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y", "x"), 1.0),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n", ""), 0.0),
}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_SEPARATORS = re.compile("[;|,]")


@dataclass(frozen=True)
class Columns:
    cells: Mapping[str, Sequence[str]]  # by heading
    places: Sequence[str]  # of each row, for messages


def labels_from(
    columns: Columns, files: Sequence[str], task: str | None, hint: str | None, chosen: bool
) -> tuple[str, tuple[str, ...], torch.Tensor]:
    """The task, the names of the outputs, and each row's label. An image on several rows has the labels of all."""
    cells = columns.cells
    likely = [each for each in cells if _CLASS_HEADING.fullmatch(each) or each.lower() in ("labels", "tags")]
    if len(likely) == 1 and not chosen and task != "regress" and not _are_ticks(cells):
        columns = Columns(cells := {likely[0]: cells[likely[0]]}, columns.places)
    possible = _tasks_for(cells, files)
    task = task or (hint if hint in possible or (hint == "multilabel" and possible == ["classify"]) else None)
    if not task and len(possible) != 1:
        what = " or ".join(f"--task {each}" for each in possible) or "--columns with those to learn"
        raise SlimcutError(f"The labels in {', '.join(map(repr, cells))} could mean several things. Give {what}.")
    task = task or possible[0]
    if task == "regress":
        names, labels = tuple(cells), torch.tensor([_numbers(*each, columns.places) for each in cells.items()]).T
    else:
        names, labels = _ticked(columns, several=task == "multilabel")
    rows = defaultdict(list)
    for number, file in enumerate(files):
        rows[file].append(number)
    for first, *others in (each for each in rows.values() if len(each) > 1):
        if task == "multilabel":
            labels[first] = labels[[first, *others]].amax(0)
        for other in (each for each in others if task != "multilabel" and not labels[each].equal(labels[first])):
            raise SlimcutError(f"{columns.places[other]} gives {files[first]} another label than an earlier row does.")
    if task != "classify":
        return task, names, labels.contiguous()
    for row in (labels.sum(1) != 1).nonzero()[:1, 0].tolist():
        raise SlimcutError(
            f"{columns.places[row]} does not give exactly one class. Mend it, or give --task multilabel."
        )
    return task, names, labels.argmax(1)


def _are_ticks(cells: Mapping[str, Sequence[str]]) -> bool:
    return all(cell.lower() in _TICKS for column in cells.values() for cell in column)


def _tasks_for(cells: Mapping[str, Sequence[str]], files: Sequence[str]) -> list[str]:
    """Those that the labels could be for."""
    texts = {cell for column in cells.values() for cell in column if cell}
    # A stray word among numbers is a mistake to name, and no class.
    numbers = [number for number in map(_number, texts) if number is not None]
    numeric = len(numbers) > 0.8 * len(texts)
    if len(cells) > 1 and _are_ticks(cells):
        counts = {sum(_TICKS[cell.lower()] for cell in row) for row in zip(*cells.values(), strict=True)}
        return ["classify" if counts == {1} else "multilabel"]
    if len(cells) > 1:
        return (
            ["regress"] if numeric and all(_number(max(each, key=len)) is not None for each in cells.values()) else []
        )
    [(heading, column)] = cells.items()
    if numeric and any(number % 1 for number in numbers):
        return ["regress"]
    if numeric and not _are_ticks(cells) and not _CLASS_HEADING.fullmatch(heading):
        return ["classify", "regress"]
    # "tench, Tinca tinca" is one name: the parts of a list come up again in other cells.
    parts = Counter(part for text in texts for part in _parts(text))
    listed = max(parts.values(), default=0) > 1 or any(mark in text for text in texts for mark in ";|[")
    if listed or len(set(zip(files, column, strict=True))) > len(set(files)):
        return ["multilabel"]
    spaced = any(" " in text and texts.issuperset(text.split()) for text in texts) or heading.lower() == "tags"
    return ["classify", "multilabel"] if spaced else ["classify"]


def _parts(text: str) -> set[str]:
    """Also of a list as Python or JSON writes it."""
    return {composed(name) for part in _SEPARATORS.split(text.strip("[]")) if (name := part.strip(" '\""))}


def _ticked(columns: Columns, several: bool) -> tuple[tuple[str, ...], torch.Tensor]:
    """The classes, and for each row a 1 or 0 for each."""
    cells = columns.cells
    if len(cells) > 1 or (several and _are_ticks(cells)):
        for heading, column in cells.items():
            for row in (row for row, cell in enumerate(column) if cell.lower() not in _TICKS):
                raise SlimcutError(f"{columns.places[row]} has {column[row]!r} under {heading!r}, not 0 or 1.")
        return tuple(cells), torch.tensor([[_TICKS[cell.lower()] for cell in column] for column in cells.values()]).T
    [column] = cells.values()
    spaced = several and not any(map(_SEPARATORS.search, column)) and any(" " in cell for cell in column)
    spaced = spaced and not {word for cell in column if " " in cell for word in cell.split()}.isdisjoint(column)
    rows = [
        _parts(cell.replace(" ", ";") if spaced else cell) if several else {composed(cell)} - {""} for cell in column
    ]
    names = sorted(set().union(*rows))
    names = sorted(names, key=int) if all(map(str.isdecimal, names)) else names
    labels, place = torch.zeros(len(rows), len(names)), {name: number for number, name in enumerate(names)}
    labels[[row for row, each in enumerate(rows) for _ in each], [place[name] for each in rows for name in each]] = 1
    return tuple(names), labels


def _number(cell: str, decimal_comma: bool = True) -> float | None:
    with suppress(ValueError):
        number = float(cell.replace(",", "." if decimal_comma and cell.count(",") + cell.count(".") == 1 else ""))
        return (
            number if math.isfinite(number) and ("," not in cell or decimal_comma or _GROUPED.fullmatch(cell)) else None
        )
    return None


def _numbers(heading: str, column: Sequence[str], places: Sequence[str]) -> list[float]:
    """1,250 is a thousand and more, or one and a quarter. Only the column's other cells can tell."""
    commas = [row for row, cell in enumerate(column) if "," in cell]
    decimal = any(not _GROUPED.fullmatch(column[row]) for row in commas)
    if commas and not decimal and not any("." in cell or cell.count(",") > 1 for cell in column):
        raise SlimcutError(
            f"{places[commas[0]]} has {column[commas[0]]!r}, whose comma may mark decimals or thousands. Format the "
            f"column as plain numbers."
        )
    numbers = [_number(cell, decimal) for cell in column]
    for row in (row for row, number in enumerate(numbers) if number is None):
        raise SlimcutError(f"{places[row]} has {column[row]!r} under {heading!r}, which is not a number.")
    return [number or 0.0 for number in numbers]
