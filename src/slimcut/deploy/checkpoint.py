"""The saved model: one safetensors file whose metadata holds the plan and the card. See docs/formats.md."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from slimcut.card import Card
from slimcut.errors import SlimcutError, first_line
from slimcut.pruning.plan import Plan, plan_of

FORMAT_VERSION = 2
METADATA_KEY = "slimcut"


@dataclass(frozen=True)
class Checkpoint:
    card: Card
    plan: Plan
    tensors: dict[str, torch.Tensor]


def serialise(model: nn.Module, card: Card) -> bytes:
    """The same model gives the same bytes. A shared tensor is stored once, under its first name."""
    tensors: dict[str, torch.Tensor] = {}
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            raise SlimcutError(
                f"{name} in the model's state dict is not a tensor, so it cannot be saved without pickle."
            )
        if id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
    header = {"format_version": FORMAT_VERSION, **vars(card), "plan": plan_of(model).to_json()}
    header["sha256"] = _digest(header, tensors)
    return safetensors.torch.save(tensors, {METADATA_KEY: _compact(header)})


def _compact(header: Mapping[str, Any]) -> str:
    return json.dumps(header, separators=(",", ":"), sort_keys=True)


def _digest(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(_compact(header).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise SlimcutError(f"The model file {path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            if text is None:
                raise SlimcutError(
                    f"{path} holds weights but was not saved by slimcut. Name the model and pass it with --weights."
                )
            header = json.loads(text)
            version = header["format_version"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise SlimcutError(
                    f"{path} has format version {version}, but this slimcut stops at {FORMAT_VERSION}. Upgrade it."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header.pop("sha256") != _digest(header, tensors):
            raise ValueError("its checksum does not match")
        plan = Plan.from_json(header.pop("plan"))
        if header.pop("format_version") == 1:
            header |= {"crop": 1.0, "interpolation": "bilinear"}  # what every image got
        card = Card(**header)
        for name, width in card.heads.items():
            if len(tensors[f"{name}.weight"]) != width:
                raise ValueError(f"{name} does not have {width} outputs")
    except (SafetensorError, OSError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise SlimcutError(f"{path} is damaged or is not a slimcut model ({first_line(error)}).") from error
    return Checkpoint(card, plan, tensors)
