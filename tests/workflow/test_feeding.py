"""A model is fed as it was trained, or the command stops and names the option."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import slimcut
from slimcut.card import card_of
from slimcut.data.sources import DEMO_DATA, open_data
from tests.conftest import SMALL

CUT = ("--ratio", 0.1, "--recovery", "none", "--criterion", "gamma")
FIVE = ("Ankle boot", "Bag", "Pullover", "Sandal", "Trouser")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Five classes as 2:1 pictures, whose subject lies at one end."""
    root, sample = tmp_path_factory.mktemp("wide"), open_data(DEMO_DATA)
    for split, images, each in (("train", sample.train, 120), ("test", sample.test, 30)):
        for name in FIVE:
            (root / split / name).mkdir(parents=True)
            for index in (images.labels == sample.classes.index(name)).nonzero()[:each, 0].tolist():
                picture = np.pad(images.pictures[index], ((0, 0), (0, 28)))
                Image.fromarray(picture).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def given(cli, wide, tmp_path_factory):
    """Bare weights, and the options that they were trained with."""
    folder = tmp_path_factory.mktemp("given")
    fed = {"--resize": "stretch", "--mean": "0.5", "--std": "0.5", "--image-size": "28"}
    cli("train", SMALL, "--data", wide, *sum(fed.items(), ()), "--epochs", 8, "--l1", 0, "--out", folder)
    torch.save(slimcut.load(folder / "model.safetensors").state_dict(), folder / "w.pt")
    return folder, fed


def command(given, data, out, **changed):
    options = {**given[1], **{f"--{key.replace('_', '-')}": value for key, value in changed.items()}}
    flags = [each for pair in options.items() if pair[1] is not None for each in pair]
    return "prune", SMALL, "--weights", given[0] / "w.pt", "--data", data, *flags, *CUT, "--out", out, "--json"


def test_a_model_that_is_fed_rightly_goes_on_and_keeps_how(cli, given, wide, tmp_path):
    assert cli(*command(given, wide, tmp_path)).json["before"]["accuracy"] > 0.8
    assert card_of(slimcut.load(tmp_path / "model.safetensors")).resize == "stretch"


@pytest.mark.parametrize(
    ("changed", "remedy"),
    [
        ({"mean": "0", "std": "1"}, "--mean 0.5,0.5,0.5 --std 0.5,0.5,0.5"),
        ({"mean": None, "std": None}, "--mean 0.5,0.5,0.5 --std 0.5,0.5,0.5"),
        ({"resize": None}, "--resize stretch"),
        ({"image_size": 64}, "--image-size (28|32)"),
    ],
)
def test_each_mistake_stops_with_its_remedy(cli, given, wide, tmp_path, changed, remedy):
    assert re.search(remedy, cli(*command(given, wide, tmp_path / "out", **changed), status=2).stderr)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def renamed(wide, tmp_path):
    """Two classes now sort the other way round."""
    data = shutil.copytree(wide, tmp_path / "data")
    for split in ("train", "test"):
        (data / split / "Ankle boot").rename(data / split / "Boot")
    return data


def test_two_classes_in_each_others_place_stop_and_the_advice_works(cli, given, wide, renamed, tmp_path):
    stopped = cli(*command(given, renamed, tmp_path / "a"), status=2).stderr
    advice = shlex.split(stopped.splitlines()[-1])
    assert advice == ["--classes", "Boot,Bag,Pullover,Sandal,Trouser"]
    right = cli(*command(given, wide, tmp_path / "b")).json["before"]["accuracy"]
    assert cli(*command(given, renamed, tmp_path / "a"), *advice).json["before"]["accuracy"] == right
    assert cli("eval", tmp_path / "a" / "model.safetensors", "--data", renamed, "--json").json["accuracy"] > 0.6
    bare = (SMALL, "--weights", given[0] / "w.pt", *sum(given[1].items(), ()), "--data", renamed)
    assert "--classes" in cli("eval", *bare, status=2).stderr
    assert "--classes" in cli("export", *bare, "--out", tmp_path / "c", status=2).stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "\r\n".join(["Boot", *FIVE[1:], ""]).encode("utf-8-sig")),
        ("row.csv", ", ".join(["Boot", *FIVE[1:]]).encode("utf-16")),
        ("map.json", json.dumps({name: ["Boot", *FIVE[1:]].index(name) for name in (*FIVE[1:], "Boot")}).encode()),
    ],
)
def test_classes_from_a_file_rename_a_saved_models_own(cli, given, renamed, tmp_path, name, content):
    arguments = ("eval", given[0] / "model.safetensors", "--data", renamed, "--json")
    assert "--classes" in cli(*arguments, status=2).stderr
    (tmp_path / name).write_bytes(content)
    assert cli(*arguments, "--classes", tmp_path / name).json["accuracy"] > 0.8


def test_classes_keeps_some_of_a_saved_models_own(cli, given, wide, tmp_path):
    arguments = ("--data", wide, "--classes", "Trouser,Bag", *CUT, "--out", tmp_path, "--json")
    result = cli("prune", given[0] / "model.safetensors", *arguments).json
    assert (result["images"], result["before"]["accuracy"] > 0.9) == (60, True)
    assert card_of(slimcut.load(tmp_path / "model.safetensors")).classes == ("Trouser", "Bag")


OWN = """
from torch import nn
import slimcut

def ending(outputs, last):
    body = slimcut.create_model("vgg:16,M,32").features
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs), last)

class Squeeze(nn.Module):
    def forward(self, x):
        return x.squeeze()

softmax = lambda: ending(2, nn.Softmax(1))
log_softmax = lambda: ending(2, nn.LogSoftmax(1))
logit = lambda: ending(1, Squeeze())
sigmoid = lambda: ending(1, nn.Sigmoid())
"""


@pytest.mark.parametrize("ending", ["softmax", "log_softmax", "logit", "sigmoid"])
def test_outputs_are_read_as_the_model_means_them(cli, folders, tmp_path, ending):
    (tmp_path / "net.py").write_text(OWN)
    data, factory, out = (
        shutil.copytree(folders, tmp_path / "data"),
        f"{tmp_path / 'net.py'}:{ending}",
        tmp_path / "out",
    )
    for split in ("train", "test"):
        shutil.rmtree(data / split / "Bag")
    arguments = ("--data", data, "--ratio", 0.3, "--epochs", 4, "--finetune-epochs", 1, "--out", out, "--json")
    assert cli("run", factory, *arguments).json["after"]["accuracy"] > 0.95
    image = next((data / "test" / "Trouser").iterdir())
    model = slimcut.load(out / "model.safetensors", slimcut.create_model(factory))
    card = card_of(model)
    pixels = (np.asarray(Image.open(image).convert("RGB")) / 255 - card.mean) / card.std
    output = model(torch.from_numpy(pixels).float().permute(2, 0, 1)[None]).flatten()[-1]
    expected = {"log_softmax": output.exp(), "logit": output.sigmoid()}.get(ending, output).item()
    for file in ((out / "model.onnx",), (out / "model.safetensors", "--factory", factory)):
        [each] = cli("predict", *file, image, "--json").json["predictions"]
        assert (each["class"], each["probability"]) == ("Trouser", pytest.approx(expected, abs=1e-4))


def test_no_size_is_guessed_for_a_users_class(cli, folders, tmp_path):
    (tmp_path / "net.py").write_text(OWN)
    factory, image = f"{tmp_path / 'net.py'}:softmax", next(Path(folders, "test", "Bag").iterdir())
    assert "--image-size" in cli("export", factory, "--out", tmp_path, status=2).stderr
    assert "--image-size" in cli("predict", factory, image, status=2).stderr
    cli("predict", factory, image, "--image-size", 16)
