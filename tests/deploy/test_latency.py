"""Latency budgets and aligned widths. The clock is a stand-in that reads each real ONNX graph, so no test is timed."""

import math
from functools import partial

import onnx
import pytest
import torch
import torchvision
from torch import nn

import slimcut
from slimcut.deploy import measure
from slimcut.deploy.onnx.layer_times import _time, layer_times
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.graph.record import record_eval
from slimcut.workflow.stages.export import Export
from tests.conftest import QUICK, SMALL
from tests.oracles import enliven

EXAMPLE = torch.randn(1, 3, 32, 32)


def milliseconds(source):
    """A fixed cost and one for each layer that is not in proportion to its weights."""
    graph = (onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)).graph
    return 1 + sum(math.prod(each.dims) ** 0.8 / 100 for each in graph.initializer if len(each.dims) > 1)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in ONNX Runtime's calls, and in the smallest ticks. `pace` makes the machine slower."""
    state, create = {"now": 0.0, "pace": 1.0, "floats": 8}, OnnxModel.__init__

    def noting(self, source, threads=None):
        create(self, source, threads)
        self.ms = milliseconds(source)

    def timings(calls, *_):
        return [measure.Timing(ms := state["pace"] * call.func.ms, (ms, ms)) for call in calls]

    monkeypatch.setattr(OnnxModel, "__init__", noting)
    monkeypatch.setattr(OnnxModel, "timed", lambda self, *inputs: partial(self, *inputs))
    monkeypatch.setattr("slimcut.deploy.exporter.vector_floats", lambda: state["floats"])
    for module in ("deploy.exporter", "deploy.onnx.layer_times"):
        monkeypatch.setattr(f"slimcut.{module}.timings", timings)
    _time.cache_clear()
    yield state
    _time.cache_clear()


def test_calls_are_warmed_up_and_take_turns_and_a_stall_moves_no_median(monkeypatch):
    now, order = [0.0], []

    def taking(name, seconds):
        def call():
            now[0] += 5 if len(order) in (0, 17) else seconds
            order.append(name)

        return call

    monkeypatch.setattr(measure.time, "perf_counter", lambda: now[0])
    fast, slow = measure.timings([taking("a", 0.002), taking("b", 0.008)])
    assert (fast.median, slow.median, *slow.quartiles) == pytest.approx((2, 8, 8, 8))
    assert "".join(order).count("ab") == 7


def test_every_kind_of_layer_can_be_timed():
    layers = [
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.Conv2d(32, 64, 3, groups=32),
        nn.Conv2d(64, 48, (1, 3), groups=4, dilation=2),
    ]
    model = nn.Sequential(
        *layers, nn.ConvTranspose2d(48, 20, 2, 2), nn.Flatten(2), nn.Conv1d(20, 8, 5), nn.Linear(556, 7)
    )
    times = layer_times(record_eval(model, EXAMPLE), 1, 2, 1)
    assert times.keys() == {f"{index}.weight" for index in (0, 1, 2, 3, 5, 6)}
    assert all(time.ms > 0 and 0 < time.exponent <= 1 for time in times.values())


@pytest.mark.parametrize("budget", ["60%", "250ms"])
def test_a_cut_lands_within_a_tenth_of_its_latency_budget(clock, budget, tmp_path):
    model = enliven(slimcut.create_model("vgg:64,M,128,128,M,256"), EXAMPLE)
    result = slimcut.prune(model, EXAMPLE, max_latency=budget)
    slimcut.export_onnx(result.model, EXAMPLE, tmp_path / "m.onnx")
    limit = 250 if budget == "250ms" else 0.6 * result.before.latency_ms
    assert 0.9 * limit <= milliseconds(tmp_path / "m.onnx") <= limit
    assert all(new % 8 == 0 for old, new in result.widths.values() if new != old)


def test_widths_follow_the_cpu_under_a_latency_budget(clock):
    model, widths = enliven(slimcut.create_model("vgg:128,M,128,128,M,256"), EXAMPLE), {}
    for clock["floats"] in (8, 16):
        widths[clock["floats"]] = [new for _, new in slimcut.prune(model, EXAMPLE, max_latency="50%").widths.values()][
            :-1
        ]
    assert not any(each % 16 for each in widths[16])
    assert any(each % 16 for each in widths[8])


def test_a_latency_out_of_reach_names_the_least(clock):
    with pytest.raises(slimcut.UnreachableBudgetError, match=r"smallest reachable is \d.*ms"):
        slimcut.prune(slimcut.create_model(SMALL), EXAMPLE, max_latency="1ms")


def test_training_straight_to_a_latency_budget(cli, clock, folders, tmp_path):
    arguments = (
        "--max-latency",
        "60%",
        "--latency-batch",
        4,
        "--latency-threads",
        1,
        *QUICK,
        "--out",
        tmp_path,
        "--json",
    )
    result = cli("run", "vgg:32,M,64,64", "--data", folders, *arguments).json
    assert result["after"]["latency_ms"] == milliseconds(tmp_path / "model.onnx")
    assert 0.5 < result["after"]["latency_ms"] / result["before"]["latency_ms"] <= 0.6
    assert result["latency"] == {"runtime": "ONNX Runtime", "batch": 4, "threads": 1}


@pytest.mark.parametrize(("budget", "status"), [("60%", 0), ("15ms", 1)])
def test_the_budget_is_confirmed_on_the_file(cli, clock, trained_file, folders, tmp_path, monkeypatch, budget, status):
    """The machine becomes far slower after the plan. A share is unaffected, and a time can no longer be met."""
    run = Export.run
    monkeypatch.setattr(Export, "run", lambda *given: clock.update(pace=20) or run(*given))
    arguments = ("--data", folders, "--max-latency", budget, "--time", 0, "--out", tmp_path, "--json")
    result = cli("run", trained_file, *arguments, status=status).json
    assert (result["after"]["latency_ms"] <= result["budget"]["latency_ms"]) == result["met"] == (status == 0)
    assert ("is not met" in (tmp_path / "report.html").read_text()) == bool(status)


def test_a_file_that_is_a_little_slower_than_planned_is_trimmed(
    cli, clock, trained_file, folders, tmp_path, monkeypatch
):
    run = Export.run
    monkeypatch.setattr(Export, "run", lambda *given: clock.update(pace=1.2) or run(*given))
    arguments = ("--data", folders, "--max-latency", "18ms", "--time", 0, "--out", tmp_path, "--json")
    result = cli("run", trained_file, *arguments).json
    assert result["stages"][-1]["name"] == "trim 1"
    assert 1.2 * milliseconds(tmp_path / "model.onnx") <= 18


@pytest.mark.parametrize(
    "amount", [{"max_macs": "95%"}, {"ratio": 0.05}, {"ratio": 0.3, "scope": "layer"}, {"threshold": 0.6}]
)
def test_widths_are_aligned_by_default(amount):
    model = enliven(torchvision.models.resnet18(), torch.randn(4, 3, 32, 32))
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.2, 1.2)
    aligned, exact = (slimcut.prune(model, EXAMPLE, **amount, round_to=each) for each in (None, 1))
    assert all(new % 8 == 0 for _, new in aligned.widths.values())
    assert any(new % 4 for _, new in exact.widths.values())
    assert aligned.channels_removed == pytest.approx(exact.channels_removed, abs=0.03)
