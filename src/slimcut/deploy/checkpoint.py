"""The saved model: one safetensors file whose metadata holds the plan and the card. See docs/formats.md."""

import hashlib
import json
from collections.abc import Collection, Mapping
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

FORMAT_VERSION = 7
METADATA_KEY = "slimcut"
WHOLE_RANGE = {"uint16": (0, 65535)}  # by which the models of files that name no range were fed
MOST_HEADER_BYTES = 8_000_000  # a ResNet-152 with 21,000 class names takes under 1 MB


@dataclass(frozen=True)
class Checkpoint:
    card: Card
    plan: Plan
    tensors: dict[str, torch.Tensor]


def serialise(model: nn.Module, card: Card, halved: Collection[str] = ()) -> bytes:
    """The same model gives the same bytes. A shared tensor is stored once, under its first name.

    The `halved` tensors are stored as float16, and read back as float32.
    """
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
    tensors |= {name: tensor.half() for name, tensor in tensors.items() if name in halved}
    header = {"format_version": FORMAT_VERSION, **vars(card), "plan": plan_of(model).to_json(), "halved": bool(halved)}
    header["sha256"] = _digest(header, tensors)
    content = safetensors.torch.save(tensors, {METADATA_KEY: _compact(header)})
    _require_small_header(content, "The model")
    return content


def _require_small_header(start: bytes, what: object) -> None:
    """A safetensors file starts with the length of its JSON header."""
    length = int.from_bytes(start[:8], "little")
    if length > MOST_HEADER_BYTES and start[8:9] == b"{":
        raise SlimcutError(f"{what} has {length:,} bytes of metadata, over the limit of {MOST_HEADER_BYTES:,}.")


def _compact(header: Mapping[str, Any]) -> str:
    return json.dumps(header, separators=(",", ":"), sort_keys=True)


def _digest(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(_compact(header).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        if header["format_version"] >= 3:
            digest.update(f"{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise SlimcutError(f"The model file {path} does not exist.")
    try:
        with path.open("rb") as start:
            _require_small_header(start.read(9), path)
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            if text is None:
                raise SlimcutError(
                    f"{path} holds weights but was not saved by slimcut. Name the model and pass it with --weights."
                )
            header = json.loads(text)
            version = header["format_version"]
            if type(version) is not int or version < 1:
                raise ValueError("it has no format version")
            if version > FORMAT_VERSION:
                raise SlimcutError(
                    f"{path} has format version {version}, but this slimcut stops at {FORMAT_VERSION}. Upgrade it."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header.pop("sha256") != _digest(header, tensors):
            raise ValueError("its checksum does not match")
        plan = Plan.from_json(header.pop("plan"))
        del header["format_version"]
        if version >= 3 and header.pop("halved"):
            tensors |= {name: tensor.float() for name, tensor in tensors.items() if tensor.dtype == torch.float16}
        if version == 1:
            header |= {"crop": 1.0, "interpolation": "bilinear"}  # what every image got
        if version <= 3:
            header["pixel_ranges"] = WHOLE_RANGE
        card = Card(**header)
        for name, width in card.heads.items():
            if len(tensors[f"{name}.weight"]) != width or not tensors[f"{name}.weight"].numel():
                raise ValueError(f"{name} does not have {width} outputs")
    except (
        SafetensorError,
        OSError,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        raise SlimcutError(f"{path} is damaged or is not a slimcut model ({first_line(error)}).") from error
    return Checkpoint(card, plan, tensors)
