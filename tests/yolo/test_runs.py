import csv
import json
import os
import shutil
import subprocess
import sys

import onnx
import pytest
import torch
import yaml
from PIL import Image

import slimcut
from slimcut.card import card_of
from slimcut.pruning.cut import cut
from slimcut.pruning.verify.analysis import analyze
from slimcut.pruning.verify.blocks import removable_blocks, without
from tests.conftest import fail_after
from tests.yolo.conftest import NAMES, SIZE, open_in_ultralytics, validated

HEADS = {"yolov8n-seg": "seg", "yolo11n-pose": "pose"}


def theirs(metrics, name="box"):
    return getattr(metrics, name).map


@pytest.mark.parametrize("name", ["yolov5n", "yolov10n", "yolov8n-seg", "yolo11n-pose", "yolov8n-obb"])
def test_each_family_and_head_is_cut_mended_and_scored_as_ultralytics_scores_it(cli, tiny, name, tmp_path):
    root, out, part = tiny(name), tmp_path / "out", HEADS.get(name, "box")
    options = "--max-macs", "85%", "--image-size", SIZE, "--finetune-epochs", 1, "--out", out, "--json"
    result = cli("run", root / "best.pt", "--data", root / "data.yaml", *options, status=(0, 1)).json
    assert [stage["kind"] for stage in result["stages"]] == ["cut", "finetune"]
    assert result["stages"][1]["distilled"]
    assert 0.8 < result["after"]["macs"] / result["before"]["macs"] <= 0.85
    for file, figures in ((root / "best.pt", result["before"]), (out / "model.pt", result["after"])):
        metrics = validated(file, root / "data.yaml", tmp_path)
        assert figures["score"] == pytest.approx(theirs(metrics, part), rel=0.01)
        assert figures["breakdown"].get("box mAP50-95", figures["score"]) == pytest.approx(theirs(metrics), rel=0.01)
    assert min(result["before"]["score"], result["after"]["score"]) > 0.002
    exported = cli("eval", out / "model.onnx", "--data", root, "--json").json
    assert exported["score"] == pytest.approx(
        theirs(validated(out / "model.onnx", root / "data.yaml", tmp_path), part), abs=1e-3
    )


def test_the_files_work_where_slimcut_cannot_be_imported(cut_run, tiny, tmp_path):
    out, root = cut_run[0], tiny("yolov8n")
    (tmp_path / "model.pt").write_bytes((out / "model.pt").read_bytes())
    script = f"""
import sys; sys.modules["slimcut"] = None
import torch
from ultralytics import YOLO
image, model = {str(root / "images/val/0.jpg")!r}, YOLO("model.pt")
files = ["model.pt", model.export(format="onnx", simplify=False), {str(out / "model.onnx")!r}]
first, *others = (YOLO(each).predict(image, conf=0.01)[0] for each in files)
assert len(first) and all(each.names == first.names for each in others)
assert all(torch.allclose(each.boxes.data[0], first.boxes.data[0], atol=0.3) for each in others)
"""
    quiet = {**os.environ, "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=quiet, check=True)


def test_the_report_has_sizes_classes_and_pictures(cut_run):
    out, result = cut_run
    assert (result["metric"], result["files"][0]) == ("mAP50-95", str(out / "model.pt"))
    assert result["after"]["breakdown"]["mAP50"] > result["after"]["score"]
    assert "small objects" in (out / "report.html").read_text("utf-8")
    rows = list(csv.DictReader((out / "classes.csv").open(encoding="utf-8-sig")))
    assert sum(float(row["after"]) for row in rows) / len(rows) == pytest.approx(result["after"]["score"], abs=1e-5)
    assert all(all(row["pictures"]) for row in json.loads((out / "examples.json").read_text())["examples"])
    assert not any("dfl" in each for each in result["warnings"])


@pytest.mark.parametrize("file", ["model.pt", "model.safetensors", "model.onnx"])
def test_predict_gives_ultralytics_boxes_in_the_pixels_of_the_file(cli, cut_run, tiny, file, tmp_path):
    image = tiny("yolov8n") / "images/val/1.jpg"
    [said] = cli("predict", cut_run[0] / file, image, "--out", tmp_path, "--json").json["predictions"]
    wanted = open_in_ultralytics(cut_run[0] / "model.onnx").predict(image)[0].boxes
    assert (said["class"], said["probability"]) == (
        NAMES[int(wanted.cls[0])],
        pytest.approx(float(wanted.conf[0]), abs=0.02),
    )
    assert said["top"][0]["box"] == pytest.approx(wanted.xyxy[0].tolist(), abs=1.5)
    assert Image.open(tmp_path / "1.png").size == (SIZE, SIZE)


def test_chosen_classes_get_new_ids_and_labels_of_their_own(cli, own, tmp_path):
    out, before = tmp_path / "out", sorted(own.rglob("*"))
    whole = cli("eval", own / "best.pt", "--data", own, "--json").json["by_class"]
    command = "prune", own / "best.pt", "--data", own, "--max-params", "90%", "--out", out, "--overwrite", "--json"
    cli(*command, "--classes", "1")
    result = cli(*command, "--classes", "猫头鹰,Cat").json
    assert result["before"]["score"] == pytest.approx((whole["猫头鹰"] + whole["cat"]) / 2, abs=0.01)
    assert yaml.safe_load((out / "data.yaml").read_bytes())["names"] == {0: "猫头鹰", 1: "cat"}
    assert theirs(validated(out / "model.pt", out / "data.yaml", tmp_path)) == pytest.approx(
        result["after"]["score"], abs=0.01
    )
    for data in (own, out / "data.yaml"):
        assert cli("eval", out / "model.safetensors", "--data", data, "--json").json["score"] == pytest.approx(
            result["after"]["score"], abs=1e-4
        )
    cli(*command)
    assert not (out / "data.yaml").exists() and not (out / "dataset").exists()
    assert sorted(own.rglob("*")) == before


@pytest.mark.parametrize("name", ["data.yaml", "model.pt", "dataset/mine.txt"])
def test_a_file_of_the_users_is_never_replaced(cli, own, tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_bytes((own / "best.pt").read_bytes())
    options = "--classes", "dog", "--max-macs", "80%", "--out", tmp_path / "out", "--overwrite"
    assert "was not written by slimcut" in cli("prune", own / "best.pt", "--data", own, *options, status=2).output
    assert mine.read_bytes() == (own / "best.pt").read_bytes()


def test_int8_at_a_smaller_input_is_scored_as_ultralytics_scores_the_onnx_file(cli, own, tmp_path):
    options = (
        "--image-size",
        128,
        "--cut",
        "resolution",
        "--max-macs",
        "30%",
        "--precision",
        "int8",
        "--time",
        0,
    )
    result = cli(
        "run", own / "best.pt", "--data", own, *options, "--out", tmp_path / "out", "--json", status=(0, 1)
    ).json
    assert (side := result["after"]["image_size"]) < 128
    assert open_in_ultralytics(tmp_path / "out/model.pt").overrides["imgsz"] == side
    assert "DequantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "out/model.onnx").graph.node}
    metrics = validated(tmp_path / "out/model.onnx", own / "data.yaml", tmp_path)
    assert result["after"]["score"] == pytest.approx(theirs(metrics), rel=0.01)


def test_training_on_a_rectangle_resumes_to_the_same_weights(cli, cut_run, own, tmp_path, monkeypatch, every_step):
    from slimcut.training.stepper import Stepper

    command = "train", cut_run[0] / "model.pt", "--data", own, "--epochs", 2, "--batch-size", 8, "--image-size", "64x96"
    cli(*command, "--out", tmp_path / "whole")
    with monkeypatch.context() as patched:
        fail_after(patched, Stepper, "step", 7, KeyboardInterrupt)
        cli(*command, "--out", tmp_path / "parts", status=130)
    assert "goes on from" in cli(*command, "--out", tmp_path / "parts").output
    assert (tmp_path / "parts/model.pt").read_bytes() == (tmp_path / "whole/model.pt").read_bytes()


def test_a_sweep_writes_a_checkpoint_for_each_level(cli, own, tmp_path):
    result = cli(
        "sweep", own / "best.pt", "--data", own, "--remove-params", "20%", "--out", tmp_path / "out", "--json"
    ).json
    [level] = result["levels"]
    assert sum(each.numel() for each in open_in_ultralytics(level["files"][-1]).model.parameters()) == level["params"]


def test_ultralytics_runs_a_model_without_its_blocks(tiny, tmp_path):
    model, example = slimcut.create_model(str(tiny("yolo11n") / "best.pt")), torch.rand(2, 3, SIZE, SIZE)
    blocks = removable_blocks(model, example, analyze(model, example).traces)
    assert {kind for block in blocks for _, kind in block.stand_ins} == {"identity", "zero"}
    shallow = cut(model, without(blocks))
    for name in ("model.pt", "model.safetensors"):
        slimcut.save(shallow, tmp_path / name)
    assert card_of(slimcut.load(tmp_path / "model.safetensors")).classes == tuple(NAMES)
    assert torch.allclose(open_in_ultralytics(tmp_path / "model.pt").model(example)[0], shallow(example)[0], atol=1e-3)


def test_the_second_head_of_v10_is_mended_too(tiny, tmp_path):
    model, images = slimcut.create_model(str(tiny("yolov10n") / "best.pt")), torch.rand(64, 3, 6, 6)
    images = torch.nn.functional.interpolate(images, size=SIZE, mode="bicubic")
    result = slimcut.prune(model, images[:2], max_macs="80%", data=images)
    slimcut.save(result.model, tmp_path / "model.pt")
    with torch.no_grad():
        wanted, mended, plain = (each(images)[1][:, 4:] for each in (model, result.model, result.unrecovered))
    assert (mended - wanted).norm() < 0.8 * (plain - wanted).norm()
    assert len(open_in_ultralytics(tmp_path / "model.pt").predict(images[:1].clamp(0, 1), nms=False, conf=0.001)[0])


def test_the_search_for_a_drop_counts_points_of_map(cli, own, tmp_path):
    options = "--max-drop", 14, "--calibration", 16, "--cut", "channels", "--out", tmp_path / "out", "--json"
    (own / "data.yaml").write_text(
        (own / "data.yaml").read_text("utf-8").replace("val: images/val", "val: [images/val, images/more]"), "utf-8"
    )
    for part in ("images", "labels"):
        (own / part / "more").mkdir()
    for image in (own / "images/val").iterdir():
        Image.open(image).save(own / "images/more" / image.name, quality=95)
        shutil.copy(own / "labels/val" / f"{image.stem}.txt", own / "labels/more")
    result = cli("prune", own / "best.pt", "--data", own, *options, status=(0, 1)).json
    assert result["max_drop"]["bound"] <= 14 < max(each["bound"] for each in result["max_drop"]["trials"])
    assert result["after"]["params"] < result["before"]["params"]
