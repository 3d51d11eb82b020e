"""python -m benchmarks.figures DATA STATE [TABLE ...] [--no-runs]

Measures whatever STATE lacks for the present code and this machine, and writes each finished table into
docs/benchmarks.md. Stop it at any time: the same command goes on. It uses the cores that `taskset` gives it, and
several at once share out the work.
"""

import argparse
import subprocess
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.figures.ledger import ROOT, Ledger, machine
from benchmarks.figures.tables import TABLES


def git(*arguments):
    return subprocess.check_output(["git", *arguments, "--", "src"], cwd=ROOT, text=True).strip()


if __name__ == "__main__":
    tables = {each.name: each for each in TABLES}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("state", type=Path)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; by default all")
    parser.add_argument("--no-runs", action="store_true", help="only write the tables that are finished")
    given = parser.parse_args()
    for unknown in set(given.tables) - tables.keys():
        parser.error(f"there is no table {unknown}")
    if git("status", "--porcelain"):
        parser.error("src/ has changes that are not committed, and a table names the commit that it is for")
    caption = f"Code `{git('log', '-1', '--format=%h')}`, on {machine()}."
    ledger, page = Ledger(given.state.resolve(), given.data.resolve()), ROOT / "docs" / "benchmarks.md"
    for table in map(tables.get, given.tables or tables):
        for run in () if given.no_runs else table.runs:
            with suppress(Timeout):  # whichever process finishes the table writes it
                ledger.measure(run)
        if missing := sum(not ledger.found(run) for run in table.runs):
            print(f"{table.name}: {missing} of {len(table.runs)} runs are missing", flush=True)
            continue
        with FileLock(given.state / "page.lock"):
            page.write_text(table.written_into(page.read_text("utf-8"), ledger.found, caption), "utf-8")
        print(f"{table.name}: written", flush=True)
