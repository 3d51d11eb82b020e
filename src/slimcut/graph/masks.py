"""Make the masks of `torch.nn.utils.prune` permanent. A masked weight is computed on each call, and cannot be cut."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.utils import prune

from slimcut.graph.state import copy_with


def unmasked(model: nn.Module) -> nn.Module:
    """The model itself if it has no masks, or else a copy in which the masked weights are plain zeros."""
    if not isinstance(model, nn.Module) or not prune.is_pruned(model):
        return model
    model = copy_with(model, {})
    for module in model.modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            if name.endswith("_orig") and hasattr(module, f"{name.removesuffix('_orig')}_mask"):
                prune.remove(module, name.removesuffix("_orig"))
    return model


def with_masks_applied(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A masked model's state dict as the plain model takes it."""
    result = dict(weights)
    for name in (name.removesuffix("_orig") for name in weights if name.endswith("_orig")):
        if f"{name}_mask" in result and result[f"{name}_mask"].shape == result[f"{name}_orig"].shape:
            result[name] = result.pop(f"{name}_orig") * result.pop(f"{name}_mask")
    return result
