"""Give a detector back to Ultralytics: as a checkpoint that needs no slimcut, and as the metadata of an ONNX file."""

import io
from importlib.metadata import version
from typing import Any

import msgspec
import torch
from torch import nn

from slimcut.card import MAKER, Card, card_of
from slimcut.graph.state import copy_with
from slimcut.models.yolo.opening import outline_in
from slimcut.models.yolo.outline import built, outline_of
from slimcut.pruning.cut import Zero
from slimcut.yolo import ultralytics

_LARGEST = torch.finfo(torch.float16).max
_LICENCE = "AGPL-3.0 (https://ultralytics.com/license)"
# Ultralytics' trainer builds a new network from the layout, and would silently train that from random weights.
# It looks this up as the name of a layer, and so stops with it.
_NO_LAYOUT = "This model was cut by slimcut. To train it, pass the trainer that slimcut's docs/yolo.md gives"


def stand_alone(yolo: Any) -> Any:
    """A copy of a cut Ultralytics model that holds nothing of slimcut's, with every stored width up to date."""
    yolo = copy_with(yolo, {}, share=True)
    for name in [name for name, each in yolo.named_modules() if isinstance(each, Zero)]:
        yolo.set_submodule(
            name, nn.Hardshrink(_LARGEST)
        )  # of torch's layers that give zeros, it alone never works in place
    outline, tensors = outline_of(yolo)
    clean = built(outline)
    clean.load_state_dict(tensors)
    for each in (each for each in clean.modules() if isinstance(each, ultralytics("nn.modules").C2f)):
        each.c = each.cv1.conv.out_channels // 2  # which only its export reads
    head, first = clean.model[-1], next(each for each in clean.modules() if isinstance(each, nn.Conv2d))
    for number, layer in enumerate(clean.model):
        layer.np, layer.i = sum(each.numel() for each in layer.parameters()), number
    clean.names, clean.nc, clean.stride = dict(yolo.names), head.nc, head.stride
    clean.yaml = {
        "nc": head.nc,
        "channels": first.in_channels,
        **({"kpt_shape": list(head.kpt_shape)} if hasattr(head, "kpt_shape") else {}),
        "backbone": [[-1, 1, _NO_LAYOUT, []]],
        "head": [[head.f, 1, type(head).__name__, []]],
    }
    return clean.eval()


def was_cut(yolo: Any) -> bool:
    return bool(yolo.yaml["backbone"][0][2] == _NO_LAYOUT)


def checkpoint_of(model: Any) -> bytes:
    """In float16, as Ultralytics saves its own, except for any tensor that would overflow."""
    card = card_of(model)
    yolo = built(outline_in(card.options))
    layers, yolo.model = yolo.model, copy_with(model.model, {}, share=True)
    for old, new in zip(layers, yolo.model, strict=True):  # a layer that was removed as a whole has lost these
        new.f, new.type = old.f, getattr(old, "type", "")
    yolo.names = dict(enumerate(card.classes or ()))
    yolo = stand_alone(yolo)
    for each in (*yolo.parameters(), *yolo.buffers()):
        if each.is_floating_point() and each.detach().abs().max() < _LARGEST:
            each.data = each.data.half()
    yolo.task = card.head.kind
    yolo.args = {"task": yolo.task, "imgsz": max(card.shape), **msgspec.to_builtins(card.head.training)}
    about = {"maker": MAKER, "version": version("ultralytics"), "license": _LICENCE, "epoch": -1}
    torch.save({"model": yolo, "train_args": dict(yolo.args), **about}, content := io.BytesIO())
    return content.getvalue()


def onnx_metadata(card: Card) -> dict[str, str]:
    """Ultralytics reads each value as a Python literal."""
    head = card.head
    values = {"names": dict(enumerate(card.classes or ())), "imgsz": list(card.shape), "stride": head.stride}
    values |= {"batch": 1, "channels": len(card.mean or ()), "end2end": False}
    values |= {"kpt_shape": list(head.kpt_shape)} if head.kpt_shape else {}
    return {"task": head.kind, "license": _LICENCE, **{key: repr(value) for key, value in values.items()}}
