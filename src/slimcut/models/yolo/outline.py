"""A network as plain data: each module's class, settings and shapes.

Ultralytics' own layout cannot say what a cut leaves, and some of its strings are evaluated, so it is never read.
A module is made as unpickling would make it, with no constructor run, and only of the classes listed here.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch
from msgspec import Struct
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.models.yolo.pickles import Inert
from slimcut.yolo import ultralytics

KINDS = {"DetectionModel": "detect", "SegmentationModel": "segment", "PoseModel": "pose", "OBBModel": "obb"}
_HEADS = ("Detect", "v10Detect", "Segment", "Pose", "OBB")
_RENAMED = {"YOLOv10DetectionModel": "DetectionModel", "Silence": "nn.Identity"}
_TORCH = (
    "Sequential ModuleList Identity Conv2d ConvTranspose2d BatchNorm2d MaxPool2d AvgPool2d AdaptiveAvgPool2d Upsample "
    "ZeroPad2d Dropout SiLU ReLU ReLU6 LeakyReLU PReLU ELU GELU Mish Hardswish Hardsigmoid Hardshrink Sigmoid Softmax"
)
_FORWARDS = ("forward_fuse", "forward_split")  # that fusing and exporting put in the place of `forward`
# Caches, what a run of Ultralytics sets, and what the card holds.
_LEFT_OUT = {"training", "shape", "anchors", "strides", "export", "format", "dynamic", "xyxy", "end2end"}
_LEFT_OUT |= {"yaml", "args", "names", "criterion", "pt_path", "class_weights", "kpt_oks_sigmas"}
_PRIVATE = {"_reversed_padding_repeated_twice"}
_CONTAINERS: dict[str, Any] = {"list": list, "dict": dict, "tensor": torch.tensor}
_MOST_MODULES, _MOST_VALUES = 20_000, 2_000_000


class Outline(Struct, array_like=True):
    kind: str
    settings: dict[str, Any]  # a list is a tuple; {"list": ...}, {"dict": ...} and {"tensor": ...} are those
    parameters: dict[str, tuple[int, ...] | None]
    buffers: dict[str, tuple[int, ...] | None]  # one with no axes is a count
    children: "dict[str, Outline | None]"
    forward: str | None = None


def _class_of(kind: str) -> type[nn.Module]:
    found = None
    if kind.startswith("nn."):
        found = getattr(nn, kind[3:]) if kind[3:] in _TORCH.split() else None
    elif kind in KINDS or kind in _HEADS:
        found = getattr(ultralytics("nn.tasks"), kind)
    else:
        homes = [ultralytics(f"nn.modules.{name}") for name in ("conv", "block")]
        found = next((getattr(each, kind) for each in homes if kind in vars(each)), None)
    if not isinstance(found, type) or not issubclass(found, nn.Module):
        raise SlimcutError(
            f"The model holds a {kind}, which slimcut does not know. It takes Ultralytics' YOLO detectors, with the "
            f"heads {', '.join(_HEADS)}."
        )
    return found


def _plain(value: Any, values: Iterator[int]) -> Any:
    """Raises TypeError for what is no setting."""
    if next(values) > _MOST_VALUES:
        raise ValueError("it has too many settings")
    if isinstance(value, torch.Tensor) and value.ndim == 1 and len(value) < 16:
        return {"tensor": value.float().tolist()}
    if isinstance(value, list | tuple):
        items = [_plain(each, values) for each in value]
        return {"list": items} if isinstance(value, list) else items
    if isinstance(value, dict):
        return {"dict": [_plain(each, values) for each in value.items()]}
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError
    return value


def _restored(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_restored, value)) if isinstance(value, list) else value
    [(kind, items)] = value.items()
    return _CONTAINERS[kind](_restored(items))


def _fields(module: Any) -> tuple[str, Mapping[str, Any]]:
    live = isinstance(module, nn.Module)
    name = f"{type(module).__module__}.{type(module).__name__}" if live else module.name
    last = name.rpartition(".")[2]
    kind = f"nn.{last}" if name.startswith("torch.") else _RENAMED.get(last, last)
    return kind, vars(module) if live else module.state


def outline_of(root: nn.Module | Inert) -> tuple[Outline, dict[str, torch.Tensor]]:
    """With its state dict."""
    tensors: dict[str, torch.Tensor] = {}
    modules, values = count(), count()

    def visit(module: Any, prefix: str) -> Outline:
        if next(modules) > _MOST_MODULES:
            raise ValueError(f"it has over {_MOST_MODULES:,} modules")
        (kind, fields), settings = _fields(module), {}
        _class_of(kind)
        for key, value in fields.items():
            if key not in _LEFT_OUT and key != "forward" and (not key.startswith("_") or key in _PRIVATE):
                try:
                    settings[key] = _plain(value, values)
                except TypeError:
                    continue
        shapes = []
        for held in (fields["_parameters"], fields["_buffers"]):
            tensors.update({prefix + key: each.detach() for key, each in held.items() if each is not None})
            shapes.append({key: None if each is None else tuple(each.shape) for key, each in held.items()})
        parts = {
            key: None if each is None else visit(each, f"{prefix}{key}.") for key, each in fields["_modules"].items()
        }
        method = fields.get("forward")
        forward = method and (method.arguments[1] if isinstance(method, Inert) else method.__name__)
        return Outline(kind, settings, shapes[0], shapes[1], parts, forward if forward in _FORWARDS else None)

    return visit(root, ""), tensors


def built(outline: Outline) -> Any:
    """Its tensors are not filled."""
    kind = _class_of(outline.kind)
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for key, value in outline.settings.items():
        hides = callable(getattr(kind, key, None)) and key != "type"  # which Ultralytics sets on each of its layers
        if hides or (key.startswith("_") and key not in _PRIVATE):
            raise ValueError(f"{key} is no setting of a {outline.kind}")
        vars(module)[key] = _restored(value)
    for key, shape in outline.parameters.items():
        module.register_parameter(key, None if shape is None else nn.Parameter(torch.empty(shape)))
    for key, shape in outline.buffers.items():
        module.register_buffer(key, None if shape is None else torch.empty(shape) if shape else torch.tensor(0))
    for key, child in outline.children.items():
        module.add_module(key, built(child) if child else None)
    if outline.forward in _FORWARDS:
        vars(module)["forward"] = getattr(module, outline.forward)
    return module.requires_grad_(False) if outline.kind == "DFL" else module
