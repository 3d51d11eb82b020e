"""An Ultralytics model as an ordinary module: it keeps no cache, and gives only tensors that a user needs."""

from collections.abc import Sequence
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
                self._decoded(given)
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

    def _decoded(self, maps: Sequence[torch.Tensor]) -> list[Any]:
        head = self.model[-1]
        own, twins = dict(vars(head)), getattr(head, "one2one_cv2", None) is not None
        plain = not self.training and not twins
        vars(head).update(training=False, export=plain, stride=self.strides, shape=None, _end2end=False)
        try:
            result = head(maps)
            raw: Any = None if plain else result[1]
            decoded = result if plain else result[0]
            outputs = list(decoded) if isinstance(decoded, tuple) else [decoded]
            if twins:
                outputs.append(head._inference(raw["one2one"]))
            if self.training:
                heads = [raw["one2many"], raw["one2one"]] if twins else [raw]
                outputs.append([{key: each for key, each in one.items() if key != "feats"} for one in heads])
            return outputs
        finally:
            vars(head).clear()
            vars(head).update(own)
