"""Folders of images and masks as people keep them."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from slimcut import SlimcutError
from slimcut.card import Card
from slimcut.data import batches
from slimcut.data.batches import Batches
from slimcut.data.mask_files import fitted_mask, restored
from slimcut.data.sources import Labels, open_data
from tests.shapes import HEIGHT, VOID, WIDTH, write_masks

COUNTS = {"train": 6, "test": 3}


def served(root, ignore=(VOID,), size=(HEIGHT, WIDTH), resize="stretch"):
    dataset = open_data(str(root), labels=Labels(ignore=ignore))
    card = Card(
        image_size=size, mean=(0,) * 3, std=(1,) * 3, resize=resize, mask_values=dataset.mask_values, ignore=ignore
    )
    return Batches(dataset.train, card)


def masks_in(root, **options):
    return torch.cat([masks for _, masks in served(root, **options).in_order()])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_masks(tmp_path_factory.mktemp("clean"), COUNTS)


def with_palette(mask):
    (image := Image.fromarray(mask)).putpalette([255, 0, 0, 9, 9, 9, 0, 200, 0] * 4)
    return image


@pytest.mark.parametrize(
    "layout",
    [
        {"images": "{split}/images/{name}.png", "masks": "{split}/labels/{name}.png"},
        {"images": "set/Images/{split}ing/{name}.bmp", "masks": "set/annotations/{split}ing/{name}.png"},
        {"images": "images/{split}/city/{name}.png", "masks": "masks/{split}/city/{name}_mask.tif"},
        {"images": "images/{split}/img_{name}.png", "masks": "masks/{split}/mask_{name}.png"},
        {"images": "images/{split}/{name}.bmp", "masks": "masks/{split}/{name}.bmp.png"},
        {"save": with_palette},
        {"save": lambda mask: Image.fromarray(mask).convert("RGBA")},
        {"save": lambda mask: Image.fromarray(mask.astype(np.uint16))},
        {"save": lambda mask: Image.fromarray(np.where(mask == VOID, 255, mask).astype(np.uint8))},
        {"save": lambda mask: Image.fromarray(np.where(mask == VOID, VOID, mask * 100).astype(np.uint8))},
    ],
)
def test_each_way_of_keeping_them_gives_the_same_masks(clean, tmp_path, layout):
    assert masks_in(clean).unique().tolist() == [0, 1, 2, 255]
    assert torch.equal(masks_in(write_masks(tmp_path, COUNTS, **layout)), masks_in(clean))


@pytest.mark.parametrize(
    ("suffix", "mode", "blur"), [("png", "L", 0), ("png", "1", 0), ("jpg", "L", 0), ("png", "L", 0.3)]
)
def test_white_is_a_class_in_black_and_white_masks(clean, tmp_path, suffix, mode, blur):
    def save(mask):
        return Image.fromarray(mask == 1).convert("L").filter(ImageFilter.GaussianBlur(blur)).convert(mode)

    write_masks(tmp_path, COUNTS, masks="masks/{split}/{name}." + suffix, save=save)
    assert torch.equal(masks_in(tmp_path, ignore=()), (masks_in(clean) == 1).long())


def test_images_with_no_split_get_one(tmp_path):
    dataset = open_data(str(write_masks(tmp_path, {"": 20})))
    assert (len(dataset.train), len(dataset.test), dataset.made_split) == (16, 4, True)
    assert [mask.replace("masks", "images") for mask in dataset.test.masks] == [
        each.replace("masks", "images") for each in dataset.test.pictures
    ]


def recoloured(path):
    (image := Image.open(path).convert("P")).putpalette([1, 2, 3] * 10)
    return image


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), r"002.png has no mask"),
        (
            lambda path: Image.open(path).resize((8, 6)).save(path),
            r"002.png \(it is 6x8 pixels, but its image is 24x32",
        ),
        (lambda path: Image.new("RGB", (WIDTH, HEIGHT), "red").save(path), r"002.png \(it is in colour"),
        (lambda path: Image.new("I;16", (WIDTH, HEIGHT), 300).save(path), r"002.png \(it has the value 300"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), r"Cannot read 1 image.*\n.*002.png"),
        (lambda path: Image.open(path).save(path.with_suffix(".bmp")), r"002.png has two masks"),
        (lambda path: recoloured(path).save(path), r"002.png give palette entry 0 different colours"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, change, message):
    change(write_masks(tmp_path, COUNTS, save=with_palette) / "masks" / "test" / "002.png")
    with pytest.raises(SlimcutError, match=message):
        open_data(str(tmp_path))


def test_masks_that_mark_with_1_and_with_255_are_not_mixed(tmp_path):
    write_masks(tmp_path, COUNTS, save=lambda mask: Image.fromarray((mask == 1).astype(np.uint8)))
    Image.fromarray(255 * np.eye(HEIGHT, WIDTH, dtype=np.uint8)).save(tmp_path / "masks" / "test" / "000.png")
    with pytest.raises(SlimcutError, match="--ignore 255"):
        open_data(str(tmp_path))
    assert open_data(str(tmp_path), labels=Labels(ignore=(255,))).mask_values == (0, 1)


def test_a_photo_that_its_camera_turned_fits_its_upright_mask(clean, tmp_path):
    for path in (write_masks(tmp_path, COUNTS) / "images").rglob("*.png"):
        (exif := Image.Exif())[0x112] = 6
        Image.open(path).rotate(90, expand=True).save(path, exif=exif)
    assert torch.equal(*(next(served(each).in_order())[0] for each in (tmp_path, clean)))


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("limit", [batches.MEMORY_LIMIT, 0])
def test_a_mask_stays_on_its_image_through_every_change(clean, monkeypatch, resize, limit):
    monkeypatch.setattr(batches, "MEMORY_LIMIT", limit)
    images, masks = next(served(clean, size=(96, 64), resize=resize).shuffled(6, True, 0.2, 0.7, seed=0))
    seen = torch.where(images[:, 0] > 0.51, 1, torch.where(images[:, 1] > 0.49, 2, 0))
    assert (seen == masks)[masks != 255].float().mean() > 0.975


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_a_predicted_mask_goes_back_where_it_came_from(clean, resize):
    card, file = Card(image_size=(120, 90), resize=resize, mask_values=tuple(range(10))), clean / "masks/train/000.png"
    back = np.asarray(restored(Image.fromarray(fitted_mask(str(file), card)), (WIDTH, HEIGHT), card, 255))
    assert (back == np.asarray(Image.open(file)))[back != 255].all()
    assert (back == 255).any() == (resize == "crop")
