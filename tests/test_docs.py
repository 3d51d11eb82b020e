"""The examples in the docs run as written, and their links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from slimcut.cli.app import app
from slimcut.workflow.recipe import load_recipe

ROOT = Path(__file__).parent.parent
PAGES = [str(path.relative_to(ROOT)) for path in sorted((*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines += re.findall(r"\| `(slimcut run [a-z][^`]*)` \|\n", (ROOT / page).read_text("utf-8"))
    return [shlex.split(line)[1:] for line in lines if line.startswith("slimcut ")]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/channels.md", "docs/slimmer.md", "docs/tasks.md"]
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    assert blocks(page, "python")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def test_the_chain_of_stages_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [cli(*arguments, "--json").json for arguments in commands("docs/cli.md")]
    assert results[-1]["accuracy"] > 0.5


def test_every_other_command_has_real_options():
    known = typer.main.get_command(app).commands
    found = [arguments for page in PAGES for arguments in commands(page)]
    assert len(found) > 20
    for name, *arguments in found:
        known[name].make_context(name, arguments)


def test_the_recipe_example_loads(tmp_path):
    [text] = blocks("docs/recipes.md", "toml")
    (tmp_path / "r.toml").write_text(text)
    assert load_recipe(str(tmp_path / "r.toml"), {}).seconds == 1800


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings], (file, anchor)


def test_the_segmentation_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlap, share = runpy.run_path(str(ROOT / "examples" / "segmentation.py"))["main"](steps=100)
    assert overlap > 0.7
    assert 0.97 * 0.3 <= share <= 0.3
