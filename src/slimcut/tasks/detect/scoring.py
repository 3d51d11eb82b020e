"""Mean average precision, by Ultralytics' own validator, as one row for each image so that any subset has a score."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from slimcut.yolo import Head, ultralytics

SIZES = {"small": 32**2, "medium": 96**2, "large": np.inf}  # COCO's, in the pixels of the image's file
_VALIDATORS = {"detect": "Detection", "segment": "Segmentation", "pose": "Pose", "obb": "OBB"}
_MATCHES = {"segment": "tp_m", "pose": "tp_p"}
_BITS = 1 << np.arange(10)  # one for each threshold of overlap
_COLUMNS = CHANCE, CLASS, SIZE, BOX, OWN = range(5)


@cache
def validator(head: Head, classes: int, device: torch.device) -> Any:
    """It is used only to decode and to match, so it reads and writes no file."""
    kind = getattr(ultralytics(f"models.yolo.{head.kind}"), f"{_VALIDATORS[head.kind]}Validator")
    made = kind(save_dir=Path(gettempdir()), args={"task": head.kind, "plots": False})
    made.device, made.data = device, {"kpt_shape": list(head.kpt_shape or ()), "kpt_oks_sigmas": head.kpt_oks_sigmas}
    made.init_metrics(SimpleNamespace(names={number: str(number) for number in range(classes)}))
    return made


def found_in(
    judge: Any, anchors: torch.Tensor, prototypes: torch.Tensor | None, most: int, least: float | None = None
) -> Any:
    """One image's objects. Its NMS has a time limit, after which it would skip the rest of a batch."""
    usual, judge.args.max_det = judge.args.conf, most
    judge.args.conf = least or usual
    try:
        anchors = anchors[None].clone()
        return judge.postprocess(anchors if prototypes is None else [anchors, prototypes[None]])[0]
    finally:
        judge.args.conf = usual


def row_of(judge: Any, found: Any, batch: Any, most: int) -> torch.Tensor:
    """The columns for each of `most` objects that may be found, and then the labels of each class and size."""
    truth = judge._prepare_batch(0, batch)
    matches, gain = judge._process_batch(found, truth), np.prod(truth["ratio_pad"][0])
    rotated = judge.args.task == "obb"
    areas = [
        (boxes[:, 2:4] - (0 if rotated else boxes[:, :2])).prod(1).cpu().numpy() / gain
        for boxes in (found["bboxes"], truth["bboxes"])
    ]
    ours, theirs = (np.searchsorted([*SIZES.values()], each, "right").clip(max=len(SIZES) - 1) for each in areas)
    if (right := matches["tp"][:, 0]).any():  # it counts under the size of the object that it has found
        overlap = getattr(ultralytics("utils.metrics"), "batch_probiou" if rotated else "box_iou")
        nearest = (overlap(truth["bboxes"], found["bboxes"]) * (truth["cls"][:, None] == found["cls"])).argmax(0)
        ours = np.where(right, theirs[nearest.cpu().numpy()], ours)
    table, counts = np.zeros((most, len(_COLUMNS)), np.float32), np.zeros((judge.nc, len(SIZES)), np.float32)
    bits = (matches[key] @ _BITS for key in ("tp", _MATCHES.get(judge.args.task, "tp")))
    table[: len(ours)] = np.stack([found["conf"].cpu().numpy(), found["cls"].cpu().numpy(), ours, *bits], 1)
    np.add.at(counts, (truth["cls"].long().cpu().numpy(), theirs), 1)
    return torch.from_numpy(np.append(table, counts))


@dataclass(frozen=True)
class Table:
    rows: torch.Tensor
    classes: int

    @property
    def labels(self) -> torch.Tensor:
        """By image, class and size."""
        return self.rows[:, -self.classes * len(SIZES) :].reshape(-1, self.classes, len(SIZES))

    def precisions(self, column: int = OWN, size: int | None = None) -> np.ndarray:
        """Average precision by class and threshold, which is NaN for a class that has no label."""
        found = self.rows[:, : -self.classes * len(SIZES)].reshape(-1, len(_COLUMNS)).numpy()
        found = found[(found[:, CHANCE] > 0) & (True if size is None else found[:, SIZE] == size)]
        counts = (self.labels.sum(2) if size is None else self.labels[..., size]).sum(0).long().numpy()
        result = np.full((self.classes, len(_BITS)), np.nan)
        if counts.any():
            right, labels = (found[:, column].astype(int)[:, None] & _BITS) > 0, np.arange(self.classes).repeat(counts)
            result[counts > 0] = ultralytics("utils.metrics").ap_per_class(
                right, found[:, CHANCE], found[:, CLASS], labels
            )[5]
        return result


def mean_of(precisions: np.ndarray) -> float | None:
    return None if np.isnan(precisions).all() else float(np.nanmean(precisions))
