"""Load weights into a model completely or not at all."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.models.weight_files import Weights


def load_weights(model: nn.Module, weights: Weights, origin: Path, optional: Collection[str] = ()) -> None:
    """A tensor that the model holds under several names need only be given under one."""
    state = model.state_dict(keep_vars=True)
    given = {id(state[name]) for name in (*weights, *optional) if name in state}
    problems = [
        problem
        for name, tensor in state.items()
        if (problem := _misfit(name, weights[name], tensor) if name in weights else None)
        or (problem := f"{name} is not in the file" if id(tensor) not in given else None)
        if not name.endswith("num_batches_tracked")  # older files have no such counter
    ]
    strays = [f"{name} is not in the model" for name in weights if name not in state]
    if problems or strays:
        named = [*problems[: 3 - bool(strays)], *strays][:3]
        rest = len(problems) + len(strays) - len(named)
        more = f"; and {rest} more" if rest else ""
        raise SlimcutError(f"The weights in {origin} do not fit the model: {'; '.join(named)}{more}.")
    complete = model.state_dict()  # it carries the layers' version numbers, which some need in order to load
    complete.update(weights)
    model.load_state_dict(complete)


def _misfit(name: str, theirs: torch.Tensor, ours: torch.Tensor) -> str | None:
    if theirs.shape != ours.shape:
        return f"{name} is {tuple(theirs.shape)} in the file but {tuple(ours.shape)} in the model"
    if ours.is_floating_point() and not theirs.is_floating_point():
        return f"{name} is {theirs.dtype} in the file but {ours.dtype} in the model"
    return None


def require_finite(model: nn.Module, origin: Path) -> None:
    """Other buffers may hold infinities on purpose, as masks do."""
    statistics = (
        (name, each) for name, each in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    )
    for name, tensor in (*model.named_parameters(), *statistics):
        if not tensor.isfinite().all():
            raise SlimcutError(
                f"{name} in {origin} holds NaN or infinity. Training diverged, or it overflowed when saved as float16."
            )
