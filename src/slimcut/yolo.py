"""The way in to Ultralytics, which is an optional extra under the AGPL, and what a card says of one of its models."""

import os
import sys
from importlib import import_module
from typing import Annotated, Any, Literal
from unittest.mock import patch

import msgspec
from PIL import Image

from slimcut.errors import SlimcutError, first_line

# Read once, at its import: no analytics, no look-ups or downloads, no pip, no banner, and no part in torchrun's team.
_QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0", "WORLD_SIZE": "1"}

_Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]


def ultralytics(module: str) -> Any:
    """Such as "utils.loss". If the program has imported Ultralytics itself, its settings stay as they are."""
    if "ultralytics" not in sys.modules:
        try:  # its import also sets the number of threads, and makes Pillow install plug-ins
            with patch.dict(os.environ, _QUIET), patch.object(Image, "open", Image.open):
                import_module("ultralytics")
        except ImportError as error:
            raise SlimcutError(
                f"YOLO models need Ultralytics, which is under the AGPL and does not import ({first_line(error)}). "
                f"Install it with the extra: pip install 'slimcut[yolo]'."
            ) from error
    return import_module(f"ultralytics.{module}")


class Training(msgspec.Struct, frozen=True):
    """Those of the settings that the model was trained with which say what its loss and its labels are."""

    box: float = 7.5
    cls: float = 0.5
    dfl: float = 1.5
    pose: float = 12.0
    kobj: float = 1.0
    angle: float = 1.0
    fliplr: float = 0.5
    single_cls: bool = False


class Head(msgspec.Struct, frozen=True, omit_defaults=True):
    """A card's `detector`."""

    kind: Literal["detect", "segment", "pose", "obb"]  # as Ultralytics calls its tasks
    strides: Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1)]
    kpt_shape: tuple[_Count, Literal[2, 3]] | None = None
    flip_idx: tuple[int, ...] = ()  # the keypoint that each one becomes in a mirror
    kpt_oks_sigmas: tuple[float, ...] = ()
    training: Training = Training()

    @property
    def stride(self) -> int:
        return max(32, *self.strides)
