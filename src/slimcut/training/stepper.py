"""One step of training, on one device or on each of a team's."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slimcut.augmentation import spliced
from slimcut.card import card_of
from slimcut.data.batches import Batches
from slimcut.devices import cpu_has, own_chance
from slimcut.graph._dispatch import BatchNorm
from slimcut.graph.activation import final_activation
from slimcut.graph.example import tensors_in
from slimcut.graph.layers import layer_call, macs_of
from slimcut.graph.layout import set_format, use_fast_format
from slimcut.graph.record import record_eval
from slimcut.graph.state import batch_norms
from slimcut.tasks import Task
from slimcut.training.distillation import Teacher, scaled
from slimcut.training.freezing import first_blocks
from slimcut.training.head import in_own_units
from slimcut.training.optimisers import optimisers_for
from slimcut.training.regularising import Phase, Regulariser
from slimcut.training.replaying import Replayed
from slimcut.training.schedule import Schedule
from slimcut.training.shortcuts import Shortcuts
from slimcut.training.team import ALONE, Team

_AUXILIARY_WEIGHT = 0.3  # for extra heads that run only in training, as in GoogLeNet
_TEACHER_BATCHES = 4  # on which its feature maps are matched to the student's
_MOST_GRADIENT = 10.0
_MEMORIES, _MOST_MOMENTUM = 20, 0.3  # how often in a stage BatchNorm's running statistics are renewed
STEADY_STEPS = 200  # from here on, that leaves the usual momentum as it is
_LARGE, _DENSE = 96 * 96, 250  # pixels; MACs for each value that a layer gives
_TAUGHT = 0.9  # the teacher's share of the loss, from which a CPU may train in bfloat16
_HELD = (int, float, torch.Tensor)


def half_type(device: torch.device) -> torch.dtype | None:
    """The type for mixed precision, if the device gains by it."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _gains_by_bfloat16(model: nn.Module, example: torch.Tensor) -> bool:
    """On a CPU that has it, if the time goes to multiplications and not to moving feature maps."""
    layers = [op for op in record_eval(model, example).ops if layer_call(op)]
    values = sum(math.prod(op.outputs[0].shape) for op in layers)
    return cpu_has("avx512_bf16") and example[0, 0].numel() >= _LARGE and sum(map(macs_of, layers)) > _DENSE * values


class Stepper:
    """A model in training: its optimisers, its frozen layers and its teacher."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        schedule: Schedule,
        frozen: set[str],
        example: torch.Tensor,
        team: Team,
        teacher: Teacher | None,
    ) -> None:
        self.model, self.task, self.schedule, self.example = model, task, schedule, example
        self.teacher = teacher
        self.regulariser: Regulariser | None = None
        self._phase = Phase(False, 0)
        self._frozen_norms = [
            module
            for name, module in model.named_modules()
            if isinstance(module, BatchNorm) and f"{name}.running_mean" in frozen
        ]
        self._norms = batch_norms(model)
        self._momenta = [(norm, norm.momentum) for norm in self._norms if norm.momentum is not None]
        self._activation = final_activation(model, example, train=True)
        self.optimisers = optimisers_for(model, schedule)
        self.wrapped = DistributedDataParallel(model, find_unused_parameters=True) if team.size > 1 else model
        self._half = half_type(example.device)
        if example.is_cpu and teacher and float(schedule.distill) >= _TAUGHT and _gains_by_bfloat16(model, example):
            self._half = torch.bfloat16
        self._scaler = torch.GradScaler(example.device.type, enabled=self._half == torch.float16)
        self._parameters, self.passes = list(model.parameters()), Replayed(self._differentiate, self._numbers)

    def _pace(self, done: float, total_steps: float) -> bool:
        """Set the rate and the BatchNorms' modes. Returns whether they all stand still."""
        schedule = self.schedule
        self.lr, still = schedule.gentle_rate(done, total_steps)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.lr
            if isinstance(optimiser, torch.optim.SGD):  # its first group is all but BatchNorm
                optimiser.param_groups[0]["lr"] = min(self.lr, schedule.settled_rate(done * total_steps))
        for norm in self._norms:  # past nn.Module's slow __setattr__, since this runs at every step
            vars(norm)["training"] = not still and norm not in self._frozen_norms
        for norm, momentum in self._momenta:  # or a short stage would end with the statistics of its start
            vars(norm)["momentum"] = max(momentum, min(_MOST_MOMENTUM, _MEMORIES / total_steps))
        return still

    def _differentiate(self, images: torch.Tensor, targets: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
        task, regulariser = self.task, self.regulariser
        images = regulariser.inputs(images, rows[0], self._phase) if regulariser else images
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        mixed = torch.autocast(images.device.type, self._half, cache_enabled=False) if self._half else nullcontext()
        with mixed, Shortcuts() if images.is_cpu else nullcontext():
            forward = (images, self.wrapped, self._activation)
            result, taught = self.teacher.compare(*forward) if self.teacher else (self.wrapped(images), None)
            (first, *auxiliary), outputs = tensors_in(result), task.read(result, images, self._activation)
            labelled = taught is None or self.schedule.distill != 1
            loss = task.training_loss(outputs, targets, self.schedule.label_smoothing) if labelled else taught
            assert loss is not None
            if regulariser:
                loss = regulariser.loss(loss, outputs, rows[0], self._phase)
            if taught is not None:
                loss = loss.lerp(taught.to(loss.dtype), float(self.schedule.distill))
            # DDP waits for a gradient through every output, even one that the loss has no use for.
            extra = sum(
                task.loss(task.read(each, images, None), targets)
                if labelled and each.shape == first.shape and torch.is_tensor(outputs)
                else 0 * each.float().mean()
                for each in auxiliary
            )
        self._scaler.scale(loss + _AUXILIARY_WEIGHT * extra).backward()
        score, loss = task.batch_score(outputs.detach(), targets) if labelled else None, loss.detach().float()
        return torch.stack([loss, torch.nan * loss if score is None else score])

    def _numbers(self) -> list[object]:
        """What the model and the task hold in Python, such as a count of steps, which a replay would not move."""
        held = (value for each in (self.task, *self.model.modules()) for value in vars(each).values())
        return [id(each) if isinstance(each, torch.Tensor) else each for each in held if isinstance(each, _HELD)]

    def step(
        self,
        images: torch.Tensor,
        targets: torch.Tensor,
        done: float,
        total_steps: float,
        penalise: Callable[[], None],
        *rows: torch.Tensor,
    ) -> torch.Tensor:
        """Returns the batch's loss, and its score or NaN. A regulariser needs the images' `rows` in the data."""
        still, key = self._pace(done, total_steps), None
        self._phase = self.regulariser.phase(done) if self.regulariser else self._phase
        if self.wrapped is self.model and total_steps >= STEADY_STEPS and torch.is_tensor(targets):
            places = tuple(each.data_ptr() for each in self._parameters)  # a cut moves them
            key = images.shape, still, self._phase, places
        if self.teacher and self.teacher.by_scores:
            images = spliced(images)
        figures: torch.Tensor = self.passes(key, images.device, images, targets, *rows)
        for optimiser in self.optimisers:
            self._scaler.unscale_(optimiser)  # first, or the penalty would be divided by the scale too
        penalise()
        if still:  # nothing else holds the activations in range
            nn.utils.clip_grad_norm_(self._parameters, _MOST_GRADIENT)
        for optimiser in self.optimisers:
            self._scaler.step(optimiser)
        self._scaler.update()
        return figures

    def state_dict(self) -> dict[str, Any]:
        optimisers = [each.state_dict() for each in self.optimisers]
        return {"model": self.model.state_dict(), "optimisers": optimisers, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
            for parameter, held in optimiser.state.items():  # in the parameter's layout, or sums would round otherwise
                shaped = [key for key, value in held.items() if getattr(value, "shape", None) == parameter.shape]
                held.update({key: torch.empty_like(parameter).copy_(held[key]) for key in shaped})


@contextmanager
def stepping(
    model: nn.Module,
    task: Task,
    data: Batches,
    schedule: Schedule,
    unpruned: nn.Module | None = None,
    team: Team = ALONE,
) -> Iterator[Stepper]:
    """Move the model to the data's device in its fastest layout; afterwards it is back on the CPU, in eval mode."""
    own, given = card_of(model).shape if unpruned else data.card.shape, data.card.shape  # the teacher's may be larger
    scale = own[0] / given[0], own[1] / given[1]
    example = scaled(next(data.shuffled(2, seed=0))[0], scale)
    frozen = first_blocks(model, example.cpu(), schedule.freeze)
    use_fast_format(model, example.cpu())
    momenta = [(norm, norm.momentum) for norm in batch_norms(model)]
    thawed = [parameter for name, parameter in model.named_parameters() if name in frozen and parameter.requires_grad]
    for parameter in thawed:
        parameter.requires_grad_(False)
    try:
        with in_own_units(model.to(data.device), example, task), own_chance(data.device):
            teacher = None
            if unpruned is not None and schedule.distill:
                batches = islice(data.shuffled(schedule.batch_size, seed=0), _TEACHER_BATCHES)
                teacher = Teacher(
                    unpruned, model, task, [images for images, _ in batches], schedule.distill == 1, scale
                )
            yield Stepper(model, task, schedule, frozen, example, team, teacher)
    finally:
        for norm, momentum in momenta:
            norm.momentum = momentum
        model.zero_grad()
        set_format(model.cpu().eval(), torch.contiguous_format)
        for parameter in thawed:
            parameter.requires_grad_(True)
