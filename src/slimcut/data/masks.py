"""Read folders of images and masks: images/ beside masks/, with the splits above them, inside them, or absent."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from slimcut.card import NO_CLASS
from slimcut.data.dataset import Dataset, composed
from slimcut.data.folders import holds_images, image_files, split_folders, split_named, subfolders
from slimcut.data.images import DECODERS, Images, UnreadableImagesError
from slimcut.data.mask_files import BLACK_AND_WHITE, read_mask
from slimcut.data.pixels import read, sides
from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.progress import tracked

_IMAGES = ("images", "image", "imgs", "img")
_MASKS = ("masks", "mask", "labels", "label", "annotations", "annotation")
_TAG = "(image|img|mask|label|seg|segmentation|annotation|gt|l)s?"
_TAGS = re.compile(f"^{_TAG}[-_. ]?(?=\\d)|[-_. ]{_TAG}$|\\.(jpe?g|png|tiff?|bmp)$", re.IGNORECASE)
_FEW_SHADES = 4
_FEW_VALUES = 40  # up to here, a value that no mask has still gets its output


def read_masks(root: Path, ignore: Collection[int]) -> Dataset | None:
    """None if the folder is not laid out so. Every mask is read, so that a bad one stops the command now."""
    folders = _find_splits(root)
    if not folders:
        return None
    pairs = {split: _paired(*each) for split, each in folders.items()}
    found = _survey([pair for each in pairs.values() for pair in each.items()], ignore)
    splits = {
        split: Images(list(each), torch.zeros(len(each), dtype=torch.long), list(each.values()))
        for split, each in pairs.items()
    }
    # An output's number is its value in the masks, unless those are grey levels far apart.
    top = max(found, default=0)
    values = tuple(range(top + 1) if top < max(_FEW_VALUES, 2 * len(found)) else sorted(found))
    return replace(Dataset.of("segment", tuple(map(str, values)), splits), mask_values=values, mask_with=found)


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    images, masks = (
        [each for each in subfolders(folder) if each.name.lower() in names and holds_images(each)]
        for names in (_IMAGES, _MASKS)
    )
    if images and masks and len(images + masks) > 2:
        first, second = (masks if len(masks) > 1 else images)[:2]
        raise SlimcutError(f"{folder} has both {first.name}/ and {second.name}/. Move the one that is not meant.")
    return (images[0], masks[0]) if images and masks else None


def _find_splits(root: Path) -> dict[str, tuple[Path, Path]]:
    if pair := _pair_in(root):
        images, masks = map(split_folders, pair)
        inside = {split: (folder, masks.get(split, pair[1])) for split, folder in images.items()}
        return inside or {split_named(root): pair}
    folders = split_folders(root, strict=False)
    pairs = {split: pair for split, folder in folders.items() if (pair := _pair_in(folder))}
    for folder in (folder for split, folder in folders.items() if pairs and split not in pairs):
        raise SlimcutError(f"{folder} lacks images/ or masks/, which the other splits have. Add them, or move it.")
    inner = subfolders(root)
    return _find_splits(inner[0]) if len(inner) == 1 and not pairs else pairs  # as an archive unpacks


def _paired(images: Path, masks: Path) -> dict[str, str]:
    """Each image's mask: the one of the same name, or failing that of the same name but for a word like `_mask`."""

    def names(file: str, folder: Path) -> tuple[str, str]:
        path = Path(composed(file)).relative_to(composed(str(folder))).with_suffix("")
        return str(path), f"{path.parent}//{_TAGS.sub('', path.name)}".lower()

    by_name = defaultdict(list)
    for mask in image_files(masks):
        for name in names(mask, masks):
            by_name[name].append(mask)
    pairs = {image: next(filter(None, map(by_name.get, names(image, images))), []) for image in image_files(images)}
    if lone := [image for image, found in pairs.items() if not found]:
        more = f", and nor have {len(lone) - 1:,} more" * (len(lone) > 1)
        raise SlimcutError(f"{lone[0]} has no mask of its name in {masks}{more}. Add the mask, or remove the image.")
    for image, found in ((image, found) for image, found in pairs.items() if len(found) > 1):
        raise SlimcutError(f"{image} has two masks, {found[0]} and {found[1]}. Remove one.")
    return {image: found[0] for image, found in pairs.items()}


def _look(pair: tuple[str, str]) -> tuple[NDArray[np.intp], list[int] | None] | str:
    """How many pixels have each value, and the palette; or the problem."""
    image, mask = pair
    try:
        values, palette = read_mask(mask)
    except Exception as error:  # each of Pillow's decoders has its own
        raise_if_out_of_memory(error)
        return f"{mask} ({first_line(error).removeprefix('ValueError: ')})"
    size = sides(image)  # an unreadable image is named with the others, later
    if size and size != values.shape[::-1] and (shape := read(image).values.shape[:2]) != values.shape:
        return "{} (it is {}x{} pixels, but its image is {}x{})".format(mask, *values.shape, *shape)
    return np.bincount(values.ravel(), minlength=256), palette


def _survey(pairs: Sequence[tuple[str, str]], ignore: Collection[int]) -> dict[int, str]:
    """The values that are classes, each with the first mask that has it."""
    found, colours, problems = dict[int, str](), dict[int, tuple[list[int], str]](), []
    totals, beside_white = np.zeros(256, int), set[int]()
    for (_, mask), seen in zip(tracked(pairs, "reading masks"), DECODERS.map(_look, pairs), strict=True):
        if isinstance(seen, str):
            problems.append(seen)
            continue
        counts, palette = seen
        totals += counts
        for value in counts.nonzero()[0].tolist():
            found.setdefault(value, mask)
            beside_white.update([value] * bool(counts[255]))
            colour = palette[3 * value : 3 * value + 3] if palette else None
            if colour and colours.setdefault(value, (colour, mask))[0] != colour:
                raise SlimcutError(
                    f"{colours[value][1]} and {mask} give palette entry {value} different colours, so it may not be "
                    f"one class. Save all masks with one palette."
                )
    if problems:
        raise UnreadableImagesError(problems)
    return _classes(found, totals, beside_white, ignore, [mask for _, mask in pairs])


def _classes(
    found: Mapping[int, str],
    totals: NDArray[np.intp],
    beside_white: Collection[int],
    ignore: Collection[int],
    masks: Sequence[str],
) -> dict[int, str]:
    """255 is no class, except in black-and-white masks, whose edges may have been softened by resizing or JPEG."""
    kept = {value: mask for value, mask in found.items() if value not in ignore}
    soft = len(kept) > _FEW_SHADES and totals[240:255].any() and totals[16:240].sum() < 0.2 * totals.sum()
    if NO_CLASS in kept and (soft or kept.keys() <= set(BLACK_AND_WHITE)):
        return dict.fromkeys(BLACK_AND_WHITE, kept[NO_CLASS])
    if kept.keys() == {0, 1, NO_CLASS} and 1 not in beside_white:
        raise SlimcutError(
            f"{kept[1]} marks with 1 and {kept[NO_CLASS]} with 255. Use one value for both; or if 255 marks pixels "
            f"that have no class, pass --ignore 255."
        )
    for mask in (mask for mask in masks if mask.lower().endswith((".jpg", ".jpeg"))):
        raise SlimcutError(f"{mask} is a JPEG, which does not keep the numbers of classes. Save the masks as PNG.")
    return {value: mask for value, mask in sorted(kept.items()) if value != NO_CLASS}
