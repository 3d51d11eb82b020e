"""`slimcut.Slimmer`: shrink a model to a budget inside the user's own training loop."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import is_pruned
from torch.optim import Optimizer

from slimcut.deploy.exporter import Exporter
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.graph.example import beside
from slimcut.progress import log
from slimcut.pruning.budget import Amount, Budget
from slimcut.pruning.request import Request
from slimcut.training.carrying import layers_of, twin_in
from slimcut.training.importance import trained_by
from slimcut.training.shrinking import Goal, Shrinker
from slimcut.training.team import ALONE, Team

_FEWEST_STEPS = 10


class Slimmer:
    """Call `step` after each of the optimiser's `steps` steps. The model is cut in place. See docs/slimmer.md."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        steps: int,
        max_size: Amount | None = None,
        max_params: Amount | None = None,
        max_macs: Amount | None = None,
        precision: str = "fp32",
        ema: Any = None,
        protect: Sequence[str] = (),
        round_to: int | None = None,
        unused: Collection[str] = (),
    ) -> None:
        if (max_size, max_params, max_macs) == (None, None, None):
            raise SlimcutError('Give the Slimmer a budget, such as max_params="50%", max_macs="40M" or max_size="3MB".')
        if not isinstance(steps, int) or steps < _FEWEST_STEPS:
            raise SlimcutError(f"steps is how often the optimiser will step, at least {_FEWEST_STEPS}, not {steps!r}.")
        optimisers = _listed(optimizer)
        if not isinstance(model, nn.Module) or not all(isinstance(each, Optimizer) for each in optimisers):
            raise SlimcutError("Slimmer takes a torch.nn.Module, an example input, and its optimiser, in that order.")
        *wrappers, inner = layers_of(model)
        if is_pruned(inner):
            raise SlimcutError(
                "The model is masked by torch.nn.utils.prune, and a masked weight cannot be cut in place. Make the "
                "masks permanent with torch.nn.utils.prune.remove first."
            )
        if trained_by(optimisers).isdisjoint(inner.parameters()):
            raise SlimcutError("The optimiser trains none of this model's parameters. Was it built for another copy?")
        team, example = ALONE, beside(inner, example)
        if any(isinstance(each, DistributedDataParallel) for each in wrappers):
            team = Team(dist.get_rank(), dist.get_world_size(), str(next(inner.parameters()).device))
        budget = Budget.parse(max_size=max_size, max_params=max_params, max_macs=max_macs)
        request = Request(budget, protect=protect, round_to=round_to)
        goal = Goal(request, Exporter(inner, example, Target(precision), onnx_optional=True).gauge, unused=unused)
        twins = [twin_in(each, inner) for each in ([] if ema is None else _listed(ema))]
        self._shrinker = Shrinker(model, example, optimisers, goal, twins, team)
        self._steps, self._taken = steps, 0

    @property
    def finished(self) -> bool:
        """Whether the model is within its budget, so that no more cuts will come."""
        return self._shrinker.finished

    def step(self) -> bool:
        """Returns whether the model was cut."""
        self._taken += 1
        cut = self._shrinker.advance(self._taken / self._steps)
        for warning in self._shrinker.warnings if cut and self.finished else ():
            log.warning(warning)
        return cut

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, **self._shrinker.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it on a new Slimmer, before loading the model, optimiser and EMA: it cuts them to their saved shapes."""
        if self._taken:
            raise SlimcutError("This Slimmer has stepped already. Load into a new one, built on the uncut model.")
        self._shrinker.load_state_dict(state)
        self._taken = state["taken"]


def _listed(some: Any) -> list[Any]:
    return list(some) if isinstance(some, list | tuple) else [some]
