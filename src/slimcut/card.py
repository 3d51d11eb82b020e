"""What a model carries besides its weights: how to build it, its classes and its preprocessing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec
import torch

from slimcut.errors import SlimcutError
from slimcut.yolo import Head

_ATTRIBUTE = "_slimcut_card"
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
_PREPROCESSING = (
    *("classes", "image_size", "mean", "std", "crop", "interpolation", "resize", "fill"),
    *("pixel_ranges", "background", "activation", "task", "mask_values", "ignore", "full_size", "detector"),
)
_Model = TypeVar("_Model")

MAKER = "slimcut"  # each file of a report says so, which tells it from a user's
RESIZINGS = ("crop", "stretch", "pad")
TASKS = ("classify", "multilabel", "regress", "segment", "detect", "custom")
NO_CLASS = 255  # in a mask
PIXEL_TYPES = ("uint16", "int32", "float32")

USUAL_SIZE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Card:
    architecture: str | None = None  # a built-in, timm:, torchvision: or hf: name; None for the user's own class
    options: Mapping[str, Any] = field(default_factory=dict)  # for that architecture's builder
    heads: Mapping[str, int] = field(default_factory=dict)  # output layers that were given a new width
    trained: bool = True
    classes: tuple[str, ...] | None = None
    image_size: int | tuple[int, int] | None = None  # the side of a square, or height and width
    mean: tuple[float, ...] | None = None  # of pixels scaled to 0..1
    std: tuple[float, ...] | None = None
    crop: float = 1.0  # the share of each side that stays, once `resize` has given the image its shape
    interpolation: str = "bilinear"
    resize: str = "crop"
    fill: tuple[int, ...] = (0, 0, 0)  # the colour of the padding
    pixel_ranges: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # black and white, by pixel type
    background: int | None = None  # the grey that shows through transparent pixels; None drops alpha
    activation: str | None = None  # "softmax" or "sigmoid", if the outputs are probabilities already
    task: str | None = None  # what the outputs mean
    mask_values: tuple[int, ...] | None = None  # of a segmenter: the value in a mask that each output stands for
    ignore: tuple[int, ...] = ()  # and the values that are no class
    full_size: int | tuple[int, int] | None = None  # the image size before a cut made it smaller
    detector: Mapping[str, Any] | None = None  # of an Ultralytics model: its `head`

    def __post_init__(self) -> None:
        kinds: dict[str, Any] = {"architecture": str | None, "trained": bool}
        kinds |= dict.fromkeys(("options", "heads", "pixel_ranges"), Mapping)
        for name in (name for name, kind in kinds.items() if not isinstance(getattr(self, name), kind)):
            raise TypeError(f"{name} cannot be {type(getattr(self, name)).__name__}")
        for name, kind in (("classes", str), ("mean", float), ("std", float), ("mask_values", int), ("ignore", int)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(map(kind, getattr(self, name))))
        for name in (name for name in ("image_size", "full_size") if getattr(self, name) is not None):
            size = getattr(self, name)
            sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
            if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= 4096 for side in sides):
                raise SlimcutError(f"The image size must be one or two whole numbers from 1 to 4096, not {size!r}.")
            object.__setattr__(self, name, sides[0] if sides[0] == sides[1] else sides)
        if not all(0 <= value <= 1 for value in self.mean or ()) or not all(0 < value <= 1 for value in self.std or ()):
            raise SlimcutError(
                f"Mean {self.mean} and std {self.std} must be for pixels scaled to 0..1, with std above 0. "
                f"Divide 0..255 values by 255."
            )
        if not (isinstance(self.crop, int | float) and 0 < self.crop <= 1) or self.interpolation not in _INTERPOLATIONS:
            raise SlimcutError(
                f"The crop must be a share above 0, and the interpolation one of {', '.join(_INTERPOLATIONS)}; not "
                f"{self.crop!r} and {self.interpolation!r}."
            )
        if self.resize not in RESIZINGS:
            raise SlimcutError(f"Images are resized by one of {', '.join(RESIZINGS)}; not {self.resize!r}.")
        if self.activation not in (None, "softmax", "sigmoid"):
            raise SlimcutError(f"The activation is 'softmax', 'sigmoid' or None, not {self.activation!r}.")
        if self.task not in (None, *TASKS):
            raise SlimcutError(f"The task is one of {', '.join(TASKS)}; not {self.task!r}.")
        if not all(0 <= value <= NO_CLASS for value in (*(self.mask_values or ()), *self.ignore)):
            raise SlimcutError("The values of a mask run from 0 to 255.")
        if (self.task == "detect") != (self.detector is not None):
            raise SlimcutError("Only a model that was read from an Ultralytics .pt file has the task detect.")
        if self.detector is not None:
            object.__setattr__(self, "detector", msgspec.json.decode(msgspec.json.encode(self.head)))
        self._check_colours()

    @property
    def head(self) -> Head:
        return msgspec.convert(self.detector, Head)

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""
        assert self.image_size
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def full_shape(self) -> tuple[int, int]:
        """Before any cut."""
        return (self.full_size,) * 2 if isinstance(self.full_size, int) else self.full_size or self.shape

    def shrunk(self, old: tuple[int, int], new: tuple[int, int]) -> "Card":
        """The same view of each image in fewer pixels. A bilinear filter would blur what detail is left."""
        sharp = "lanczos" if self.interpolation == "lanczos" else "bicubic"
        return replace(self, image_size=new, full_size=self.full_size or old, interpolation=sharp)

    def _check_colours(self) -> None:
        ranges = {kind: tuple(map(float, ends)) for kind, ends in self.pixel_ranges.items()}
        object.__setattr__(self, "pixel_ranges", ranges)
        object.__setattr__(self, "fill", tuple(self.fill))
        for kind, ends in ranges.items():
            if kind not in PIXEL_TYPES or len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
                raise SlimcutError(f"A pixel range is the values of black and white, such as 0,4095; not {ends}.")
        levels = (*self.fill, self.background or 0)
        if len(self.fill) != 3 or not all(isinstance(each, int) and 0 <= each <= 255 for each in levels):
            raise SlimcutError("The fill is three whole numbers from 0 to 255, and the background is one.")

    def preprocessing(self) -> dict[str, Any]:
        """What a program needs to feed the model and name its outputs."""
        return {key: getattr(self, key) for key in _PREPROCESSING if key != "detector" or self.detector}


def updated(card: Card, preprocessing: Mapping[str, Any]) -> Card:
    """The card with those parts of its preprocessing that are given."""
    for name in preprocessing.keys() - set(_PREPROCESSING):
        raise SlimcutError(f"Unknown argument {name}. A model carries {', '.join(_PREPROCESSING)}.")
    return replace(card, **{name: value for name, value in preprocessing.items() if value is not None})


def example_for(card: Card, batch: int = 2) -> torch.Tensor:
    shape = card.shape if card.image_size else (USUAL_SIZE, USUAL_SIZE)
    return torch.randn(batch, len(card.mean or IMAGENET_MEAN), *shape, generator=torch.Generator().manual_seed(0))


def card_of(model: object) -> Card:
    card: Card = vars(model).get(_ATTRIBUTE, Card())
    return card


def with_card(model: _Model, card: Card) -> _Model:
    """Attach the card. Copies of the model, cut or not, inherit it."""
    vars(model)[_ATTRIBUTE] = card
    return model
