"""Each task and command on a GPU, which they take unasked."""

import json

import pytest

from slimcut.training.stepper import Stepper
from tests.conftest import QUICK, ROOT, SMALL, fail_after
from tests.shapes import VOID, write_masks, write_pictures

pytestmark = pytest.mark.cuda


def run(cli, *arguments, out):
    result = cli(*arguments, "--out", out, "--json").json
    assert json.loads((out / "config.json").read_bytes())["device"] == "cuda:0"
    return result


@pytest.mark.parametrize(
    "options",
    [
        ("--max-size", "40%", "--precision", "int8", "--epochs", 0, "--finetune-epochs", 20, "--batch-size", 16),
        ("--max-macs", "50%", "--time", 0),
        ("--max-drop", 10, "--time", 0),
        ("--rounds", "30%,30%", "--epochs", 1, "--finetune-epochs", 2),
    ],
)
def test_a_trained_classifier(cli, trained_file, folders, tmp_path, options):
    result = run(cli, "run", trained_file, "--data", folders, *options, out=tmp_path)
    assert result["after"]["accuracy"] > 0.85
    on_cpu = cli("eval", tmp_path / "model.safetensors", "--data", folders, "--device", "cpu", "--json").json
    assert on_cpu["accuracy"] > 0.85
    guesses = cli("predict", tmp_path / "model.safetensors", folders / "test" / "Bag", "--json").json["predictions"]
    assert sum(each["class"] == "Bag" for each in guesses) > 28


def test_a_sweep(cli, trained_file, folders, tmp_path):
    assert run(cli, "sweep", trained_file, "--data", folders, out=tmp_path)["levels"][0]["accuracy"] > 0.85


def test_an_interrupted_run_goes_on(cli, folders, tmp_path, monkeypatch, every_step):
    command = ("run", SMALL, "--data", folders, "--max-params", "30%", *QUICK, "--out", tmp_path, "--json")
    with monkeypatch.context() as patch:
        fail_after(patch, Stepper, "step", 60, KeyboardInterrupt())
        cli(*command, status=130)
    output = cli(*command)
    assert "slimming goes on from" in output.stderr
    assert output.json["after"]["accuracy"] > 0.85


def test_a_segmenter_shrinks_and_is_cut(cli, tmp_path):
    data = ("--data", write_masks(tmp_path / "data", {"train": 64, "test": 8}), "--ignore", VOID)
    shrunk = run(cli, "run", "unet:16,24", *data, "--max-params", "70%", "--epochs", 20, out=tmp_path / "a")
    cut = run(cli, "run", tmp_path / "a/model.safetensors", *data, "--max-macs", "70%", "--time", 0, out=tmp_path / "b")
    assert min(shrunk["after"]["score"], cut["after"]["score"]) > 0.7


@pytest.mark.parametrize(("task", "columns"), [("regress", "x,radius"), ("multilabel", "disc,bar")])
def test_a_new_head_is_fitted_and_tuned(cli, trained_file, tmp_path, task, columns):
    rows = write_pictures(tmp_path, 400, discs=task == "regress")
    (tmp_path / "l.csv").write_text("file,disc,bar,x,radius\n" + "\n".join(",".join(map(str, row)) for row in rows))
    given = (trained_file, "--data", tmp_path / "l.csv", "--task", task, "--columns", columns, "--ratio", 0.2)
    result = run(cli, "run", *given, "--epochs", 0, "--finetune-epochs", 20, out=tmp_path / "out")
    assert result["stages"][-1]["kept"]
    assert not result["after"].get("near_chance")


def test_a_task_of_your_own(cli, folders, tmp_path):
    example = ROOT / "examples" / "denoising.py"
    given = (f"{example}:Denoiser", "--task", f"{example}:Denoising", "--data", folders, "--max-params", "60%")
    result = run(cli, "run", *given, "--epochs", 15, "--finetune-epochs", 5, out=tmp_path)
    assert result["after"]["score"] > result["before"]["score"] + 1
