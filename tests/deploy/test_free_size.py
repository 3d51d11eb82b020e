"""The sizes that an ONNX file takes, and the size that it may have."""

import pytest
import torch
from torch import nn

import slimcut
from slimcut.deploy.onnx import tracing
from slimcut.deploy.onnx.runtime import OnnxModel
from tests.conftest import SMALL
from tests.deploy.networks import IMAGES, error, mobile, unit
from tests.oracles import enliven


@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-3), ("fp16", 0.02), ("int8", 0.4)])
@pytest.mark.parametrize("build", [mobile, lambda: enliven(slimcut.create_model("unet"), IMAGES).eval()])
def test_a_free_file_gives_the_models_outputs_at_a_third_size(build, precision, most, tmp_path):
    model, other = build(), IMAGES[:24].repeat(1, 1, 3, 2)
    slimcut.export_onnx(model, IMAGES[:2], tmp_path / "m.onnx", precision=precision, data=IMAGES, free_size=True)
    assert error(OnnxModel(tmp_path / "m.onnx")(other)[0], model, other) < most


def test_a_run_writes_a_free_file_of_its_cut(cli, trained_file, folders, tmp_path):
    cli("run", trained_file, "--data", folders, "--max-params", "60%", "--time", 0, "--free-size", "--out", tmp_path)
    model, images = slimcut.load(tmp_path / "model.safetensors"), torch.randn(4, 3, 40, 24)
    assert error(OnnxModel(tmp_path / "model.onnx")(images)[0], model, images) < 1e-3


class BySize(nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) if x.shape[2] < 32 else x.amax((2, 3))


@pytest.mark.parametrize("end", [nn.Sequential(nn.Flatten(), nn.Linear(8 * 256, 3)), BySize()])
def test_a_model_that_depends_on_its_size_is_refused(end, tmp_path):
    with pytest.raises(slimcut.SlimcutError, match="height and width"):
        slimcut.export_onnx(nn.Sequential(unit(3, 8, 3), end), IMAGES[:2], tmp_path / "m.onnx", free_size=True)


def test_a_model_past_the_limit_is_refused_before_any_work(cli, folders, tmp_path, monkeypatch):
    huge = nn.Sequential(nn.Flatten(), nn.Linear(768, 1))
    huge[1].weight = nn.Parameter(torch.zeros(1).expand(700_000, 768))
    with pytest.raises(slimcut.SlimcutError, match="ONNX file holds under"):
        slimcut.export_onnx(huge, IMAGES[:1], tmp_path / "m.onnx")
    monkeypatch.setattr(tracing, "_LARGEST", 1000)
    monkeypatch.setattr("slimcut.workflow.commands.run.prepare", lambda *_: pytest.fail("the images were read"))
    done = cli("run", SMALL, "--data", folders, "--max-size", "30kB", "--out", tmp_path / "run", status=2)
    assert "slimcut prune" in " ".join(done.stderr.split())
