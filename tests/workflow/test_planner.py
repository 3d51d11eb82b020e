"""The plan follows from numbers alone."""

from dataclasses import replace

import pytest

from slimcut.pruning.costs import Cost
from slimcut.workflow.clock import Facts
from slimcut.workflow.planner import make_plan
from slimcut.workflow.recipe import load_recipe
from slimcut.workflow.speeds import Speeds, Trial
from slimcut.workflow.start import choose_start
from tests.conftest import SMALL

FACTS = Facts(trained=True, training=50_000, validation=2000, reported=10_000, calibration=2048, export_samples=64)
HALF = {"max_params": "50%"}


def plan_for(time, prune, command="run", epoch=20.0, **facts):
    facts = replace(FACTS, **facts)
    recipe = load_recipe(None, {"time": time, "prune": prune}, ["trained"] * facts.trained)
    speeds = Speeds(Trial(Cost(10**6, 10**8, 4 * 10**6), 0.5, 1), 3, 10, 1e-4, epoch * (time != "0"))
    return make_plan(command, recipe, facts, speeds)


@pytest.mark.parametrize(
    ("time", "prune", "facts", "names"),
    [
        ("0", HALF, {}, "measure before, cut 1"),
        ("5m", HALF, {}, "measure before, cut 1, fine-tune 1"),
        ("5m", HALF, {"begun": frozenset(["sparse"])}, "measure before, sparse training, cut 1, fine-tune 1"),
        ("30m", HALF, {}, "measure before, sparse training, cut 1, fine-tune 1"),
        ("30m", HALF, {"trained": False}, "measure before, slimming"),
        ("30m", {"ratio": 0.5}, {"trained": False}, "sparse training, measure before, cut 1, fine-tune 1"),
        ("5m", {"rounds": [0.3], "max_params": "20%"}, {}, "measure before, about 3 rounds"),
        ("0", {"max_drop": 1}, {}, "measure before, a search of up to 7 cuts"),
        ("0", {"max_size": "5MB"}, {}, "measure before"),
    ],
)
def test_the_stages_of_a_run(time, prune, facts, names):
    assert ", ".join(stage.name for stage in plan_for(time, prune, **facts).stages) == f"{names}, export and report"


@pytest.mark.parametrize("command", ["run", "sweep", "train", "finetune"])
def test_the_times_fill_the_limit(command):
    assert plan_for("15m", HALF, command).outline(10).seconds == pytest.approx(0.99 * 900)


@pytest.mark.parametrize(("epoch", "limit"), [(20, None), (200, 3600)])
def test_without_a_time_the_epochs_run_for_an_hour_at_most(epoch, limit):
    assert plan_for(None, HALF, epoch=epoch).clock.limit == limit


@pytest.mark.parametrize(
    ("time", "flags", "expected"),
    [("10m", {}, "at the budget"), ("1h", {}, "narrow"), ("10h", {}, "whole"), ("10m", {"shrink": False}, "narrow")],
)
def test_the_shorter_the_clock_the_narrower_the_start(time, flags, expected):
    recipe = load_recipe(None, {"time": time, "prune": {"max_params": "10%"}, **flags})
    start = choose_start(recipe, False, Speeds(Trial(Cost(10**6, 10**8, 4 * 10**6), 0.5), 3, 10, 1e-4, 200))
    assert ("at the budget" if start.at_budget else "narrow" if start.narrowing else "whole") == expected


def test_a_short_clock_calibrates_on_fewer_images_unless_their_number_is_given():
    assert 128 <= plan_for("2m", HALF, epoch=600).calibration < 2048
    assert plan_for("2m", {**HALF, "calibration": 2048}, epoch=600).calibration == 2048


def test_time_buys_more_views_of_images_that_are_too_few_to_train_on():
    few = {"training": 900, "calibration": 900, "epoch": 40}
    cases = ("0", True), ("15m", False), ("6m", True), ("60m", True)
    assert [
        plan_for(time, HALF, taught_alone=alone, **few).stages[-2 - (time != "0")].views for time, alone in cases
    ] == [1, 1, 4, 6]


def test_a_dry_run_prints_the_stages_that_the_run_then_has_and_writes_nothing(cli, trained_file, folders, tmp_path):
    command = (
        "run",
        trained_file,
        "--data",
        folders,
        "--ratio",
        0.3,
        "--finetune-epochs",
        2,
        "--out",
        tmp_path / "out",
    )
    assert "fine-tune 1" in cli(*command, "--dry-run").stdout
    planned = cli(*command, "--dry-run", "--json").json
    assert not (tmp_path / "out").exists()
    assert all(stage["seconds"] > 0 for stage in planned["stages"])
    assert planned["stages"][3]["epochs"] == pytest.approx(2)
    assert [stage["name"] for stage in planned["stages"][2:-1]] == [
        stage["name"] for stage in cli(*command, "--json").json["stages"]
    ]


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:x"])
def test_a_device_that_is_not_there_is_named(cli, folders, tmp_path, device):
    assert (
        "PyTorch finds cpu"
        in cli("train", SMALL, "--data", folders, "--device", device, "--out", tmp_path, status=2).stderr
    )


@pytest.mark.parametrize(("time", "training", "lasting"), [("5m", 50_000, 0.3), ("0", 50_000, 1), ("5m", 900, 1)])
def test_a_cut_counts_for_less_only_if_much_training_follows(time, training, lasting):
    [cut] = (stage for stage in plan_for(time, HALF, training=training).stages if stage.name == "cut 1")
    assert cut.lasting == lasting
