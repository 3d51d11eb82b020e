"""Save and load models: the file format joined to the architectures that it can name."""

import math
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from slimcut.card import card_of, with_card
from slimcut.deploy.checkpoint import Checkpoint, read_checkpoint, serialise
from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import metadata_of
from slimcut.graph.masks import unmasked, with_masks_applied
from slimcut.graph.state import copy_with
from slimcut.models.heads import resize_heads
from slimcut.models.hugging_face import from_folder, with_labels
from slimcut.models.identify import identify
from slimcut.models.lookup import build
from slimcut.models.weight_files import read_weights
from slimcut.models.weights import load_weights
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import NOTE, Plan, merged, plan_of

_LEAST_CHARGE = 2000  # for a tensor, so that countless small layers are refused too
_SPARE_WEIGHTS = 100_000_000  # for a head or for blocks that are built and then replaced


def to_bytes(model: nn.Module) -> bytes:
    """The safetensors file, in the model's own precision."""
    return serialise(model, identify(model))


def load(path: str | PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Rebuild a saved model, in eval mode. For your own class, pass an uncut instance; it is left untouched.

    It also opens what others saved of a cut model: a transformers folder, a Lightning checkpoint or a state dict.
    """
    path = Path(path)
    if (path / "config.json").is_file():
        return from_folder(path)
    if model is not None and zipfile.is_zipfile(path):  # as torch.save writes
        return _from_state_dict(path, model)
    return rebuild(read_checkpoint(path), model, path)


def _from_state_dict(path: Path, model: nn.Module) -> nn.Module:
    found = read_weights(path)
    if not (weights := found.get("state_dict") or (len(found) == 1 and next(iter(found.values())))):
        raise SlimcutError(f"{path} holds state dicts under {' and '.join(map(repr, found))}. Save one on its own.")
    notes = {name: each[NOTE] for name, each in metadata_of(weights).items() if NOTE in each}
    plan = merged({name: Plan.from_text(text, path) for name, text in notes.items()})
    return rebuild(Checkpoint(card_of(model), plan, dict(weights)), model, path)


def rebuild(checkpoint: Checkpoint, model: nn.Module | None, path: Path) -> nn.Module:
    card = checkpoint.card
    if model is None and card.architecture is None:
        raise SlimcutError(
            f"{path} holds a model of your own class, and slimcut never imports code that a file names. Supply it: "
            f"load(path, model=MyNet()) in Python, or --factory file.py:factory on the command line."
        )
    if model is not None and (plan_of(model).tensors or plan_of(model).removed):
        raise SlimcutError("The model passed to load has been cut already. Pass a new instance of its class.")
    with torch.random.fork_rng(devices=()), _no_larger_than(checkpoint, path):
        uncut = build(str(card.architecture), options=card.options) if model is None else copy_with(unmasked(model), {})
        resize_heads(uncut, card.heads)
    restored = cut(uncut, checkpoint.plan, share=True)
    weights = with_masks_applied(checkpoint.tensors)
    for name, tensor in restored.state_dict(keep_vars=True).items():
        if name in weights and tensor.is_floating_point():
            tensor.data = tensor.data.to(weights[name].dtype)
    load_weights(restored, weights, path)
    with_labels(with_card(restored.eval(), card))
    return restored


@contextmanager
def _no_larger_than(checkpoint: Checkpoint, path: Path) -> Iterator[None]:
    """Stop building an architecture that is far larger than the file's own tensors were before their cuts.

    A layer registers its weights before it fills them, so the memory that is refused has not been touched.
    """
    cuts, builder = checkpoint.plan.tensors, threading.get_ident()
    left = _SPARE_WEIGHTS + 2 * sum(
        tensor.numel() * math.prod(each.size / len(each.keep) for each in cuts.get(name, ()))
        for name, tensor in checkpoint.tensors.items()
    )

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal left
        if threading.get_ident() == builder and (left := left - max(parameter.numel(), _LEAST_CHARGE)) < 0:
            raise SlimcutError(f"{path} names {checkpoint.card.architecture}, which is far larger than its weights.")

    with register_module_parameter_registration_hook(count):
        yield
