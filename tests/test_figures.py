"""The driver that measures the docs' tables."""

import shlex
import subprocess

import pytest
import typer

import slimcut
from benchmarks import narrow_control
from benchmarks.figures import ledger
from benchmarks.figures.layout import Column, Table
from benchmarks.figures.ledger import Ledger, Run
from benchmarks.figures.tables import TABLES
from slimcut.card import card_of, example_for
from slimcut.cli.app import app
from tests.conftest import ROOT


def test_short_runs_get_their_seeds_once_and_only_for_this_code(trained_file, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "SEEDS", 2)
    ours = Run(
        f"slimcut prune {shlex.quote(str(trained_file))} --data {{data}} --max-macs 50% --cut channels --out {{out}}"
    )
    other = Run("json.tool {after}/result.json", r'"images": (?P<score>\d+)', after=ours)
    table = Table(
        "t",
        "Row",
        (Column("MACs", "macs_share", spread=True), Column("Images", "score", "{:.0f}", 1)),
        {"a": (ours, other), "b": (ours,)},
    )
    Ledger(tmp_path, folders).measure(other)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("measured again"))
    (again := Ledger(tmp_path, folders)).measure(other)
    before, heading, _, first, second, after = filter(
        None, table.written_into("<!-- t -->\nold\n<!-- end -->\n", again.found).splitlines()
    )
    assert (before, heading, after) == ("<!-- t -->", "| Row | MACs | Images | Runs |", "<!-- end -->")
    assert first.endswith(") | 120 | 2 |") and second.endswith(") |  | 2 |")
    assert 45 < float(first.split()[3]) <= 50
    monkeypatch.setattr(ledger, "revision", lambda: "other")
    assert Ledger(tmp_path, folders).found(ours) is None


@pytest.mark.parametrize("table", TABLES, ids=lambda each: each.name)
def test_each_table_has_real_options_and_its_place_in_the_page(table):
    for module, name, *arguments in (shlex.split(run.command) for run in table.runs):
        if module == "slimcut":
            typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert (ROOT / "docs" / "benchmarks.md").read_text("utf-8").count(f"<!-- {table.name} -->\n") == 1


@pytest.mark.parametrize("macs", [None, 32_000_000])
def test_the_narrow_control_has_the_size_and_the_macs_that_it_is_compared_at(macs):
    model = slimcut.create_model(narrow_control.layout(macs))
    found = slimcut.measure(model, example_for(card_of(model), 1))
    assert 0.94 * 3e6 < found.bytes <= 3e6
    assert found.macs == pytest.approx(macs or 12.6e6, rel=0.1)
