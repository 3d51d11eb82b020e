"""`slimcut predict`, and the few lines in the docs that do the same without slimcut."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import slimcut
from tests.conftest import ROOT

DEPLOYING = ROOT / "docs" / "deploying.md"


def test_both_files_classify_as_eval_does(cli, finished, folders):
    onnx, torch = (
        cli("predict", finished[0] / name, folders / "test", "--top", 5, "--json").json["predictions"]
        for name in ("model.onnx", "model.safetensors")
    )
    right = [each["class"] == Path(each["image"]).parent.name for each in onnx]
    assert sum(right) / 120 == finished[1].json["after"]["accuracy"]
    assert [each["probability"] for each in onnx] == pytest.approx([each["probability"] for each in torch], abs=1e-4)
    assert sum(each["probability"] for each in onnx[0]["top"]) == pytest.approx(1, abs=1e-5)


def test_the_lines_in_the_docs_agree_and_need_no_torch(cli, finished, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Image.open(next((folders / "test" / "Sneaker").iterdir())) as image:
        image.resize((90, 60)).save("photo.jpg")
    model = slimcut.load(finished[0] / "model.safetensors")
    slimcut.save(model, "cropped.safetensors", crop=0.8, interpolation="bicubic")
    cli("export", "cropped.safetensors", "--out", "run")
    [script] = [each for each in re.findall(r"```python\n(.*?)```", DEPLOYING.read_text(), re.DOTALL) if "PIL" in each]
    script += "\nimport sys; assert 'torch' not in sys.modules"
    name, chance = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    [ours] = cli("predict", "run/model.onnx", "photo.jpg", "--json").json["predictions"]
    assert (name.decode(), float(chance)) == (ours["class"], pytest.approx(ours["probability"], abs=1e-4))


def test_names_are_printed_as_they_are_and_bad_images_are_named(cli, finished, folders, tmp_path):
    image = shutil.copy(next((folders / "test" / "Bag").iterdir()), tmp_path / "[red]照片 1.png")
    assert re.fullmatch(
        r".*\[red\]照片 1.png: \w+ \(\d+\.\d%\)\n", cli("predict", finished[0] / "model.onnx", image).stdout
    )
    assert "missing.jpg" in cli("predict", finished[0] / "model.onnx", image, "missing.jpg", status=2).stderr
