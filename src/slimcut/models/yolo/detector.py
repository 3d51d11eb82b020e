"""An Ultralytics model as an ordinary module: it keeps no cache, and gives only tensors that a user needs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn


class Detector(nn.Module):
    """It shares the model's layers, under their own names.

    Its outputs are the decoded anchors, as Ultralytics exports them; any mask prototypes; and the anchors of any
    second, NMS-free head, which is cut and mended along but not exported. In training, a list of each head's raw
    outputs follows.
    """

    def __init__(self, yolo: Any) -> None:
        super().__init__()
        self.model, head = yolo.model, yolo.model[-1]
        self.sources = [layer.f for layer in yolo.model]
        self.strides = tuple(map(float, head.stride))
        self.exported_outputs = 1 + hasattr(head, "proto")
        self._saved = set(yolo.save)

    def forward(self, images: torch.Tensor) -> tuple[Any, ...]:
        saved: dict[int, torch.Tensor] = {}
        last: Any = images
        for number, (layer, source) in enumerate(zip(self.model, self.sources, strict=True)):
            given = [
                last if at == -1 else saved[at % number] for at in ([source] if isinstance(source, int) else source)
            ]
            last = (
                self._decoded(given, images.dtype)
                if layer is self.model[-1]
                else layer(given[0] if isinstance(source, int) else given)
            )
            if number in self._saved:
                saved[number] = last
        return tuple(last)

    @property
    def taught_layers(self) -> list[str]:
        """The feature maps that the head reads."""
        return [f"model.{at % (len(self.model) - 1)}" for at in self.sources[-1]]

    def _decoded(self, maps: Sequence[torch.Tensor], dtype: torch.dtype) -> list[Any]:
        """Under autocast, places are still worked out in `dtype`: in bfloat16 they would be pixels off."""
        head, device = self.model[-1], maps[0].device.type
        own = dict(vars(head))
        vars(head).update(training=True, export=True, stride=self.strides, shape=None, _end2end=False)
        try:
            raw = head(maps)
            heads = [raw["one2many"], raw["one2one"]] if "one2one" in raw else [raw]
            heads = [{key: each.to(dtype) for key, each in one.items() if key != "feats"} for one in heads]
            with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
                first, *second = [head._inference({**one, "feats": [each.to(dtype) for each in maps]}) for one in heads]
        finally:
            vars(head).clear()
            vars(head).update(own)
        return [first, *([heads[0]["proto"]] if "proto" in heads[0] else []), *second, *[heads] * self.training]
