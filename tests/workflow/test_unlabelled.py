"""A trained model is cut and mended on pictures that have no labels."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import slimcut
from slimcut.training.stepper import Stepper
from tests.conftest import SMALL
from tests.oracles import enliven
from tests.shapes import VOID, write_masks

TUNED = ("--max-params", "30%", "--finetune-epochs", 8, "--batch-size", 16)


def flatten(source, target):
    target.mkdir(parents=True)
    for file in source.rglob("*.png"):
        shutil.copy(file, target / f"{file.parent.name}-{file.name}")
    return target


@pytest.fixture
def flat(folders, tmp_path):
    return flatten(folders / "train", tmp_path / "pictures")


def test_a_flat_folder_gives_agreement_and_a_model_that_is_right(cli, trained_file, flat, folders, tmp_path):
    result = cli("run", trained_file, "--data", flat, *TUNED, "--out", tmp_path / "out", "--json").json
    assert (result["metric"], result["before"]["score"]) == ("agreement", 1)
    assert "accuracy" not in result["after"]
    assert "with no labels, the agreement with the original is" in result["verdict"]
    assert [stage.get("distilled") for stage in result["stages"]] == [None, True]
    assert "They have no labels" in (tmp_path / "out" / "report.html").read_text()
    assert cli("eval", tmp_path / "out/model.onnx", "--data", folders, "--json").json["accuracy"] > 0.9


def test_labels_beside_an_unlabelled_train_give_accuracy(cli, trained_file, folders, tmp_path):
    flatten(folders / "train", tmp_path / "data" / "train")
    shutil.copytree(folders / "test", tmp_path / "data" / "test")
    result = cli("run", trained_file, "--data", tmp_path / "data", *TUNED, "--out", tmp_path / "out", "--json").json
    assert (result["metric"], result["images"]) == ("accuracy", 120)
    assert result["after"]["accuracy"] > 0.9
    assert any("validation scores are agreement" in each for each in result["warnings"])


def test_the_single_stages_take_it_too(cli, trained_file, flat, tmp_path):
    cli("prune", trained_file, "--data", flat, "--max-params", "30%", "--out", cut := tmp_path / "cut.safetensors")
    tuned = cli("finetune", cut, "--data", flat, "--epochs", 2, "--out", tmp_path / "tuned", "--json").json
    exported = cli("export", cut, "--data", flat, "--precision", "int8", "--out", tmp_path / "m.onnx", "--json").json
    assert tuned["metric"] == exported["metric"] == "agreement"
    assert min(tuned["after"]["score"], exported["score"]) > 0.9


def test_a_segmenter_agrees_by_its_masks(cli, tmp_path):
    data = write_masks(tmp_path / "data", {"train": 80, "test": 8})
    cli("train", "unet:16,16", "--data", data, "--ignore", VOID, "--epochs", 12, "--out", tmp_path / "m")
    options = ("--max-params", "60%", "--finetune-epochs", 2, "--out", tmp_path / "out", "--json")
    result = cli("run", tmp_path / "m/model.safetensors", "--data", data / "images" / "train", *options).json
    assert result["metric"] == "agreement"
    assert result["before"]["score"] == pytest.approx(1, abs=1e-4)
    assert result["after"]["score"] > 0.8
    assert result["after"]["params"] <= 0.6 * result["before"]["params"]


def test_what_needs_labels_says_so(cli, trained_file, flat, tmp_path):
    out = ("--out", tmp_path / "out")
    for command in (
        ("run", SMALL, "--max-params", "50%", *out),
        ("train", trained_file, *out),
        ("run", trained_file, "--max-params", "50%", "--distill", 0.5, *out),
        ("finetune", trained_file, *out),
        ("eval", trained_file),
    ):
        assert "holds no class folders" in cli(*command, "--data", flat, status=2).stderr


def test_one_image_a_class_is_learnt_from_the_teacher_alone_in_windows(cli, tmp_path, monkeypatch):
    rng, model = np.random.default_rng(0), enliven(slimcut.create_model("vgg:4,M,M,M,16"), torch.randn(8, 3, 32, 32))
    for path in (tmp_path / "data" / split / name for split in ("train", "val") for name in "abcdefghij"):
        path.mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((224, 224)).save(path / "0.png")
    teacher, student = tmp_path / "teacher.safetensors", tmp_path / "student.safetensors"
    for each, path in ((model, teacher), (slimcut.prune(model, torch.randn(1, 3, 32, 32), ratio=0.3).model, student)):
        slimcut.save(each, path, image_size=224)
    step, seen = Stepper.step, []
    monkeypatch.setattr(Stepper, "step", lambda self, x, *rest: seen.append((x.shape[2], self)) or step(self, x, *rest))
    options = ("--teacher", teacher, "--epochs", 30, "--out", tmp_path / "out", "--json")
    [stage] = cli("finetune", student, "--data", tmp_path / "data", *options).json["stages"]
    assert (seen[-1][0], seen[-1][1].schedule.distill, stage["distilled"]) == (160, 1, True)
    assert stage["epochs"][-1]["train_score"] is None
    assert all(np.isfinite(epoch["loss"]) for epoch in stage["epochs"])
