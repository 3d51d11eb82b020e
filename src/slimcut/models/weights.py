"""Read a weight file without unpickling objects, and load it completely or not at all."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from slimcut.errors import SlimcutError, first_line

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")
_DEEPEST = 3
# What training scripts save beside the weights. None of these is built: each is read as a blank.
_EXTRAS = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
)

Weights = Mapping[str, torch.Tensor]


class _Blank:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise SlimcutError(f"The weight file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(type("Blank", (_Blank,), {}), name) for name in _EXTRAS]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SlimcutError(
            f"{path} is not a plain state dict, and unpickling anything else could run code. If it is a whole model "
            f"that you trust, convert it:\n  model = torch.load({str(path)!r}, weights_only=False)\n"
            f"  torch.save(model.state_dict(), 'weights.pt')\n"
            f"If it is a dict with other objects beside the weights, save just the weights' entry."
        ) from error
    except Exception as error:
        raise SlimcutError(f"Cannot read the weight file {path} ({first_line(error)}).") from error
    found = dict(_state_dicts(content, ()))
    if len(found) != 1:
        places = f"state dicts under {' and '.join(map(repr, found))}. Save the one to use on its own"
        raise SlimcutError(f"{path} holds {places if found else 'no state dict, neither bare nor nested'}.")
    return next(iter(found.values()))


def _state_dicts(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Weights]]:
    """One under a usual key hides its neighbours, such as an EMA."""
    if not isinstance(content, Mapping) or not content or len(keys) > _DEEPEST:
        return
    if all(isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in content.items()):
        yield ".".join(keys), content
        return
    usual = [key for key in _NESTS if any(_state_dicts(content.get(key), (*keys, key)))][:1]
    for key in usual or [key for key in content if isinstance(key, str)]:  # an optimiser's state has numbers for keys
        yield from _state_dicts(content[key], (*keys, key))


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def renamed_for(model: nn.Module, weights: Weights) -> Weights:
    """Without what DataParallel and torch.compile add to a name, or a prefix such as Lightning's that all share."""
    ours = {_unwrapped(name): name for name in model.state_dict()}
    theirs = {_unwrapped(name): tensor for name, tensor in weights.items()}
    if weights.keys() <= model.state_dict().keys() or len(theirs) < len(weights):
        return weights
    shorter = theirs
    while ours.keys().isdisjoint(shorter) and len({name.partition(".")[:2] for name in shorter}) == 1:
        if "." not in next(iter(shorter)):
            break
        shorter = {name.partition(".")[2]: tensor for name, tensor in shorter.items()}
    chosen = theirs if ours.keys().isdisjoint(shorter) else shorter
    return {ours.get(name, name): tensor for name, tensor in chosen.items()}


def load_weights(model: nn.Module, weights: Weights, origin: Path) -> None:
    """A tensor that the model holds under several names need only be given under one."""
    state = model.state_dict(keep_vars=True)
    given = {id(state[name]) for name in weights if name in state}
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
