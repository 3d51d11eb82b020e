"""YOLO's label files: one line for each object, with its class and then shares of the image's sides."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slimcut.errors import SlimcutError

_SLACK = 0.01  # past the border, as Ultralytics allows
_MOST_BYTES = 50_000_000
_FORMS = {
    "detect": "a class and then x, y, width and height, or a polygon",
    "segment": "a class and then a polygon of three or more x, y pairs",
    "obb": "a class and then four x, y corners",
}


@dataclass(frozen=True)
class Objects:
    """Those of one image."""

    classes: tuple[int, ...] = ()
    numbers: tuple[NDArray[np.float32], ...] = ()  # the rest of each line

    def relabelled(self, new: Sequence[int]) -> "Objects":
        """Those whose class has no `new` number, or a negative one, go."""
        kept = [(new[old], each) for old, each in zip(self.classes, self.numbers, strict=True) if new[old] >= 0]
        return Objects(*zip(*kept, strict=True))

    def text(self) -> str:
        lines = zip(self.classes, self.numbers, strict=True)
        return "".join(f"{label} {' '.join(map(str, each))}\n" for label, each in lines)


def label_file(image: str) -> str:
    """As Ultralytics finds it: under labels/ in place of the last images/, or else beside the image."""
    return f"{os.sep}labels{os.sep}".join(image.rsplit(f"{os.sep}images{os.sep}", 1)).rpartition(".")[0] + ".txt"


def read_objects(path: Path, classes: int, kind: str, keypoints: tuple[int, int] | None) -> Objects:
    """A line that repeats another is left out. `keypoints` is the data's kpt_shape."""
    if path.stat().st_size > _MOST_BYTES:
        raise SlimcutError(f"{path} has over {_MOST_BYTES:,} bytes")
    found: dict[bytes, NDArray[np.float32]] = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        try:
            if fields := line.split():
                values = _checked(fields, classes, kind, keypoints)
                found[values.tobytes()] = values
        except ValueError as error:
            raise SlimcutError(f"{path}, line {number}: {error}") from None
    return Objects(tuple(int(each[0]) for each in found.values()), tuple(each[1:] for each in found.values()))


def _checked(fields: list[str], classes: int, kind: str, keypoints: tuple[int, int] | None) -> NDArray[np.float32]:
    try:
        values = np.array(fields, np.float64).clip(-1e30, 1e30).astype(np.float32)
    except ValueError:
        raise ValueError(f"{' '.join(fields)[:40]!r} is not numbers with spaces between them") from None
    with_points = bool(keypoints and kind in ("detect", "pose") and len(values) == 5 + keypoints[0] * keypoints[1])
    polygon = len(values) > 6 and len(values) % 2 and not with_points
    fits = {"detect": len(values) == 5 or polygon or with_points, "pose": with_points, "segment": polygon}
    if not fits.get(kind, len(values) == 9):
        form = _FORMS.get(kind, f"a class, a box and then keypoints of the shape {keypoints}")
        raise ValueError(f"it has {len(values)} numbers, and this model needs {form}")
    if not values[0].is_integer() or not 0 <= values[0] < classes:
        raise ValueError(f"the class is {fields[0]}, and the names run from 0 to {classes - 1}")
    places = values[1:]
    if with_points and keypoints:
        places = np.append(values[1:5], values[5:].reshape(keypoints)[:, :2])
    if not (places >= -_SLACK).all() or (places > 1 + _SLACK).any() or (not polygon and (values[3:5] < 0).any()):
        raise ValueError("its places must be shares of the image's sides, from 0 to 1")
    if np.isnan(values).any():
        raise ValueError("it holds NaN")
    return values[:5] if with_points and kind != "pose" else values
