"""Read a weight file without unpickling objects, and load it completely or not at all."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from slimcut.errors import SlimcutError, first_line

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+")


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise SlimcutError(f"The weight file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SlimcutError(
            f"{path} is not a plain state dict, and unpickling anything else could run code. If it is a whole model "
            f"that you trust, convert it:\n  model = torch.load({str(path)!r}, weights_only=False)\n"
            f"  torch.save(model.state_dict(), 'weights.pt')"
        ) from error
    except Exception as error:
        raise SlimcutError(f"Cannot read the weight file {path} ({first_line(error)}).") from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in _NESTS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise SlimcutError(f"{path} holds no state dict, neither bare nor under one of {', '.join(_NESTS)}.")
    return {_WRAPPERS.sub("", name): tensor for name, tensor in content.items()}


def load_weights(model: nn.Module, weights: Mapping[str, torch.Tensor], origin: Path) -> None:
    """A tensor that the model holds under several names need only be given under one."""
    state = model.state_dict(keep_vars=True)
    given = {id(state[name]) for name in weights if name in state}
    problems = [
        f"{name} is {tuple(weights[name].shape)} in the file but {tuple(tensor.shape)} in the model"
        if name in weights
        else f"{name} is not in the file"
        for name, tensor in state.items()
        if (weights[name].shape != tensor.shape if name in weights else id(tensor) not in given)
        and not name.endswith("num_batches_tracked")  # older files have no such counter
    ]
    problems += [f"{name} is not in the model" for name in weights if name not in state]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise SlimcutError(f"The weights in {origin} do not fit the model: {'; '.join(problems[:3])}{more}.")
    complete = model.state_dict()  # it carries the layers' version numbers, which some need in order to load
    complete.update(weights)
    model.load_state_dict(complete)
