"""Profiles of another device. The probe runs for real; where a figure is checked, a formula stands in for its times."""

import json
import math
import shutil
import subprocess
import sys
import zipfile

import onnx
import pytest
from safetensors.torch import load_file

import slimcut
from slimcut.card import card_of, example_for
from slimcut.deploy.profiles.profile import read_profile
from slimcut.deploy.profiles.work import Outline
from tests.deploy.test_runtimes import having


def milliseconds(outline):
    """A device on which writing a map costs far more than its MACs would say."""
    total = 0.5
    for layer in outline.layers:
        made = math.prod(layer.places) * 8 * math.ceil(layer.outputs / 8)
        total += made * layer.inputs * math.prod(layer.kernel) / 2e5 + made / 1e3
    return total


def probed(folder, *arguments):
    """With the timing cut short."""
    script = (folder / "probe.py").read_text().replace("= 5, 0.06, 3", "= 1, 0, 1")
    (folder / "quick.py").write_text(script + "\nassert not {'torch', 'slimcut', 'onnx'} & set(sys.modules)")
    return subprocess.run(
        [sys.executable, folder / "quick.py", *arguments], capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def probe(cli, trained_file, tmp_path_factory):
    cli("profile", trained_file, "--out", folder := tmp_path_factory.mktemp("probe"))
    assert probed(folder, "--threads", "1").returncode == 0
    record = json.loads((path := folder / "profile.json").read_bytes())
    assert min(record["ms"]) > 0
    record |= {"ms": list(map(milliseconds, read_profile(path).plan.cuts)), "vector_floats": 8, "device": "<b>Pi</b>"}
    path.write_text(json.dumps(record))
    return folder


def test_the_folder_holds_no_weights_and_no_class_names(probe, trained_file):
    last = load_file(trained_file)["classifier.weight"].numpy().tobytes()
    with zipfile.ZipFile(probe / "cuts.zip") as archive:
        assert not any(text in archive.read("0.onnx") for text in (b"Sneaker", last[:16]))
        sizes = {
            onnx.load_from_string(archive.read(name)).graph.input[0].type.tensor_type.shape.dim[2].dim_value
            for name in archive.namelist()
        }
    assert len(sizes) == 3


def test_a_run_plans_for_the_device_and_says_that_it_predicts(cli, probe, trained_file, folders, tmp_path):
    whole = read_profile(probe / "profile.json").ms[1]
    arguments = "--max-latency", f"{0.7 * whole}ms", "--profile", probe / "profile.json", "--time", 0, "--out", tmp_path
    done = cli("run", trained_file, "--data", folders, *arguments)
    result, model = json.loads((tmp_path / "result.json").read_text()), slimcut.load(tmp_path / "model.safetensors")
    real = milliseconds(Outline.of(model, example_for(card_of(model))))
    assert result["after"]["latency_ms"] == pytest.approx(real, rel=0.05)
    assert 0.5 * whole < real <= 0.7 * whole
    assert result["latency"] == {"runtime": "ONNX Runtime", "batch": 1, "threads": 1, "predicted_for": "<b>Pi</b>"}
    assert "predicted" in result["verdict"] and "Latency, predicted" in done.stdout
    assert "predicted for the profiled device (&lt;b&gt;Pi" in (tmp_path / "report.html").read_text()


def test_prune_labels_its_prediction_too(cli, probe, trained_file, folders, tmp_path):
    arguments = "--max-latency", "70%", "--profile", probe / "profile.json", "--out", tmp_path, "--json"
    result = cli("prune", trained_file, "--data", folders, *arguments).json
    assert result["after"]["predicted_latency_ms"] <= 0.7 * result["before"]["predicted_latency_ms"]


def noisy(record):
    record["ms"] = [each * (1 + number % 3) for number, each in enumerate(record["ms"])]


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda record: record["ms"].pop(), (), "damaged"),
        (lambda record: record["ms"].__setitem__(3, -1), (), "damaged"),
        (lambda record: record["ms"].__setitem__(3, math.nan), (), "damaged"),
        (lambda record: record["plan"]["cuts"][5]["layers"][0].update(outputs=9), (), "damaged"),
        (lambda record: record.pop("threads"), (), "damaged"),
        (lambda record: record.update(record.pop("plan")), (), "no times yet"),
        (noisy, (), "do not fit together"),
        (lambda record: None, ("--precision", "int8"), "precision fp32, not int8"),
        (lambda record: None, ("--image-size", 32), "for 16 px"),
    ],
)
def test_a_wrong_profile_is_refused(cli, probe, folders, tmp_path, change, arguments, message):
    change(record := json.loads((probe / "profile.json").read_bytes()))
    (path := tmp_path / "p.json").write_text(json.dumps(record))
    command = (
        "run",
        "vgg:16,M,32,32",
        "--data",
        folders,
        "--max-latency",
        "50%",
        "--profile",
        path,
        "--out",
        tmp_path / "run",
    )
    assert message in " ".join(cli(*command, *arguments, status=2).stderr.split())
    assert not (tmp_path / "run").exists()


def test_a_profile_holds_for_other_classes_and_not_for_other_layers(cli, probe, folders, tmp_path):
    shutil.copytree(folders, two := tmp_path / "two", ignore=shutil.ignore_patterns("Bag"))
    (path := tmp_path / "p.json").write_text((probe / "profile.json").read_text(), "utf-16")  # as PowerShell copies it
    arguments = "--data", two, "--max-latency", "70%", "--profile", path, "--out", tmp_path / "run", "--dry-run"
    cli("run", "vgg:16,M,32,32", *arguments)
    assert "another model" in cli("run", "vgg:16,M,24,32", *arguments, status=2).stderr


def test_nothing_of_the_users_is_replaced(cli, probe, trained_file, tmp_path):
    assert "--overwrite" in cli("profile", trained_file, "--out", probe, status=2).stderr
    (tmp_path / "probe.py").write_text("mine")
    assert "not written by slimcut" in cli("profile", trained_file, "--out", tmp_path, "--overwrite", status=2).stderr
    assert "is no profile" in probed(probe, "--out", tmp_path / "probe.py").stderr
    assert (tmp_path / "probe.py").read_text() == "mine"


@having("ncnn")
def test_the_probe_runs_in_another_runtime_and_hands_on_its_settings(cli, trained_file, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("slimcut.deploy.profiles.folder._CUTS", 4)
    monkeypatch.setattr("slimcut.deploy.profiles.folder._SMALLER", 1)
    monkeypatch.setattr("slimcut.deploy.profiles.profile._MOST_ERROR", math.inf)
    cli("profile", trained_file, "--runtime", "ncnn", "--precision", "int8", "--latency-threads", 1, "--out", tmp_path)
    assert probed(tmp_path).returncode == 0
    arguments = "--profile", tmp_path / "profile.json", "--time", 0, "--out", tmp_path / "run", "--json"
    result = cli("run", trained_file, "--data", folders, *arguments).json
    assert (result["latency"]["runtime"], result["after"]["precision"]) == ("ncnn", "int8")
