"""Each runtime's files, written by its own converter and run in it."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import slimcut
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.runtimes import table
from slimcut.deploy.runtimes.runners import import_openvino
from slimcut.deploy.runtimes.table import RUNTIMES
from slimcut.deploy.target import Target
from tests.conftest import ROOT
from tests.deploy.networks import IMAGES, error, mobile, unit
from tests.oracles import enliven


def having(name):
    missing = not all(map(find_spec, RUNTIMES[name].libraries))
    return pytest.mark.skipif(missing, reason=f"needs the extra {name}")


OTHERS = [pytest.param(name, marks=having(name)) for name in ("openvino", "ncnn", "litert")]
UNSEEN = IMAGES[256:]


def exported(model, runtime, precision, **options):
    exporter = Exporter(model, IMAGES[:2], Target(precision, runtime=runtime, **options))
    export = exporter.exported(model, IMAGES[:256])
    return export, exporter.opened(export)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            unit(3, 32, 3, nn.SiLU), nn.MaxPool2d(2), unit(32, 64, 3, nn.ReLU6), unit(64, 64, 3, nn.ReLU, groups=4)
        )
        self.up, self.masks, self.tags = nn.ConvTranspose2d(64, 16, 2, 2), nn.Conv2d(80, 3, 1), nn.Linear(64, 4)

    def forward(self, x):
        x = torch.cat(self.down(x).chunk(2, 1)[::-1], 1)
        both = torch.cat([self.up(x), nn.functional.interpolate(x, scale_factor=2)], 1)
        return self.masks(both), self.tags(x.mean((2, 3))).sigmoid()


@pytest.mark.parametrize("runtime", OTHERS)
def test_each_precision_gives_the_models_outputs_in_smaller_files(runtime):
    model, sizes = enliven(Segmenter(), IMAGES).eval(), {}
    for precision, most in (("fp32", 1e-3), ("fp16", 0.02), ("int8", 0.15)):
        export, run = exported(model, runtime, precision)
        sizes[precision] = export.size
        for at, made in enumerate(run(UNSEEN)):
            assert error(made, lambda images, at=at: model(images)[at], UNSEEN) < most, (precision, at)
        assert not any(text in each for each in export.files.values() for text in (b"/tmp", b"site-packages"))
    assert export.kept.keys() == ({"down.3.0", "up"} if runtime == "ncnn" else set())
    assert sizes["fp16"] < 0.62 * sizes["fp32"] and sizes["int8"] < 0.62 * sizes["fp32"]


def integer_layers(runtime, files):
    """How many of its convolutions and linear layers have int8 weights, and how many there are."""
    if runtime == "ncnn":
        found = [" 8=" in each for each in re.findall("^(?:Conv|Inner).*", files[".ncnn.param"].decode(), re.M)]
    elif runtime == "openvino":
        found = []
        for node in import_openvino().Core().read_model(files[".xml"], files[".bin"]).get_ops():
            if re.search("Convolution|MatMul", node.get_type_name()):
                node = node.input_value(1).get_node()
                while node.inputs():
                    node = node.input_value(0).get_node()
                found.append(node.get_element_type().get_type_name() == "i8")
    else:
        from ai_edge_litert.interpreter import Interpreter

        model = Interpreter(model_content=files[".tflite"])
        types = {each["index"]: each["dtype"] for each in model.get_tensor_details()}
        found = [
            types[op["inputs"][1]] == np.int8
            for op in model._get_ops_details()
            if re.search("CONV|FULLY", op["op_name"])
        ]
    return sum(found), len(found)


@pytest.mark.parametrize("runtime", OTHERS)
def test_a_mobile_network_is_int8_but_for_a_named_layer(runtime):
    model = mobile(spread=100).to(memory_format=torch.channels_last)
    export, run = exported(model, runtime, "int8", keep_float=["2.expand"])
    assert integer_layers(runtime, export.files) == (12, 13)
    assert error(run(UNSEEN)[0], model, UNSEEN) < 0.12


@pytest.mark.parametrize(
    ("runtime", "precision"),
    [pytest.param(*each.values, one, marks=each.marks) for each in OTHERS for one in ("fp32", "int8")],
)
def test_a_run_meets_its_budget_in_those_files_and_the_docs_lines_run_them(
    cli, trained_file, folders, tmp_path, monkeypatch, runtime, precision
):
    monkeypatch.chdir(tmp_path)
    engine, budget = RUNTIMES[runtime], "85%" if precision == "int8" else "40kB"
    arguments = "--runtime", runtime, "--precision", precision, "--max-size", budget, "--time", 0, "--out", "run"
    result = cli("run", trained_file, "--data", folders, *arguments, "--json").json
    after, file = result["after"], f"run/model{engine.suffixes[0]}"
    assert after["bytes"] == sum((tmp_path / f"run/model{each}").stat().st_size for each in engine.written)
    assert 0.93 * result["budget"]["bytes"] < after["bytes"] <= result["budget"]["bytes"]
    assert (result["latency"]["runtime"], file in result["files"]) == (engine.title, True)
    again = cli("eval", file, "--data", folders, "--json").json
    assert (again["accuracy"], again["bytes"], again["runtime"]) == (after["accuracy"], after["bytes"], engine.title)
    assert after["accuracy"] > 0.85

    with Image.open(next((folders / "test" / "Sneaker").iterdir())) as image:
        image.resize((90, 60)).save("photo.jpg")
    scripts = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "runtimes.md").read_text(), re.DOTALL)
    [script] = [
        each + "import sys; assert not {'torch', 'slimcut'} & set(sys.modules)" for each in scripts if file in each
    ]
    quiet = os.environ | {"CI": "true"}  # or OpenVINO would report its import
    name, chance = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, env=quiet
    ).stdout.split()
    [ours] = cli("predict", file, "photo.jpg", "--json").json["predictions"]
    assert (name.decode(), float(chance)) == (ours["class"], pytest.approx(ours["probability"], abs=0.01))


@having("ncnn")
@having("openvino")
def test_only_our_own_files_are_replaced(cli, trained_file, folders, tmp_path):
    def run(runtime, status=0):
        arguments = "--runtime", runtime, "--time", 0, "--out", tmp_path, "--overwrite"
        return cli("run", trained_file, "--data", folders, *arguments, status=status)

    (tmp_path / "model.bin").write_bytes(b"mine")
    assert "not written by slimcut" in run("openvino", 2).stderr
    assert (
        "not written by slimcut"
        in cli("export", trained_file, "--runtime", "openvino", "--out", tmp_path, "--overwrite", status=2).stderr
    )
    run("ncnn")
    (tmp_path / "model.bin").rename(tmp_path / "mine")
    run("openvino")
    assert not list(tmp_path.glob("*ncnn*"))
    (tmp_path / "mine").replace(tmp_path / "model.bin")
    assert "not the model that" in cli("eval", tmp_path / "model.xml", "--data", folders, status=2).stderr
    run("ncnn")
    assert ((tmp_path / "model.bin").read_bytes(), (tmp_path / "model.xml").exists()) == (b"mine", False)


@having("ncnn")
def test_export_and_sweep_name_their_files(cli, trained_file, folders, tmp_path):
    cli(
        "export",
        trained_file,
        "--runtime",
        "ncnn",
        "--precision",
        "fp16",
        "--out",
        tmp_path / "猫 1" / "a.b.ncnn.param",
    )
    assert {each.name for each in (tmp_path / "猫 1").iterdir()} == {"a.b.ncnn.param", "a.b.ncnn.bin", "a.b.ncnn.json"}
    assert json.loads((tmp_path / "猫 1" / "a.b.ncnn.json").read_bytes())["slimcut"]["classes"][0] == "Bag"
    assert "--runtime" in cli("export", trained_file, "--out", tmp_path / "a.tflite", status=2).stderr
    arguments = "--runtime", "ncnn", "--remove-params", "30%", "--out", tmp_path / "sweep", "--json"
    [level] = cli("sweep", trained_file, "--data", folders, *arguments).json["levels"]
    assert cli("eval", level["files"][2], "--data", folders, "--json").json["accuracy"] == level["accuracy"]


class Odd(nn.Module):
    def forward(self, x):
        return torch.linalg.det(x[:, :, :3, :3]) + x.mean((2, 3))


@pytest.mark.parametrize("runtime", OTHERS)
def test_an_operation_that_a_converter_lacks_is_named(runtime):
    with pytest.raises(slimcut.SlimcutError, match=f"(?is){RUNTIMES[runtime].title}.*det.*--runtime"):
        exported(nn.Sequential(unit(3, 8, 3), Odd()).eval(), runtime, "fp32")


@having("ncnn")
def test_fp16_that_would_overflow_on_a_device_is_refused():
    with pytest.raises(slimcut.SlimcutError, match="out of float16's range"):
        exported(mobile(nn.ReLU, spread=1e5), "ncnn", "fp16")


def test_a_missing_extra_stops_a_run_before_it_reads_anything(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "find_spec", lambda name: None)
    done = cli(
        "run", "no-model", "--data", "no-data", "--runtime", "LiteRT", "--max-size", "1MB", "--out", tmp_path, status=2
    )
    assert "slimcut[litert]" in done.stderr


@having("openvino")
def test_openvino_is_imported_without_its_telemetry(tmp_path):
    script = (
        "import os, openvino_telemetry.utils.sender as s; s.TelemetrySender.send = lambda *_: os._exit(3)\n"
        "from slimcut.deploy.runtimes.runners import import_openvino\n"
        "assert import_openvino().convert_model and 'CI' not in os.environ"
    )
    home = {key: value for key, value in os.environ.items() if key != "CI"} | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=home)
    assert not list(tmp_path.iterdir())
