"""Take weight norm and spectral norm off a model's layers, so that their weights can be cut, and put them back."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import utils
from torch.nn.utils import parametrizations, parametrize

from slimcut.graph._dispatch import SPECTRAL_NORMS, WEIGHT_NORMS, Conv, pre_hooks, set_singular_vectors
from slimcut.graph.state import copy_with
from slimcut.graph.trace import owner

Norms = Mapping[str, Any]
"""By the name of the weight that it computes, torch's hook or parametrisation."""


def weight_norms(model: nn.Module) -> Norms:
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Conv | nn.Linear):
            steps = [each for each in pre_hooks(layer) if getattr(each, "name", None) == "weight"]
            steps += layer.parametrizations["weight"] if parametrize.is_parametrized(layer, "weight") else []  # type: ignore[index]
            if len(steps) == 1 and isinstance(steps[0], (*WEIGHT_NORMS, *SPECTRAL_NORMS)):
                found[f"{name}.weight".lstrip(".")] = steps[0]
    return found


def without_weight_norms(model: nn.Module) -> nn.Module:
    """The model itself if it has none, or else a copy whose plain weights are those of eval mode."""
    if not (norms := weight_norms(model)):
        return model
    model = copy_with(model, {})
    for name, norm in norms.items():
        layer = model.get_submodule(owner(name))
        training, trains = layer.training, any(each.requires_grad for each in layer.parameters() if each.ndim > 1)
        if isinstance(norm, nn.Module):
            kind = type(layer)  # which the original shares, and from which torch is about to delete `weight`
            layer.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
            with torch.enable_grad():
                parametrize.remove_parametrizations(layer.eval().requires_grad_(), "weight")
        else:
            (utils.remove_weight_norm if isinstance(norm, WEIGHT_NORMS) else utils.remove_spectral_norm)(layer)
        layer.train(training).requires_grad_(trains)
    return model


def with_weight_norms(model: nn.Module, norms: Norms) -> nn.Module:
    """A copy that has them again, and computes the same in eval mode."""
    if not norms:
        return model
    model = copy_with(model, {})
    layers: dict[str, Any] = dict(model.named_modules())
    for layer, norm in ((layers[owner(name)], norm) for name, norm in norms.items() if owner(name) in layers):
        if not isinstance(layer, Conv | nn.Linear):  # a removed block's stand-in
            continue
        makers: Any = parametrizations if isinstance(norm, nn.Module) else utils
        with torch.random.fork_rng(devices=()), warnings.catch_warnings(action="ignore"):
            if isinstance(norm, WEIGHT_NORMS):
                makers.weight_norm(layer, dim=norm.dim)
                continue
            rows = layer.weight.detach().float().movedim(norm.dim, 0).flatten(1)
            makers.spectral_norm(layer, n_power_iterations=norm.n_power_iterations, eps=norm.eps, dim=norm.dim)
        # The weight is divided by u.W.v, which is now 1. The first training step makes it the true norm again.
        left, values, right = torch.linalg.svd(rows, full_matrices=False)
        set_singular_vectors(layer, left[:, 0] / values[0], right[0])
    return model
