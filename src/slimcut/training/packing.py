"""Nested lists and dicts of tensors and JSON values as safetensors bytes, so that no state is ever pickled."""

import json
from typing import Any

import safetensors.torch
import torch

OUTLINE = "outline"


def pack(nest: Any) -> bytes:
    """Tuples come back as lists, and tensors as contiguous ones on the CPU."""
    tensors: dict[str, torch.Tensor] = {}

    def outline(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = item.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
            return {"tensor": name}
        if isinstance(item, dict):  # as pairs, since an optimiser's keys are numbers
            return {"pairs": [[key, outline(value)] for key, value in item.items()]}
        return [outline(each) for each in item] if isinstance(item, list | tuple) else item

    text = bytearray(json.dumps(outline(nest)).encode())
    return safetensors.torch.save({**tensors, OUTLINE: torch.frombuffer(text, dtype=torch.uint8)})


def unpack(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def filled(item: Any) -> Any:
        if isinstance(item, dict):
            return tensors[item["tensor"]] if "tensor" in item else {key: filled(each) for key, each in item["pairs"]}
        return [filled(each) for each in item] if isinstance(item, list) else item

    return filled(json.loads(tensors[OUTLINE].numpy().tobytes()))
