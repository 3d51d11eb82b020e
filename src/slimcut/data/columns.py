"""Tell what a table's columns of labels are for, and turn their text into tensors."""

import re
import unicodedata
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
        names, labels = tuple(cells), _numbers(columns)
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


def _mostly_numbers(column: Sequence[str]) -> bool:
    """A stray word among numbers is a mistake to name, and no class."""
    texts = set(column) - {""}
    return sum(_any_number(text) is not None for text in texts) > 0.8 * len(texts)


def _tasks_for(cells: Mapping[str, Sequence[str]], files: Sequence[str]) -> list[str]:
    """Those that the labels could be for."""
    texts = {cell for column in cells.values() for cell in column if cell}
    numeric = all(map(_mostly_numbers, cells.values()))
    if len(cells) > 1 and _are_ticks(cells):
        counts = {sum(_TICKS[cell.lower()] for cell in row) for row in zip(*cells.values(), strict=True)}
        return ["classify" if counts == {1} else "multilabel"]
    if len(cells) > 1:
        return ["regress"] * numeric
    [(heading, column)] = cells.items()
    if numeric and any((_any_number(text) or 0) % 1 or "," in text for text in texts):
        return ["regress"]
    if numeric and not _are_ticks(cells) and not _CLASS_HEADING.fullmatch(heading):
        return ["classify", "regress"]
    # "tench, Tinca tinca" is one name: the parts of a list come up again in other cells.
    parts = Counter(part for text in texts for part in _parts(text))
    listed = max(parts.values(), default=0) > 1 or any(re.search(r"[;|]|^\[", text) for text in texts)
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


def _number(cell: str, mark: str) -> float | None:
    """With this decimal `mark`. The other one, or a space, may group thousands."""
    text, groups = unicodedata.normalize("NFKC", cell).replace("\u2212", "-"), {".": ", '", ",": ". '"}[mark]
    pattern = rf"[-+]?([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d{{1,2}})?"
    with suppress(ValueError):
        if re.fullmatch(pattern, text, re.IGNORECASE):
            return float(re.sub(f"[{groups}]", "", text).replace(mark, "."))
    return None


def _any_number(cell: str) -> float | None:
    return number if (number := _number(cell, ".")) is not None else _number(cell, ",")


def _numbers(columns: Columns) -> torch.Tensor:
    """1,250 is a thousand and more, or one and a quarter. Only the table's other cells can tell."""
    cells = [(row, heading, cell) for heading, column in columns.cells.items() for row, cell in enumerate(column)]
    by_point, by_comma = ([_number(cell, mark) for *_, cell in cells] for mark in ".,")
    numbers = by_comma if by_comma.count(None) < by_point.count(None) else by_point
    for (row, heading, cell), number in zip(cells, numbers, strict=True):
        if number is None:
            raise SlimcutError(f"{columns.places[row]} has {cell!r} under {heading!r}, which is not a number.")
    for row, _, cell in (each for each in cells if "," in each[2]) if None not in by_point + by_comma else ():
        raise SlimcutError(
            f"{columns.places[row]} has {cell!r}, whose comma may mark decimals or thousands. Format the column as "
            f"plain numbers."
        )
    return torch.tensor(numbers).view(len(columns.cells), -1).T
