"""Small pictures of a red disc and a green bar, with the masks and the labels that go with them."""

import numpy as np
from PIL import Image, ImageDraw

HEIGHT, WIDTH, VOID = 24, 32, 9


def draw(rng):
    """The picture; its mask, of 1 for the disc, 2 for the bar and VOID on top; the disc's centre and radius."""
    mask, (x, y, radius) = Image.new("L", (WIDTH, HEIGHT)), rng.integers((8, 8, 3), (24, 17, 8)).tolist()
    if rng.random() < 0.6:
        ImageDraw.Draw(mask).rectangle((left := int(rng.integers(28)), 2, left + 3, 22), 2)
    if rng.random() < 0.7:
        ImageDraw.Draw(mask).ellipse((x - radius, y - radius, x + radius, y + radius), 1)
    mask = np.array(mask)
    pixels = np.array([(60, 60, 60), (200, 70, 60), (60, 190, 70)])[mask] + rng.integers(-40, 40, (HEIGHT, WIDTH, 3))
    mask[0] = VOID
    return Image.fromarray(pixels.astype(np.uint8)), mask, (x, y, radius)


def write_masks(root, counts, images="images/{split}/{name}.png", masks="masks/{split}/{name}.png", save=None):
    """`save` turns a mask's values into the picture that is written."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        for number in range(count):
            picture, mask, _ = draw(rng)
            for pattern, each in ((images, picture), (masks, (save or Image.fromarray)(mask))):
                (path := root / pattern.format(split=split, name=f"{number:03}")).parent.mkdir(
                    parents=True, exist_ok=True
                )
                each.save(path)
    return root


def write_pictures(root, count, discs=False):
    """For each its path in the folder, whether it has a disc and a bar, and the disc's x and radius."""
    rng, rows = np.random.default_rng(0), []
    (root / "images").mkdir(parents=True)
    while len(rows) < count:
        picture, mask, (x, _, radius) = draw(rng)
        if 1 in mask or not discs:
            picture.save(root / (name := f"images/{len(rows):03}.png"))
            rows.append((name, int(1 in mask), int(2 in mask), x, radius))
    return rows
