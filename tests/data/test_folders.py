"""Image folders as people really keep them."""

import json
import pickle
import shutil
import struct
import unicodedata
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from slimcut import SlimcutError
from slimcut.card import Card
from slimcut.data import batches
from slimcut.data.batches import read_splits
from slimcut.data.images import decode_all
from slimcut.data.sources import open_data
from tests.conftest import SMALL

CARD = Card(image_size=16, mean=(0, 0, 0), std=(1, 1, 1))
GREY = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)


@pytest.fixture
def copied(folders, tmp_path):
    return shutil.copytree(folders, tmp_path / "data")


def contents(root):
    """Each split's pixels and labels."""
    dataset = open_data(str(root))
    splits = (*dataset.for_training(), dataset.reported[1])
    return [torch.cat(part) for each in read_splits(splits, CARD) for part in zip(*each.in_order(), strict=True)]


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def deep(image, path):
    Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path)


WRITERS = {
    "rgb.BMP": lambda image, path: image.convert("RGB").save(path),
    "rgba.Png": lambda image, path: image.convert("RGBA").save(path),
    "grey with alpha.png": lambda image, path: image.convert("LA").save(path),
    "palette.png": lambda image, path: image.convert("P").save(path, transparency=bytes(range(256))),
    "cmyk.TIFF": lambda image, path: image.convert("RGB").convert("CMYK").save(path),
    "无损.webp": lambda image, path: image.save(path, lossless=True),
    **dict.fromkeys(("deep.png", "deep.tif", "deep.pgm"), deep),
    **dict.fromkeys(("turned.png", "turned.tif"), turned),
}


def test_a_messy_folder_gives_what_the_clean_one_does(folders, copied, tmp_path):
    for number, path in enumerate(sorted(copied.rglob("*.png"))):
        name = list(WRITERS)[number % len(WRITERS)]
        with Image.open(path) as image:
            WRITERS[name](image, path.with_name(f"{path.name} {name}"))
        path.unlink()
    (copied / "test").rename(copied / "Validation")
    (copied / "train").rename(copied / "TRAIN")
    bags = copied / "TRAIN" / "Bag"
    bags.rename(tmp_path / "elsewhere")
    (bags / "day 1").mkdir(parents=True)
    (bags / "day 1" / "camera").symlink_to(tmp_path / "elsewhere")
    (bags / "up").symlink_to(copied)
    for junk in (
        *("__MACOSX/TRAIN/Bag/._1.png", "TRAIN/.ipynb_checkpoints/a.png", "TRAIN/Bag/._1.png", "TRAIN/.DS_Store"),
        *("TRAIN/Sneaker/Thumbs.db", "TRAIN/Sneaker/notes.txt", "TRAIN/__MACOSX/a.png", "docs/README.txt"),
    ):
        (copied / junk).parent.mkdir(parents=True, exist_ok=True)
        (copied / junk).write_text("junk")
    (tmp_path / "unpacked").mkdir()
    (tmp_path / "unpacked" / "数据 v2").symlink_to(copied)
    assert open_data(str(copied)).classes == ("Bag", "Sneaker", "Trouser")
    for root in (copied, tmp_path / "unpacked"):
        assert all(map(torch.equal, contents(root), contents(folders)))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpegs_of_any_size_and_mode_come_out_upright_and_alike(mode, tmp_path):
    smooth = Image.fromarray(GREY[:3, :3]).resize((16, 16), Image.Resampling.BICUBIC)
    turned(smooth.resize((96, 96), Image.Resampling.BICUBIC).convert("RGB").convert(mode), tmp_path / "a.JPG")
    assert (
        np.abs(
            decode_all([str(tmp_path / "a.JPG")], CARD)[0].numpy().astype(int) - np.asarray(smooth)[..., None]
        ).mean()
        < 3
    )


def test_a_class_missing_from_the_test_split_shifts_no_label(copied):
    shutil.rmtree(copied / "test" / "Bag")
    assert open_data(str(copied)).test.labels.unique().tolist() == [1, 2]


def test_a_class_name_matches_however_its_accents_are_stored(copied):
    for split, form in (("train", "NFC"), ("test", "NFD")):
        (copied / split / "Bag").rename(copied / split / unicodedata.normalize(form, "Bagé"))
    assert open_data(str(copied)).test.labels.bincount().tolist() == [40, 40, 40]


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ({"test/Bag": "test/bags"}, "'bags'"),
        ({"train": "seg_train", "test": "seg_test"}, "could be a split or a class"),
        ({"test": "evaluation"}, "evaluation lies beside train/"),
        ({"test": "val", "train": "valid"}, "two val folders"),
    ],
)
def test_an_unclear_layout_is_named(copied, moves, message):
    for old, new in moves.items():
        (copied / old).rename(copied / new)
    with pytest.raises(SlimcutError, match=message):
        open_data(str(copied))


@pytest.fixture
def unsplit(copied):
    """One class is called "train", and a third of the images have a copy."""
    root = (copied / "train").rename(copied.with_name("photos"))
    (root / "Trouser").rename(root / "train")
    for path in sorted(root.rglob("*.png"))[::3]:
        shutil.copy(path, path.with_name(f"copy of {path.name}"))
    return root


def test_a_made_split_is_stratified_and_keeps_identical_files_together(unsplit):
    dataset = open_data(str(unsplit))
    assert dataset.classes == ("Bag", "Sneaker", "train")
    parts = (*dataset.for_training(), dataset.test)
    distinct = [{Path(file).read_bytes() for file in part.pictures} for part in parts]
    assert sum(map(len, parts)) == 400
    assert sum(map(len, distinct)) == len(set.union(*distinct)) == 300
    for label in range(3):
        files = dataset.test.subset((dataset.test.labels == label).nonzero()[:, 0]).pictures
        assert len({Path(file).read_bytes() for file in files}) == 20


def test_a_made_split_is_recorded_and_the_same_for_every_command(cli, unsplit, tmp_path):
    out = tmp_path / "out"
    result = cli("train", SMALL, "--data", unsplit, "--epochs", 1, "--seed", 5, "--out", out, "--json").json
    assert json.loads((out / "split.json").read_text())["held_out"] == open_data(str(unsplit)).test.pictures
    scored = cli("eval", out / "model.safetensors", "--data", unsplit, "--json").json
    assert (scored["split"], scored["images"]) == ("held-out", result["images"])
    assert scored["accuracy"] == result["after"]["accuracy"]


def test_a_folder_called_test_is_scored_whole(cli, finished, folders):
    scored = cli("eval", finished[0] / "model.onnx", "--data", folders / "test", "--json").json
    assert (scored["images"], scored["accuracy"]) == (120, finished[1].json["after"]["accuracy"])


@pytest.mark.parametrize("place", ["runs/a", "Bag/old", "."])
def test_a_run_folder_anywhere_in_the_data_adds_no_class_and_no_image(finished, copied, place):
    before = contents(copied / "train")
    shutil.copytree(finished[0], copied / "train" / place, dirs_exist_ok=True)
    assert all(map(torch.equal, contents(copied / "train"), before))


def test_copies_of_training_images_are_not_reported_on(cli, finished, copied, tmp_path):
    for number, path in enumerate(sorted((copied / "train" / "Bag").iterdir())[:40]):
        Image.open(path).convert("RGB").save(copied / "test" / "Bag" / f"copy {number}.{('bmp', 'png')[number % 2]}")
    scored = cli("eval", finished[0] / "model.onnx", "--data", copied, "--json").json
    assert (scored["images"], scored["accuracy"]) == (120, finished[1].json["after"]["accuracy"])
    result = cli("train", "vgg:4", "--data", copied, "--epochs", 1, "--out", tmp_path / "a", "--json").json
    assert result["images"] == 120
    assert "40 of the 160 test images are copies" in result["warnings"][0]
    shutil.rmtree(copied / "test")
    shutil.copytree(copied / "train", copied / "test")
    assert (
        "All 300 test images are copies"
        in cli("train", "vgg:4", "--data", copied, "--out", tmp_path / "b", status=2).stderr
    )


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("limit", [0, 10**9], ids=["streamed", "in memory"])
def test_unreadable_images_are_all_named_and_counted_before_training(cli, copied, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(batches, "MEMORY_LIMIT", limit)
    monkeypatch.setattr("slimcut.data.images._MANY", 100)
    whole = next((copied / "train" / "Bag").iterdir()).read_bytes()
    bad = {
        "train/Bag/0 text.JPG": b"not an image",
        "train/Sneaker/truncated.png": whole[:100],
        "test/Bag/empty.png": b"",
        "test/Bag/phone.HEIC": b"\0\0\0\x18ftypheic",
        "test/Trouser/huge.png": png_header(16_000, 16_000),
    }
    for name, content in bad.items():
        (copied / name).write_bytes(content)
    (copied / "train" / "Bag" / "gone.png").symlink_to(tmp_path / "nowhere")
    message = cli("run", SMALL, "--data", copied, "--ratio", 0.5, "--out", tmp_path / "out", status=2).stderr
    assert "Cannot read 6 images" in message
    assert all(name in message for name in (*bad, "gone.png", "over the limit of 250,000,000"))
    assert not (tmp_path / "out").exists()


PLANES = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)


def write_cifar(folder, hundred, protocol):
    """As published: pickles, or with no `protocol` the binary version."""
    folder.mkdir()
    files = ["train", "test"] if hundred else ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]
    if protocol is None:
        for name in files:
            rows = (
                b"\x13" * hundred + bytes([label]) + row.tobytes() for label, row in zip((1, 0), PLANES, strict=True)
            )
            (folder / f"{name}.bin").write_bytes(b"".join(rows))
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("ant\nbee\n\n")
        return
    prefix = b"fine_" * hundred
    for name in files:
        (folder / name).write_bytes(pickle.dumps({b"data": PLANES, prefix + b"labels": [1, 0]}, protocol))
    names = {prefix + b"label_names": [b"ant", b"bee"]}
    (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(names, protocol))


@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
@pytest.mark.parametrize("hundred", [False, True])
def test_the_official_cifar_folder_or_the_one_above_it(tmp_path, hundred, protocol):
    write_cifar(folder := tmp_path / ("cifar-100-python" if hundred else "cifar-10-batches-py"), hundred, protocol)
    for root in (folder, tmp_path):
        dataset = open_data(str(root))
        assert (dataset.classes, len(dataset.train)) == (("ant", "bee"), 2 if hundred else 10)
        assert dataset.test.labels.tolist() == [1, 0]
        assert (
            decode_all(dataset.test.pictures, replace(CARD, image_size=32))[1, 2, 5].tolist()
            == PLANES[1, 2 * 32 + 5 :: 1024].tolist()
        )


def test_a_cifar_file_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write_cifar(tmp_path / "cifar", False, 4)
    (tmp_path / "cifar" / "test_batch").write_bytes(pickle.dumps({b"data": Touch()}))
    with pytest.raises(SlimcutError, match=r"test_batch.*io\.open"):
        open_data(str(tmp_path / "cifar"))
    assert not (tmp_path / "ran").exists()
