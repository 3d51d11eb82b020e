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
    before, heading, _, first, second, caption, after = filter(
        None, table.written_into("<!-- t -->\nold\n<!-- end -->\n", again.found, "Here.").splitlines()
    )
    assert (before, heading) == ("<!-- t -->", "| Row | MACs | Images | Runs |")
    assert (caption, after) == ("*Here.*", "<!-- end -->")
    assert first.endswith(" | 120 | 2 |") and second.endswith(" |  | 2 |")
    assert 45 < float(first.split()[3]) <= 50
    for what in ("revision", "machine"):
        with monkeypatch.context() as changed:
            changed.setattr(ledger, what, lambda: "other")
            assert Ledger(tmp_path, folders).found(ours) is None


def test_a_benchmark_is_measured_again_when_one_that_it_imports_changes(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/first.py").write_text("from benchmarks.second import SCORE\nprint(SCORE)")
    (tmp_path / "benchmarks/__init__.py").touch()
    monkeypatch.setattr(ledger, "ROOT", tmp_path)
    monkeypatch.chdir(tmp_path)
    run, kept = Run("benchmarks.first", r"(?P<score>\d+)"), Ledger(tmp_path / "state", tmp_path)
    for score in (7, 80):
        (tmp_path / "benchmarks/second.py").write_text(f"SCORE = {score}")
        kept.measure(run)
        assert [each["score"] for each in kept.found(run)] == [score] * 3


@pytest.mark.parametrize(("repeated", "seeds"), [(False, 1), (True, 3)])
def test_a_long_run_has_one_seed_unless_it_is_to_be_repeated(tmp_path, monkeypatch, repeated, seeds):
    monkeypatch.setattr(ledger, "SHORT", 0)
    run, kept = Run("calendar 200{seed}", r"(?P<year>\d+)", repeated=repeated), Ledger(tmp_path, tmp_path)
    kept.measure(run)
    assert [each["year"] for each in kept.found(run)] == [2000, 2001, 2002][:seeds]


def test_a_cell_has_the_mean_and_the_range_of_its_seeds():
    table = Table("t", "Row", (Column("Score", "score", spread=True),), {"a": (Run("a"),)})
    seeds = [{"score": 70, "met": False}, {"score": 71}, {"score": 75}]
    assert table.markdown(lambda _: seeds).endswith("| a (not met) | 72.0 (70.0 to 75.0) | 3 |\n")


@pytest.mark.parametrize("table", TABLES, ids=lambda each: each.name)
def test_each_table_has_real_options_and_its_place_in_the_page(table):
    for module, name, *arguments in (shlex.split(run.command) for run in table.runs):
        if module == "slimcut":
            typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert (ROOT / "docs" / "benchmarks.md").read_text("utf-8").count(f"<!-- {table.name} -->\n") == 1


@pytest.mark.parametrize("macs", [None, 32_000_000])
def test_the_narrow_control_differs_from_what_it_is_compared_with_in_its_widths_alone(macs):
    model = slimcut.create_model(narrow_control.layout(macs))
    found = slimcut.measure(model, example_for(card_of(model), 1))
    assert 0.94 * 3e6 < found.bytes <= 3e6
    assert found.macs == pytest.approx(macs or 12.6e6, rel=0.1)
    assert [*map(type, model.modules())] == [*map(type, slimcut.create_model("vgg11-slim").modules())]
