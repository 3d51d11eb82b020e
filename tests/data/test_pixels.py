"""Deep, transparent and oblong pictures, and those with bad tags."""

import shutil
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageOps

import slimcut
from slimcut.card import Card, card_of
from slimcut.data import batches
from slimcut.data.batches import read_splits
from slimcut.data.images import Images, decode_all
from tests.conftest import SMALL

CARD = Card(image_size=16, mean=(0, 0, 0), std=(1, 1, 1))
GREY = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)


def read(folder, writers, card=CARD):
    """The pictures as 8-bit greys, and the card that they were read by."""
    for number, write in enumerate(writers):
        write(folder / str(number))
    files = sorted(map(str, folder.iterdir()))
    [served] = read_splits([Images(files, torch.zeros(len(files)).long())], card)
    return (255 * next(served.in_order())[0][:, 0]).round().numpy(), served.card


def tiff(values):
    return lambda path: Image.fromarray(values).save(path, "TIFF")


def colour_png(values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    framed = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" + framed)


DEPTHS = {
    "8 bits in 16": lambda grey: tiff(grey.astype(np.uint16)),
    "12 bits in 16": lambda grey: tiff(grey.astype(np.uint16) * 16),
    "16 bits, big-endian": lambda grey: tiff((grey.astype(np.uint16) * 257).astype(">u2")),
    "12-bit colour": lambda grey: colour_png(grey.astype(np.uint16) * 16),
    "8 bits in 32": lambda grey: tiff(grey.astype(np.int32)),
    "24 bits in 32": lambda grey: tiff(grey.astype(np.int32) << 16),
    "signed": lambda grey: tiff(grey.astype(np.int32) * 8 - 1024),
    "thermal": lambda grey: tiff(grey.astype(np.uint16) * 4 + 29_000),
    "floats to 1": lambda grey: tiff(grey.astype(np.float32) / 255),
    "floats to 255": lambda grey: tiff(grey.astype(np.float32)),
}


@pytest.mark.parametrize("limit", [0, 10**9], ids=["streamed", "in memory"])
@pytest.mark.parametrize("name", DEPTHS)
def test_deep_pictures_share_one_scale(name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MEMORY_LIMIT", limit)
    pixels, card = read(tmp_path, [DEPTHS[name](GREY), DEPTHS[name](GREY // 4)])
    assert np.abs(pixels - [GREY, GREY // 4]).max() <= 1
    (tmp_path / "0").unlink()
    assert np.array_equal(read(tmp_path, [], card)[0][0], pixels[1])  # also on its own, later


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    values = GREY.astype(np.uint16).repeat(4, 0).repeat(4, 1) * 4
    values[0, 0] = 65535
    assert read(tmp_path, [tiff(values)])[1].pixel_ranges == {"uint16": (0, 1023)}


def with_alpha(colour, alpha):
    return lambda path: Image.fromarray(np.dstack([*[np.broadcast_to(np.uint8(colour), (16, 16))] * 3, alpha])).save(
        path, "PNG"
    )


@pytest.mark.parametrize(
    ("colour", "expected", "background"), [(0, 255 - GREY, 255), (255, GREY, 0), (GREY.T, GREY.T, None)]
)
def test_alpha_is_composited_only_where_the_picture_is_blank_without_it(colour, expected, background, tmp_path):
    pixels, card = read(tmp_path, [with_alpha(colour, GREY)])
    assert np.array_equal(pixels[0], expected)
    assert card.background == background


@pytest.mark.parametrize("kind", ["ink", "12 bits"])
def test_such_pictures_train_and_both_files_remember_how_to_read_them(cli, folders, tmp_path, kind):
    data = shutil.copytree(folders, tmp_path / "data")
    for path in data.rglob("*.png"):
        grey = np.asarray(Image.open(path))
        (with_alpha(0, grey) if kind == "ink" else DEPTHS["12 bits in 16"](grey))(path)
    out = tmp_path / "out"
    result = cli(
        "run",
        SMALL,
        "--data",
        data,
        "--max-params",
        "50%",
        "--epochs",
        3,
        "--finetune-epochs",
        0,
        "--out",
        out,
        "--json",
    ).json
    assert result["after"]["accuracy"] > 0.9
    card = card_of(slimcut.load(out / "model.safetensors"))
    assert (card.background, card.pixel_ranges) == ((255, {}) if kind == "ink" else (None, {"uint16": (0, 4095)}))
    assert cli("eval", out / "model.onnx", "--data", data, "--json").json["accuracy"] == result["after"]["accuracy"]


@pytest.mark.parametrize("exif", ["a tag of the wrong type", "garbage"])
def test_a_bad_exif_tag_does_not_stop_a_picture_or_its_rotation(exif, tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")  # text as a resolution
    content = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4) if exif != "garbage" else b"Exif\0\0nonsense"
    Image.fromarray(GREY).save(tmp_path / "a.png", exif=content)
    assert np.array_equal(read(tmp_path, [])[0][0], GREY if exif == "garbage" else np.rot90(GREY, -1))


PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 12, 3), np.uint8)).resize((640, 320), 3)


@pytest.mark.parametrize(
    ("resize", "expected"), [("stretch", PHOTO.resize((16, 16), 2)), ("pad", ImageOps.pad(PHOTO, (16, 16), 2))]
)
def test_stretching_and_padding(resize, expected):
    assert np.array_equal(decode_all([np.asarray(PHOTO)], replace(CARD, resize=resize))[0], expected)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_weights_keep_a_timm_architectures_own_crop_filter_and_mode(mode, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **_: create(name, pretrained_cfg_overlay={"crop_mode": mode})
    )
    torch.save(timm.create_model("mobilenetv3_small_050").state_dict(), tmp_path / "w.pt")
    model = slimcut.create_model("timm:mobilenetv3_small_050", weights=tmp_path / "w.pt")
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PHOTO)
    [served] = read_splits([Images([np.asarray(PHOTO)], torch.zeros(1))], card_of(model))
    assert (next(served.in_order())[0][0] - theirs).abs().mean() < 0.02


def test_weights_keep_torchvisions_transform_input_and_may_lack_auxiliary_heads(tmp_path):
    theirs = torchvision.models.googlenet(aux_logits=False, transform_input=True, init_weights=False).eval()
    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    ours = slimcut.create_model("torchvision:googlenet", weights=tmp_path / "w.pt")
    assert (ours.transform_input, card_of(ours).crop) == (True, 0.875)
