"""Tiny untrained YOLOs, each with a data set that it has labelled itself, so that its mAP is far from 0."""

import os
import shutil
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from slimcut.yolo import ultralytics

SIZE, NAMES = 64, ["cat", "dog", "猫头鹰"]


@pytest.fixture(scope="session", autouse=True)
def ultralytics_home(tmp_path_factory):
    """With the fonts that it would otherwise download."""
    home = tmp_path_factory.mktemp("home")
    (home / "Ultralytics").mkdir()
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), home / "Ultralytics" / name)
    os.environ["YOLO_CONFIG_DIR"] = str(home)
    return home


def open_in_ultralytics(path):
    return ultralytics("models").YOLO(str(path))


def validated(path, data, tmp_path):
    return open_in_ultralytics(path).val(data=str(data), project=str(tmp_path), plots=False)


def write_pictures(root, counts=(("train", 24), ("val", 20))):
    chance = np.random.default_rng(0)
    for split, count in counts:
        (root / "images" / split).mkdir(parents=True)
        for number in range(count):
            blobs = Image.fromarray(chance.integers(0, 256, (6, 6, 3), np.uint8))
            size = [(96, 96), (120, 70), (60, 90), (128, 40), (50, 48)][number % 5]
            blobs.resize(size, Image.Resampling.BICUBIC).save(root / "images" / split / f"{number}.jpg")


def tiny_model(name, root):
    layout = ultralytics("nn.tasks").yaml_model_load(f"{name}.yaml")
    layout |= {"scales": {"n": [0.33, 0.125, 1024 if "11" in name or "10" in name else 512]}, "nc": len(NAMES)}
    layout |= {"kpt_shape": [3, 3]} if "pose" in name else {}
    (file := root / f"{name}.yaml").write_text(yaml.safe_dump(layout))
    torch.manual_seed(0)
    yolo = open_in_ultralytics(file)
    model, head = yolo.model, yolo.model.model[-1]
    pictures = [Image.open(each).resize((SIZE, SIZE)) for each in sorted((root / "images" / "train").iterdir())]
    with torch.no_grad():
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.momentum = 1.0
            norm.weight.uniform_(0.1, 0.6)
            norm.bias.uniform_(0.5, 1)  # near its linear range, a deep random network is not chaotic
        for name, levels in head.named_children():
            for last in (branch[-1] for branch in levels) if name.endswith(("cv2", "cv3")) else ():
                last.weight.mul_(4).sub_(last.weight.mean(1, keepdim=True))
                last.bias.copy_(-1.0 * (torch.arange(64) % 16) if name.endswith("cv2") else torch.tensor(-2.0))
        model.train()(torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 0.03
    model.names = dict(enumerate(NAMES))
    torch.save({"model": model.eval().half(), "train_args": {"imgsz": SIZE, "task": yolo.task}}, root / "best.pt")
    return root / "best.pt"


def label_with(file, root):
    """With its surest objects that lie inside an image, as its validator finds them."""
    yolo = open_in_ultralytics(file)
    content = {"train": "images/train", "val": "images/val", "names": NAMES}
    content |= {"kpt_shape": [3, 3], "flip_idx": [0, 2, 1]} if yolo.task == "pose" else {}
    (root / "data.yaml").write_text(yaml.safe_dump(content, allow_unicode=True), "utf-8")
    for split in ("train", "val"):
        (root / "labels" / split).mkdir(parents=True)
        found = yolo.val(
            data=root / "data.yaml", split=split, save_txt=True, project=root / "runs", plots=False
        ).save_dir
        for path in (found / "labels").iterdir():
            rows = [np.array(line.split(), float) for line in path.read_text().splitlines()]
            lines = [" ".join(f"{each:.4g}" for each in row) + "\n" for row in rows if inside(row[1:], yolo.task)]
            (root / "labels" / split / path.name).write_text("".join(lines[:20]))
    shutil.rmtree(root / "runs")


def inside(numbers, task):
    boxed = task in ("detect", "pose")
    places = np.append(numbers[:2] - numbers[2:4] / 2, numbers[:2] + numbers[2:4] / 2) if boxed else numbers
    return len(numbers) >= (4 if boxed else 6) and 0.01 < min(*places, *numbers) <= max(*places, *numbers) < 0.99


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, ultralytics_home):
    """From a name such as yolov8n-seg to a folder with best.pt and data.yaml. Tests that change it take a copy."""

    @cache
    def make(name):
        write_pictures(root := tmp_path_factory.mktemp(name))
        label_with(tiny_model(name, root), root)
        return root

    return make


@pytest.fixture
def own(tiny, tmp_path):
    return shutil.copytree(tiny("yolov8n"), tmp_path / "set", ignore=shutil.ignore_patterns("*.cache", "yolo*.yaml"))


@pytest.fixture(scope="session")
def cut_run(cli, tiny, tmp_path_factory):
    root, out = tiny("yolov8n"), tmp_path_factory.mktemp("cut")
    options = "--max-macs", "80%", "--cut", "channels", "--time", 0, "--out", out, "--json"
    return out, cli("run", root / "best.pt", "--data", root / "data.yaml", *options, status=(0, 1)).json
