"""Read a weight file without unpickling objects, and find the state dicts in it that are this model's."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.graph.masks import with_masks_applied
from slimcut.progress import log

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")
_DEEPEST = 3
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
# What a training script registers beside its network.
_TRAINING_ONLY = re.compile(
    r"^[^.]*(criterion|loss|metric|(?<![a-z])acc|class_weight|pos_weight|n_averaged)", re.IGNORECASE
)
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")
# What training scripts save beside the weights. None of these is built: each is read as a blank.
_EXTRAS = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray", "datetime.datetime"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *(f"builtins.{name}" for name in ("dict", "list", "int", "float", "str", "range")),  # a defaultdict names one
)

Weights = Mapping[str, torch.Tensor]


class _Blank:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def read_weights(path: Path) -> dict[str, Weights]:
    """Every state dict in the file, by the dotted keys that lead to it."""
    if not path.is_file():
        raise SlimcutError(f"The weight file {path} does not exist.")
    stand_ins: list[Any] = [(type("Blank", (_Blank,), {}), name) for name in _EXTRAS]
    try:
        if path.suffix.lower() == ".safetensors":
            return {"": safetensors.torch.load_file(path)}
        with torch.serialization.safe_globals([*stand_ins, (lambda *_: {}, "collections.defaultdict")]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SlimcutError(
            f"{path} is not a plain state dict, and unpickling anything else could run code. If it is a whole model "
            f"that you trust, convert it:\n  model = torch.load({str(path)!r}, weights_only=False)\n"
            f"  torch.save(model.state_dict(), 'weights.pt')\n"
            f"If it is a dict with other objects beside the weights, save just the weights' entry."
        ) from error
    except Exception as error:
        raise_if_out_of_memory(error)
        raise SlimcutError(f"Cannot read the weight file {path} ({first_line(error)}).") from error
    found = dict(_state_dicts(content, ()))
    if not found:
        raise SlimcutError(f"{path} holds no state dict, neither bare nor nested.")
    return found


def _state_dicts(content: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Weights]]:
    if not isinstance(content, Mapping) or not content or len(keys) > _DEEPEST:
        return
    if all(isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in content.items()):
        yield ".".join(keys), content
        return
    for key in (key for key in content if isinstance(key, str)):  # an optimiser's state has numbers for keys
        yield from _state_dicts(content[key], (*keys, key))


def _plain(name: str) -> str:
    """Without what DataParallel, AveragedModel and torch.compile add, and as torchvision now calls it."""
    return _OLD_DENSENET.sub(r"\1", ".".join(part for part in name.split(".") if part not in _WRAPPERS))


def _copies(model: nn.Module, weights: Weights) -> Iterator[tuple[str, Weights]]:
    """Each set of the model's weights in one state dict, by its prefix and under the model's own names."""
    weights = with_masks_applied(weights)
    ours = {_plain(name): name for name in model.state_dict()}
    theirs = {_plain(name): tensor for name, tensor in weights.items()}
    if weights.keys() <= model.state_dict().keys() or len(theirs) < len(weights):
        yield "", weights
        return
    first = _plain(next((name for name, _ in model.named_parameters()), ""))
    starts = [name.removesuffix(first) for name in theirs if name == first or name.endswith(f".{first}")]
    prefixes = [each for each in starts if 2 * sum(each + name in theirs for name in ours) > len(ours)] or [""]
    for prefix in prefixes:
        others = tuple(each for each in prefixes if each != prefix and not prefix.startswith(each))
        own = {}
        for name, tensor in theirs.items():
            inner = name.removeprefix(prefix) if name.startswith(prefix) else None
            # A wrapper's own vectors, such as class weights, are no part of the network. Its layers would be.
            beside = name.startswith(others) or (inner is None and (name in ours or tensor.squeeze().ndim < 2))
            if inner in ours or not (beside or _TRAINING_ONLY.search(inner or name)):
                own[ours.get(inner or "", name)] = tensor
        yield prefix.rstrip("."), own


def choices_for(model: nn.Module, path: Path, key: str | None) -> dict[str, Weights]:
    """The weights to use first, then any that they are preferred to: an average comes before the plain weights."""
    found = {
        ".".join(filter(None, (place, prefix))): own
        for place, weights in read_weights(path).items()
        for prefix, own in _copies(model, weights)
    }
    names = dict(model.named_parameters()).keys()
    if key is not None:
        if key not in found:
            raise SlimcutError(f"{path} has no weights under {key!r}, only under {' and '.join(map(repr, found))}.")
        return {key: found[key]}
    fitting = [place for place in found if 2 * len(names & found[place].keys()) > len(names)] or list(found)
    averages = [place for place in fitting if _AVERAGE.search(place)]
    plain = [place for place in fitting if place not in averages]
    for nest in _NESTS:
        plain = [place for place in plain if nest in place.split(".")] or plain
    if len(plain) > 1 or len(averages) > 1:
        places = " and ".join(map(repr, plain if len(plain) > 1 else fitting))
        raise SlimcutError(f"{path} holds state dicts under {places}. Name the one to use with --weights-key.")
    for place in (place for place in found if _AVERAGE.search(place) and place not in fitting):
        log.warning(f"The averaged (EMA) weights under {place!r} in {path} do not fit the model, so they are not used.")
    # An average may hold the parameters alone.
    return {place: {**found[(plain or averages)[0]], **found[place]} for place in (*averages, *plain)}
