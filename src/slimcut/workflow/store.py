"""Save and load models: the file format joined to the architectures that it can name."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimcut.card import Card, with_card
from slimcut.deploy.checkpoint import Checkpoint, read_checkpoint, serialise
from slimcut.deploy.files import write_atomically
from slimcut.deploy.onnx_file import to_onnx
from slimcut.errors import ExportError, SlimcutError
from slimcut.graph.state import copy_with
from slimcut.models.heads import resize_heads
from slimcut.models.identify import identify
from slimcut.models.lookup import build
from slimcut.models.weights import load_weights
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import plan_of


def to_bytes(model: nn.Module, **preprocessing: Any) -> bytes:
    if not isinstance(model, nn.Module):
        raise SlimcutError(f"Expected a torch.nn.Module, such as result.model, not {type(model).__name__}.")
    return serialise(model, updated(identify(model), preprocessing))


def updated(card: Card, preprocessing: dict[str, Any]) -> Card:
    """The card with those parts of its preprocessing that are given."""
    for name in preprocessing.keys() - card.preprocessing().keys():
        raise SlimcutError(f"Unknown argument {name}. A model carries {', '.join(card.preprocessing())}.")
    return replace(card, **{name: value for name, value in preprocessing.items() if value is not None})


def save(model: nn.Module, path: str | PathLike[str], **preprocessing: Any) -> None:
    """Write the model, cut or not, as one safetensors file. The keywords describe its classes and input."""
    write_atomically(Path(path), to_bytes(model, **preprocessing))


def load(path: str | PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Rebuild a saved model, in eval mode. For your own class, pass an uncut instance; it is left untouched."""
    return rebuild(read_checkpoint(Path(path)), model, Path(path))


def rebuild(checkpoint: Checkpoint, model: nn.Module | None, path: Path) -> nn.Module:
    card = checkpoint.card
    if model is None and card.architecture is None:
        raise SlimcutError(
            f"{path} holds a model of your own class, and slimcut never imports code that a file names. Supply it: "
            f"load(path, model=MyNet()) in Python, or --factory file.py:factory on the command line."
        )
    if model is not None and plan_of(model).tensors:
        raise SlimcutError("The model passed to load has been cut already. Pass a new instance of its class.")
    with torch.random.fork_rng(devices=()):
        uncut = build(str(card.architecture), options=card.options) if model is None else copy_with(model, {})
        resize_heads(uncut, card.heads)
    restored = cut(uncut, checkpoint.plan, share=True)
    for name, tensor in restored.state_dict(keep_vars=True).items():
        if name in checkpoint.tensors and tensor.is_floating_point():
            tensor.data = tensor.data.to(checkpoint.tensors[name].dtype)
    load_weights(restored, checkpoint.tensors, path)
    return with_card(restored.eval(), card)


def file_size(model: nn.Module, example: Any) -> int:
    """What a size budget counts: the larger of the safetensors and the ONNX file."""
    return max(len(to_bytes(model)), len(to_onnx(model, example)))


def deployed_size(model: nn.Module, example: Any) -> int:
    """The same, or for a model that ONNX cannot hold, the size of the only file there can be."""
    try:
        return file_size(model, example)
    except ExportError:
        return len(to_bytes(model))
