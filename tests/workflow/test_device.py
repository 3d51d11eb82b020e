"""One device for a whole command, on a stand-in that refuses what an accelerator refuses."""

import pytest
import torch
from torch.overrides import _pop_mode_temporarily

from slimcut.deploy.onnx import tracing
from slimcut.graph.record import _Recorder
from tests.second_device import DEVICE, SecondDevice
from tests.shapes import VOID, write_masks, write_pictures


@pytest.fixture
def device(monkeypatch):
    mode, dispatch, trace = SecondDevice(), _Recorder.__torch_dispatch__, tracing._trace

    def within(*arguments):  # torch lifts the mode while a call runs, and the refit works inside calls
        with mode:
            return dispatch(*arguments)

    def without(*arguments):  # the exporter traces a copy on the CPU, with tensors that have no storage
        with _pop_mode_temporarily():
            return trace(*arguments)

    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(tracing, "_trace", without)
    monkeypatch.setattr(_Recorder, "__torch_dispatch__", within)
    for module in ("slimcut.devices", "slimcut.workflow.commands.run"):
        monkeypatch.setattr(f"{module}.choose_device", lambda _: DEVICE)
    with mode:
        yield mode


def test_the_stand_in_refuses_what_an_accelerator_does(device):
    there = torch.ones(2).to(DEVICE)
    for wrong in (lambda: there + torch.ones(2), there.double, there.numpy, lambda: torch.ones(2)[there.bool()]):
        with pytest.raises((TypeError, RuntimeError)):
            wrong()
    assert (there * 2).cpu().double().numpy().sum() == 4


def test_a_classifier_is_cut_and_distilled_there_and_its_images_move_once(cli, trained_file, folders, device, tmp_path):
    arguments = ("--max-size", "40%", "--precision", "fp16", "--epochs", 1, "--finetune-epochs", 1, "--out", tmp_path)
    result = cli("run", trained_file, "--data", folders, *arguments, "--json").json
    assert result["stages"][1]["recovery"] == "refit"
    assert "cholesky_solve" in device.calls
    assert device.pixels == 420 * 16 * 16 * 3
    assert cli("eval", tmp_path / "model.safetensors", "--data", folders, "--json").json["accuracy"] > 0.9
    cli("predict", tmp_path / "model.safetensors", folders / "test" / "Bag")


def test_a_long_run_is_distorted_and_self_distilled_there(cli, folders, device, tmp_path):
    cli("train", "vgg:8,M,16", "--data", folders, "--epochs", 16, "--batch-size", 64, "--out", tmp_path)
    assert {"grid_sample", "index_copy_"} <= device.calls


def test_int8_is_distilled_there(cli, trained_file, folders, device, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.workflow.lowering._MOST_STEPS", 4)
    done = cli("run", trained_file, "--data", folders, "--precision", "int8", "--time", "10m", "--out", tmp_path)
    assert "to step 4," in done.stderr
    assert "hardtanh" in device.calls


def test_a_segmenter_shrinks_and_is_cut_there(cli, device, tmp_path):
    data = ("--data", write_masks(tmp_path / "data", {"train": 64, "test": 8}), "--ignore", VOID)
    cli(
        "run",
        "unet:16,24",
        *data,
        "--max-params",
        "70%",
        "--epochs",
        4,
        "--finetune-epochs",
        1,
        "--out",
        tmp_path / "a",
    )
    cut = ("--ratio", 0.2, "--criterion", "taylor", "--epochs", 0, "--finetune-epochs", 1, "--out", tmp_path / "b")
    cli("run", tmp_path / "a" / "model.safetensors", *data, *cut)


@pytest.mark.parametrize(("task", "columns"), [("regress", "x,radius"), ("multilabel", "disc,bar")])
def test_a_new_head_is_fitted_and_tuned_there(cli, trained_file, device, tmp_path, task, columns):
    rows = write_pictures(tmp_path, 300)
    (tmp_path / "l.csv").write_text("file,disc,bar,x,radius\n" + "\n".join(",".join(map(str, row)) for row in rows))
    given = (trained_file, "--data", tmp_path / "l.csv", "--task", task, "--columns", columns, "--max-drop", 50)
    cli("run", *given, "--epochs", 1, "--finetune-epochs", 1, "--out", tmp_path / "out")
