"""The commands on a model that arrives trained: no-training cuts, heads, distillation, sweeps and --max-drop."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import slimcut
from slimcut.card import card_of
from slimcut.data.batches import Mixed
from slimcut.loading import ModelOptions, open_model
from slimcut.metric import ACCURACY
from slimcut.result import Figures
from slimcut.tasks import Classify
from slimcut.tasks.noise import drop_bound, fewest_images
from slimcut.workflow.inputs.matching import match_head
from slimcut.workflow.stages.sweep import acceptance
from tests.conftest import SMALL
from tests.plain_onnx import onnx_accuracy

DEEP = ("--max-params", "10%")


def test_time_0_refits_and_trains_nothing(cli, trained_file, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.training.stepper.Stepper", None)
    result = cli("run", trained_file, "--data", folders, *DEEP, "--time", 0, "--out", tmp_path, "--json").json
    [stage] = result["stages"]
    assert (stage["criterion"], stage["recovery"]) == ("reconstruction", "refit")
    plain = ("--criterion", "gamma", "--recovery", "none", "--out", tmp_path / "plain", "--json")
    assert cli("prune", trained_file, "--data", folders, *DEEP, *plain).json["after"]["accuracy"] < 0.8
    assert result["after"]["accuracy"] > max(0.9, result["before"]["accuracy"] - 0.04)


def test_the_cut_reads_no_labels(cli, trained_file, folders, tmp_path, monkeypatch):
    def cut(name):
        cli("prune", trained_file, "--data", folders, *DEEP, "--out", tmp_path / name)
        return (tmp_path / name).read_bytes()

    def unlabelled(self):
        is_test = len(self.batches) == 120
        return ((images, labels * is_test) for images, labels in original(self))

    first, original = cut("a.safetensors"), Mixed.__iter__
    monkeypatch.setattr(Mixed, "__iter__", unlabelled)
    assert cut("b.safetensors") == first


@pytest.fixture(scope="module")
def refitted(cli, trained_file, folders, tmp_path_factory):
    path = tmp_path_factory.mktemp("refitted") / "cut.safetensors"
    cli("prune", trained_file, "--data", folders, *DEEP, "--out", path)
    return path


@pytest.fixture(scope="module")
def mislabelled(folders, tmp_path_factory):
    """Right labels in val/ and test/, and two classes swapped in train/."""
    data = shutil.copytree(folders, tmp_path_factory.mktemp("mislabelled") / "data")
    shutil.copytree(data / "test", data / "val")
    for old, new in (("Bag", "x"), ("Trouser", "Bag"), ("x", "Trouser")):
        (data / "train" / old).rename(data / "train" / new)
    return data


def test_fine_tuning_follows_the_teacher_and_keeps_a_better_start(cli, refitted, mislabelled, tmp_path):
    arguments = ("--data", mislabelled, "--epochs", 3, "--batch-size", 16, "--lr", 0.02, "--json")
    taught = cli("finetune", refitted, *arguments, "--distill", 1, "--out", tmp_path / "a").json
    assert taught["stages"][0]["distilled"]
    assert taught["stages"][0]["epochs"][-1]["val_accuracy"] > 0.85
    misled = cli("finetune", refitted, *arguments, "--distill", 0, "--out", tmp_path / "b").json
    assert misled["stages"][0]["epochs"][-1]["val_accuracy"] < 0.6
    assert (tmp_path / "b" / "model.safetensors").read_bytes() == refitted.read_bytes()
    assert "weights from before it are kept" in misled["warnings"][0]


def test_forgetting_held_out_training_images_does_not_undo_fine_tuning(cli, refitted, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.training.loop.validate", lambda *_: 0.5)
    arguments = ("--data", folders, "--epochs", 1, "--json")
    assert cli("finetune", refitted, *arguments, "--out", tmp_path / "a").json["stages"][0]["kept"]
    wrecked = cli("finetune", refitted, *arguments, "--lr", 30, "--distill", 0, "--out", tmp_path / "b").json
    assert not wrecked["stages"][0]["kept"]


def test_a_short_fine_tuning_is_gentle(cli, refitted, folders, tmp_path):
    result = cli("finetune", refitted, "--data", folders, "--epochs", 2, "--out", tmp_path, "--json").json
    assert result["stages"][0]["distilled"]
    assert result["stages"][0]["kept"]
    assert max(epoch["lr"] for epoch in result["stages"][0]["epochs"]) <= 0.001
    start, end = (slimcut.load(path).features for path in (refitted, tmp_path / "model.safetensors"))
    assert torch.equal(start[1].running_mean, end[1].running_mean)
    assert not torch.equal(start[0].weight, end[0].weight)


def test_an_untrained_model_teaches_nothing(cli, folders, tmp_path):
    arguments = ("--ratio", 0.5, "--epochs", 0, "--finetune-epochs", 1, "--out", tmp_path, "--json")
    (recipe := tmp_path / "idle.toml").write_text("[finetune]\nlr = 1e-9")  # so that it stays at chance
    arguments += ("--recipe", recipe)
    assert not cli("run", SMALL, "--data", folders, *arguments, status=1).json["stages"][-1]["distilled"]


def test_a_teacher_for_other_classes_is_refused(cli, refitted, folders, tmp_path):
    slimcut.save(slimcut.create_model(SMALL), tmp_path / "t.safetensors", classes=list("abcdefghij"))
    arguments = ("--data", folders, "--teacher", tmp_path / "t.safetensors", "--out", tmp_path / "out")
    assert "differ in their classes" in cli("finetune", refitted, *arguments, status=2).stderr


def test_a_new_head_is_fitted_before_before_is_measured(cli, trained_file, folders, tmp_path):
    weights = slimcut.load(trained_file).state_dict()
    weights |= {"classifier.weight": torch.randn(7, 32), "classifier.bias": torch.zeros(7)}
    torch.save(weights, tmp_path / "seven.pt")
    given = (SMALL, "--weights", tmp_path / "seven.pt", "--image-size", 16, "--data", folders)
    result = cli("run", *given, "--ratio", 0.2, "--time", 0, "--out", tmp_path / "out", "--json").json
    assert min(result["before"]["accuracy"], result["after"]["accuracy"]) > 0.9
    unpruned = slimcut.load(tmp_path / "out" / "model.unpruned.safetensors").state_dict()
    assert all(torch.equal(each, weights[name]) for name, each in unpruned.items() if "classifier" not in name)


@pytest.mark.parametrize(
    ("classes", "rows"),
    [
        (("n02085620-Chihuahua", "n01440764", "n15075141"), [151, 0, 999]),
        (("n01440764", "n00000001"), None),
        (("n01440764", "cat"), None),
    ],
)
def test_wordnet_folders_keep_their_rows_of_an_imagenet_classifier(classes, rows, tmp_path):
    torch.save(slimcut.create_model("timm:mobilenetv3_small_050").state_dict(), tmp_path / "w.pt")
    model = open_model(ModelOptions("timm:mobilenetv3_small_050", weights=tmp_path / "w.pt"))
    model.classifier.bias.data.normal_()
    images = torch.randn(2, 3, 64, 64)
    scores = model(images)
    assert match_head(model, Classify(), classes) == (rows is None)
    assert card_of(model).classes == classes
    if rows:
        slimcut.save(model, tmp_path / "m.safetensors")
        torch.testing.assert_close(slimcut.load(tmp_path / "m.safetensors")(images), scores[:, rows])


def test_a_sweep_reports_each_level_from_its_files(cli, trained_file, folders, tmp_path):
    output = cli("sweep", trained_file, "--data", folders, "--remove-params", "50%,30%,90%", "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    with (tmp_path / "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["level"]) for row in rows] == [0, 0.3, 0.5, 0.9]
    for level, row in zip(result["levels"], rows[1:], strict=True):
        assert 0.97 * (1 - level["level"]) <= 1 - level["params_removed"] <= 1 - level["level"]
        assert 0 < level["channels_removed"] < level["params_removed"]
        assert level["accuracy"] == onnx_accuracy(level["files"][1], folders / "test")[0]
        assert float(row["points_lost"]) == pytest.approx(
            100 * (result["before"]["accuracy"] - level["accuracy"]), 1e-5
        )
        assert f"{level['channels_removed']:.1%}" in output.stdout
    assert result["accepted"]
    assert "under 2 points lost at 30%: passed" in output.stdout
    assert Image.open(tmp_path / "plots" / "sweep.png").width > 600
    assert "--overwrite" in cli("sweep", trained_file, "--data", folders, "--out", tmp_path, status=2).stderr


def test_the_classic_transfer_recipe_trains_then_cuts_each_layer_alike(cli, trained_file, folders, tmp_path):
    arguments = ("--recipe", "resnet18-imagenet100", "--remove-channels", "50%", "--out", tmp_path, "--json")
    result = cli("sweep", trained_file, "--data", folders, *arguments).json
    assert [epoch["l1"] for epoch in result["stages"][0]["epochs"]] == [1e-4] * 3
    [level] = result["levels"]
    assert (level["criterion"], level["recovery"], level["channels_removed"]) == ("gamma", "none", 0.5)
    assert list(level["widths"].values()) == [[16, 8], [32, 16], [32, 16], [3, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--remove-params", "30"), "0.3 or 30%"),
        (("--remove-params", "30%", "--remove-channels", "30%"), "only one list"),
        ((), "needs a trained model"),
    ],
)
def test_a_bad_sweep_is_refused(cli, folders, tmp_path, arguments, message):
    assert message in cli("sweep", SMALL, "--data", folders, "--out", tmp_path / "out", *arguments, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_the_acceptance_test():
    def verdicts(*levels):
        rows = [
            Figures(level=level, score=0.9 - lost / 100, params=params, macs=1, bytes=1, latency_ms=1)
            for level, lost, params in ((0, 0, 100), *levels)
        ]
        return [check.passed for check in acceptance(rows, ACCURACY)]

    assert verdicts((0.3, 1.9, 70), (0.5, 4.9, 50), (0.7, 80, 30)) == [True, True, True]
    assert verdicts((0.3, 2.0, 70), (0.5, 5.0, 70)) == [False, False, False]
    assert verdicts((0.5, 1, 50)) == [None, True, True]


def test_max_drop_decides_on_one_half_and_reports_on_the_other(cli, trained_file, folders, tmp_path):
    arguments = ("--data", folders, "--max-drop", 12, "--json")
    result = cli("run", trained_file, *arguments, "--time", 0, "--out", tmp_path / "a").json
    search = result["max_drop"]
    assert (search["images"], result["images"]) == (60, 60)
    assert search["drop"] < search["bound"] <= 12
    assert result["after"]["params"] == min(each["params"] for each in search["trials"] if each["bound"] <= 12)
    assert result["after"]["params"] < 0.1 * result["before"]["params"]

    both = shutil.copytree(folders, tmp_path / "both")
    shutil.copytree(both / "test", both / "val")
    for old, new in (("Bag", "x"), ("Trouser", "Bag"), ("x", "Trouser")):  # a test split that would pass anything
        (both / "test" / old).rename(both / "test" / new)
    result = cli("prune", trained_file, *arguments, "--data", both, "--out", tmp_path / "b").json
    assert (result["max_drop"]["images"], result["images"]) == (120, 120)
    assert result["stages"][0]["val_accuracy"] > 0.85


def test_max_drop_fails_a_budget_that_loses_too_much(cli, trained_file, folders, tmp_path):
    arguments = ("--max-drop", 5, *DEEP, "--criterion", "gamma", "--recovery", "none", "--out", tmp_path)
    output = cli("prune", trained_file, "--data", folders, *arguments, status=1)
    assert "No cut can be shown to lose at most 5 points" in output.stdout
    assert "too few to decide closely" in output.stderr


def test_max_drop_fine_tunes_deeper_cuts_when_it_may_train(cli, trained_file, folders, tmp_path):
    arguments = ("--max-drop", 15, "--epochs", 0, "--finetune-epochs", 1, "--out", tmp_path, "--json")
    trials = cli("run", trained_file, "--data", folders, *arguments).json["max_drop"]["trials"]
    plain = min(each["params"] for each in trials if each["bound"] <= 15 and not each["fine_tuned"])
    assert 0 < min(each["params"] for each in trials if each["fine_tuned"]) < plain


@pytest.mark.parametrize(("count", "lost", "won"), [(100, 0.02, 0.0), (300, 0.05, 0.03), (2000, 0.03, 0.02)])
def test_the_bound_covers_the_true_drop_19_times_in_20(count, lost, won):
    draws = torch.from_numpy(np.random.default_rng(0).random((1000, count)))
    bounds = torch.tensor([drop_bound(row < 1 - won, row > lost)[1] for row in draws])
    assert (bounds >= 100 * (lost - won)).float().mean() >= 0.93
    assert bounds.median() < 100 * (lost - won) + 250 * ((lost + won + 2 / count) / count) ** 0.5


def test_the_fewest_images_are_just_enough():
    same = torch.ones(fewest_images(1.0), dtype=torch.bool)
    assert drop_bound(same, same)[1] <= 1 < drop_bound(same[1:], same[1:])[1]


@pytest.mark.parametrize(("per_class", "distilled"), [(80, False), (100, True)])
def test_a_new_head_with_many_labels_learns_from_them_alone(
    cli, trained_file, folders, tmp_path, monkeypatch, per_class, distilled
):
    monkeypatch.setattr("slimcut.workflow.stages.finetune._MANY_LABELS", per_class)  # there are 90
    weights = {name: each for name, each in slimcut.load(trained_file).state_dict().items() if "classifier" not in name}
    torch.save(weights, tmp_path / "headless.pt")
    given = (SMALL, "--weights", tmp_path / "headless.pt", "--image-size", 16, "--data", folders, "--ratio", 0.3)
    result = cli("run", *given, "--finetune-epochs", 1, "--out", tmp_path / "out", "--json").json
    assert [stage["name"] for stage in result["stages"]] == ["cut 1", "fine-tune 1"]
    assert result["stages"][-1]["distilled"] == distilled
    assert result["after"]["accuracy"] > 0.9
