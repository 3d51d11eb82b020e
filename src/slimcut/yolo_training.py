"""`slimcut.yolo_trainer`: train a cut YOLO further, or shrink one to a budget, inside Ultralytics' own trainer."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from slimcut.deploy.ultralytics import stand_alone, was_cut
from slimcut.errors import SlimcutError
from slimcut.models.yolo.detector import Detector
from slimcut.pruning.budget import Amount
from slimcut.slimmer import Slimmer


def yolo_trainer(
    model: Any,
    *,
    max_size: Amount | None = None,
    max_params: Amount | None = None,
    max_macs: Amount | None = None,
    protect: Sequence[str] = (),
    round_to: int | None = None,
) -> type:
    """A class for `model.train(trainer=...)`, where `model` is an `ultralytics.YOLO`. See docs/yolo.md."""
    if getattr(model, "task", None) not in ("detect", "segment", "pose", "obb") or not hasattr(model, "task_map"):
        raise SlimcutError("yolo_trainer takes an ultralytics.YOLO for detection, segmentation, pose or OBB.")
    theirs = model.task_map[model.task]["trainer"]
    if (max_size, max_params, max_macs) == (None, None, None):
        return type("KeepingTrainer", (_Keeping, theirs), {})
    goal = {
        "max_size": max_size,
        "max_params": max_params,
        "max_macs": max_macs,
        "protect": protect,
        "round_to": round_to,
    }
    return type("SlimmingTrainer", (_Slimming, theirs), {"goal": goal})


class _Keeping:
    def get_model(self: Any, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        if weights is None or not was_cut(weights):
            return super().get_model(cfg=cfg, weights=weights, verbose=verbose)  # type: ignore[misc]
        if weights.model[-1].nc != self.data["nc"]:
            raise SlimcutError(
                f"The model has {weights.model[-1].nc} classes, and the data has {self.data['nc']}. After --classes, "
                f"train on the data.yaml that lies beside model.pt."
            )
        return copy.deepcopy(weights).float()


class _Slimming(_Keeping):
    goal: dict[str, Any]

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for name in ("resume", "time", "compile", "distill_model"):
            if getattr(self.args, name):
                raise SlimcutError(f"A YOLO cannot shrink to a budget with `{name}`. Leave that out.")
        if self.world_size > 1:
            raise SlimcutError("A YOLO shrinks to a budget on one device.")
        self._slimmer = None

    def run_callbacks(self: Any, event: str) -> None:
        """Not as callbacks of its own, which the YOLO object would keep for its next training."""
        if event == "on_train_batch_start" and (self._slimmer is None or self._trains is not self.optimizer):
            example = torch.rand(2, self.data["channels"], self.args.imgsz, self.args.imgsz)
            steps, self._trains = self.epochs * len(self.train_loader), self.optimizer  # a new one, if memory ran out
            self._slimmer = Slimmer(
                Detector(self.model), example, self.optimizer, steps=steps, ema=Detector(self.ema.ema), **self.goal
            )
        if event == "on_train_batch_end" and self._slimmer.step():
            self.ema._pairs = None  # its cache of the tensors from before the cut
        super().run_callbacks(event)  # type: ignore[misc]

    def validate(self: Any) -> Any:
        """A model that is still over its budget is never the best, and never ends the training."""
        result = super().validate()  # type: ignore[misc]
        if not self._slimmer.finished:
            self.best_fitness = None
            return result[0], None
        return result

    def save_model(self: Any) -> Any:
        average, best = self.ema.ema, self.best
        self.ema.ema, self.best = stand_alone(average), best if self._slimmer.finished else self.last
        try:
            return super().save_model()  # type: ignore[misc]
        finally:
            self.ema.ema, self.best = average, best
