"""Segmentation through every command, checked against masks and ONNX files read without slimcut."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import slimcut
from slimcut.card import card_of
from slimcut.tasks import Segment
from slimcut.training.stepper import Stepper
from tests.conftest import fail_after
from tests.shapes import HEIGHT, VOID, WIDTH, write_masks

UNET, SHORT = "unet:16,24", ("--epochs", 4, "--finetune-epochs", 2)
OWN = """
import segmentation_models_pytorch as smp
import torch
from torch import nn

def from_smp(classes=3):
    return smp.Unet("mobilenet_v2", 5, None, decoder_channels=(32, 24, 16, 16, 16), classes=classes)

def with_trained_encoder():
    model = from_smp()
    model.encoder(torch.randn(2, 3, 32, 32))
    return model

def _plain(outputs, *last):
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, outputs, 1), *last)

two = lambda: _plain(2)
softmax = lambda: _plain(3, nn.Softmax(1))
sigmoid = lambda: _plain(1, nn.Sigmoid())
"""


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = write_masks(tmp_path_factory.mktemp("shapes"), {"train": 96, "val": 24, "test": 24})
    (root / "own.py").write_text(OWN)
    return root


@pytest.fixture(scope="module")
def segmented(cli, shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("segmented")
    arguments = ("--data", shapes, "--ignore", VOID, "--classes", "ground,disc,bar", "--max-params", "70%", *SHORT)
    return out, cli("run", UNET, *arguments, "--out", out, "--json").json


def overlaps_of(file, root):
    session = onnxruntime.InferenceSession(file)
    card, confusion = json.loads(session.get_modelmeta().custom_metadata_map["slimcut"]), np.zeros((3, 3))
    assert card["image_size"] == session.get_inputs()[0].shape[2:] == [HEIGHT, WIDTH]
    for path in (root / "images" / "test").iterdir():
        pixels = (np.asarray(Image.open(path)) / 255 - card["mean"]) / card["std"]
        [[logits]] = session.run(None, {"input": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
        mask = np.asarray(Image.open(root / "masks" / "test" / path.name))
        np.add.at(confusion, (mask[mask != VOID], logits.argmax(0)[mask != VOID]), 1)
    return confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal())


def test_a_run_reports_the_iou_that_its_file_has(segmented, shapes):
    out, result = segmented
    overlaps = overlaps_of(out / "model.onnx", shapes)
    assert (result["metric"], result["met"], "accuracy" in result["after"]) == ("mIoU", True, False)
    assert result["after"]["by_class"] == pytest.approx(overlaps, abs=1e-3)
    assert result["after"]["score"] == pytest.approx(overlaps.mean(), abs=1e-3)
    assert result["after"]["score"] > 0.75
    assert result["after"]["params"] <= result["budget"]["params"]
    assert "IoU by class" in (out / "report.html").read_text()


def test_the_report_pictures_image_truth_before_and_after_from_the_json_alone(cli, segmented, tmp_path):
    for path in segmented[0].glob("*.json"):
        shutil.copy(path, tmp_path)
    cli("report", tmp_path)
    assert (tmp_path / "plots" / "examples.png").read_bytes() == (segmented[0] / "plots" / "examples.png").read_bytes()
    examples = json.loads((tmp_path / "examples.json").read_text())
    assert [len(each["pictures"]) for each in examples["examples"]] == [4] * 4
    assert len(set(examples["colours"])) == 3


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors"])
def test_eval_and_predict_need_no_options(cli, segmented, shapes, tmp_path, name):
    out, result = segmented
    scored = cli("eval", out / name, "--data", shapes, "--json").json
    assert scored["score"] == pytest.approx(result["after"]["score"], abs=1e-3)
    assert list(scored["by_class"]) == ["ground", "disc", "bar"]
    image, truth = (Image.open(shapes / kind / "test" / "000.png").resize((96, 48), 0) for kind in ("images", "masks"))
    image.save(tmp_path / "large.jpg")
    [found] = cli("predict", out / name, tmp_path / "large.jpg", "--out", tmp_path / "out", "--json").json[
        "predictions"
    ]
    assert (found["class"], found["probability"] > 0.5) == ("ground", True)
    assert (np.asarray(Image.open(found["file"])) == np.asarray(truth)).mean() > 0.85
    assert (
        "--overwrite" in cli("predict", out / name, tmp_path / "large.jpg", "--out", tmp_path / "out", status=2).stderr
    )


def test_predict_replaces_no_mask_or_image_of_the_users(cli, segmented, shapes):
    command = ("predict", segmented[0] / "model.onnx", shapes / "images", "--overwrite", "--out")
    assert "not written by slimcut" in cli(*command, shapes / "masks", status=2).stderr
    assert "is an input" in cli(*command, shapes / "images", status=2).stderr


def test_a_trained_segmenter_is_cut_to_int8_with_no_training(cli, segmented, shapes, tmp_path):
    arguments = ("--data", shapes, "--max-macs", "25%", "--precision", "int8", "--time", 0, "--out", tmp_path, "--json")
    result = cli("run", segmented[0] / "model.safetensors", *arguments).json
    assert result["after"]["score"] == pytest.approx(overlaps_of(tmp_path / "model.onnx", shapes).mean(), abs=2e-3)
    assert result["after"]["score"] > result["before"]["score"] - 0.05
    assert result["stages"][0]["val_score"] > result["stages"][0]["val_score_right_after_cut"]


def test_max_drop_and_sweep_count_points_of_miou(cli, segmented, shapes, tmp_path):
    given = (segmented[0] / "model.safetensors", "--data", shapes, "--json", "--out")
    result = cli("prune", *given, tmp_path / "drop", "--max-drop", 4).json
    assert result["max_drop"]["drop"] < result["max_drop"]["bound"] <= 4
    assert any(each["bound"] > 4 for each in result["max_drop"]["trials"])
    swept = cli("sweep", *given, tmp_path / "sweep", "--remove-params", "30%,50%").json
    lost = [100 * (swept["before"]["score"] - each["score"]) for each in swept["levels"]]
    assert [each["points_lost"] for each in swept["levels"]] == pytest.approx(lost, abs=1e-6)


def test_an_interrupted_run_ends_with_the_same_file(cli, segmented, tmp_path, monkeypatch, every_step):
    command = (*json.loads((segmented[0] / "config.json").read_text())["arguments"], "--out", tmp_path)
    with monkeypatch.context() as patch:
        fail_after(patch, Stepper, "step", 30, KeyboardInterrupt())
        cli(*command, status=130)
    assert "goes on from" in cli(*command).stderr
    assert (tmp_path / "model.safetensors").read_bytes() == (segmented[0] / "model.safetensors").read_bytes()


@pytest.mark.parametrize("model", ["torchvision:lraspp_mobilenet_v3_large", "own.py:from_smp"])
def test_library_segmenters_train_shrink_and_reload(cli, shapes, tmp_path, monkeypatch, model):
    monkeypatch.chdir(shapes)
    arguments = ("--data", ".", "--ignore", VOID, "--image-size", "64x64", "--max-params", "20%", *SHORT)
    result = cli("run", model, *arguments, "--out", tmp_path, "--json").json
    assert result["after"]["score"] > 0.45
    own = ("--factory", model) if "own" in model else ()
    again = cli("eval", tmp_path / "model.safetensors", *own, "--data", ".", "--json").json
    assert again["score"] == pytest.approx(result["after"]["score"], abs=2e-3)


def test_a_trained_encoder_under_a_new_decoder_trains_gently(cli, shapes, tmp_path):
    model = f"{shapes / 'own.py'}:with_trained_encoder"
    cli("train", model, "--data", shapes, "--ignore", VOID, "--epochs", 1, "--out", tmp_path)
    recipe = json.loads((tmp_path / "config.json").read_text())["recipe"]
    assert (recipe["train"]["optimizer"], recipe["start_width"]) == ("adamw", "full")


@pytest.mark.parametrize("ending", ["softmax", "sigmoid"])
def test_half_size_probabilities_are_read_as_the_model_means_them(cli, shapes, tmp_path, ending):
    data, ignore = shapes, ("--ignore", VOID)
    if ending == "sigmoid":
        data, ignore = write_masks(tmp_path / "data", {"train": 96}, save=lambda mask: Image.fromarray(mask == 1)), ()
    result = cli(
        "train",
        f"{shapes / 'own.py'}:{ending}",
        "--data",
        data,
        *ignore,
        "--epochs",
        6,
        "--out",
        tmp_path / "m.safetensors",
        "--json",
    )
    assert result.json["after"]["score"] > 0.7


def test_weights_without_a_head_get_one_fitted(cli, segmented, shapes, tmp_path):
    model = slimcut.load(segmented[0] / "model.safetensors")
    cli(
        "train", UNET, "--data", shapes, "--ignore", VOID, "--epochs", 4, "--l1", 0, "--out", tmp_path / "m.safetensors"
    )
    weights = slimcut.load(tmp_path / "m.safetensors").state_dict()
    torch.save({name: each for name, each in weights.items() if "head" not in name}, tmp_path / "w.pt")
    given = (UNET, "--weights", tmp_path / "w.pt", "--data", shapes, "--ignore", VOID, "--ratio", 0.1)
    assert cli("prune", *given, "--out", tmp_path / "out", "--json").json["before"]["score"] > 0.7
    torch.save(weights, tmp_path / "w.pt")
    assert (
        "with the normalisation --mean"
        in cli("prune", *given, "--mean", 0, "--std", 1, "--out", tmp_path / "o", status=2).stderr
    )
    assert card_of(model).mask_values == (0, 1, 2)


def test_a_mask_value_without_an_output_is_named_with_its_file(cli, segmented, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    Image.new("L", (WIDTH, HEIGHT), 7).save(data / "masks" / "val" / "005.png")
    arguments = ("--data", data, "--ratio", 0.5, "--out", tmp_path / "out")
    message = cli("run", segmented[0] / "model.safetensors", *arguments, status=2).stderr
    assert f"{Path('val', '005.png')} has the mask value 7" in message
    message = cli("run", f"{shapes / 'own.py'}:two", *arguments, "--ignore", f"7,{VOID}", status=2).stderr
    assert "mask value 2, but the model's 2 outputs" in message
    assert not (tmp_path / "out").exists()


def test_a_model_of_the_other_task_is_refused(cli, shapes, folders, tmp_path):
    assert "task segment" in cli("train", "vgg:8", "--data", shapes, "--out", tmp_path, status=2).stderr
    assert "images/ and masks/" in cli("train", UNET, "--data", folders, "--out", tmp_path, status=2).stderr


def test_sides_are_not_mirrored_when_they_are_classes(cli, tmp_path):
    def sided(mask):
        return Image.fromarray(np.where(mask == 1, 1 + (np.arange(WIDTH) >= WIDTH // 2), 0).astype(np.uint8))

    data = write_masks(tmp_path / "data", {"train": 160, "test": 16}, save=sided)
    result = cli(
        "train", "unet:8,16,16,16", "--data", data, "--epochs", 12, "--l1", 0, "--out", tmp_path / "out", "--json"
    )
    assert result.json["stages"][0]["epochs"][-1]["unflipped"] == [1, 2]


def test_a_batch_without_labelled_pixels_has_no_loss():
    assert Segment().loss(torch.randn(2, 3, 4, 4), torch.full((2, 4, 4), 255)) == 0
