"""A smaller input as a way to a budget of speed."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import slimcut
from slimcut.card import Card, card_of
from slimcut.data.pixels import fitted
from slimcut.pruning.select.sizes import smaller_sizes
from slimcut.training.distillation import Teacher
from tests.conftest import ROOT, fail_after
from tests.shapes import HEIGHT, VOID, WIDTH, write_masks


@pytest.fixture(scope="module")
def colours(cli, tmp_path_factory):
    """Classes that show at any size, and a model too narrow to lose channels."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in (("train", 80), ("test", 30)):
        for number, name in enumerate(("red", "green", "blue")):
            (root / "data" / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(60, 140, 3) + 70 * np.eye(3)[number] + rng.integers(-9, 9, (32, 32, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(root / "data" / split / name / f"{index}.png")
    training = ("--epochs", 6, "--batch-size", 16, "--l1", 0, "--out", root / "m.safetensors")
    cli("train", "vgg:3,3", "--data", root / "data", "--crop", 0.8, *training)
    return root / "m.safetensors", "--data", root / "data"


def test_the_input_shrinks_unasked_and_every_file_says_so(cli, colours, tmp_path):
    output = cli("run", *colours, "--max-macs", "30%", "--time", 0, "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["before"]["image_size"], size := result["after"]["image_size"]) == (32, 16)
    assert output.stdout.startswith("The budget is met with a 16 px input in place of 32")
    assert result["after"]["accuracy"] >= result["before"]["accuracy"] - 0.03 > 0.9
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    stored = json.loads(session.get_modelmeta().custom_metadata_map["slimcut"])
    assert (session.get_inputs()[0].shape[2:], stored["image_size"], stored["full_size"]) == ([size, size], size, 32)
    assert card_of(slimcut.load(tmp_path / "model.safetensors")).image_size == size
    for name in ("model.onnx", "model.safetensors"):
        assert cli("eval", tmp_path / name, *colours[1:], "--json").json["accuracy"] == result["after"]["accuracy"]
    assert "from 32 to 16 px" in (tmp_path / "report.html").read_text()
    cli("finetune", tmp_path / "model.safetensors", *colours[1:], "--epochs", 1, "--out", tmp_path / "tuned")


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (("--max-macs", "60%", "--cut", "channels"), 32),
        (("--max-macs", "60%", "--image-size", 32), 32),
        (("--max-params", "70%"), 32),
        (("--max-macs", "30%", "--image-size", 24, "--cut", "resolution"), 12),
    ],
)
def test_only_a_budget_of_speed_with_no_size_given_does(cli, colours, tmp_path, options, size):
    assert cli("prune", *colours, *options, "--out", tmp_path, "--json").json["after"]["image_size"] == size


def test_fine_tuning_and_int8_follow_the_size_also_after_an_interruption(cli, colours, tmp_path, monkeypatch):
    command = ("run", *colours, "--max-macs", "30%", "--epochs", 0, "--finetune-epochs", 2, "--precision", "int8")
    with monkeypatch.context() as patch:
        fail_after(patch, slimcut.workflow.stages.finetune.Finetune, "make", 0, KeyboardInterrupt())
        cli(*command, "--out", tmp_path, status=130)
    result = cli(*command, "--out", tmp_path, "--json").json
    assert (result["after"]["image_size"], result["stages"][-1]["distilled"]) == (16, True)
    assert result["after"]["accuracy"] > 0.9


def test_a_sweep_over_macs_takes_a_size_for_each_level(cli, colours, tmp_path):
    result = cli("sweep", *colours, "--remove-macs", "40%,70%", "--out", tmp_path, "--json").json
    assert [level["image_size"] for level in result["levels"]] == [24, 16]
    assert result["checks"][-1] == {"check": "MACs fall at each level", "passed": True}


def test_a_segmenter_is_scored_on_masks_of_the_size_that_they_had(cli, tmp_path):
    data = ("--data", write_masks(tmp_path / "data", {"train": 64, "test": 8}), "--ignore", VOID)
    cli("train", "unet:8,8", *data, "--epochs", 12, "--l1", 0, "--out", trained := tmp_path / "m.safetensors")
    options = ("--max-macs", "60%", "--cut", "resolution", "--time", 0, "--out", tmp_path / "out", "--json")
    after = cli("run", trained, *data, *options).json["after"]
    assert after["image_size"][0] < HEIGHT
    assert after["image_size"][1] < WIDTH
    cli("predict", tmp_path / "out/model.onnx", tmp_path / "data/images/test", "--out", tmp_path / "masks")
    truths, guesses = (
        np.array([Image.open(each) for each in sorted((tmp_path / name).iterdir())])
        for name in ("data/masks/test", "masks")
    )
    overlaps = [
        ((truths == n) & (guesses == n)).sum() / ((truths == n) | ((guesses == n) & (truths != VOID))).sum()
        for n in range(3)
    ]
    assert after["score"] == pytest.approx(np.mean(overlaps), abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--max-size", "90%", "--cut", "resolution"), "saves no parameters"),
        (("--max-macs", "1%", "--cut", "resolution"), "smallest reachable"),
        (("--ratio", 0.5, "--cut", "depth"), "give a budget"),
        (("--max-macs", "50%", "--cut", "resolution", "--task", f"{ROOT}/examples/denoising.py:Denoising"), "not cut"),
    ],
)
def test_what_a_smaller_input_cannot_do_is_refused_at_once(cli, colours, tmp_path, options, message):
    assert message in cli("run", *colours, *options, "--time", 0, "--out", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("sides", [(64, 64), (150, 100)])
def test_a_smaller_input_shows_what_the_original_saw(resize, sides):
    card = Card(image_size=64, crop=0.8, resize=resize, mean=(0, 0, 0), interpolation="bicubic")
    ramp = Image.merge("RGB", [Image.linear_gradient("L").rotate(turn) for turn in (0, 90, 180)]).resize(sides)
    wanted = np.array(Image.fromarray(fitted(ramp, card)).resize((32, 32)), float)
    assert np.quantile(np.abs(fitted(ramp, card.shrunk((64, 64), (32, 32))) - wanted), 0.75) <= 8
    assert sides != (64, 64) or np.quantile(np.abs(fitted(ramp, replace(card, image_size=32)) - wanted), 0.75) > 12


def test_sizes_suit_strides_and_keep_the_shape():
    assert smaller_sizes(224, 224, False)[:4] == [(208, 208), (192, 192), (176, 176), (160, 160)]
    assert all(abs(rows / columns - 0.75) < 0.01 for rows, columns in smaller_sizes(180, 240, False))
    assert all(rows % 32 == columns % 32 == 0 for rows, columns in smaller_sizes(192, 256, True))


def test_python_shrinks_an_input_only_if_asked_and_only_if_the_model_runs(colours, tmp_path):
    model, images = slimcut.load(colours[0]), torch.randn(200, 3, 1, 1).expand(-1, -1, 32, 32)
    assert slimcut.prune(model, images[:1], max_macs="60%", data=images).example.shape[2:] == (32, 32)
    result = slimcut.prune(model, images[:1], max_macs="60%", data=images, cut=["channels", "resolution"])
    assert result.example.shape[2:] == (24, 24)
    with pytest.raises(slimcut.SlimcutError, match="cut for 24 px"):
        slimcut.export_onnx(result.model, images[:1], tmp_path / "m.onnx")
    fixed = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 900, 3))
    result = slimcut.prune(fixed, images[:1], max_macs="60%", data=images, cut="channels,resolution")
    assert result.example.shape[2:] == (32, 32)


def test_the_teacher_sees_the_pixels_that_its_student_has_lost(cli, colours, tmp_path, monkeypatch):
    sides, real = set(), Teacher.compare

    def compare(teacher, images, forward, activation):
        return real(
            teacher, images, lambda given: sides.add((images.shape[3], given.shape[3])) or forward(given), activation
        )

    monkeypatch.setattr(Teacher, "compare", compare)
    cli("run", *colours, "--max-macs", "30%", "--epochs", 0, "--finetune-epochs", 1, "--out", tmp_path)
    assert sides == {(32, 16)}
