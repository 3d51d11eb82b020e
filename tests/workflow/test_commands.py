"""The commands, on real images, from arguments to files."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import slimcut
from benchmarks import records
from slimcut.card import card_of
from slimcut.loading import ModelOptions, open_model
from tests.conftest import QUICK, SMALL, STAGED
from tests.plain_onnx import onnx_accuracy

FACTORY = """
import torch
from torch import nn

class Grey(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8))
        self.b = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.out = nn.Linear(16, 1000)
        print("a chatty model")

    def forward(self, x):
        return self.out(self.b(torch.roll(self.a(x), 1, 1)).mean((2, 3)))
"""


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    return f"{tmp_path / 'net.py'}:Grey"


def test_a_run_meets_its_budget_and_reports_what_its_files_do(finished, folders):
    out, output = finished
    result = json.loads((out / "result.json").read_text())
    assert result == output.json
    sizes = [(out / name).stat().st_size for name in ("model.safetensors", "model.onnx")]
    assert 0.97 * 30_000 <= max(sizes) == result["after"]["bytes"] <= 30_000
    assert result["after"]["accuracy"] == onnx_accuracy(out / "model.onnx", folders / "test")[0] > 0.9
    assert result["before"]["accuracy"] > 0.8
    for key in ("params", "macs", "bytes"):
        assert result["after"][key] < result["before"][key]
    assert min(result[side]["latency_ms"] for side in ("before", "after")) > 0
    for stage in result["stages"]:
        assert sum(each.numel() for each in slimcut.load(out / stage["file"]).parameters()) == stage["params"]
    assert json.loads((out / "config.json").read_text())["recipe"]["train"]["epochs"] == 4
    for phrase in ("Estimated time", "epoch 4: loss", "|gamma| < 0.01", "left", "right after the cut"):
        assert phrase in output.stderr


@pytest.mark.parametrize(
    ("optimizer", "budget"),
    [("muon", ("--max-size", "20kB")), ("sgd", ("--max-params", "30%")), ("adamw", ("--max-macs", "30%"))],
)
def test_an_untrained_model_shrinks_to_its_budget_as_it_trains(cli, folders, tmp_path, optimizer, budget):
    arguments = (*budget, *QUICK, "--optimizer", optimizer, "--out", tmp_path, "--json")
    result = cli("run", SMALL, "--data", folders, *arguments).json
    [(metric, limit)] = result["budget"].items()
    load = result["after"][metric] / limit
    assert 0.95 < load <= 1  # at this size one channel can be over 3% of the budget, and then a warning must say so
    assert (load < 0.97) == any("No cut lands closer" in warning for warning in result["warnings"])
    assert result["after"]["bytes"] == max(path.stat().st_size for path in tmp_path.glob("model.*"))
    assert result["after"]["accuracy"] == onnx_accuracy(tmp_path / "model.onnx", folders / "test")[0] > 0.9
    [stage] = result["stages"]
    sizes = [epoch["params"] for epoch in stage["epochs"]]
    assert len(sizes) == 7
    assert sizes == sorted(sizes, reverse=True)
    assert len(set(sizes)) >= 3
    assert sizes[3] == result["after"]["params"]
    assert not (tmp_path / "resume").exists()


@pytest.mark.parametrize("name", ["resnet56", "vgg19"])
def test_the_full_length_benchmarks_shortened(cli, folders, tmp_path, name):
    result = cli(*records.command(name, folders, tmp_path), "--epochs", 1, "--batch-size", 256, "--json", status=1).json
    assert "did not learn" in result["failure"]  # in its one step
    [(metric, limit)] = result["budget"].items()
    assert 0.97 * limit <= result["after"][metric] <= limit


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_eval_agrees_with_the_run(cli, finished, folders, name):
    figures = cli("eval", finished[0] / name, "--data", folders, "--json").json
    assert figures["accuracy"] == finished[1].json["after"]["accuracy"]
    assert figures["bytes"] == (finished[0] / name).stat().st_size


def test_the_reported_split_guides_nothing(cli, finished, folders, tmp_path):
    data = shutil.copytree(folders, tmp_path / "data")
    for old, new in (("Bag", "x"), ("Trouser", "Bag"), ("x", "Trouser")):
        (data / "test" / old).rename(data / "test" / new)
    result = cli(
        "run", SMALL, "--data", data, "--max-size", "30kB", *STAGED, "--out", tmp_path / "out", "--json", status=1
    ).json
    assert result["after"]["accuracy"] < 0.5
    assert "near chance" in result["failure"]
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (finished[0] / "model.safetensors").read_bytes()


def test_stages_chain_on_the_users_own_class(cli, folders, factory, tmp_path):
    data, own = ("--data", folders), ("--factory", factory)
    cli("train", factory, *data, "--epochs", 4, "--batch-size", 16, "--out", tmp_path / "a")
    sparse, cut = tmp_path / "a" / "model.safetensors", tmp_path / "b.safetensors"
    assert "--factory" in cli("prune", sparse, *data, "--ratio", 0.5, "--out", cut, status=2).stderr
    pruned = cli("prune", sparse, *own, *data, "--ratio", "b.0=50%", "--out", cut, "--json").json
    assert pruned["stages"][0]["widths"] == {"a.0": [8, 8], "b.0": [16, 8], "out": [3, 3]}
    tuned = cli("finetune", cut, *own, *data, "--epochs", 4, "--batch-size", 16, "--out", tmp_path / "c", "--json").json
    assert tuned["stages"][0]["distilled"]
    assert tuned["before"]["accuracy"] == pruned["after"]["accuracy"]
    exported = cli("export", tmp_path / "c" / "model.safetensors", *own, *data, "--out", tmp_path / "c", "--json").json
    assert exported["accuracy"] == tuned["after"]["accuracy"] > 0.7


def test_the_classic_recipe_with_shortened_epochs(cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "slimcut.workflow.runner.Runner._unless_worse", lambda *all: all[-1]
    )  # two steps may well be worse
    monkeypatch.setattr("slimcut.workflow.stages.export.ruin", lambda *_: None)
    arguments = ("--recipe", "vgg-cifar10", "--epochs", 2, "--finetune-epochs", 1, "--out", tmp_path, "--json")
    result = cli("run", "vgg11-slim", "--data", folders, *arguments).json
    widths = list(result["stages"][1]["widths"].values())[:-1]
    assert widths[0] == [64, 64]
    assert sum(old - new for old, new in widths) == round(0.7 * (2752 - 64))
    cut, tuned = (slimcut.load(tmp_path / stage["file"]).features for stage in result["stages"][1:])
    assert [torch.equal(cut[index].weight, tuned[index].weight) for index in (0, 4, 8)] == [True, True, False]


def test_rounds_repeat_until_the_budget_and_are_all_kept(cli, folders, tmp_path):
    arguments = ("--rounds", "30%,20%", "--max-params", "12%", "--round-to", 1, *QUICK, "--out", tmp_path, "--json")
    result = cli("run", SMALL, "--data", folders, *arguments).json
    cuts = [stage for stage in result["stages"] if "widths" in stage]
    assert len(cuts) >= 3
    assert [sum(new for _, new in list(cut["widths"].values())[:-1]) for cut in cuts[:2]] == [56, 45]
    load = result["after"]["params"] / result["budget"]["params"]
    assert 0.9 < load <= 1  # at this size one channel can be over 3% of the budget, and then a warning must say so
    assert (load < 0.97) == any("No cut lands closer" in warning for warning in result["warnings"])
    assert all(json.loads((tmp_path / cut["plan"]).read_text())["tensors"] for cut in cuts)
    assert all((tmp_path / stage["file"]).is_file() for stage in result["stages"])


def test_rounds_stop_at_the_floor_with_the_last_model_above_it(cli, finished, folders, tmp_path):
    # With no recovery, so deep a cut is sure to fall to chance: a refit can save it on these easy classes.
    arguments = ("--data", folders, "--min-accuracy", "80%", "--time", 0, "--recovery", "none", "--json")
    model = finished[0] / "stages" / "sparse.safetensors"
    result = cli("run", model, *arguments, "--rounds", "2%,95%", "--out", tmp_path / "a").json
    kept, dropped = result["stages"]
    assert kept["val_accuracy"] >= 0.8 > dropped["val_accuracy"]
    assert result["after"]["params"] == kept["params"]
    assert (
        "under the floor" in cli("run", model, *arguments, "--rounds", "95%", "--out", tmp_path / "b", status=1).stdout
    )


@pytest.mark.parametrize(("epoch", "shrinks"), [(5.0, True), (50.0, False)])
def test_a_short_clock_starts_an_untrained_network_narrow(cli, folders, tmp_path, monkeypatch, epoch, shrinks):
    monkeypatch.setattr("slimcut.workflow.speeds.seconds_per_epoch", lambda *_: epoch)
    result = cli(
        "run", "vgg11-slim", "--data", folders, "--max-params", "1%", "--time", "15s", "--out", tmp_path, "--json"
    )
    before = result.json["before"]
    assert (before["params"], before["trained"]) == (9_224_771, False)
    assert result.json["after"]["params"] <= 0.01 * before["params"]
    assert "training starts from a narrower network" in result.stderr
    assert ("slimming cuts to" in result.stderr) == shrinks


def test_a_short_clock_gives_a_trained_model_only_fine_tuning(cli, finished, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.workflow.speeds.seconds_per_epoch", lambda *_: 10.0)
    arguments = (
        "--data",
        folders,
        "--ratio",
        0.2,
        "--time",
        "100s",
        "--finetune-epochs",
        1,
        "--out",
        tmp_path,
        "--json",
    )
    result = cli("run", finished[0] / "model.safetensors", *arguments).json
    assert [stage["name"] for stage in result["stages"]] == ["cut 1", "fine-tune 1"]
    assert result["before"]["accuracy"] == finished[1].json["after"]["accuracy"]


def test_a_library_model_gets_a_head_for_the_data(cli, folders, tmp_path):
    cli("train", "timm:mobilenetv3_small_050", "--data", folders, "--epochs", 1, "--out", tmp_path)
    model = slimcut.load(tmp_path / "model.safetensors")
    assert model(torch.zeros(1, 3, 16, 16)).shape == (1, 3)
    assert (card_of(model).classes, card_of(model).image_size) == (("Bag", "Sneaker", "Trouser"), 16)


def test_a_threshold_that_cuts_nothing_is_a_failure_that_keeps_the_training(cli, folders, tmp_path):
    output = cli("run", SMALL, "--data", folders, "--threshold", 1e-9, "--epochs", 1, "--out", tmp_path, status=1)
    assert "removes no channel" in output.stderr
    assert not (tmp_path / "model.safetensors").exists()
    assert slimcut.load(tmp_path / "stages" / "sparse.safetensors")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SMALL, "--ratio", 0.5, "--data", "nowhere"), "nowhere does not exist"),
        (("vgg11-slin", "--ratio", 0.5), "Did you mean vgg11-slim?"),
        (("timm:resnet18x", "--ratio", 0.5), "timm has no model"),
        (("missing.py:net", "--ratio", 0.5), "missing.py does not exist"),
        ((SMALL, "--ratio", 0.5, "--weights", "other.pt"), "features.0.weight is (8, 3, 3, 3) in the file"),
        ((SMALL, "--recipe", "typo.toml"), "Did you mean prune.ratio?"),
        ((SMALL, "--max-size", "1kB"), "The smallest reachable is"),
        ((SMALL, "--max-size", "3"), "such as 3MB"),
        ((SMALL, "--max-size", "3MB"), "already within"),
        ((SMALL, "--ratio", 0.5, "--protect", "stem"), "no layer called 'stem'"),
        ((SMALL, "--ratio", 0.5, "--freeze", 9), "nothing to train"),
        ((SMALL, "--ratio", 0.5, "--mean", "120,120,120"), "0..1"),
        ((SMALL, "--ratio", 0.5, "--criterion", "l2"), "reconstruction, taylor, gamma, norm"),
        ((SMALL, "--threshold", 0.1, "--criterion", "taylor"), "compares gammas"),
        ((SMALL, "--max-drop", "0"), "points above 0"),
        ((SMALL, "--max-drop", "1", "--ratio", 0.5), "finds its own cut"),
        ((SMALL, "--max-drop", "1"), "30 images to decide on are too few"),
        ((SMALL,), "--max-size 3MB"),
    ],
)
def test_bad_input_is_refused_before_anything_is_trained_or_written(
    cli, folders, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    torch.save(slimcut.create_model("vgg:8,M,32,32").state_dict(), "other.pt")
    (tmp_path / "typo.toml").write_text("[prune]\nratoi = 0.5")
    output = cli("run", "--data", folders, "--out", "out", *arguments, status=2)
    assert message in output.stderr
    assert "epoch" not in output.stderr
    assert not (tmp_path / "out").exists()


def test_earlier_work_is_replaced_only_on_request_and_an_input_never(cli, finished, folders, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    arguments = ("--data", folders, "--ratio", 0.5, "--out", out)
    assert "--overwrite" in cli("prune", SMALL, *arguments, status=2).stderr
    assert "is an input" in cli("prune", out / "model.safetensors", *arguments, "--overwrite", status=2).stderr
    assert (out / "model.safetensors").read_bytes() == (finished[0] / "model.safetensors").read_bytes()
    cli("prune", SMALL, *arguments, "--overwrite")
    written = {"model.safetensors", "model.unpruned.safetensors", "config.json", "result.json"}
    assert {path.name for path in out.rglob("*.*")} == {*written, "notes.txt"}


def test_a_built_in_trained_in_the_users_own_loop_counts_as_trained(tmp_path):
    model = slimcut.create_model(SMALL)
    for expected in (False, True):
        slimcut.save(model, tmp_path / "m.safetensors")
        assert card_of(open_model(ModelOptions(str(tmp_path / "m.safetensors")))).trained == expected
        model.train()(torch.randn(2, 3, 16, 16))


def test_eval_refuses_a_file_whose_outputs_are_not_the_datas_classes(cli, folders, tmp_path):
    slimcut.export_onnx(slimcut.create_model(SMALL), torch.randn(1, 3, 32, 32), tmp_path / "ten.onnx")
    assert "3 classes" in cli("eval", tmp_path / "ten.onnx", "--data", folders, status=2).stderr


def test_inspect_names_the_pin_its_operation_and_its_line(cli, factory):
    text = cli("inspect", factory, "--image-size", 16).stdout
    assert "a.0 keeps 8 of 8 channels: they reach roll" in text
    assert "net.py:14" in text
    assert "Gamma health: not sparse" in text


def test_a_missing_option_is_named(cli):
    assert "Missing option" in cli("run", SMALL, "--ratio", 0.5, status=2).stderr


def test_help_does_not_import_torch():
    script = "import sys, slimcut.cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_transformer_trains_straight_to_a_budget(cli, folders, tmp_path):
    (tmp_path / "net.py").write_text("from tests.attentions import KINDS\nnet = lambda: KINDS['fused'].build(3)\n")
    given = ("--data", folders, "--image-size", 8, "--max-params", "50%", *QUICK, "--out", tmp_path / "run", "--json")
    result = cli("run", f"{tmp_path / 'net.py'}:net", *given).json
    assert result["stages"][0]["name"] == "slimming"
    assert result["after"]["params"] <= result["before"]["params"] / 2
    assert result["after"]["accuracy"] > 0.85
