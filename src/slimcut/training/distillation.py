"""Learn the unpruned model's outputs and its feature maps (Romero et al., 2015)."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from slimcut.graph.activation import final_activation
from slimcut.graph.example import resized
from slimcut.graph.layout import fast_copy
from slimcut.graph.state import modes
from slimcut.pruning.linear.moments import Moments
from slimcut.tasks import Task

_MAPS = 2  # the last map of each of the last resolutions
_MAP_WEIGHT = 5.0  # for its relative error
_MOST_CURVATURE = 2.0


@contextmanager
def _capturing(model: nn.Module, names: Sequence[str]) -> Iterator[dict[str, torch.Tensor]]:
    """The last feature map that each of these modules gave, in the order in which they finished."""
    maps: dict[str, torch.Tensor] = {}

    def keep(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.ndim == 4 and output.shape[2:].numel() > 1:
            maps.pop(name, None)
            maps[name] = output

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield maps


def _rows(feature_map: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    return (feature_map if like is None else resized(feature_map, like.shape[2:])).movedim(1, -1).flatten(0, -2)


def scaled(images: torch.Tensor, scale: tuple[float, float]) -> torch.Tensor:
    return resized(images, [round(side * share) for side, share in zip(images.shape[2:], scale, strict=True)])


def _weight(widener: torch.Tensor, variance: float) -> float:
    """Few or faint channels that stand for many make a steep loss, on which SGD diverges. Such a map counts less."""
    curvature = 2 * float(torch.linalg.matrix_norm(widener, 2)) ** 2 / len(widener)
    return min(_MAP_WEIGHT / variance, _MOST_CURVATURE / (curvature + 1e-30))


class Teacher:
    """The student's maps have fewer channels, so a linear map, fitted at the start, widens them to the teacher's.

    It sees each image whole, and the student at the share `scale` of each side.
    """

    def __init__(
        self,
        model: nn.Module,
        student: nn.Module,
        task: Task,
        batches: Sequence[torch.Tensor],
        alone: bool = False,
        scale: tuple[float, float] = (1, 1),
    ) -> None:
        self.by_scores, self._scale = alone and task.softening is not None, scale
        example = batches[0][:2]
        self._model, self._student = fast_copy(model, example.cpu()).to(example.device), student
        self._task, self._activation = task, final_activation(model, example.cpu())
        known = dict(model.named_modules())
        shared = [name for name, _ in student.named_modules() if name in known and not self.by_scores]
        ours, theirs = self._maps(example, shared)
        ends = {each.shape[2:]: name for name, each in ours.items() if name in theirs}
        named = [name for name in getattr(student, "taught_layers", ()) if name in ours and name in theirs]
        moments = {name: Moments() for name in named or list(ends.values())[-_MAPS:]}
        variances = dict.fromkeys(moments, 1e-12)
        for batch in batches if moments else ():
            ours, theirs = self._maps(batch, list(moments))
            for name, each in moments.items():
                each.add(_rows(ours[name])[None].clone(), _rows(theirs[name], ours[name])[None])
                variances[name] += float(_rows(theirs[name]).var(0).mean()) / len(batches)
        self._wideners = {
            name: each.solve(ours[name].new_zeros(1, theirs[name].shape[1], ours[name].shape[1]))
            for name, each in moments.items()
        }
        self._weights = {name: _weight(self._wideners[name][0][0], variance) for name, variance in variances.items()}

    def _maps(self, images: torch.Tensor, names: Sequence[str]) -> list[dict[str, torch.Tensor]]:
        found = []
        for model, given in ((self._student, scaled(images, self._scale)), (self._model, images)):
            with torch.no_grad(), modes(model, train=False), _capturing(model, names) as maps:
                model(given.clone())
            found.append(maps)
        return found

    def compare(self, images: torch.Tensor, forward: nn.Module, activation: str | None) -> tuple[Any, torch.Tensor]:
        """Run both models, the student through `forward`, which may wrap it. Returns its result and its loss."""
        with torch.no_grad(), _capturing(self._model, list(self._wideners)) as theirs:
            wanted = self._task.read(self._model(images.clone()), images, self._activation)
        with _capturing(self._student, list(self._wideners)) as ours:
            result = forward(scaled(images, self._scale))
        given = self._task.read(result, images, activation)
        if softer := self.by_scores and self._task.softening:
            return result, softer**2 * self._task.imitation(given / softer, wanted / softer)
        loss = self._task.imitation(given, wanted)
        for name in (name for name in self._wideners if name in ours):
            matrix, intercept = self._wideners[name]
            error = F.mse_loss(F.linear(_rows(ours[name]), matrix[0], intercept[0]), _rows(theirs[name], ours[name]))
            loss = loss + self._weights[name] * error
        return result, loss
