"""Nothing is lost: to Ctrl-C, a kill, a NaN or a full disk."""

import copy
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from torch import nn

import slimcut
from slimcut.pruning.budget import Budget
from slimcut.pruning.request import Request
from slimcut.training import loop
from slimcut.training.packing import pack, unpack
from slimcut.training.shrinking import Goal
from slimcut.training.stepper import Stepper
from slimcut.workflow.recipe import load_recipe
from slimcut.workflow.rundir.journal import Journal
from slimcut.workflow.stages import export
from tests.conftest import FIXTURES, QUICK, SMALL, fail_after, train

SCHEDULE = replace(load_recipe(None, {}).train, epochs=3, batch_size=32, l1=0.0)
KILLED_AT_STEP = """
import math, os, signal, sys, torch
from slimcut.cli.app import main
from slimcut.training import loop
from slimcut.workflow.rundir.journal import Journal

loop.CHECKPOINT_SECONDS, loop._CHECKPOINT_SHARE = 0, math.inf
threads, step, number = (int(sys.argv.pop(1)) for _ in range(3))
torch.set_num_threads(threads)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
keep = Journal.keep

def keep_or_die(self, stage, state):
    if state["at"]["steps"] == step:  # with the file written but not yet in place
        os.fsync = lambda _: os.kill(os.getpid(), number)
    keep(self, stage, state)

Journal.keep = keep_or_die
main()
"""


def checkpoint_in(out):
    return unpack((out / "resume" / "training.safetensors").read_bytes())["state"]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_training_resumes_to_the_same_weights_from_any_step(data, every_step, optimizer):
    start = nn.Sequential(slimcut.create_model("vgg:16,M,32"), nn.Dropout(0.1))
    task = loop.Course(replace(SCHEDULE, optimizer=optimizer), goal=Goal(Request(Budget.parse(max_params="60%"))))
    model, kept = copy.deepcopy(start), []
    history = train(model, data, task, keep=lambda state: kept.append(pack(state)))
    for step in (1, 5, 9, 13, 26):  # before the first cut, in mid-phase, at an epoch's end, and after the last cut
        again = copy.deepcopy(start)
        epochs = train(again, data, replace(task, resume=unpack(kept[step - 1])))
        torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert [each.loss for each in epochs] == [each.loss for each in history]


@pytest.mark.parametrize(("cost", "gaps"), [(0.1, (10, 30)), (2, (100, 115))])
def test_checkpoints_are_30_seconds_apart_unless_that_costs_2_percent(data, monkeypatch, cost, gaps):
    clock, times = SimpleNamespace(now=0), []

    def spend(seconds):
        clock.now += seconds
        return 0.0

    step = Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *arguments: step(*arguments) + spend(4))
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    task = loop.Course(replace(SCHEDULE, epochs=10))
    monkeypatch.setattr(loop, "validate", lambda *_: spend(5))
    train(slimcut.create_model("vgg:4"), data, task, keep=lambda _: times.append(clock.now) or spend(cost))
    assert len(times) > 2
    assert all(gaps[0] <= later - earlier <= gaps[1] for earlier, later in pairwise(times))


def test_ctrl_c_and_then_a_kill_in_mid_shrink_resume_to_the_same_file(cli, folders, tmp_path):
    command, out = ("run", SMALL, "--data", folders, "--max-params", "30%", *QUICK, "--out"), tmp_path / "out"
    for step, number, status in ((20, signal.SIGINT, 130), (45, signal.SIGKILL, -9)):
        arguments = map(str, (torch.get_num_threads(), step, int(number), *command, out))
        done = subprocess.run([sys.executable, "-c", KILLED_AT_STEP, *arguments], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert checkpoint_in(out)["at"]["steps"] == step - 1
    assert checkpoint_in(out)["shrinker"]["removed"]["tensors"]
    assert checkpoint_in(out)["shrinker"]["fading"]
    assert "goes on from 39%" in cli(*command, out).stderr
    cli(*command, tmp_path / "whole")
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole" / "model.safetensors").read_bytes()
    assert {path.name for path in out.rglob("*")} == {path.name for path in (tmp_path / "whole").rglob("*")}


def test_every_stage_resumes_and_none_is_done_twice(cli, folders, tmp_path, monkeypatch, every_step):
    command = ("run", SMALL, "--data", folders, "--rounds", "40%,40%", "--epochs", 2, "--finetune-epochs", 1)
    command += ("--batch-size", 32, "--json", "--out")
    whole, said = cli(*command, tmp_path / "whole").json, ""
    stops = [
        (Stepper, "step", 14),  # in sparse training, after four steps for timing
        (slimcut.pruning.pruner.Pruner, "prune", 0),
        (Stepper, "step", 3),  # in the first fine-tuning
        (export, "timed", 0),
    ]
    for stop in stops:
        with monkeypatch.context() as patch:
            fail_after(patch, *stop, KeyboardInterrupt())
            said += cli(*command, tmp_path / "out", status=130).stderr
    result = cli(*command, tmp_path / "out").json
    for line in (
        "sparse training epoch 1:",
        "cut 1: 40% of channels go",
        "fine-tune 1 epoch 1:",
        "fine-tune 2 epoch 1:",
    ):
        assert said.count(line) == 1
    assert [each["accuracy"] for each in result["stages"]] == [each["accuracy"] for each in whole["stages"]]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "whole")}) == 1


@pytest.fixture
def unfinished(cli, folders, tmp_path, monkeypatch, every_step):
    data, out = shutil.copytree(folders, tmp_path / "data"), tmp_path / "out"
    command = ("train", "vgg:8", "--data", data, "--time", "10m", "--epochs", 20, "--out", out, "--json")
    with monkeypatch.context() as patch:
        fail_after(patch, Journal, "keep", 3, KeyboardInterrupt())
        assert "same command" in cli(*command, status=130).stderr
    return command, data, out


def test_a_journal_of_version_3_resumes_under_the_rule_that_chose_its_widths(cli, unfinished):
    command, _, out = unfinished
    record = json.loads((out / "resume" / "run.json").read_text())
    assert record["speeds"].pop("start_rule") == 3
    (out / "resume" / "run.json").write_text(json.dumps({**record, "format_version": 3, "seconds": 599}))
    with (journal := Journal(out / "resume", 0)).borrowed():
        assert journal.earlier({}).speeds.start_rule == 1
    assert "goes on from" in cli(*command).stderr


def test_time_already_spent_counts(cli, unfinished):
    command, _, out = unfinished
    record = json.loads((out / "resume" / "run.json").read_text())
    assert record["seconds"] > 0
    (out / "resume" / "run.json").write_text(json.dumps({**record, "seconds": 599}))
    result = cli(*command).json
    assert result["seconds"] > 599
    assert result["stages"][0]["epochs"][-1]["epoch"] == 4 / 16  # one step past the checkpoint


def test_other_settings_are_refused_by_name(cli, unfinished):
    command, data, out = unfinished
    assert "train.lr was 0.1 and is now 0.2" in cli(*command, "--lr", 0.2, status=2).stderr
    assert "seed was 0 and is now 1" in cli(*command, "--seed", 1, status=2).stderr
    moved = shutil.copytree(data, data.with_name("moved"))
    next((data / "train" / "Bag").iterdir()).unlink()
    assert "the images of --data differ" in cli(*command, status=2).stderr
    with FileLock(out / "resume" / "run.lock"):
        assert "Another slimcut command" in cli(*command, "--data", moved, status=2).stderr
    assert "goes on from" in cli(*command, "--data", moved, "--overwrite").stderr
    assert "train.epochs was 20 and is now 3" in cli(*command, "--data", moved, "--epochs", 3, status=2).stderr


def test_overwrite_discards_an_unfinished_run_with_other_settings(cli, unfinished):
    output = cli(*unfinished[0], "--epochs", 1, "--overwrite")
    assert "goes on from" not in output.stderr
    assert [each["epoch"] for each in output.json["stages"][0]["epochs"]] == [1]


def test_a_damaged_checkpoint_is_named(cli, unfinished):
    command, _, out = unfinished
    os.truncate(out / "resume" / "training.safetensors", 500)
    assert "training.safetensors" in cli(*command, status=2).stderr


def test_a_full_disk_stops_with_its_cause_and_leaves_the_checkpoint(cli, unfinished, monkeypatch):
    command, _, out = unfinished
    with monkeypatch.context() as patch:
        fail_after(patch, os, "fsync", 2, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        assert "training.safetensors: No space left on device" in cli(*command, status=2).stderr
    assert checkpoint_in(out)["at"]["steps"] == 3
    assert not list(out.rglob("*.partial"))
    cli(*command)


def test_a_nan_stops_with_its_cause_and_leaves_the_checkpoint(cli, unfinished, monkeypatch):
    command, _, out = unfinished
    step, counter = Stepper.step, count(4)
    monkeypatch.setattr(Stepper, "step", lambda self, x, *rest: step(self, x / (next(counter) != 7), *rest))
    assert "The loss became nan in sparse training, by step 7" in cli(*command, status=2).stderr
    assert checkpoint_in(out)["at"]["steps"] == 6
    assert all(each.isfinite().all() for each in checkpoint_in(out)["stepper"]["model"].values())


def test_a_run_that_was_interrupted_under_journal_version_1_goes_on(cli, tmp_path):
    out = shutil.copytree(FIXTURES / "journal-1", tmp_path / "out")
    arguments = json.loads((out / "config.json").read_text())["arguments"]
    output = cli(*arguments, "--out", out, "--json")
    assert "fine-tune 1 goes on from" in output.stderr
    assert "sparse training epoch" not in output.stderr
    assert [stage["name"] for stage in output.json["stages"]] == ["sparse training", "cut 1", "fine-tune 1"]
    assert output.json["stages"][-1]["batch_size"] == 128
    assert not (out / "resume").exists()


@pytest.mark.parametrize(
    ("name", "goes_on", "not_again"),
    [
        ("narrow", "slimming goes on from 29%", "timing training"),
        ("drop", "fine-tune goes on from", "trial 1: choosing"),
    ],
)
def test_so_does_a_narrow_start_and_a_search(cli, tmp_path, monkeypatch, name, goes_on, not_again):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "a04811c", tmp_path / "old"))
    output = cli(*json.loads(Path(name, "config.json").read_text())["arguments"], "--json")
    assert goes_on in output.stderr
    assert not_again not in output.stderr
    assert output.json["after"]["params"] < output.json["before"]["params"]


def test_the_journal_is_filed_under_identifiers(unfinished):
    record = json.loads((unfinished[2] / "resume" / "run.json").read_text())
    assert list(record["allotments"]) == ["sparse"]
    assert all(key.isidentifier() for key in record)
