import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

import slimcut
from slimcut.card import card_of
from slimcut.data.batches import batches_of
from slimcut.data.boxes import read_boxes
from slimcut.errors import SlimcutError
from slimcut.yolo import ultralytics
from tests.yolo.conftest import NAMES, open_in_ultralytics


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Custom(torch.nn.Identity):
    pass


def changed(root, change):
    content = torch.load(root / "best.pt", weights_only=False)
    change(content)
    torch.save(content, root / "best.pt")
    return str(root / "best.pt")


def score(cli, root, data="data.yaml"):
    return cli("eval", root / "best.pt", "--data", root / data, "--json").json["score"]


@pytest.fixture(scope="module")
def clean(cli, tiny):
    return score(cli, tiny("yolov8n"))


def test_nothing_in_a_checkpoint_is_run(own, tmp_path):
    call = f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"
    file = changed(own, lambda content: content["model"].yaml.update(activation=call, head=[[-1, 1, "eval", [call]]]))
    slimcut.save(slimcut.create_model(file), tmp_path / "model.pt")
    assert "mkdir" not in repr(torch.load(tmp_path / "model.pt", weights_only=False)["model"].yaml)
    with pytest.raises(SlimcutError, match=r"names \w+\.mkdir"):
        slimcut.create_model(changed(own, lambda content: content.update(date=Touches(tmp_path / "ran"))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["model"].model[0].add_module("act", Custom()), "names .*Custom"),
        (lambda content: content["model"].model[0].add_module("act", torch.nn.LSTM(1, 1)), "holds a nn.LSTM"),
        (lambda content: content.update(model=ultralytics("nn.tasks").ClassificationModel()), "ClassificationModel"),
        (lambda content: content["model"].model[0].conv.weight.data.fill_(torch.nan), "NaN|finite"),
        (lambda content: content["model"].model[4].__setattr__("f", 99), "no working"),
        (lambda content: content["model"].model[0].__dict__.update(eval="text"), "no setting"),
    ],
)
def test_a_checkpoint_that_is_no_known_detector_is_refused(own, change, message):
    with pytest.raises(SlimcutError, match=message):
        slimcut.create_model(changed(own, change))


def test_a_truncated_or_damaged_checkpoint_is_refused(own):
    content = bytearray((own / "best.pt").read_bytes())
    place = content.index(
        bytes(torch.load(own / "best.pt", weights_only=False)["model"].model[1].conv.weight.untyped_storage())
    )
    for broken in (content[: len(content) // 2], b"", content[:place] + b"1234" + content[place + 4 :]):
        (own / "best.pt").write_bytes(broken)
        with pytest.raises(SlimcutError, match="truncated or damaged"):
            slimcut.create_model(str(own / "best.pt"))


def test_a_fused_or_unfinished_checkpoint_scores_the_same(cli, own, clean):
    changed(
        own, lambda content: content.update(ema=content["model"].float().fuse(), model=None, path=own, lr=np.float64(1))
    )
    assert score(cli, own) == pytest.approx(clean, abs=1e-3)


def test_the_data_is_neither_written_nor_unpickled(cli, own, clean, tmp_path):
    (own / "labels/val.cache").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    np.save(own / "images/val/0.npy", np.zeros((8, 8), np.uint16))
    with (own / "images/val/1.jpg").open("ab") as file:
        file.write(b"trailer")
    with (own / "data.yaml").open("a") as file:
        file.write(f"download: import os; os.mkdir({str(tmp_path / 'ran')!r})\ntest: images/absent\n")
    before = {path: path.read_bytes() for path in own.rglob("*") if path.is_file()}
    assert score(cli, own) == clean
    assert before == {path: path.read_bytes() for path in own.rglob("*") if path.is_file()}
    shutil.rmtree(own / "images/val")
    assert "never runs a download" in cli("eval", own / "best.pt", "--data", own, status=2).output
    assert not (tmp_path / "ran").exists()


def roboflow(root):
    for split, name in (("train", "train"), ("val", "valid")):
        for part in ("images", "labels"):
            (root / name).mkdir(exist_ok=True)
            (root / part / split).rename(root / name / part)
    return {"train": "../train/images", "val": "../valid/images", "nc": 3, "names": NAMES, "roboflow": {"version": 1}}


def lists(root):
    lines = (f".\\images\\val\\{each.name}\r\n" for each in (root / "images/val").iterdir())
    (root / "val.txt").write_text("".join(lines) + "\r\n", "utf-8-sig")
    return {"path": ".", "train": ["images/train"], "val": "val.txt", "names": dict(enumerate(NAMES))}


def from_windows(root):
    for path in (root / "labels/val").iterdir():
        path.write_text(2 * path.read_text().replace(" ", "\t").replace("\n", " \r\n") + "\r\n", "utf-8-sig")
    (root / "images/val/._0.jpg").write_text("junk")
    return {"path": "C:\\Users\\me\\set", "train": "images\\train", "val": "images\\val", "names": NAMES}


def reordered(root):
    for path in root.glob("labels/*/*.txt"):
        path.write_text("".join(f"{3 - int(line[0])}{line[1:]}" for line in path.read_text().splitlines(keepends=True)))
    return {"train": "images/train", "val": "images/val", "names": ["bird", *NAMES[::-1]]}


@pytest.mark.parametrize("layout", [roboflow, lists, from_windows, reordered])
def test_data_as_people_write_it_scores_the_same(cli, own, clean, layout):
    (own / "mine.yml").write_text(yaml.safe_dump(layout(own), allow_unicode=True), "utf-8-sig")
    assert score(cli, own, "mine.yml") == pytest.approx(clean, abs=1e-6)


def test_an_empty_or_absent_label_file_is_an_image_with_no_objects(cli, own, clean):
    (own / "labels/val/0.txt").write_text("")
    (own / "labels/val/1.txt").unlink()
    result = cli("eval", own / "best.pt", "--data", own, "--json").json
    assert result["images"] == 20 and result["score"] != clean


@pytest.mark.parametrize(
    "line",
    [
        "3 .5 .5 .1 .1",
        "0 50 50 10 10",
        "0 .5 .5 .1",
        "0 .5 .5 .1 .1 .9",
        "cat .5 .5 .1 .1",
        "0,.5,.5,.1,.1",
        "0 nan .5 .1 .1",
        "0.5 .5 .5 .1 .1",
    ],
)
def test_a_bad_label_line_names_its_file(own, line):
    (own / "labels/train/3.txt").write_text(f"0 .5 .5 .1 .1\n{line}\n")
    with pytest.raises(SlimcutError, match=r"3\.txt, line 2"):
        read_boxes(own / "data.yaml", "detect")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--classes", "cow"), "no class 'cow'"),
        (("--image-size", 100), "--image-size 128"),
        (("--mean", "0.5"), "--mean cannot be changed"),
        (("--task", "classify"), "is detect"),
    ],
)
def test_options_that_do_not_suit_a_yolo_are_refused(cli, own, options, message):
    assert message in " ".join(cli("eval", own / "best.pt", "--data", own, *options, status=2).output.split())


def test_other_classes_and_unreadable_images_are_named(cli, own):
    (own / "other.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog, cow, hen]")
    assert "no class 'cow'" in cli("eval", own / "best.pt", "--data", own / "other.yaml", status=2).output
    (own / "images/val/4.jpg").write_bytes((own / "images/val/4.jpg").read_bytes()[:700])
    assert "4.jpg" in cli("eval", own / "best.pt", "--data", own, status=2).output


def test_a_mosaic_takes_no_piece_of_an_image_that_is_held_out(own, monkeypatch):
    card, images = (
        card_of(slimcut.create_model(str(own / "best.pt"))),
        read_boxes(own / "data.yaml", "detect").dataset.train,
    )
    part, base, seen = batches_of(images, card).subset(torch.arange(10, 14)), ultralytics("data.base"), []
    monkeypatch.setattr(
        base, "imread", lambda file, real=base.imread, **flags: seen.append(file) or real(file, **flags)
    )
    assert len(list(part.shuffled(2, True, 0.1, 1, 0.4, seed=0))) == 2
    assert set(seen) == set(part.images.pictures)


def test_importing_ultralytics_leaves_it_offline_and_the_process_as_it_was():
    script = """
import os, sys, slimcut.workflow.commands.run
from PIL import Image
from slimcut.yolo import ultralytics
assert "ultralytics" not in sys.modules
before = dict(os.environ), Image.open
assert not ultralytics("utils.events").events.enabled and not ultralytics("utils").AUTOINSTALL
assert before == (dict(os.environ), Image.open)
"""
    guard = "import socket\nsocket.getaddrinfo = lambda *_: os._exit(1)\n"
    plain = {key: value for key, value in os.environ.items() if key not in ("YOLO_OFFLINE", "OMP_NUM_THREADS")}
    assert not subprocess.run([sys.executable, "-c", guard + script], env=plain, check=True, capture_output=True).stdout


def test_a_missing_extra_is_named(own, monkeypatch):
    monkeypatch.delitem(sys.modules, "ultralytics")
    monkeypatch.setattr(sys, "meta_path", [])
    with pytest.raises(SlimcutError, match=r"slimcut\[yolo\]"):
        ultralytics("utils")


def test_the_outputs_are_those_of_ultralytics(own):
    images = torch.rand(2, 3, 96, 64)
    assert torch.equal(
        slimcut.create_model(str(own / "best.pt"))(images)[0], open_in_ultralytics(own / "best.pt").model(images)[0]
    )
