"""What keeps a classifier that trains from scratch for many epochs from learning its images by heart.

It sees them distorted, and it learns its own mean answer for each, over the views of earlier epochs, beside the label.
That ensemble costs no forward pass. A short run has too little time to fit even the plain images, and gets neither.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from slimcut.augmentation import distorted
from slimcut.data.batches import Batches
from slimcut.tasks import Classify, Task
from slimcut.training.schedule import Schedule
from slimcut.training.team import Team

_FEW_EPOCHS, _MANY_EPOCHS = 15, 30  # between which "auto" rises from nothing to its whole
_SELF_DISTILLED = 0.5  # of the loss
_RENEWAL = 0.3  # the last epoch's share of the mean
_RECALL_FROM, _DISTORT_UNTIL = 0.3, 0.9  # of the stage. Its end settles on images as they will really come
_MOST_SCORES = 8_000_000  # images times classes, since every checkpoint holds them


@dataclass(frozen=True)
class Phase:
    distorts: bool
    recalled: float  # the share of the loss


class Regulariser:
    """`rows` are the positions of a batch's images in the data. Tensors change in place, as a CUDA graph needs."""

    def __init__(self, data: Batches, distort: float, self_distill: float, team: Team) -> None:
        self.distort, self._self_distill, self._team = distort, self_distill, team
        self._strengths = torch.full((len(data),), distort, dtype=torch.float32, device=data.device)
        shape = len(data) * bool(self_distill), len(data.card.classes or ())
        self.means, self._fresh = (torch.zeros(shape, device=data.device) for _ in range(2))

    def allow(self, images: torch.Tensor) -> None:
        """Distort only these from now on."""
        self._strengths.copy_(self.distort * images)

    def phase(self, done: float) -> Phase:
        return Phase(bool(self.distort) and done < _DISTORT_UNTIL, self._self_distill * (done >= _RECALL_FROM))

    def inputs(self, images: torch.Tensor, rows: torch.Tensor, phase: Phase) -> torch.Tensor:
        return distorted(images, self._strengths[rows]) if phase.distorts else images

    def loss(self, by_labels: torch.Tensor, outputs: torch.Tensor, rows: torch.Tensor, phase: Phase) -> torch.Tensor:
        if self._self_distill:
            self._fresh.index_copy_(0, rows, outputs.detach().float())
        if not phase.recalled:
            return by_labels
        return by_labels.lerp(F.cross_entropy(outputs, self.means[rows].softmax(1)).to(by_labels.dtype), phase.recalled)

    def settle(self) -> None:
        """Take in every rank's answers. An epoch shows each image once, so doing that early changes nothing."""
        if self._self_distill:
            fresh = self._team.summed(self._fresh).to(self.means.device)
            seen = fresh.any(1, keepdim=True) & fresh.isfinite().all(1, keepdim=True)  # float16 may have overflowed
            self.means.copy_(self.means.lerp(fresh, _RENEWAL).where(seen, self.means))
            self._fresh.zero_()


def regulariser_for(task: Task, data: Batches, schedule: Schedule, epochs: float, team: Team) -> Regulariser | None:
    """For a stage of about so many epochs. Not for a subclass, whose targets may change from one epoch to the next."""
    if type(task) is not Classify:
        return None
    length = min(1, max(0, (epochs - _FEW_EPOCHS) / (_MANY_EPOCHS - _FEW_EPOCHS)))
    fits = len(data) * len(data.card.classes or ()) <= _MOST_SCORES
    # Whoever sets the shift has chosen how far images may move.
    distort = length * (schedule.shift == "auto") if schedule.distort == "auto" else schedule.distort
    self_distill = length * fits * _SELF_DISTILLED if schedule.self_distill == "auto" else schedule.self_distill
    return Regulariser(data, distort, self_distill, team) if distort or self_distill else None
