"""Several labels, and numbers, from a CSV file to a checked ONNX file."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import slimcut
from slimcut.tasks import Regress
from slimcut.tasks.multilabel import average_precision
from tests.conftest import QUICK, SMALL
from tests.shapes import write_pictures

SHAPE = ("--image-size", "24x32")


def outputs_of(file, paths):
    session = onnxruntime.InferenceSession(file)
    card = json.loads(session.get_modelmeta().custom_metadata_map["slimcut"])
    pixels = (np.stack([Image.open(each) for each in paths]) / 255 - card["mean"]) / card["std"]
    return session.run(None, {"input": pixels.transpose(0, 3, 1, 2).astype(np.float32)})[0]


def with_table(root, heading, cells_of, discs=False):
    rows = write_pictures(root, 400, discs)
    lines = (f"{name},{cells_of(*row)},{'train' if at < 340 else 'test'}\n" for at, (name, *row) in enumerate(rows))
    (root / "labels.csv").write_text(f"image,{heading},split\n" + "".join(lines))
    return [root / name for name, *_ in rows[340:]], np.array([row[1:] for row in rows[340:]])


def test_average_precision_by_hand_and_with_ties():
    scores = torch.tensor([[0.9, 1, 1], [0.8, 1, 2], [0.7, 1, 3], [0.1, 1, 4]])
    truths = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    assert average_precision(scores, truths).tolist() == pytest.approx([(1 + 2 / 3) / 2, 1 / 4, np.nan], nan_ok=True)


def test_several_labels_train_and_are_predicted(cli, tmp_path):
    paths, truth = with_table(
        tmp_path / "data", "labels", lambda disc, bar, *_: ";".join(["disc"] * disc + ["bar"] * bar)
    )
    arguments = (
        "--data",
        tmp_path / "data",
        *SHAPE,
        "--max-params",
        "50%",
        *QUICK,
        "--out",
        tmp_path / "out",
        "--json",
    )
    result = cli("run", SMALL, *arguments).json
    assert (result["metric"], result["after"]["score"] > 0.97) == ("mAP", True)
    assert ((outputs_of(tmp_path / "out" / "model.onnx", paths) > 0) == truth[:, [1, 0]]).mean() > 0.95
    found = cli("predict", tmp_path / "out" / "model.onnx", *paths, "--json").json["predictions"]
    assert (
        np.mean(
            [
                set(each["labels"]) == {*["disc"] * disc, *["bar"] * bar}
                for each, (disc, bar, *_) in zip(found, truth, strict=True)
            ]
        )
        > 0.9
    )
    again = (
        "--data",
        tmp_path / "data",
        "--max-drop",
        5,
        "--precision",
        "int8",
        "--time",
        0,
        "--out",
        tmp_path / "cut",
    )
    cut = cli("run", tmp_path / "out" / "model.safetensors", *again, "--json").json
    assert cut["after"]["params"] < result["after"]["params"] / 2


@pytest.fixture(scope="module")
def radii(cli, tmp_path_factory):
    """In units that no network gives unscaled."""
    root = tmp_path_factory.mktemp("radii")
    paths, truth = with_table(root / "data", "size", lambda *row: 500_000.5 + 10_000 * row[-1], discs=True)
    arguments = ("--data", root / "data" / "labels.csv", *SHAPE, "--max-params", "50%", *QUICK, "--out", root / "out")
    return root, paths, 500_000.5 + 10_000 * truth[:, -1], cli("run", SMALL, *arguments, "--json").json


def test_numbers_come_out_in_their_own_units(cli, radii):
    root, paths, truth, result = radii
    errors = np.abs(outputs_of(root / "out" / "model.onnx", paths)[:, 0] - truth)
    assert (result["metric"], result["higher_is_better"]) == ("MAE", False)
    assert result["after"]["score"] == pytest.approx(errors.mean(), rel=1e-3)
    assert errors.mean() < 0.3 * np.abs(truth - np.median(truth)).mean()
    [found] = cli("predict", root / "out" / "model.safetensors", paths[0], "--json").json["predictions"]
    assert found["values"] == {"size": pytest.approx(truth[0], abs=errors[0] + 1)}
    assert not slimcut.load(root / "out" / "model.safetensors").classifier._forward_hooks


def test_a_larger_error_is_the_drop(cli, radii, tmp_path):
    given = (radii[0] / "out" / "model.safetensors", "--data", radii[0] / "data")
    result = cli("prune", *given, "--max-drop", 250, "--out", tmp_path / "a", "--json").json
    assert result["after"]["score"] - result["before"]["score"] <= 250
    assert any(each["bound"] > 250 for each in result["max_drop"]["trials"])
    wrecking = ("--epochs", 1, "--lr", 3, "--distill", 0, "--out", tmp_path / "b", "--json")
    assert not cli("finetune", *given, *wrecking).json["stages"][0]["kept"]
    ruinous = ("--max-params", "3%", "--criterion", "norm", "--recovery", "none", "--time", 0, "--out", tmp_path / "c")
    assert "MAE rose by" in cli("run", *given, *ruinous, status=1).stdout


def test_a_position_is_never_mirrored(cli, tmp_path):
    with_table(tmp_path, "x", lambda *row: row[-2], discs=True)
    (tmp_path / "net.py").write_text(
        "from torch.nn import *\n"
        "net = lambda: Sequential(Conv2d(3, 8, 4, 4), BatchNorm2d(8), ReLU(), Flatten(), Linear(384, 1))"
    )
    arguments = ("--data", tmp_path, "--task", "regress", *SHAPE, "--epochs", 10, "--lr", 0.02, "--l1", 0, "--json")
    result = cli("train", f"{tmp_path / 'net.py'}:net", *arguments, "--out", tmp_path / "out").json
    assert all(epoch["unflipped"] == [0] for epoch in result["stages"][0]["epochs"])
    assert result["after"]["score"] < 1.2


def test_a_classifier_gets_a_head_for_numbers_only_on_request(cli, trained_file, radii, tmp_path):
    arguments = ("--data", radii[0] / "data", *SHAPE, "--ratio", 0.1, "--out", tmp_path, "--json")
    assert "--task regress" in cli("prune", trained_file, *arguments, status=2).stderr
    before = cli("prune", trained_file, *arguments, "--task", "regress").json["before"]["score"]
    assert before < 0.8 * np.abs(radii[2] - np.median(radii[2])).mean()


def test_the_bound_on_any_metric_covers_the_true_drop():
    def bound():
        truth, errors = torch.zeros(200, 1), torch.rand(200, 1)
        return Regress().drop(torch.stack([errors, truth], 1), torch.stack([errors + torch.rand(200, 1), truth], 1))[1]

    bounds = torch.tensor([bound() for _ in range(300)])
    assert 0.91 <= (bounds >= 0.5).float().mean() <= 0.99
