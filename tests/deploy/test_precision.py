"""fp16 and int8 files, read back with onnx and run in ONNX Runtime."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from safetensors.torch import load_file
from torch import nn

import slimcut
from slimcut.deploy.onnx.blame import at_fault
from tests.conftest import QUICK, SMALL
from tests.oracles import enliven
from tests.patterns import PATTERNS, block
from tests.plain_onnx import onnx_accuracy

IMAGES = torch.randn(160, 3, 8, 8, generator=torch.Generator().manual_seed(0))
IMAGES += torch.randn(160, 3, 1, 1, generator=torch.Generator().manual_seed(1))


def network(width=48):
    layers = block(3, width), block(width, width), block(width, width)
    return enliven(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5)), IMAGES).eval()


def weight_types(path):
    """Of each layer's weight, by the name of the layer."""
    onnx.checker.check_model(path, full_check=True)
    weights = (each for each in onnx.load(path).graph.initializer if len(each.dims) > 1)
    return {each.name.removeprefix("model.").partition(".weight")[0]: each.data_type for each in weights}


def error(run, model, images=IMAGES[:16]):
    with torch.no_grad():
        wanted = model(images).numpy()
    return np.linalg.norm(run(None, {"input": images.numpy()})[0] - wanted) / np.linalg.norm(wanted)


def test_fp16_halves_both_files_and_loads_as_a_trainable_model(tmp_path):
    model = network(96)
    for precision in ("fp32", "fp16"):
        slimcut.save(model, tmp_path / f"{precision}.safetensors", precision=precision)
        slimcut.export_onnx(model, IMAGES[:1], tmp_path / f"{precision}.onnx", precision=precision, data=IMAGES)
    for suffix in ("safetensors", "onnx"):
        assert (tmp_path / f"fp16.{suffix}").stat().st_size < 0.52 * (tmp_path / f"fp32.{suffix}").stat().st_size
    half, full = TensorProto.FLOAT16, TensorProto.FLOAT
    assert weight_types(tmp_path / "fp16.onnx") == {"0.0": half, "1.0": half, "2.0": half, "5": full}
    assert error(onnxruntime.InferenceSession(tmp_path / "fp16.onnx").run, model) < 0.005
    loaded = slimcut.load(tmp_path / "fp16.safetensors", network(96))
    assert {each.dtype for each in loaded.parameters()} == {torch.float32}
    torch.testing.assert_close(loaded(IMAGES), model(IMAGES), atol=0.01, rtol=0)


def test_nothing_overflows_even_where_fp16_is_really_computed(tmp_path):
    model = network(8)
    with torch.no_grad():  # the same function, with a huge map between the first two layers
        model[0][1].weight *= 1e6
        model[0][1].bias *= 1e6
        model[1][0].weight /= 1e6
        model[2][0].weight *= 1e3
        model[2][1].running_mean *= 1e3
        model[2][1].running_var *= 1e6
    kept = slimcut.export_onnx(model, IMAGES[:1], tmp_path / "m.onnx", precision="fp16", data=IMAGES)
    assert {name for name, why in kept.items() if "range" in why and "node" not in name} == {"0.0", "1.0"}
    assert weight_types(tmp_path / "m.onnx")["2.0"] == TensorProto.FLOAT16
    assert error(ReferenceEvaluator(str(tmp_path / "m.onnx")).run, model, IMAGES[:2]) < 0.02
    slimcut.save(model, tmp_path / "m.safetensors", precision="fp16")
    stored = load_file(tmp_path / "m.safetensors")
    assert [stored[f"{index}.0.weight"].dtype for index in range(3)] == [torch.float16, torch.float32, torch.float16]
    assert 65504 < stored["2.1.running_var"].max() < math.inf


def test_blame_takes_few_trials_and_prefers_small_layers():
    harms = {**dict.fromkeys(map(str, range(128)), 1e-6), "7": 5, "90": 0.6, "91": 0.6}
    trials = []

    def harm(nodes):
        trials.append(nodes)
        return sum(harms[node] for node in nodes)

    assert at_fault({**dict.fromkeys(harms, 10), "90": 1000}, harm, 1) == ["7", "91"]
    assert len(trials) < 40


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", ["two inputs, dict output", "unpooling", "BN without statistics"])
def test_several_inputs_and_outputs(precision, name, tmp_path):
    pattern = PATTERNS[name]
    data = [tuple(torch.randn(32, *shape[1:]) for shape in pattern.shapes) for _ in range(4)]
    data = data if len(pattern.shapes) > 1 else [each for [each] in data]
    model = enliven(pattern.build(), data[0])
    slimcut.export_onnx(model, pattern.example(), tmp_path / "m.onnx", precision=precision, data=data)
    assert set(weight_types(tmp_path / "m.onnx").values()) - {TensorProto.FLOAT}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "calibrated on real inputs"),
        ({"precision": "int4"}, "fp32, fp16, int8"),
        ({"symmetric": True}, "--precision int8"),
        ({"precision": "fp16", "keep_float": ["stem"]}, "no layer called 'stem'"),
        ({"precision": "fp16", "keep_float": ["*"]}, "Export as fp32"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, tmp_path):
    with pytest.raises(slimcut.SlimcutError, match=message):
        slimcut.export_onnx(network(8), IMAGES[:1], tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_size_budget_in_fp16_keeps_about_twice_the_parameters():
    model = slimcut.create_model("vgg:64,128,128")
    full, half = (slimcut.prune(model, IMAGES[:1], max_size="300kB", precision=each).after for each in ("fp32", "fp16"))
    assert 0.97 * 300_000 <= half.bytes <= 300_000
    assert 1.9 < half.params / full.params < 2.05


def test_a_run_in_fp16_shrinks_until_both_files_fit(cli, folders, tmp_path):
    arguments = ("--max-size", "22kB", "--precision", "FP16", *QUICK, "--out", tmp_path, "--json")
    after = cli("run", SMALL, "--data", folders, *arguments).json["after"]
    assert 0.95 * 22_000 <= max(path.stat().st_size for path in tmp_path.glob("model.*")) == after["bytes"] <= 22_000
    assert after["params"] > 22_000 / 3
    assert after["accuracy"] == onnx_accuracy(tmp_path / "model.onnx", folders / "test")[0] > 0.9


def test_in_int8_the_budget_is_the_onnx_files_and_the_output_says_so(cli, trained_file, folders, tmp_path):
    arguments = ("--max-size", "16kB", "--precision", "int8", "--time", 0, "--out", tmp_path)
    assert "stays fp32 and trainable" in cli("run", trained_file, "--data", folders, *arguments).stdout
    assert 15_000 < (tmp_path / "model.onnx").stat().st_size <= 16_000 < (tmp_path / "model.safetensors").stat().st_size
    assert TensorProto.INT8 in weight_types(tmp_path / "model.onnx").values()
    assert onnx_accuracy(tmp_path / "model.onnx", folders / "test")[0] > 0.8


def test_a_model_that_its_precision_brings_within_budget_is_not_cut(cli, trained_file, folders, tmp_path):
    arguments = ("--max-size", "45kB", "--precision", "fp16", "--out", tmp_path, "--json")
    result = cli("run", trained_file, "--data", folders, *arguments).json
    assert result["after"]["bytes"] <= 45_000 < result["before"]["bytes"]
    assert result["after"]["params"] == result["before"]["params"]


def test_a_layer_found_at_fault_only_at_the_end_is_paid_for_by_a_trim(
    cli, trained_file, folders, tmp_path, monkeypatch
):
    verdicts = iter([False])
    monkeypatch.setattr("slimcut.workflow.measuring.within_two_points", lambda *_: lambda file: next(verdicts, True))
    arguments = ("--max-size", "16kB", "--precision", "int8", "--time", 0, "--out", tmp_path, "--json")
    result = cli("run", trained_file, "--data", folders, *arguments).json
    assert [stage["name"] for stage in result["stages"]] == ["cut 1", "trim 1"]
    floats = {name for name, kind in weight_types(tmp_path / "model.onnx").items() if kind == TensorProto.FLOAT}
    assert floats == result["after"]["kept_in_float"].keys() != set()
    assert "the file is mixed" in result["verdict"]
    assert (tmp_path / "model.onnx").stat().st_size <= 16_000


def test_export_writes_fp16_beside_its_input_and_needs_images_for_int8(cli, finished, folders, tmp_path):
    (model := tmp_path / "model.safetensors").write_bytes(original := (finished[0] / "model.safetensors").read_bytes())
    assert "--data" in cli("export", model, "--precision", "int8", "--out", tmp_path, status=2).stderr
    cli("export", model, "--precision", "fp16", "--out", tmp_path)
    assert model.read_bytes() == original
    assert (tmp_path / "model.fp16.safetensors").stat().st_size < 0.7 * len(original)
    arguments = ("--data", folders, "--precision", "int8", "--symmetric", "--out", tmp_path / "8.onnx", "--json")
    figures = cli("export", model, *arguments).json
    assert (
        figures["fp32_accuracy"] - 0.05 < figures["accuracy"] == onnx_accuracy(tmp_path / "8.onnx", folders / "test")[0]
    )
