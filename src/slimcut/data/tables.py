"""Read labels from CSV files as spreadsheets save them: a column of images, and a class, labels or numbers for each."""

import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from slimcut.data.columns import Columns, labels_from
from slimcut.data.dataset import Dataset, composed
from slimcut.data.folders import SPLITS, image_files, is_image, split_folders, split_named
from slimcut.data.images import Images
from slimcut.errors import SlimcutError, first_line

_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_SERIAL_HEADINGS = ("", "id", "index", "#", "no", "unnamed: 0")
_LOOKED_AT = 50  # rows, to find the column of images


class NoImagesError(SlimcutError):
    """The table is about something else."""


@dataclass(frozen=True)
class _Row:
    place: str  # for messages
    file: str
    split: str
    cells: dict[str, str]  # by heading


def tables_in(folder: Path) -> list[Path]:
    """In the folder itself, or else in its splits."""

    def own(parent: Path) -> list[Path]:
        return sorted(each for each in parent.iterdir() if is_table(each) and not each.name.startswith((".", "~$")))

    return own(folder) or [table for each in split_folders(folder, strict=False).values() for table in own(each)]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and path.is_file()


def read_tables(
    tables: Sequence[Path], task: str | None, hint: str | None, chosen: Sequence[str] | None, known: Sequence[str]
) -> Dataset:
    """Several tables must each be one split. `hint` is the model's task, and `known` the names of its outputs."""
    splits = [_split_of(table) for table in tables]
    if len(tables) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise SlimcutError(f"Both {tables[0]} and {tables[1]} could hold the labels. Give one of them as --data.")
    rows = [row for table, split in zip(tables, splits, strict=True) for row in _rows(table, split)]
    headings = list(rows[0].cells)
    chosen = chosen or (known if set(known) <= set(headings) else None)
    for heading in (each for each in chosen or () if each not in headings):
        raise SlimcutError(f"{tables[0]} has no column {heading!r}. Its labels are in {', '.join(headings)}.")
    headings = list(chosen or [each for each in headings if each.lower() not in _SERIAL_HEADINGS] or headings)
    for row in (row for row in rows if not row.cells.keys() >= set(headings) or not headings):
        raise SlimcutError(f"{row.place} lacks the columns of labels that {tables[0]} has beside its images.")
    columns = Columns({each: [row.cells[each] for row in rows] for each in headings}, [row.place for row in rows])
    task, classes, labels = labels_from(columns, [row.file for row in rows], task, hint, bool(chosen))
    firsts: dict[str, dict[str, int]] = defaultdict(dict)
    for number, row in enumerate(rows):
        firsts[row.split].setdefault(row.file, number)
    images = {
        split: Images(list(files), labels[list(files.values())], classed=task == "classify")
        for split, files in firsts.items()
    }
    return Dataset.of(task, classes, images)


def _split_of(table: Path) -> str | None:
    words = table.stem.lower().replace("-", "_").replace(" ", "_").split("_")
    named = [SPLITS[word] for word in (*words, table.absolute().parent.name.lower()) if word in SPLITS]
    return named[0] if named else None


def _cells(table: Path, find: Callable[[str], list[str]]) -> tuple[list[tuple[int, list[str]]], int]:
    """The rows that are not blank, by their numbers in a spreadsheet, and the column that names the images."""
    content = table.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise SlimcutError(f"{table} is not in UTF-8 ({first_line(error)}). Save it as 'CSV UTF-8'.") from error
    for separator in ",;\t":
        try:
            lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise SlimcutError(f"Cannot read {table} ({first_line(error)}).") from error
        width = max(map(len, lines), default=0)
        rows = [
            (number, [each.strip() for each in line + [""] * (width - len(line))])
            for number, line in enumerate(lines, 1)
        ]
        rows = [(number, cells) for number, cells in rows if any(cells)]
        named = [{cells[at] for _, cells in rows[:_LOOKED_AT] if find(cells[at])} for at in range(width)]
        if any(named):  # serial numbers may happen to be names of images too, but they have no file type
            return rows, max(range(width), key=lambda at: (any("." in cell for cell in named[at]), len(named[at])))
    raise NoImagesError(f"No column of {table} names images that lie in or below its folder.")


def _finder(table: Path, split: str | None) -> Callable[[str], list[str]]:
    """From a cell to the images that it may name: by a path, or by a name anywhere below, with or without its type."""

    @cache
    def below() -> dict[str, list[str]]:
        found = defaultdict(list)
        for file in image_files(table.parent):
            parts = Path(composed(file).lower()).parts
            for tail in ("/".join(parts[-count:]) for count in range(1, len(parts) - len(table.parent.parts) + 1)):
                found[tail].append(file)
                found[tail.rpartition(".")[0]].append(file)
        return found

    def find(cell: str) -> list[str]:
        name = cell.replace("\\", "/")
        if cell and os.path.isfile(path := table.parent / name):  # noqa: PTH113 (a long cell is no error here)
            return [os.path.normpath(path)]
        files = below().get(composed(name).lower().removeprefix("./"), [])
        return [file for file in files if split_named(Path(file).parent) == split] or files

    return find


def _rows(table: Path, split: str | None) -> list[_Row]:
    find = _finder(table, split)
    rows, at = _cells(table, find)
    width, above = len(rows[0][1]), list(takewhile(lambda row: not find(row[1][at]) and not is_image(row[1][at]), rows))
    headings = [f"column {number + 1}" for number in range(width)]
    if headed := bool(above):  # a title may stand above the headings
        number, headings = max(above, key=lambda row: sum(map(bool, row[1])))
        rows = [row for row in rows if row[0] > number]
    used = [each for each in range(width) if each != at and (headings[each] * headed or any(r[each] for _, r in rows))]
    for each in used:
        if not headings[each] and each:  # only a table's own index comes first with no heading
            raise SlimcutError(
                f"Column {each + 1} of {table} has no heading. If a cell holds commas, put it in quotes."
            )
        if headings.count(headings[each]) > 1 and headings[each]:
            raise SlimcutError(f"{table} has two columns called {headings[each]!r}. Rename one.")
    read, missing = [], []
    for number, cells in rows:
        place, files, own = f"Row {number} of {table}", find(cells[at]), {headings[each]: cells[each] for each in used}
        if len(files) > 1:
            raise SlimcutError(
                f"{place} names {cells[at]!r}, which could be {files[0]} or {files[1]}. Give its folder."
            )
        said = next((own.pop(each) for each in list(own) if each.lower() in _SPLIT_HEADINGS), split)
        if said is None:  # its folders may say
            folders = Path(os.path.relpath(files[0], table.parent)).parent.parts if files else ()
            said = next((each for each in folders if each.lower() in SPLITS), "train")
        if said.lower() not in SPLITS:
            raise SlimcutError(f"{place} has the split {said!r}. Call it train, val or test.")
        missing += [f"{place} names {cells[at]!r}, but there is no such image"] * (not files)
        read += [_Row(place, file, SPLITS[said.lower()], own) for file in files]
    if missing:
        raise SlimcutError(f"{missing[0]}{f', nor for {len(missing) - 1:,} more rows' * (len(missing) > 1)}.")
    return read
