"""The settings of one training stage, and its learning rate as a function of the share done."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from slimcut.errors import SlimcutError

_LOW_RATE = 0.1  # of the peak
_SMALLEST_BATCH = 16
_MOST_DISTORTION = 3  # beyond it, colours would be inverted


@dataclass(frozen=True)
class Schedule:
    """Everything counted in epochs refers to `epochs`, and scales when a time limit stretches or shortens the stage."""

    epochs: int
    max_epochs: int  # how far a time limit may stretch the stage
    batch_size: int
    fewest_steps: int  # a stage that would have fewer takes smaller batches
    optimizer: Literal["auto", "sgd", "adamw", "muon", "muon-adamw"]
    lr: float
    momentum: float
    nesterov: bool
    weight_decay: float
    decay: Literal["cosine", "step"]
    milestones: tuple[float, ...]  # with step decay, the epochs at which the rate is divided by 10
    warmup: float  # the share of the stage over which the rate rises
    settling: int  # the fewest steps over which SGD's rate for weights rises, however short the stage; 0 for none
    label_smoothing: float
    flip: bool | Literal["auto"]  # "auto": for the classes whose labels survive it
    shift: float | Literal["auto"]
    zoom: float  # an image is enlarged by up to this share
    jitter: float  # its brightness and contrast change by up to this share
    l1: float | Literal["auto"]
    l1_after: float  # epochs without the penalty
    freeze: int  # conv blocks
    distill: float | Literal["auto"]  # the share of the loss that comes from the teacher, if there is one
    full_rate_steps: int  # a stage of fewer steps runs at a lower rate; 0 turns this off
    window: float = 1.0  # the share of each side that a step sees, at the same scale
    distort: float | Literal["auto"] = 0  # the strength of turns, stretches and changes of colour, for classes
    self_distill: float | Literal["auto"] = 0  # the share of the loss that comes from the model's earlier answers

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise SlimcutError(f"{name} must be 0 or more, not {value}.")
        for name in ("momentum", "warmup", "label_smoothing", "shift", "self_distill"):
            if getattr(self, name) != "auto" and getattr(self, name) >= (0.5 if name == "shift" else 1):
                raise SlimcutError(f"{name} must be under {0.5 if name == 'shift' else 1}, not {getattr(self, name)}.")
        if self.distill != "auto" and self.distill > 1:
            raise SlimcutError(f"distill is a share from 0 to 1, not {self.distill}.")
        if self.distort != "auto" and self.distort > _MOST_DISTORTION:
            raise SlimcutError(f"distort is a strength from 0 to {_MOST_DISTORTION}, not {self.distort}.")
        if not 0 < self.window <= 1:
            raise SlimcutError(f"window is a share above 0 and up to 1, not {self.window}.")
        if self.batch_size < 2 or not self.lr:
            raise SlimcutError("batch_size must be at least 2, for BatchNorm, and lr must be above 0.")

    def most_epochs(self, timed: bool) -> int:
        return max(self.epochs, self.max_epochs) if timed else self.epochs

    def for_images(self, images: float, processes: int) -> "Schedule":
        """For a stage that will see about so many images: a network learns little in a few large steps."""
        size = self.batch_size
        while images < size * self.fewest_steps and size // 2 >= max(_SMALLEST_BATCH, 2 * processes):
            size //= 2
        return replace(self, batch_size=size, lr=self.lr * math.sqrt(size / self.batch_size))

    def rate(self, done: float) -> float:
        rising = min(1, 0.01 + done / self.warmup) if self.warmup else 1
        if self.decay == "cosine":
            return self.lr * rising * (1 + math.cos(math.pi * done)) / 2
        return self.lr * rising * 0.1 ** sum(done * self.epochs >= milestone - 1e-9 for milestone in self.milestones)

    def settled_rate(self, steps: float) -> float:
        """The most that SGD may give a weight so early. Any more, and a wide untrained head diverges."""
        return self.lr * (_LOW_RATE + steps / self.settling) if self.settling else math.inf

    def gentle_rate(self, done: float, total_steps: float) -> tuple[float, bool]:
        """The rate for a model that starts near its best, and whether BatchNorm's statistics should stand still.

        A short stage has no time to repair what a high rate breaks. At a low rate, the noise of batch statistics
        costs more than a step gains.
        """
        if not self.full_rate_steps:
            return self.rate(done), False
        rate = self.rate(done) * min(1, max(_LOW_RATE, total_steps / self.full_rate_steps))
        return rate, rate <= _LOW_RATE * self.lr * 1.001

    def penalised(self, done: float) -> bool:
        return bool(self.l1) and done * self.epochs >= self.l1_after - 1e-9

    def penalised_rate(self, done: float = 1) -> float:
        """The integral of the rate from the start of the penalty to `done`: how far it has pulled on gamma."""
        points = [(index + 0.5) / 1000 for index in range(round(done * 1000))]
        return sum(self.rate(point) for point in points if self.penalised(point)) / 1000
