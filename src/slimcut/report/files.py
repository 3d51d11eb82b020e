"""Read a run's JSON, and write the report's files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from PIL import UnidentifiedImageError

from slimcut.errors import SlimcutError, first_line
from slimcut.report.page import page
from slimcut.report.plots import PLOTS, draw_all
from slimcut.report.run import Run
from slimcut.report.tables import classes_csv, sweep_csv
from slimcut.result import Examples, Setup, read_result

REPORT_FILES = ("report.html", "sweep.csv", "classes.csv", *(f"plots/{name}.png" for name in PLOTS))


def read_run(folder: Path) -> Run:
    def record(name: str) -> Any:
        try:
            return json.loads((folder / name).read_bytes())
        except FileNotFoundError:
            raise SlimcutError(f"{folder} has no {name}. Give the --out folder of a finished command.") from None
        except (ValueError, RecursionError) as error:
            raise SlimcutError(f"{folder / name} is damaged ({first_line(error)}).") from error

    with _of_a_run(folder):
        result, setup = read_result(record("result.json")), msgspec.convert(record("config.json"), Setup)
        pictured = (folder / "examples.json").is_file()
        return Run(result, setup, msgspec.convert(record("examples.json"), Examples) if pictured else None)


def write_report(folder: Path, write: Callable[[str, bytes], object]) -> None:
    """Nothing is written unless all of it can be made."""
    run = read_run(folder)
    with _of_a_run(folder):
        plots = draw_all(run)
        files = {f"plots/{name}.png": content for name, content in plots.items()}
        files |= {"sweep.csv": sweep_csv(run), "classes.csv": classes_csv(run), "report.html": page(run, plots)}
    for name, content in files.items():
        if content:
            write(name, content)


@contextmanager
def _of_a_run(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UnidentifiedImageError) as error:
        raise SlimcutError(f"The JSON in {folder} is not that of a slimcut run ({first_line(error)}).") from error
