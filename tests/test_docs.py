"""The Python examples in the docs run as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/channels.md", "docs/slimmer.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "example"})


def test_the_segmentation_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlap, share = runpy.run_path(str(ROOT / "examples" / "segmentation.py"))["main"](steps=100)
    assert overlap > 0.7
    assert 0.97 * 0.3 <= share <= 0.3
