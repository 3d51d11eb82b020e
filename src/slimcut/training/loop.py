"""Train a classifier for a number of epochs or of seconds. Sparse training and fine-tuning are both this loop."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import BatchNorm
from slimcut.graph.example import tensors_in
from slimcut.graph.layout import set_format, use_fast_format
from slimcut.graph.state import batch_norms
from slimcut.progress import log, progress_bar
from slimcut.training.distillation import Teacher
from slimcut.training.freezing import first_blocks
from slimcut.training.schedule import Schedule
from slimcut.training.sparsity import NEAR_ZERO, Penalty, gamma_magnitudes, share_near_zero
from slimcut.units import format_duration

_AUXILIARY_WEIGHT = 0.3  # for extra heads that run only in training, as in GoogLeNet
_TEACHER_BATCHES = 4  # on which its feature maps are matched to the student's
_MOST_GRADIENT = 10.0
_HEARTBEAT = 120  # seconds without a line after which a long epoch says where it is


class TrainingData(Protocol):
    def steps(self, batch_size: int) -> int: ...

    def shuffled(self, batch_size: int, flip: bool, shift: float) -> Iterable[tuple[torch.Tensor, torch.Tensor]]: ...


@dataclass(frozen=True)
class Epoch:
    epoch: float
    loss: float
    train_accuracy: float
    val_accuracy: float
    near_zero: float  # the share of |gamma| under 0.01
    lr: float
    l1: float
    seconds: float
    advice: str | None


class _Stepper:
    """A model in training: its optimiser, its frozen layers and its teacher."""

    def __init__(
        self, model: nn.Module, schedule: Schedule, frozen: set[str], device: torch.device, teacher: Teacher | None
    ) -> None:
        self.model, self.schedule, self.device, self._teacher = model, schedule, device, teacher
        self._frozen_norms = [
            module
            for name, module in model.named_modules()
            if isinstance(module, BatchNorm) and f"{name}.running_mean" in frozen
        ]
        self._norms = batch_norms(model)
        in_norms = {parameter for norm in self._norms for parameter in norm.parameters(recurse=False)}
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not trainable:
            raise SlimcutError("Every parameter of the model is frozen, so there is nothing to train.")
        groups = [
            {"params": [each for each in trainable if each not in in_norms], "weight_decay": schedule.weight_decay},
            {"params": [each for each in trainable if each in in_norms], "weight_decay": 0.0},
        ]
        nesterov = schedule.nesterov and schedule.momentum > 0
        self._optimiser = torch.optim.SGD(groups, schedule.lr, schedule.momentum, nesterov=nesterov, foreach=True)

    def _pace(self, done: float, total_steps: float) -> bool:
        """Set the rate and the BatchNorms' modes. Returns whether they all stand still."""
        schedule = self.schedule
        self.lr, still = schedule.gentle_rate(done, total_steps) if self._teacher else (schedule.rate(done), False)
        for group in self._optimiser.param_groups:
            group["lr"] = self.lr
        for norm in self._norms:
            norm.training = not still and norm not in self._frozen_norms
        return still

    def step(
        self, images: torch.Tensor, labels: torch.Tensor, done: float, total_steps: float, penalise: Callable[[], None]
    ) -> torch.Tensor:
        """Returns the batch's loss and accuracy."""
        still = self._pace(done, total_steps)
        images, labels = images.to(self.device), labels.to(self.device)
        result, taught = self._teacher.compare(images) if self._teacher else (self.model(images), None)
        logits, *auxiliary = tensors_in(result)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.schedule.label_smoothing)
        if taught is not None:
            loss = loss.lerp(taught, self.schedule.distill)
        extra = sum(F.cross_entropy(each, labels) for each in auxiliary if each.shape == logits.shape)
        self._optimiser.zero_grad()
        (loss + _AUXILIARY_WEIGHT * extra).backward()
        penalise()
        if still:  # nothing else holds the activations in range
            nn.utils.clip_grad_norm_(self.model.parameters(), _MOST_GRADIENT)
        self._optimiser.step()
        return torch.stack([loss.detach(), (logits.argmax(1) == labels).float().mean()])


@contextmanager
def _training(
    model: nn.Module, data: TrainingData, schedule: Schedule, device: torch.device, unpruned: nn.Module | None = None
) -> Iterator[_Stepper]:
    """Move the model to the device in its fastest layout; afterwards it is back on the CPU, in eval mode."""
    example = next(iter(data.shuffled(2, False, 0)))[0]
    frozen = first_blocks(model, example, schedule.freeze)
    use_fast_format(model, example)
    thawed = [parameter for name, parameter in model.named_parameters() if name in frozen and parameter.requires_grad]
    for parameter in thawed:
        parameter.requires_grad_(False)
    try:
        model.to(device)
        teacher = None
        if unpruned is not None and schedule.distill:
            batches = [images for images, _ in islice(data.shuffled(schedule.batch_size, False, 0), _TEACHER_BATCHES)]
            teacher = Teacher(unpruned, model, batches, device)
        yield _Stepper(model, schedule, frozen, device, teacher)
    finally:
        model.zero_grad()
        set_format(model.cpu().eval(), torch.contiguous_format)
        for parameter in thawed:
            parameter.requires_grad_(True)


def train(
    model: nn.Module,
    data: TrainingData,
    validate: Callable[[nn.Module], float],
    schedule: Schedule,
    device: torch.device,
    seconds: float | None = None,
    label: str = "train",
    sparsity: float = 0.5,
    teacher: nn.Module | None = None,
) -> list[Epoch]:
    """Train in place, for `schedule.epochs`; or, given `seconds`, until then or `schedule.max_epochs`.

    The schedule follows whichever of the two is further along, so it always runs to its end.
    `sparsity` is the share of gammas that an automatic penalty should bring to zero.
    `teacher` is the model to distil from, if the schedule does.
    """
    per_epoch = data.steps(schedule.batch_size)
    most_steps = per_epoch * schedule.most_epochs(seconds is not None)
    history: list[Epoch] = []
    start = spoke = time.monotonic()
    steps, done = 0, 0.0

    def time_left() -> str:
        return format_duration((time.monotonic() - start) * (1 - done) / done)

    with _training(model, data, schedule, device, teacher) as stepper, progress_bar(label) as advance:
        penalty = Penalty(model, schedule, sparsity)
        while done < 1:
            model.train()
            totals, first = torch.zeros(2, device=device), steps
            for images, labels in data.shuffled(schedule.batch_size, schedule.flip, schedule.shift):
                total_steps = steps / done if done else most_steps
                totals += stepper.step(images, labels, done, total_steps, partial(penalty.apply, done, total_steps))
                steps += 1
                done = min(1, max(steps / most_steps, (time.monotonic() - start) / seconds if seconds else 0))
                advance(done)
                if done >= 1:
                    break
                if time.monotonic() - spoke > _HEARTBEAT:
                    log.info(f"{label} is {done:.0%} done, {time_left()} left")
                    spoke = time.monotonic()
            loss, accuracy = (totals / (steps - first)).tolist()
            if not math.isfinite(loss):
                raise SlimcutError(f"The loss became {loss} in {label}. Lower the learning rate, now {schedule.lr:g}.")
            epoch = Epoch(
                epoch=steps / per_epoch,
                loss=loss,
                train_accuracy=accuracy,
                val_accuracy=validate(model),
                near_zero=share_near_zero(gamma_magnitudes(model)),
                lr=stepper.lr,
                l1=penalty.strength,
                seconds=time.monotonic() - start,
                advice=penalty.advice(done),
            )
            history.append(epoch)
            log.info(
                f"{label} epoch {round(epoch.epoch, 1):g}: loss {loss:.3f}, accuracy {accuracy:.1%} train and "
                f"{epoch.val_accuracy:.1%} validation, |gamma| < {NEAR_ZERO}: {epoch.near_zero:.1%}, {time_left()} left"
            )
            spoke = time.monotonic()
            if epoch.advice:
                log.warning(epoch.advice)
    return history


def seconds_per_epoch(model: nn.Module, data: TrainingData, schedule: Schedule, device: torch.device) -> float:
    """Time a few steps on a copy, without disturbing the random state."""
    times = []
    with torch.random.fork_rng(devices=()), _training(copy.deepcopy(model), data, schedule, device) as stepper:
        stepper.model.train()
        for images, labels in islice(data.shuffled(schedule.batch_size, schedule.flip, schedule.shift), 4):
            start = time.monotonic()
            stepper.step(images, labels, 0, 1, lambda: None).tolist()
            times.append(time.monotonic() - start)
    return min(times) * data.steps(schedule.batch_size)
