"""Wholly int8 files, read back with onnx and run in ONNX Runtime."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

import slimcut
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.int8 import distil, quantise, refit
from slimcut.deploy.int8.equalise import equalised
from slimcut.deploy.int8.placement import Scheme, place
from slimcut.deploy.int8.qdq import as_qdq
from slimcut.deploy.onnx.layers import with_own_biases
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.samples import Samples
from slimcut.deploy.target import Target
from slimcut.pruning.distance import Distance
from slimcut.tasks import Classify
from slimcut.workflow.lowering import within_two_points
from tests.conftest import QUICK, SMALL, fail_after
from tests.deploy.networks import IMAGES, error, mobile, unit
from tests.deploy.test_precision import weight_types
from tests.deploy.test_program import Mixed, program_of
from tests.oracles import enliven
from tests.plain_onnx import onnx_accuracy

SEEN, UNSEEN = IMAGES[:224], IMAGES[224:]
BATCHES = [[each] for each in SEEN.split(32)]


def exported(model, path, **options):
    kept = slimcut.export_onnx(model, IMAGES[:1], path, precision="int8", data=SEEN, **options)
    return kept, OnnxModel(path)(UNSEEN)[0]


def as_it_runs(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("fused.onnx")), 4
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def prepared(model):
    program = with_own_biases(program_of(model)[0])
    return program, Samples(BATCHES, [[UNSEEN]], [program([UNSEEN])], Distance())


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU])
def test_every_layer_is_int8_and_one_large_channel_does_not_drown_the_rest(activation, tmp_path):
    model = mobile(activation, spread=100)[:3]  # pooling would average the errors away
    kept, made = exported(model, path := tmp_path / "m.onnx")
    assert not kept
    assert set(weight_types(path).values()) <= {TensorProto.INT8, TensorProto.UINT8}
    assert error(made, model, UNSEEN) < 0.06
    assert not any(text in path.read_bytes() for text in (b".py", str(tmp_path).encode(), b"site-packages"))


def test_everything_between_the_layers_is_bracketed_and_onnx_runtime_fuses_them_all(tmp_path):
    exported(mobile(nn.ReLU6), path := tmp_path / "m.onnx")
    graph = onnx.load(path).graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    for node in (
        node for node in graph.node if node.op_type not in ("QuantizeLinear", "DequantizeLinear", "Relu", "Clip")
    ):
        assert {makers.get(name, "DequantizeLinear") for name in node.input} == {"DequantizeLinear"}, node
    kinds = as_it_runs(path)
    assert (kinds["QLinearConv"], kinds["QGemm"], kinds["Conv"], kinds["Add"]) == (12, 1, 0, 0)


def test_onnx_runtime_leaves_a_named_layer_in_float(tmp_path):
    exported(mobile(nn.ReLU), path := tmp_path / "m.onnx", keep_float=["2.expand"])
    assert as_it_runs(path)["QLinearConv"] == 11


@pytest.mark.parametrize("symmetric", [False, True])
def test_named_layers_stay_float_and_steps_are_per_channel(symmetric, tmp_path):
    model = mobile()
    kept, made = exported(model, path := tmp_path / "m.onnx", symmetric=symmetric, keep_float=["0"])
    assert kept.keys() == {"0.0"}
    assert (weight_types(path)["0.0"], weight_types(path)["5"]) == (TensorProto.FLOAT, TensorProto.INT8)
    assert error(made, model, UNSEEN) < 0.1
    graph = onnx.load(path).graph
    stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    nodes = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert {stored[node.input[1]].shape for node in nodes} == {(), (5,), (8,), (16,), (24,), (48,)}
    zeros = [stored[name] for node in nodes for name in node.input[2:]]
    assert all(each.dtype == np.int8 and not each.any() for each in zeros) == symmetric
    peaks = {name: np.abs(stored[f"model.2.{name}.0.weight_quantized"]).max() for name in ("expand", "depthwise")}
    assert peaks == {"expand": 127 if symmetric else 63, "depthwise": 127}


def test_the_symmetric_form_quantises_each_shortcut_and_not_its_branch(tmp_path):
    exported(mobile(nn.ReLU), path := tmp_path / "m.onnx", symmetric=True)
    graph = onnx.load(path).graph
    makers = {name: node for node in graph.node for name in node.output}
    readers = Counter(name for node in graph.node for name in node.input)
    sources = []
    for add in (node for node in graph.node if node.op_type == "Add"):
        branch, shortcut = (makers[name] for name in add.input)
        assert (branch.op_type, shortcut.op_type) == ("Conv", "DequantizeLinear")
        sources.append(makers[makers[shortcut.input[0]].input[0]].op_type)
    assert sources == ["Relu", "Conv"]  # the second is a projection
    assert {readers[node.output[0]] for node in graph.node if node.op_type.endswith("uantizeLinear")} == {1}


@pytest.mark.parametrize("between", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish, nn.SiLU])
def test_equalising_changes_weights_and_not_the_function(activation, between):
    program, samples = prepared(mobile(activation, spread=100))
    other, _ = equalised(program, place(program, Scheme(between=between)), BATCHES, Distance())
    name = "model.1.expand.0.weight"
    assert len(other.nodes) > len(program.nodes) or not torch.equal(other.stored[name], program.stored[name])
    torch.testing.assert_close(other([UNSEEN]), samples.wanted[0], atol=1e-4, rtol=1e-4)


def test_the_simulation_is_what_the_file_computes_and_each_step_gains(monkeypatch):
    program, samples = prepared(mobile(spread=100)[:3])

    def made():
        return quantise.quantised(program, Scheme(between=True), (), samples, lambda _: True).simulation

    whole = made()
    file = OnnxModel(as_qdq(whole).SerializeToString())
    assert Distance()(whole([UNSEEN]), file(UNSEEN)) / len(UNSEEN) < samples.harm(whole)
    monkeypatch.setattr(quantise, "refitted", lambda *given: refit.rounded(*given[:3]))
    unfitted = made()
    monkeypatch.setattr(quantise, "equalised", lambda program, *_: (program, []))
    assert samples.harm(whole) < 0.9 * samples.harm(unfitted) < 0.2 * samples.harm(made())


def test_a_stand_in_has_the_multiplications_that_were_planned_and_the_file_no_others():
    model = mobile(spread=100)[:3]
    exporter = Exporter(model, IMAGES[:2], Target("int8"))

    def products(export):
        return sum(node.op_type == "Mul" for node in onnx.load_from_string(export.onnx).graph.node)

    exporter.planned = []
    fewest = products(exporter.stand_in(model))
    assert products(exporter.exported(model, SEEN)) == fewest
    exporter.plan_equalising(model, SEEN, Distance())
    stand_in, real = exporter.stand_in(model), exporter.exported(model, SEEN)
    assert (products(stand_in), stand_in.size) == (products(real), real.size)
    assert products(real) > fewest


def test_distilling_mends_plain_rounding_and_resumes(monkeypatch):
    program, samples = prepared(mobile()[:3])
    start = quantise.sketched(program, Scheme(between=True, dense_limit=7), (), [SEEN])
    monkeypatch.setattr(distil, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(distil, "_RATE", 0.02)
    states, starts = [], []

    def batches(step):
        starts.append(step)
        return itertools.cycle(BATCHES)

    lessons = distil.Lessons(batches, [[UNSEEN]], lambda: 1e6, 200, keep=states.append)
    better, steps = distil.distilled(start, program, Distance(), lessons)
    assert samples.harm(better) < 0.7 * samples.harm(start)
    assert 100 <= steps <= 200
    for name, step in better.steps.items():
        whole = better.program.stored[name] / step
        torch.testing.assert_close(whole, whole.round(), atol=1e-3, rtol=0)
    again = distil.distilled(start, program, Distance(), replace(lessons, resume=states[-1]))[0]
    assert starts == [0, 199]
    assert samples.harm(again) < 0.7 * samples.harm(start)


def test_a_tensor_that_no_grid_holds_goes_back_to_float_with_few_layers(tmp_path):
    class Hidden(nn.Module):
        """Adds a large checkerboard, and takes it off after the next layer."""

        def __init__(self):
            super().__init__()
            self.conv, self.board = (
                nn.Conv2d(16, 16, 1, bias=False),
                3000.0 * (torch.arange(16) % 2 - 0.5).expand(1, 16, 16, 16),
            )
            self.register_buffer("left", self.conv(self.board).detach())

        def forward(self, x):
            return self.conv(x + self.board) - self.left

    layers = (
        unit(3, 16, 3, nn.ReLU),
        unit(16, 16, 3, nn.ReLU),
        nn.Identity(),
        unit(16, 16, 3, nn.ReLU),
        unit(16, 16, 3, nn.ReLU),
    )
    model = enliven(nn.Sequential(*layers, nn.Conv2d(16, 4, 1)), IMAGES).eval()
    model[2] = Hidden()
    kept, made = exported(model, tmp_path / "m.onnx")
    assert "2.conv" in kept
    assert len(kept) <= 3
    assert error(made, model, UNSEEN) < 0.2


def test_a_transformers_linear_layers_are_quantised_and_can_be_named(tmp_path):
    model = Mixed().eval()
    kept, made = exported(model, path := tmp_path / "m.onnx", keep_float=["block.linear2"])
    assert kept.keys() == {"block.linear2"}
    assert [weight_types(path)[f"block.linear{each}"] for each in (1, 2)] == [TensorProto.INT8, TensorProto.FLOAT]
    assert error(made, lambda images: model(images)[0], UNSEEN) < 0.3


@pytest.mark.parametrize(
    ("of_validation", "of_training", "will_do"), [(1, 90, True), (3, 0, True), (3, 30, False), (30, 0, False)]
)
def test_a_loss_must_be_over_two_points_and_no_chance(data, trained_file, of_validation, of_training, will_do):
    model = slimcut.load(trained_file)
    training = data.with_card(slimcut.card.card_of(model))
    validation, spoiled = training.drawn(100), iter([of_validation, of_training])

    def file(images):
        count = next(spoiled)
        with torch.no_grad():
            return [torch.cat([-model(images[:count]), model(images[count:])]) if count else model(images)]

    assert within_two_points(Classify(), model, validation, training)(file) == will_do


def test_a_run_needs_no_budget_and_spends_its_time_distilling(cli, trained_file, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.workflow.lowering._MOST_STEPS", 12)
    monkeypatch.setattr(distil, "_CHECKPOINT_SECONDS", 0)
    command = (
        "run",
        trained_file,
        "--data",
        folders,
        "--precision",
        "int8",
        "--time",
        "10m",
        "--out",
        tmp_path,
        "--json",
    )
    plan = cli(*command, "--dry-run").json
    assert plan["stages"][-1]["name"].startswith("distil in int8")
    assert plan["seconds"] == pytest.approx(600)
    with monkeypatch.context() as patch:
        fail_after(patch, distil._Student, "simulation", 5, KeyboardInterrupt())
        cli(*command, status=130)
    done = cli(*command)
    after = json.loads((tmp_path / "result.json").read_text())["after"]
    assert "to step 12," in done.stderr
    assert (after["params"], after["kept_in_float"], done.json["verdict"]) == (
        done.json["before"]["params"],
        {},
        "Done",
    )
    assert (
        after["accuracy"] == onnx_accuracy(tmp_path / "model.onnx", folders / "test")[0] > after["fp32_accuracy"] - 0.02
    )


def test_an_untrained_model_with_no_budget_is_trained_first(cli, folders, tmp_path):
    result = cli("run", SMALL, "--data", folders, "--precision", "int8", *QUICK, "--out", tmp_path, "--json").json
    assert result["after"]["accuracy"] > 0.9
    assert result["after"]["params"] == result["before"]["params"]
