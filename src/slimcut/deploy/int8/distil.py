"""Train a simulation to give the float network's outputs, with the rounding in the loop.

Weights move in units of their step, and the grids stand still: learning them narrowed them, and lost accuracy.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from slimcut.deploy.int8.simulation import Simulation
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.program import Program
from slimcut.deploy.samples import Samples
from slimcut.devices import CPU
from slimcut.progress import log, progress_bar
from slimcut.pruning.distance import Distance

_RATE, _WARMUP = 0.004, 0.03
_BIAS_UNIT = 0.1  # of what one step of each input does to the output
_TRIALS = 0.5, 0.75, 1.0  # shares of the training after which it is compared on unseen images
_CHECKPOINT_SECONDS = 15.0


@dataclass(frozen=True)
class Lessons:
    batches: Callable[[int], Iterable[Inputs]]  # on the device, from that step on, with no end
    unseen: Sequence[Inputs]
    seconds: Callable[[], float]  # that are left
    most_steps: int
    device: torch.device = CPU
    resume: Mapping[str, Any] | None = None
    keep: Callable[[Mapping[str, Any]], None] = lambda state: None


class _Student:
    def __init__(self, start: Simulation, device: torch.device) -> None:
        self._start, self._program = start, start.program.to(device)
        stored, self._ends = self._program.stored, dict[str, tuple[torch.Tensor, torch.Tensor]]()
        self._units = {name: each.to(device) for name, each in start.steps.items()}
        for layer in start.placement.layers.values():
            weight = stored[layer.weight]
            limit, whole = start.placement.limit(layer, weight), (weight / self._units[layer.weight]).round()
            self._ends[layer.weight] = -limit - whole, limit - whole
            if layer.bias and layer.has_rows:
                norms = layer.rows(weight).flatten(1).norm(dim=1)
                self._units[layer.bias] = _BIAS_UNIT * start.grid(layer.node.inputs[0]).step * norms
        self.moves = {name: torch.zeros_like(stored[name], requires_grad=True) for name in self._units}

    def simulation(self) -> Simulation:
        stored = dict(self._program.stored)
        for name, move in self.moves.items():
            if name in self._ends:
                move.data.clamp_(*self._ends[name])
            whole = move + (move.round() - move).detach() if name in self._ends else move
            stored[name] = torch.addcmul(stored[name], self._units[name], whole)
        return replace(self._start, program=replace(self._program, stored=stored))


def distilled(start: Simulation, teacher: Program, distance: Distance, lessons: Lessons) -> tuple[Simulation, int]:
    """The best of the start and a few later states, with the steps that it has had."""
    if lessons.seconds() <= 0:
        return start, 0
    harm = Samples((), lessons.unseen, [teacher(each) for each in lessons.unseen], distance).harm
    begun = time.monotonic()
    best = first = harm(start), start, 0
    student, teacher, trial = _Student(start, lessons.device), teacher.to(lessons.device), time.monotonic() - begun
    steps, done = (lessons.resume["steps"], lessons.resume["done"]) if lessons.resume else (0, 0.0)
    for name, move in student.moves.items() if lessons.resume else ():
        move.data.copy_(lessons.resume["moves"][name])  # type: ignore[index]
    optimiser = torch.optim.Adam(student.moves.values(), 0, (0.9, 0.99), eps=1e-12)
    trials, saved = [each for each in _TRIALS if each > done], time.monotonic()
    with progress_bar("distilling in int8") as advance:
        for batch in lessons.batches(steps):
            last = time.monotonic()
            optimiser.param_groups[0]["lr"] = _RATE * min(done / _WARMUP, (1 + math.cos(math.pi * done)) / 2)
            targets = teacher(batch)
            with torch.enable_grad():
                optimiser.zero_grad()
                if (loss := distance.loss(targets, student.simulation()(batch))) is None:
                    break
                loss.backward()
            optimiser.step()
            spent, left = time.monotonic() - last, max(0, lessons.seconds() - trial * len(trials))
            steps += 1
            advance(done := min(1, max(steps / lessons.most_steps, done + (1 - done) * spent / (spent + left + 1e-9))))
            if done >= trials[0] or not left:
                now = student.simulation()
                now = replace(now, program=now.program.to(CPU))
                best = min(best, (harm(now), now, steps), key=lambda each: each[0])
                if not left or not (trials := [each for each in trials if each > done]):
                    break
            if time.monotonic() > saved + _CHECKPOINT_SECONDS:
                lessons.keep({"steps": steps, "done": done, "moves": {n: m.detach() for n, m in student.moves.items()}})
                saved = time.monotonic()
    log.info(
        f"Distilling in int8, to step {steps:,}, took the distance from {first[0]:.3g} to {best[0]:.3g}."
        if best[2]
        else f"Distilling in int8, to step {steps:,}, came no nearer to the float model, so it is not kept."
    )
    return best[1:]
