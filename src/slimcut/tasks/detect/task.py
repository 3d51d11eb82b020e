"""The task of an Ultralytics detector: its own loss and its own validator, behind the interface of every task."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import msgspec
import numpy as np
import torch
from PIL import Image

from slimcut.card import Card
from slimcut.data.batches import Batches
from slimcut.data.pixels import window
from slimcut.devices import CPU
from slimcut.metric import Metric
from slimcut.pruning.distance import Distance
from slimcut.tasks.base import Predict, Task
from slimcut.tasks.detect import scoring
from slimcut.tasks.detect.distance import DetectionDistance
from slimcut.tasks.detect.drawing import corners_of, drawn
from slimcut.tasks.symmetries import Survivors
from slimcut.yolo import ultralytics

_METRICS = {"segment": "mask mAP50-95", "pose": "pose mAP50-95"}
_LOSSES = {"detect": "v8DetectionLoss", "segment": "v8SegmentationLoss", "pose": "v8PoseLoss", "obb": "v8OBBLoss"}
_RAREST = 1e-3  # of the objects. In the mean every class counts alike, but one that is rarer counts no more
_SHOWN, _MOST_SHOWN = 0.25, 300  # the least probability, as in Ultralytics' predictions
_IMITATION = 30.0  # which makes it about as large as the detection loss


@dataclass(frozen=True)
class Found:
    """A batch's outputs. It passes through the same code as other tasks' tensors."""

    images: torch.Tensor
    outputs: Sequence[torch.Tensor]  # as a Detector gives them
    raw: Sequence[dict[str, torch.Tensor]] = ()  # of each head, in training

    @property
    def device(self) -> torch.device:
        return self.outputs[0].device

    def __getitem__(self, at: int) -> "Found":
        return Found(self.images[at][None], [each[at][None] for each in self.outputs])

    def float(self) -> "Found":
        return replace(self, outputs=[each.float() for each in self.outputs])

    def cpu(self) -> "Found":
        return Found(self.images.cpu(), [each.cpu() for each in self.outputs])

    def detach(self) -> "Found":
        return Found(self.images, [each.detach() for each in self.outputs])


class Detect(Task):
    name = "detect"
    resizable, compares_sizes, normalisation = True, False, None

    def __init__(self, card: Card) -> None:
        self._head, self._classes = card.head, len(card.classes or ())
        self.metric = Metric(_METRICS.get(self._head.kind, "mAP50-95"), "%")
        self._distance = DetectionDistance(head=self._head, weights=(1.0,) * self._classes)
        self._criteria: dict[torch.device, Any] = {}

    @classmethod
    def for_model(cls, card: Card) -> Self:
        return cls(card)

    def fitted(self, training: Batches) -> Self:
        labels = np.array([label for each in training.images.objects or () for label in each.classes], int)
        shares = np.bincount(labels, minlength=self._classes) / max(1, len(labels))
        weights, other = 1 / shares.clip(_RAREST), copy.copy(self)
        other._distance = replace(self._distance, weights=tuple((weights / (weights @ shares or weights[0])).tolist()))
        return other

    def survivors(self, predict: Predict, training: Batches, validation: Batches) -> Survivors:
        """Whoever trained the model has said whether its objects may be mirrored."""
        return Survivors([self._head.training.fliplr > 0] * self._classes, [True] * self._classes)

    def width(self, shape: Sequence[int]) -> int | None:
        return self._classes if len(shape) == 3 and shape[1] >= 4 + self._classes else None

    def read(self, result: Any, inputs: torch.Tensor, activation: str | None) -> Any:
        return Found(inputs, result[:-1], result[-1]) if isinstance(result[-1], list) else Found(inputs, result)

    def _criterion(self, found: Found) -> Any:
        """Its constructor reads only these of a model."""
        if found.device not in self._criteria:
            head, strides = self._head, torch.tensor(self._head.strides, dtype=torch.float32, device=found.device)
            bins, shape = found.raw[0]["boxes"].shape[1] // 4, list(head.kpt_shape or ())
            model = SimpleNamespace(
                args=ultralytics("cfg").get_cfg(overrides=msgspec.to_builtins(head.training)),
                model=[SimpleNamespace(stride=strides, nc=self._classes, reg_max=bins, kpt_shape=shape)],
                parameters=lambda: iter([strides]),
                kpt_oks_sigmas=head.kpt_oks_sigmas or None,
            )
            losses = ultralytics("utils.loss")
            kind = getattr(losses, _LOSSES[head.kind])
            self._criteria[found.device] = losses.E2ELoss(model, kind) if len(found.raw) > 1 else kind(model)
        return self._criteria[found.device]

    def loss(self, outputs: Any, targets: Any) -> torch.Tensor:
        height, width = outputs.images.shape[2:]
        grids = [outputs.images.new_empty(0, 0, height // each, width // each) for each in self._head.strides]
        heads = [{key: each.float() for key, each in raw.items()} | {"feats": grids} for raw in outputs.raw]
        given = heads[0] if len(heads) == 1 else dict(zip(("one2many", "one2one"), heads, strict=True))
        with torch.autocast(outputs.device.type, enabled=False):
            loss: torch.Tensor = self._criterion(outputs)(given, targets.collated(outputs.device))[0].sum()
        return loss / len(targets)

    def imitation(self, outputs: Any, wanted: Any) -> torch.Tensor:
        pairs = zip(wanted.outputs, outputs.outputs, strict=True)
        squares = torch.stack([self._distance.terms(0, *pair).square().sum() for pair in pairs])
        return _IMITATION * squares.sum() / len(outputs.images)

    def labels_per_output(self, training: Batches) -> float:
        return math.inf

    def _objects(self, found: Found, most: int, least: float | None = None) -> Any:
        """Of the first image."""
        prototypes = found.outputs[1][0] if self._head.kind == "segment" else None
        return scoring.found_in(self._validator(found.device), found.outputs[0][0], prototypes, most, least)

    def _validator(self, device: torch.device) -> Any:
        return scoring.validator(self._head, self._classes, device)

    def measure(self, outputs: Any, targets: Any) -> torch.Tensor:
        judge, most = self._validator(outputs.device), targets.most
        batches = (targets[at].collated(outputs.device) for at in range(len(targets)))
        return torch.stack(
            [scoring.row_of(judge, self._objects(outputs[at], most), each, most) for at, each in enumerate(batches)]
        )

    def score(self, rows: torch.Tensor) -> float:
        return scoring.mean_of(scoring.Table(rows, self._classes).precisions()) or 0.0

    def by_class(self, rows: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
        table = scoring.Table(rows, self._classes)
        return torch.from_numpy(table.precisions().mean(1)).nan_to_num(), table.labels.any(2).sum(0)

    def breakdown(self, rows: torch.Tensor) -> dict[str, float | None]:
        table, name = scoring.Table(rows, self._classes), self.metric.name
        parts = {name.removesuffix("-95"): table.precisions()[:, 0]}
        parts |= {"box mAP50-95": table.precisions(scoring.BOX)} if self._head.kind in _METRICS else {}
        parts |= {f"{size} objects": table.precisions(size=number) for number, size in enumerate(scoring.SIZES)}
        return {key: scoring.mean_of(each) for key, each in parts.items()}

    def distance(self, activation: str | None) -> Distance:
        return self._distance

    def describe(self, outputs: Any, card: Card, top: int) -> list[dict[str, Any]]:
        """Every object that Ultralytics would show, in the pixels of the model's input."""
        described = []
        for found in (self._objects(outputs[at], _MOST_SHOWN, _SHOWN) for at in range(len(outputs.images))):
            objects = [
                {"class": (card.classes or ())[int(label)], "probability": chance}
                for label, chance in zip(found["cls"].tolist(), found["conf"].tolist(), strict=True)
            ]
            for at, each in enumerate(objects):
                each["corners"] = corners_of(found["bboxes"][at][None])[0]
                each |= {"keypoints": found["keypoints"][at]} if "keypoints" in found else {}
            best = {key: objects[0][key] if objects else None for key in ("class", "probability")}
            described.append({**best, "top": objects})
        return described

    def placed(self, said: dict[str, Any], size: tuple[int, int], card: Card) -> dict[str, Any]:
        if size[::-1] == card.full_shape:  # which `window` would take for prepared
            card = replace(card, full_size=None)
        left, top, right, _ = window(size, card)
        for each in said["top"]:
            for key in each.keys() & {"corners", "keypoints"}:
                points = each[key].clone()
                points[:, :2] = points[:, :2] * (right - left) / card.shape[1] + torch.tensor([left, top])
                each[key] = points.tolist()
            corners = torch.tensor(each["corners"] if self._head.kind == "obb" else each.pop("corners"))
            each["box"] = (
                torch.cat([corners.amin(0), corners.amax(0)]).clamp_min(0).minimum(torch.tensor(size * 2)).tolist()
            )
        return said

    def picture(self, values: Any, card: Card) -> Image.Image | None:
        if isinstance(values, Found):
            return drawn(255 * values.images[0], self._objects(values, _MOST_SHOWN, _SHOWN), card.classes or ())
        if isinstance(values, torch.Tensor):  # a row of classes, for a legend, which names on the boxes make needless
            return None
        batch = values.collated(CPU)
        return drawn(batch["img"][0], self._validator(CPU)._prepare_batch(0, batch), card.classes or ())
