"""Two real processes under torchrun, joined by gloo."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from slimcut.pruning.costs import count_params
from slimcut.workflow.rundir.journal import Journal
from tests.conftest import QUICK, ROOT, SMALL, fail_after
from tests.shapes import VOID, write_masks
from tests.test_slimmer import chain


def torchrun(reports, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.ranks", reports, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout, *(json.loads((reports / f"{rank}.json").read_text()) for rank in (0, 1))


@pytest.mark.parametrize("trained", [False, True])
def test_ranks_share_one_plan_and_one_clock_and_only_the_first_writes(
    cli, folders, trained_file, tmp_path, monkeypatch, every_step, trained
):
    data = shutil.copytree(folders, tmp_path / "data")
    shutil.copytree(data / "test", data / "val")
    next((data / "val" / "Bag").iterdir()).unlink()  # 119 images do not split evenly
    arguments = ("--data", data, "--max-params", "30%", *QUICK, "--time", "5m", "--json", "--out", tmp_path / "out")
    if not trained:  # the ranks take over from one process that stopped in mid-shrink
        fail_after(monkeypatch, Journal, "keep", 30, KeyboardInterrupt())
        cli("run", SMALL, *arguments, status=130)
    printed, first, second = torchrun(tmp_path, "run", trained_file if trained else SMALL, *arguments)
    result = json.loads(printed)
    assert first["status"] == second["status"] == 0
    load = result["after"]["params"] / result["budget"]["params"]
    assert 0.95 < load <= 1  # at this size one channel can be over 3% of the budget, and then a warning must say so
    assert (load < 0.97) == any("No cut lands closer" in warning for warning in result["warnings"])
    assert result["after"]["accuracy"] > 0.9
    assert result["stages"][-1].get("distilled", False) == trained
    assert first["stages"] == second["stages"]
    assert sum(len(stage["epochs"]) for stage in first["stages"]) == 7
    assert len(first["scored"] + second["scored"]) == len({*first["scored"], *second["scored"]}) == 119
    assert first["written"]
    assert not second["written"]


def test_a_slimmer_keeps_the_users_own_ranks_in_step(tmp_path):
    _, first, second = torchrun(tmp_path)
    assert first == second
    assert 0.97 * 0.6 <= first["params"] / count_params(chain()) <= 0.6


def test_ranks_train_a_segmenter_together(tmp_path):
    data = write_masks(tmp_path / "data", {"train": 96, "val": 9, "test": 8})
    arguments = ("--data", data, "--ignore", VOID, "--max-params", "70%", "--epochs", 4, "--finetune-epochs", 2)
    printed, first, second = torchrun(tmp_path, "run", "unet:16,24", *arguments, "--json", "--out", tmp_path / "out")
    after = json.loads(printed)["after"]
    assert first["stages"] == second["stages"]
    assert first["stages"][0]["epochs"][-1][2] == pytest.approx(after["val_score"], abs=1e-3)
    assert after["score"] > 0.7


def test_ranks_pool_their_answers_for_self_distillation(folders, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("[train]\nself_distill = 0.9\ndistort = 1")
    options = "--data", folders, "--epochs", 6, "--batch-size", 16, "--l1", 0, "--recipe", recipe, "--json"
    printed, first, second = torchrun(tmp_path, "train", SMALL, *options, "--out", tmp_path / "out")
    assert first["stages"] == second["stages"]
    assert first["answers"] == second["answers"]
    assert torch.tensor(first["answers"]).any(1).all()
    assert json.loads(printed)["after"]["accuracy"] > 0.9
