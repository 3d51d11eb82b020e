"""Weight files as training scripts really save them."""

import argparse
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import slimcut
from tests.conftest import SMALL
from tests.oracles import assert_same_outputs, enliven

EXAMPLE = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
EXTRAS = {"args": argparse.Namespace(out=Path("runs")), "best": np.float64(0.9), "losses": np.ones(3), "epoch": 7}


def renamed(state, old, new):
    return {name.replace(old, new, 1): each for name, each in state.items()}


SHAPES = {
    "bare.pt": lambda state: state,
    "bare.PTH": lambda state: renamed(state, "", "module._orig_mod."),
    "parallel features.th": lambda state: {"net": renamed(state, "features.", "features.module.")},
    "lightning.ckpt": lambda state: {"state_dict": renamed(state, "", "model."), "optimizer_states": [{}], **EXTRAS},
    "own key.pt": lambda state: {"student": state, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "deep.pt": lambda state: {"model": {"state_dict": state}, "ema": {"x": torch.ones(1)}},
    "prefixed.safetensors": lambda state: renamed(state, "", "_orig_mod."),
}


@pytest.fixture
def model():
    return enliven(slimcut.create_model(SMALL), EXAMPLE)


@pytest.mark.parametrize("name", SHAPES)
def test_every_usual_shape_of_file_gives_the_same_model(model, name, tmp_path):
    (save_file if name.endswith("safetensors") else torch.save)(SHAPES[name](model.state_dict()), tmp_path / name)
    assert_same_outputs(slimcut.create_model(SMALL, weights=tmp_path / name), model, EXAMPLE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_saved_from_cuda_load_as_float32(model, dtype, tmp_path):
    torch.save(model.to(dtype).state_dict(), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "w.pt", "w") as archive:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"\x03\0\0\0cpu" in content
                content = content.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0")
            archive.writestr(name, content)
    assert_same_outputs(slimcut.create_model(SMALL, weights=tmp_path / "w.pt"), model.float(), EXAMPLE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {"teacher": state, "student": state}, "'teacher' and 'student'"),
        (lambda state: {"epoch": 3}, "no state dict"),
        (
            lambda state: renamed(state, "features", "body"),
            r"features.0.weight is not in the file.*body.0.weight is not in",
        ),
        (lambda state: {**state, "extra.weight": torch.ones(1)}, "extra.weight is not in the model"),
        (lambda state: {**state, "features.0.weight": state["features.0.weight"].char()}, "torch.int8 in the file"),
        (lambda state: {**state, "features.1.running_var": torch.full((16,), 1e5).half()}, "running_var.*float16"),
    ],
)
def test_a_file_that_does_not_fit_says_where(model, spoil, message, tmp_path):
    torch.save(spoil(model.state_dict()), tmp_path / "w.pt")
    with pytest.raises(slimcut.SlimcutError, match=message):
        slimcut.create_model(SMALL, weights=tmp_path / "w.pt")


@pytest.mark.parametrize("command", ["run", "prune", "sweep"])
def test_weights_near_chance_stop_before_anything_is_written(cli, trained_file, folders, tmp_path, command):
    state = slimcut.load(trained_file).state_dict()
    torch.save(
        {name: each.roll(1, 0) if "classifier" in name else each for name, each in state.items()}, tmp_path / "w.pt"
    )
    amount = () if command == "sweep" else ("--ratio", 0.5)
    arguments = (SMALL, "--weights", tmp_path / "w.pt", "--image-size", 16, "--data", folders, *amount)
    message = cli(command, *arguments, "--out", tmp_path / "out", status=2).stderr
    assert all(cause in message for cause in ("near chance", "Normalisation", "Class order", "Image size"))
    assert not (tmp_path / "out").exists()


def test_weights_load_from_a_nested_prefixed_checkpoint_with_its_own_head(tmp_path):
    model = enliven(slimcut.create_model("cifar-resnet20"), EXAMPLE)
    model.linear = nn.Linear(64, 100)
    state = {f"module.{name}": each for name, each in model.state_dict().items() if "num_batches" not in name}
    torch.save({"best_prec1": 91.0, "state_dict": state}, tmp_path / "w.th")
    assert_same_outputs(slimcut.create_model("cifar-resnet20", weights=tmp_path / "w.th"), model, EXAMPLE)
    with pytest.raises(slimcut.SlimcutError, match=r"layer1\.3\.conv1\.weight is not in the file"):
        slimcut.create_model("cifar-resnet32", weights=tmp_path / "w.th")


def test_a_pickled_model_is_refused_with_the_way_to_convert_it(tmp_path):
    torch.save(slimcut.create_model("vgg:8"), tmp_path / "whole.pt")
    with pytest.raises(slimcut.SlimcutError, match=r"model\.state_dict\(\)"):
        slimcut.create_model("vgg:8", weights=tmp_path / "whole.pt")
