"""No run ends silently worse: harmful stages go, and the verdict says what was lost."""

import copy
import json
import logging
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import slimcut
from slimcut import progress
from slimcut.report.verdict import verdict
from slimcut.result import read_result
from slimcut.tasks.noise import near_chance
from slimcut.tasks.symmetries import surviving
from slimcut.workflow.recipe import load_recipe
from slimcut.workflow.stages.cut import Cut
from tests.conftest import SMALL

RUINOUS = ("--max-params", "3%", "--criterion", "norm", "--recovery", "none", "--time", 0)


def test_a_ruined_result_is_not_met_but_is_written(cli, trained_file, folders, tmp_path):
    output = cli("run", trained_file, "--data", folders, *RUINOUS, "--out", tmp_path, status=1)
    first = output.stdout.splitlines()[0]
    assert all(each in first for each in ("Not met", "accuracy fell by", "near chance", "too deep"))
    assert not json.loads((tmp_path / "result.json").read_text())["met"]
    assert all((tmp_path / name).is_file() for name in ("model.onnx", "model.safetensors", "report.html"))


def test_the_users_own_floor_replaces_that_rule(cli, trained_file, folders, tmp_path):
    arguments = (*RUINOUS, "--rounds", "95%", "--min-accuracy", "1%", "--out", tmp_path)
    assert cli("run", trained_file, "--data", folders, *arguments).stdout.startswith("The budget is met, but accuracy")
    assert "but accuracy fell by" in (tmp_path / "report.html").read_text().partition("<h1")[2].partition("</h1>")[0]


@pytest.mark.parametrize(
    ("after", "line"), [(0.88, "Done"), (0.875, "Done, but accuracy fell by 2.5 points, from 90.0% to 87.5%")]
)
def test_a_loss_of_over_two_points_stands_in_the_verdict(finished, after, line):
    result = copy.deepcopy(finished[1].json) | {"budget": {}}
    result["before"]["accuracy"], result["after"]["accuracy"] = 0.9, after
    assert verdict(read_result(result)) == line


@pytest.mark.parametrize(
    ("right", "images", "guesses"),
    [
        ([950, 0], [950, 50], True),
        ([900, 45], [950, 50], False),
        ([16, 15, 16], [40] * 3, True),
        ([24] * 3, [40] * 3, False),
    ],
)
def test_naming_the_commonest_class_is_chance_too(right, images, guesses):
    assert near_chance(torch.tensor(right), torch.tensor(images)) == guesses


WRECKING = ("--epochs", 1, "--l1", 3, "--lr", 0.3, "--finetune-epochs", 0, "--json")


@pytest.mark.parametrize("criterion", ["reconstruction", "gamma"])
def test_sparse_training_that_loses_accuracy_is_not_kept(cli, trained_file, folders, tmp_path, criterion):
    arguments = ("--data", folders, "--ratio", 0.2, "--criterion", criterion, *WRECKING, "--out", tmp_path)
    result = cli("run", trained_file, *arguments).json
    assert result["stages"][0]["epochs"][-1]["val_accuracy"] < 0.7
    assert not result["stages"][0]["kept"]
    assert result["after"]["accuracy"] > result["before"]["accuracy"] - 0.03


def test_max_drop_counts_from_the_model_as_given(cli, trained_file, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.workflow.runner.Runner._unless_worse", lambda *all: all[-1])
    output = cli("run", trained_file, "--data", folders, "--max-drop", 10, *WRECKING, "--out", tmp_path, status=1)
    assert "No cut can be shown to lose at most 10 points" in output.stderr


def test_max_drop_does_not_give_up_a_rare_class(cli, trained_file, folders, tmp_path, monkeypatch):
    data, cut = shutil.copytree(folders, tmp_path / "data"), Cut.make
    for split, count in (("train", 10), ("test", 4)):
        for path in sorted((data / split / "Bag").iterdir())[count:]:
            path.unlink()

    def forgetful(*arguments):
        """As deep cuts are."""
        model, made = cut(*arguments)
        model.classifier.bias.data[0] -= 99 * (sum(each.numel() for each in model.parameters()) < 5000)
        return model, made

    monkeypatch.setattr(Cut, "make", forgetful)
    result = cli(
        "run", trained_file, "--data", data, "--max-drop", 20, "--time", 0, "--out", tmp_path / "out", "--json"
    ).json
    assert any(each["class_given_up"] == "Bag" and each["bound"] <= 20 for each in result["max_drop"]["trials"])
    assert result["after"]["params"] >= 5000


def test_no_time_goes_to_a_stage_that_cannot_finish(cli, trained_file, folders, tmp_path):
    result = cli(
        "run", trained_file, "--data", folders, "--ratio", 0.2, "--time", "1s", "--out", tmp_path, "--json"
    ).json
    assert [stage["name"] for stage in result["stages"]] == ["cut 1"]
    assert (tmp_path / "model.unpruned.safetensors").is_file()


def test_a_short_stage_takes_smaller_batches_unless_their_size_is_given():
    usual, given = (load_recipe(None, {"train": {"batch_size": size}}).train for size in (None, 128))
    assert [usual.for_images(images, 1).batch_size for images in (10**6, 30_000, 100)] == [128, 64, 16]
    assert given.for_images(100, 1) == given
    assert replace(usual, batch_size=64).for_images(100, 16).batch_size == 32


def test_a_short_run_ends_with_current_batch_norm_statistics(cli, folders, tmp_path):
    """Its momentum of 0.01 would leave them near their initial values."""
    result = cli(
        "train",
        "torchvision:mobilenet_v3_small",
        "--data",
        folders,
        "--epochs",
        4,
        "--l1",
        0,
        "--image-size",
        32,
        "--out",
        tmp_path,
        "--json",
    ).json
    assert result["after"]["accuracy"] > 0.6


def test_mirror_images_of_each_other_are_not_flipped_and_other_classes_are(cli, tmp_path):
    rng = np.random.default_rng(0)
    for turn, name in enumerate(("right", "up", "left", "down")):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(100):
            image = Image.fromarray(rng.integers(90, size=(16, 16), dtype=np.uint8))
            x, y = rng.integers(4, 12, 2)
            ImageDraw.Draw(image).polygon([(x + 4, y), (x - 3, y - 3), (x - 3, y + 3)], 255)
            image.rotate(90 * turn).save(tmp_path / "data" / name / f"{number}.png")
    result = cli(
        "train", SMALL, "--data", tmp_path / "data", "--epochs", 15, "--l1", 0, "--out", tmp_path / "out", "--json"
    ).json
    assert result["after"]["accuracy"] > 0.95
    last = result["stages"][0]["epochs"][-1]
    assert (last["unflipped"], last["unshifted"]) == ([1, 2], [])  # left and right


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda labels: labels, [True] * 3),
        (lambda labels: labels.where(labels == 2, torch.arange(120) // 3 % 2), [False, False, True]),  # not told apart
        (lambda labels: labels.where((torch.arange(120) >= 30) | (labels != 0), 1), [False, True, True]),  # a quarter
    ],
)
def test_which_labels_survive_a_change(changed, expected):
    labels = torch.arange(120) % 3
    assert surviving(labels, changed(labels), labels, 3, 120).tolist() == expected


@pytest.mark.parametrize(("errors", "survives"), [(250, True), (20, False)])
def test_a_change_that_only_makes_a_hard_task_a_little_harder_is_kept(errors, survives):
    labels = torch.arange(1000) % 10
    plain, changed = (labels.where(torch.arange(1000) >= wrong, (labels + 1) % 10) for wrong in (errors, errors + 40))
    assert surviving(plain, changed, labels, 10, 1000).tolist() == [survives] * 10


def test_a_long_step_says_how_long_it_will_take_where_there_is_no_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SILENCE", 0.01)
    monkeypatch.setattr(progress.log, "level", logging.INFO)
    said = ""
    with progress.progress_bar("cut", expected=1000), progress.progress_bar("refitting"):
        for _ in range(1000):
            time.sleep(0.01)
            if "\n" in (said := said + capsys.readouterr().err):
                break
    assert "cut" in said and "%, about 16m" in said


def test_escape_codes_in_names_do_not_reach_the_terminal(cli, trained_file, folders, tmp_path):
    names = ["\x1b]0;title\x07", "\x9b2J", "\x1b[31m"]
    slimcut.save(slimcut.load(trained_file), tmp_path / "m.safetensors", classes=names)
    shown = cli("predict", tmp_path / "m.safetensors", folders / "test" / "Bag", "--top", 3).output
    shown += cli("eval", tmp_path / "m.safetensors", "--data", folders, status=2).output
    assert r"\x1b]0;title\x07" in shown
    assert not any(code in shown for code in "\x1b\x9b\x07")
