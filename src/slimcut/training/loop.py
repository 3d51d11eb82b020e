"""Train for a number of epochs or of seconds. Every training stage is this loop."""

import copy
import math
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import msgspec
import torch
from torch import nn

from slimcut.data.batches import Batches
from slimcut.devices import seed_chance
from slimcut.errors import SlimcutError
from slimcut.progress import log, progress_bar
from slimcut.pruning.costs import count_params
from slimcut.result import Epoch
from slimcut.tasks import Classify, Task
from slimcut.tasks.evaluation import evaluate
from slimcut.tasks.symmetries import USUAL_SHIFT
from slimcut.training.regularising import regulariser_for
from slimcut.training.schedule import Schedule
from slimcut.training.shrinking import Goal, Shrinker
from slimcut.training.sparsity import NEAR_ZERO, Penalty, gamma_histogram, gamma_magnitudes, share_near_zero
from slimcut.training.stepper import STEADY_STEPS, Stepper, stepping
from slimcut.training.team import ALONE, Team
from slimcut.units import format_count, format_duration

CHECKPOINT_SECONDS = 15.0  # so that a slow step or a validation pass still leaves them under 30 apart
_CHECKPOINT_SHARE = 0.02  # of the time, at most
_VETTINGS = (0, 0.01, 0.05, 0.12, 0.25, 0.45, 0.7)  # shares of a stage after which the next epoch checks augmentations
_TIMING_BATCH, _GPU_TIMINGS = 16, 14

State = Mapping[str, Any]


@dataclass(frozen=True)
class Course:
    """Train for `schedule.epochs`; or, given `seconds`, until then or `schedule.max_epochs`.

    The schedule follows whichever of the two is further along, so it always runs to its end.
    """

    schedule: Schedule
    label: str = "train"
    seconds: float | None = None  # from now, also for a stage that is resumed
    epochs: float = 0  # that it is expected to last
    seed: int = 0
    sparsity: float = 0.5  # the share of gammas that an automatic penalty should bring to zero
    needs_sparsity: bool = True  # whether it matters if the penalty misses that
    goal: Goal | None = None  # a budget to shrink to
    teacher: nn.Module | None = None  # to distil from, if the schedule does
    resume: State | None = None  # a checkpoint of this course


@dataclass
class _Position:
    steps: int = 0
    done: float = 0
    timed: float = 0  # the share done by the clock alone
    seconds: float = 0
    history: list[Epoch] = field(default_factory=list)
    flips: list[bool] | None = None  # by class, whether its labels survive
    shifts: list[bool] | None = None
    distortions: list[bool] | None = None
    vetted: int = 0  # how many of _VETTINGS have passed


def train(
    model: nn.Module,
    task: Task,
    data: Batches,
    validation: Batches,
    course: Course,
    team: Team = ALONE,
    keep: Callable[[State], None] | None = None,
) -> tuple[list[Epoch], list[str]]:
    """In place. Returns the epochs, and any warnings about the last cut. `keep` gets a checkpoint now and then."""
    end = None if course.seconds is None else time.monotonic() + course.seconds
    with stepping(model, task, data, course.schedule, course.teacher, team) as stepper:
        return _Loop(stepper, data, validation, course, team, keep).run(end)


def validate(model: nn.Module, task: Task, images: Batches, team: Team) -> float:
    """Each rank measures its own share of the images, and all then score the whole."""
    own = torch.arange(len(images))[team.rank :: team.size]
    rows = evaluate(task, model.eval().__call__, images, images.to_score(own if len(own) else torch.arange(1))).rows
    whole = rows.new_zeros(len(images), *rows.shape[1:])
    whole[own] = rows[: len(own)]
    return task.score(team.summed(whole))


class _Loop:
    def __init__(
        self,
        stepper: Stepper,
        data: Batches,
        validation: Batches,
        course: Course,
        team: Team,
        keep: Callable[[State], None] | None,
    ) -> None:
        self._stepper, self._data, self._validation, self._course = stepper, data, validation, course
        self._team, self._keep, self._model = team, keep, stepper.model
        self._per_epoch = data.steps(course.schedule.batch_size)
        self._penalty = Penalty(self._model, course.schedule, course.sparsity)
        self._shrinker = course.goal and Shrinker(
            stepper.wrapped, stepper.example, stepper.optimisers, course.goal, team=team
        )
        self._regulariser = stepper.regulariser = regulariser_for(
            stepper.task, data, course.schedule, course.epochs, team
        )
        self._at = _Position()
        self._totals = torch.zeros(2, device=data.device)  # this epoch's loss and score, on this rank
        if state := course.resume:
            if self._shrinker:
                self._shrinker.load_state_dict(state["shrinker"])
            stepper.load_state_dict(state["stepper"])
            if self._regulariser:
                self._regulariser.means.copy_(state["answers"])
            self._at = msgspec.convert(state["at"], _Position)
            self._totals += torch.tensor(state["totals"], device=data.device)
            self._penalty.advised = any(epoch.advice for epoch in self._at.history)
            log.info(f"{course.label} goes on from {self._at.done:.0%}.")

    def _seed(self, *position: object) -> int:
        """Chance depends on the position alone, so there is no random state to restore."""
        return zlib.crc32(repr((self._course.seed, self._course.label, *position)).encode())

    def run(self, end: float | None) -> tuple[list[Epoch], list[str]]:
        at, schedule, team = self._at, self._course.schedule, self._team
        most_steps = self._per_epoch * schedule.most_epochs(end is not None)
        last = time.monotonic()
        start, self._due = last - at.seconds, last + CHECKPOINT_SECONDS
        with progress_bar(self._course.label) as advance:
            while at.done < 1:
                epoch, skip = divmod(at.steps, self._per_epoch)
                flip, shift = self._augmentations(at_start=not skip)
                self._model.train()
                for images, targets, *rows in self._epoch(epoch, skip, flip, shift):
                    self._step(images, targets, at.steps / at.done if at.done else most_steps, *rows)
                    now = time.monotonic()
                    if end is not None:  # time lost to a cut or a restart is spread over the rest
                        at.timed = 1 if now >= end else at.timed + (1 - at.timed) * (now - last) / (end - last)
                    at.timed, due = team.agree(at.timed, now >= self._due)
                    at.done, at.seconds, last = min(1, max(at.steps / most_steps, at.timed)), now - start, now
                    advance(at.done)
                    if self._shrinker and not self._shrinker.finished:
                        self._shrink(self._shrinker)
                        last = time.monotonic()
                    if at.done >= 1 or not at.steps % self._per_epoch:
                        self._end_epoch()
                    if at.done >= 1:
                        break
                    if due:
                        self._checkpoint()
        return at.history, self._shrinker.warnings if self._shrinker else []

    def _epoch(
        self, number: int, skip: int, flip: bool | torch.Tensor, shift: float | torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """Images and targets, and for a regulariser their rows."""
        schedule, seed, part = self._course.schedule, self._seed("epoch", number), (self._team.rank, self._team.size)
        changes = flip, shift, schedule.zoom, schedule.jitter, schedule.window
        batches = self._data.shuffled(schedule.batch_size, *changes, seed=seed, skip=skip, part=part)
        if not self._regulariser:
            return batches
        rows = self._data.rows_served(schedule.batch_size, seed, skip, part)
        return ((*batch, own) for batch, own in zip(batches, rows, strict=True))

    def _augmentations(self, at_start: bool) -> tuple[bool | torch.Tensor, float | torch.Tensor]:
        """For the epoch that starts or goes on now."""
        at, flip, shift = self._at, self._course.schedule.flip, self._course.schedule.shift
        task, due = self._stepper.task, bisect_right(_VETTINGS, at.done)
        if "auto" in (flip, shift) and at_start and due > at.vetted:
            found = self._vetted(lambda *given: asdict(task.survivors(*given)))
            at.flips, at.shifts, at.vetted, at.distortions = found["flip"], found["shift"], due, None
        self._choose_distorted()
        flips, shifts = (
            False if each is None else task.may_change(torch.tensor(each), self._data) for each in (at.flips, at.shifts)
        )
        return flips if flip == "auto" else flip, USUAL_SHIFT * shifts if shift == "auto" else shift

    @torch.no_grad()
    def _vetted(self, vet: Callable[..., Any]) -> Any:
        """The leader asks the model, and every rank gets its answer."""
        predict = self._model.eval().__call__
        return self._team.share(vet(predict, self._data, self._validation) if self._team.leads else None)

    def _choose_distorted(self) -> None:
        """The images of the classes that survive a shift and then a distortion too."""
        at, task, regulariser = self._at, self._stepper.task, self._regulariser
        if not (regulariser and regulariser.distort and self._course.schedule.distort == "auto"):
            return
        assert isinstance(task, Classify) and at.shifts is not None
        if at.distortions is None:
            vet = partial(task.survive_distortion, strength=regulariser.distort)
            found = self._vetted(vet) if any(at.shifts) else at.shifts
            at.distortions = [shifted and distorted for shifted, distorted in zip(at.shifts, found, strict=True)]
        regulariser.allow(task.may_change(torch.tensor(at.distortions), self._data))

    def _step(self, images: torch.Tensor, targets: torch.Tensor, total_steps: float, *rows: torch.Tensor) -> None:
        at = self._at
        seed_chance(self._seed(at.steps, self._team.rank), images.device)
        penalise = partial(self._penalty.apply, at.done, total_steps)
        self._totals += self._stepper.step(images, targets, at.done, total_steps, penalise, *rows)
        at.steps += 1

    def _shrink(self, shrinker: Shrinker) -> None:
        if shrinker.advance(self._at.done):
            self._say(f"cuts to {format_count(count_params(self._model))} parameters")

    def _say(self, what: str) -> None:
        at = self._at
        log.info(f"{self._course.label} {what}, {format_duration(at.seconds * (1 - at.done) / at.done)} left")

    def _sound_totals(self) -> list[float]:
        """The team's mean totals. If training has diverged every rank stops here, before anything is written."""
        weights, buffers = self._model.parameters(), self._model.buffers()  # a mask may hold infinities
        broken = any(not each.isfinite().all() for each in weights) or any(each.isnan().any() for each in buffers)
        loss, score, spoiled = self._team.total(*self._totals.tolist(), broken)
        if spoiled or not math.isfinite(loss):
            what = "The weights are no longer finite" if math.isfinite(loss) else f"The loss became {loss}"
            raise SlimcutError(
                f"{what} in {self._course.label}, by step {self._at.steps:,}. "
                f"Lower the learning rate, now {self._course.schedule.lr:g}."
            )
        return [loss / self._team.size, score / self._team.size]

    def _checkpoint(self) -> None:
        start, totals = time.monotonic(), self._sound_totals()
        if self._regulariser:
            self._regulariser.settle()
        if self._keep:
            parts = {"stepper": self._stepper.state_dict(), "shrinker": self._shrinker and self._shrinker.state_dict()}
            answers = self._regulariser and self._regulariser.means
            self._keep({"at": msgspec.to_builtins(self._at), "totals": totals, "answers": answers, **parts})
        self._due = start + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / _CHECKPOINT_SHARE)

    def _end_epoch(self) -> None:
        at, task = self._at, self._stepper.task
        loss, score = (each / (at.steps - len(at.history) * self._per_epoch) for each in self._sound_totals())
        self._totals.zero_()
        if self._regulariser:
            self._regulariser.settle()
        buffers = list(self._model.buffers()) if self._team.size > 1 else []
        for ours, leaders in zip(buffers, self._team.share(buffers), strict=True):
            ours.copy_(leaders)  # so that every rank scores the same model
        epoch = Epoch(
            epoch=at.steps / self._per_epoch,
            loss=loss,
            train_score=None if math.isnan(score) else score,
            val_score=validate(self._model, task, self._validation, self._team),
            params=count_params(self._model),
            near_zero=share_near_zero(gamma_magnitudes(self._model)),
            lr=self._stepper.lr,
            l1=self._penalty.strength,
            seconds=at.seconds,
            advice=self._penalty.advice(at.done) if self._course.needs_sparsity else None,
            gammas=gamma_histogram(self._model),
            unflipped=[label for label, survives in enumerate(at.flips or ()) if not survives],
            unshifted=[label for label, survives in enumerate(at.shifts or ()) if not survives],
            undistorted=[label for label, survives in enumerate(at.distortions or ()) if not survives],
        )
        at.history.append(epoch)
        size, show = f"{format_count(count_params(self._model))} parameters", task.metric.show
        trained = "" if epoch.train_score is None else f"{show(score)} train and "
        self._say(
            f"epoch {round(epoch.epoch, 1):g}: loss {loss:.3f}, {task.metric.name} {trained}"
            f"{show(epoch.val_score)} validation, "
            + (f"|gamma| < {NEAR_ZERO}: {epoch.near_zero:.1%}" if self._course.schedule.l1 else size)
        )
        if epoch.advice:
            log.warning(epoch.advice)


def seconds_per_epoch(model: nn.Module, task: Task, data: Batches, schedule: Schedule, patience: float) -> float:
    """Time a few steps on a copy: small ones, and then whole ones if those would take under `patience` seconds."""
    per_image = math.inf
    with progress_bar("timing training steps"), stepping(copy.deepcopy(model), task, data, schedule) as stepper:
        stepper.model.train()
        # A GPU is slow at first with each new shape, and fast only once its step is replayed.
        sizes = (10**6,) * _GPU_TIMINGS if data.device.type == "cuda" else (_TIMING_BATCH,) * 2 + (10**6,) * 2
        for number, size in enumerate(min(schedule.batch_size, each) for each in sizes):
            images, targets = next(data.shuffled(size, True, 0, schedule.zoom, schedule.jitter, seed=number))
            start, steps = time.perf_counter(), 0
            while time.perf_counter() == start or not steps:  # a coarse clock stands still for several
                stepper.step(images, targets, 0, STEADY_STEPS, lambda: None).tolist()
                steps += 1
            per_image = min(per_image, (time.perf_counter() - start) / steps / len(images))
            if number and 2 * per_image * schedule.batch_size > patience:  # the first step is always slow
                break
    return per_image * len(data)
