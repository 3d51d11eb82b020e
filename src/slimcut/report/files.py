"""Read a run's JSON, and write the report's files."""

import json
from collections.abc import Callable
from pathlib import Path

from slimcut.errors import SlimcutError, first_line
from slimcut.report.page import page
from slimcut.report.plots import PLOTS, draw_all
from slimcut.report.run import Run
from slimcut.report.tables import classes_csv, sweep_csv

REPORT_FILES = ("report.html", "sweep.csv", "classes.csv", *(f"plots/{name}.png" for name in PLOTS))


def read_run(folder: Path) -> Run:
    records = []
    for path in (folder / "result.json", folder / "config.json"):
        try:
            records.append(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise SlimcutError(f"{folder} has no {path.name}. Give the --out folder of a finished command.") from None
        except (ValueError, RecursionError) as error:
            raise SlimcutError(f"{path} is damaged ({first_line(error)}).") from error
    return Run(*records)


def write_report(folder: Path, write: Callable[[str, bytes], object]) -> None:
    """Nothing is written unless all of it can be made."""
    run = read_run(folder)
    try:
        plots = draw_all(run)
        files = {f"plots/{name}.png": content for name, content in plots.items()}
        files |= {"sweep.csv": sweep_csv(run), "classes.csv": classes_csv(run), "report.html": page(run, plots)}
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise SlimcutError(f"The JSON in {folder} is not that of a slimcut run ({first_line(error)}).") from error
    for name, content in files.items():
        if content:
            write(name, content)
