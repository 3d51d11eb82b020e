"""`--task file.py:factory`."""

import json

import pytest
from PIL import Image

from tests.conftest import ROOT, SMALL
from tests.shapes import write_pictures

EXAMPLE = ROOT / "examples" / "denoising.py"
OWN = """
import torch
import slimcut
from slimcut.tasks import Classify

class Width(slimcut.Task):
    metric = slimcut.Metric("error", higher_is_better=False)
    label = lambda self, file: torch.tensor(float(file.with_suffix(".txt").read_text()))
    loss = lambda self, outputs, targets: self.measure(outputs, targets).mean()
    measure = lambda self, outputs, targets: (outputs[:, 0] - targets).abs()

class Backwards(Classify):
    loss = lambda self, outputs, targets: Classify.loss(self, -outputs, targets)

class OneRow(Width):
    loss = lambda self, outputs, targets: outputs.mean()
    measure = lambda self, outputs, targets: outputs.mean()[None]

class Typo(Width):
    loss = lambda self, outputs, targets: outputs.meen()

class NoLoss(slimcut.Task):
    pass

number = lambda: 3
"""


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for name, *_, radius in write_pictures(root, 200, discs=True):
        (root / name).with_suffix(".txt").write_text(str(radius))
    (root / "own.py").write_text(OWN)
    return root


def test_the_denoising_example_goes_through_every_command(cli, folders, tmp_path):
    task, data, out = ("--task", f"{EXAMPLE}:Denoising"), ("--data", folders), tmp_path / "out"
    arguments = (*task, *data, "--max-params", "25%", "--epochs", 8, "--finetune-epochs", 2, "--out", out, "--json")
    result = cli("run", f"{EXAMPLE}:Denoiser", *arguments).json
    assert (result["metric"], result["metric_unit"]) == ("PSNR", "dB")
    assert result["after"]["score"] > 24  # the noise alone leaves 20.2 dB, and clamping it about 22
    assert (out / "plots" / "examples.png").is_file()
    assert cli("eval", out / "model.onnx", *task, *data, "--json").json["score"] == result["after"]["score"]
    assert "--task file.py:factory" in cli("eval", out / "model.onnx", *data, status=2).stderr
    assert str(EXAMPLE).encode() not in (out / "model.safetensors").read_bytes()
    saved = (out / "model.safetensors", "--factory", f"{EXAMPLE}:Denoiser")
    cut = cli(
        "run",
        *saved,
        *task,
        *data,
        "--max-drop",
        2.5,
        "--precision",
        "int8",
        "--time",
        0,
        "--out",
        tmp_path / "cut",
        "--json",
        status=(0, 1),
    ).json
    drop = cut["before"]["score"] - cut["after"]["score"]  # the search ends at the limit, and these are other images
    assert 0 < cut["max_drop"]["bound"] <= 2.5
    assert 0 < drop < 2.8
    assert cut["met"] == (drop <= 2.5)
    [found] = cli("predict", out / "model.onnx", next(folders.rglob("*.png")), "--out", tmp_path / "p", "--json").json[
        "predictions"
    ]
    assert Image.open(found["file"]).size == (16, 16)


def test_labels_come_from_files_of_the_users_own(cli, pictures, tmp_path):
    arguments = ("--task", f"{pictures / 'own.py'}:Width", "--data", pictures, "--epochs", 20, "--lr", 0.03, "--l1", 0)
    assert cli("train", SMALL, *arguments, "--out", tmp_path, "--json").json["after"]["score"] < 0.7
    assert len(json.loads((tmp_path / "split.json").read_text())["held_out"]) == 40


def test_a_built_in_task_takes_another_loss(cli, pictures, folders, tmp_path):
    arguments = ("--task", f"{pictures / 'own.py'}:Backwards", "--data", folders, "--epochs", 3, "--l1", 0)
    assert cli("train", SMALL, *arguments, "--out", tmp_path, "--json").json["after"]["accuracy"] < 0.1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("OneRow", "`measure` fails on the first batch (ValueError: it must give one row for each image)"),
        ("Typo", "`loss` fails on the first batch (AttributeError"),
        ("NoLoss", "NoLoss has no loss"),
        ("number", "returned int, not a slimcut.Task"),
        ("absent", "Cannot build the task"),
    ],
)
def test_a_faulty_task_is_named_before_any_work(cli, pictures, tmp_path, name, message):
    arguments = ("--task", f"{pictures / 'own.py'}:{name}", "--data", pictures, "--out", tmp_path / "out")
    assert message in cli("train", SMALL, *arguments, status=2).stderr
    assert not (tmp_path / "out").exists()
