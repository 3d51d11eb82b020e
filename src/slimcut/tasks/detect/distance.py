"""How far a detector's outputs are from the original's. Plain squares would count only the pixels of empty anchors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from slimcut.pruning.distance import Distance, Outputs, nudged, relative_change
from slimcut.yolo import Head

_FAINT = 0.01  # a probability under which changes count less and less, or empty anchors would outweigh the objects
_SCALE = 180  # with which a distance costs about as many points of mAP as it does of a classifier's accuracy
_PLACE, _EXTRA = 8.0, 3.0  # for a move by the box's own size; for mask coefficients and angles
_SURE, _MOST, _OVERLAP = 0.25, 50, 0.7  # which of the original's objects stand for labels, and Ultralytics' NMS
_SHIFT = 3 / 320  # of the side


def _angle(chances: torch.Tensor) -> torch.Tensor:
    """A probability on the scale where a squared change is twice the KL divergence, and stays bounded."""
    return 2 * (_FAINT + (1 - 2 * _FAINT) * chances.clamp(0, 1)).sqrt().asin()


@dataclass(frozen=True, kw_only=True)
class DetectionDistance(Distance):
    """An output of three axes is (images, box and classes and extras, anchors); one of four is mask prototypes."""

    head: Head
    weights: tuple[float, ...]  # for each class
    is_sparse: bool = True

    def terms(self, number: int, original: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        old, new, end = original.detach().float(), output.float(), 4 + len(self.weights)
        if old.ndim != 3:
            return relative_change(old, new - old)
        weights = old.new_tensor(self.weights)[:, None]
        classes = (_angle(new[:, 4:end]) - _angle(old[:, 4:end])) * weights.sqrt()
        seen = (old[:, 4:end] * weights).amax(1, keepdim=True).sqrt()  # the rest counts as far as there is an object
        change, sides = new - old, old[:, 2:4].abs() + min(self.head.strides)
        parts = [classes, _PLACE * seen * change[:, :2] / sides, _PLACE / 2 * seen * change[:, 2:4] / sides]
        if self.head.kpt_shape:
            points, moves = (each[:, end:].unflatten(1, self.head.kpt_shape) for each in (old, change))
            shown = (points[:, :, 2:] if points.shape[2] == 3 else 1) ** 0.5 * seen[:, None] / len(points[0]) ** 0.5
            parts.append((2 * _PLACE * shown * moves[:, :, :2] / sides.mean(1, keepdim=True)[:, None]).flatten(1, 2))
            parts.append((_EXTRA * seen[:, None] * moves[:, :, 2:] / len(points[0]) ** 0.5).flatten(1, 2))
        elif self.head.kind == "segment":
            parts.append(_EXTRA * seen * change[:, end:] / (old[:, end:].norm(dim=1, keepdim=True) + 1e-6))
        else:
            parts.append(_EXTRA * seen * change[:, end:])
        return torch.cat(parts, 1).flatten() / math.sqrt(_SCALE)

    def follows(self, original: Sequence[int], smaller: Sequence[int]) -> bool:
        return tuple(original[:2]) == tuple(smaller[:2])

    def between(self, originals: Outputs, outputs: Outputs) -> float:
        """A smaller input has other anchors, so the objects are compared: by the mAP against the original's."""
        scale = math.sqrt(originals[0][0].shape[2] / outputs[0][0].shape[2])
        return self._disagreement(originals, outputs, scale, 0)

    def noise(
        self, originals: Outputs, batches: Sequence[torch.Tensor], run: Callable[[torch.Tensor], list[torch.Tensor]]
    ) -> float:
        outputs = [run(nudged(each, _SHIFT)[0]) for each in batches]
        return self._disagreement(originals, outputs, 1, nudged(batches[0], _SHIFT)[1])

    def _objects(self, anchors: torch.Tensor, least: float, most: int) -> tuple[torch.Tensor, ...]:
        """Corners, classes and probabilities, the surest first."""
        from torchvision.ops import batched_nms, box_convert  # slow to import

        chances, classes = anchors[4 : 4 + len(self.weights)].float().nan_to_num().max(0)
        kept = chances.topk(min(len(chances), 10 * most)).indices
        kept = kept[chances[kept] >= least]
        boxes = box_convert(anchors[:4, kept].T.float().nan_to_num(), "cxcywh", "xyxy")
        best = batched_nms(boxes, chances[kept], classes[kept], _OVERLAP)[:most]
        return boxes[best], classes[kept][best], chances[kept][best]

    def _disagreement(self, originals: Outputs, outputs: Outputs, scale: float, shift: float) -> float:
        """Squared, since it grows about as the root of an error's variance, and variances add up."""
        from torchvision.ops import box_iou

        old, new = ([image for each in side for image in each[0].cpu()] for side in (originals, outputs))
        least = min(_SURE, max(float(each[4 : 4 + len(self.weights)].max()) for each in old) / 2)
        weights, thresholds = torch.tensor(self.weights), torch.linspace(0.5, 0.95, 10)
        found, wanted = [], 0.0
        for theirs, ours in zip(old, new, strict=True):
            (truths, kinds, _), (boxes, classes, chances) = (
                self._objects(theirs, least, _MOST),
                self._objects(ours, 0, 2 * _MOST),
            )
            fits = box_iou(truths, scale * boxes + shift) * (kinds[:, None] == classes) >= thresholds[:, None, None]
            right = (fits & (fits.cumsum(2) == 1)).any(1)  # each object goes to the surest box that fits it
            found.append(torch.cat([chances[None], weights[classes][None], right]))
            wanted += float(weights[kinds].sum())
        table = torch.cat(found, 1)
        table = table[:, table[0].argsort(descending=True, stable=True)]
        gains = table[2:] * table[1]
        precision = (gains * gains.cumsum(1) / table[1].cumsum(0)).sum(1).mean()
        return (1 - min(1, float(precision) / (wanted or 1))) ** 2
