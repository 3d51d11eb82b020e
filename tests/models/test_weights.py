"""Weight files as training scripts really save them."""

import argparse
import io
import logging
import re
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

import slimcut
from slimcut.card import card_of
from slimcut.loading import ModelOptions, open_for_classes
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


def halved(state):
    return {name: each / 2 if name == "classifier.weight" else each for name, each in state.items()}


WRAPPED = {
    "a criterion": lambda model: {
        "state_dict": {**renamed(model.state_dict(), "", "net."), "criterion.weight": torch.ones(10)}
    },
    "a criterion and no prefix": lambda model: {**model.state_dict(), "loss_fn.pos_weight": torch.ones(10)},
    "AveragedModel": lambda model: torch.optim.swa_utils.AveragedModel(model).state_dict(),
    "a defaultdict": lambda model: {"model": model.state_dict(), "history": defaultdict(list, loss=[1.0])},
    "an EMA beside": lambda model: {"state_dict": halved(model.state_dict()), "state_dict_ema": model.state_dict()},
    "an EMA inside": lambda model: (
        renamed(halved(model.state_dict()), "", "model.") | renamed(model.state_dict(), "", "ema.module.")
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_what_training_tools_wrap_around_the_weights(model, name, tmp_path, caplog):
    logging.getLogger("slimcut").addHandler(caplog.handler)
    torch.save(WRAPPED[name](model), tmp_path / "w.ckpt")
    assert_same_outputs(slimcut.create_model(SMALL, weights=tmp_path / "w.ckpt"), model, EXAMPLE)
    logging.getLogger("slimcut").removeHandler(caplog.handler)
    assert ("averaged (EMA)" in caplog.text) == ("EMA" in name)


@pytest.mark.parametrize("better", ["ema", "model"])
def test_with_data_the_more_accurate_of_plain_and_averaged_weights_is_used(
    cli, trained_file, folders, tmp_path, better
):
    good = slimcut.load(trained_file).state_dict()
    bad = {**good, "classifier.bias": good["classifier.bias"] + torch.tensor([99, 0, 0])}
    torch.save({"model": bad, "ema": bad, better: good}, tmp_path / "w.pt")
    arguments = ("eval", SMALL, "--weights", tmp_path / "w.pt", "--image-size", 16, "--data", folders, "--json")
    output = cli(*arguments)
    assert output.json["accuracy"] > 0.8
    assert f"Using {better!r}" in output.stderr
    assert "Using 'ema'" in cli(*arguments, "--data", folders / "test").stderr  # the reported images choose nothing
    assert cli(*arguments, "--weights-key", "ema" if better == "model" else "model").json["accuracy"] < 0.4


def test_old_densenet_names_load(tmp_path):
    theirs = torchvision.models.densenet121().state_dict()
    old = {re.sub(r"(denselayer\d+\.(norm|conv))([12])", r"\1.\3", name): each for name, each in theirs.items()}
    torch.save(old, tmp_path / "w.pth")
    torch.testing.assert_close(
        slimcut.create_model("torchvision:densenet121", weights=tmp_path / "w.pth").state_dict(), theirs
    )


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_a_headless_timm_model_gets_a_head_that_reloads(cli, folders, tmp_path, name):
    headless = enliven(timm.create_model(name, num_classes=0), torch.randn(16, 3, 32, 32))
    slimcut.save(headless, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors"), headless, EXAMPLE)
    torch.save(headless.state_dict(), tmp_path / "w.pt")
    arguments = ("--weights", tmp_path / "w.pt", "--image-size", 16, "--data", folders, "--criterion", "norm")
    result = cli(
        "prune", f"timm:{name}", *arguments, "--recovery", "none", "--ratio", 0.1, "--out", tmp_path / "out", "--json"
    ).json
    assert result["before"]["accuracy"] > 0.7
    assert slimcut.load(tmp_path / "out" / "model.safetensors")(EXAMPLE).shape == (2, 3)


NO_NORMS = """
import torch
from torch import nn

def plain():
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), *pooled, nn.Linear(8, 3))

def seeded():
    torch.manual_seed(0)
    model = plain()
    nn.init.trunc_normal_(model[0].weight)
    nn.init.orthogonal_(model[2].weight)
    return model

def loaded():
    model = plain()
    model.load_state_dict(torch.load(__file__ + ".pt"))
    return model

def with_a_new_head():
    model = loaded()
    model[5] = nn.Linear(8, 3)
    return model
"""


@pytest.mark.parametrize(
    ("factory", "trained", "blank_head"),
    [("plain", False, False), ("seeded", False, False), ("loaded", True, False), ("with_a_new_head", True, True)],
)
def test_a_factory_without_batch_norm_is_trained_only_if_it_loads_weights(tmp_path, factory, trained, blank_head):
    (path := tmp_path / "net.py").write_text(NO_NORMS)
    torch.save(slimcut.create_model(f"{path}:plain").state_dict(), f"{path}.pt")
    opened = open_for_classes(ModelOptions(f"{path}:{factory}"), 3)
    assert (card_of(opened.model).trained, opened.blank_head) == (trained, blank_head)


def test_a_timm_backbone_from_a_factory_keeps_its_own_normalisation(tmp_path):
    torch.save(timm.create_model("tf_mobilenetv3_small_075", num_classes=0).state_dict(), tmp_path / "net.py.pt")
    (tmp_path / "net.py").write_text(
        "import timm, torch\n"
        "def build():\n"
        "    model = timm.create_model('tf_mobilenetv3_small_075', num_classes=3)\n"
        "    model.load_state_dict(torch.load(__file__ + '.pt'), strict=False)\n"
        "    return model\n"
    )
    assert card_of(slimcut.create_model(f"{tmp_path / 'net.py'}:build")).mean == (0.5, 0.5, 0.5)
