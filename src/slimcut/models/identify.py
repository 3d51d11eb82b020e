"""Recognise a library's model that the user built, so that its file reloads without `model=`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from slimcut.card import Card, card_of, example_for
from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv
from slimcut.graph.record import record
from slimcut.models.heads import is_headless, resize_heads
from slimcut.models.hugging_face import PREFIX, settings_of
from slimcut.models.lookup import build, torchvision_flags
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import plan_of

_CANDIDATES = 3
_IRRELEVANT = {"training", "momentum", "num_classes", "pretrained_cfg", "default_cfg", "name_or_path", "num_labels"}


def identify(model: nn.Module) -> Card:
    """The model's card, naming an architecture only if building that and cutting it gives this very network."""
    card, plan = card_of(model), plan_of(model)
    for name, options in _candidates(model, card):
        try:
            with torch.random.fork_rng(devices=()):
                fresh = build(name, options=options)
                resize_heads(fresh, _uncut_widths(model))
            if _is_twin(cut(fresh, plan, share=True), model, card):
                return replace(card, architecture=name, options=options, heads=card_of(fresh).heads)
        except SlimcutError:
            continue
    return replace(card, architecture=None, options={})


def _is_twin(twin: nn.Module, model: nn.Module, card: Card) -> bool:
    if _outline(twin) == (wanted := _outline(model)):
        return True
    record(twin, example_for(card, 1), follow=False)  # a module may settle a setting when it first runs
    return _outline(twin) == wanted


def _candidates(model: nn.Module, card: Card) -> Iterator[tuple[str, dict[str, Any]]]:
    package = type(model).__module__
    if card.architecture:
        yield card.architecture, dict(card.options)
    elif package.startswith("timm.") and "architecture" in getattr(model, "pretrained_cfg", ()):
        first = next((layer.in_channels for layer in model.modules() if isinstance(layer, Conv)), 3)
        options = ({} if first == 3 else {"in_chans": first}) | ({"num_classes": 0} if is_headless(model) else {})
        yield f"timm:{vars(model)['pretrained_cfg']['architecture']}", options
    elif package.startswith("transformers.models."):
        yield f"{PREFIX}{type(model).__name__}", {"config": settings_of(model)}
    elif package.startswith("torchvision."):
        from torchvision import models

        params = _params_before_cuts(model)
        family = [name for name in models.list_models() if models.get_model_builder(name).__module__ == package]
        family.sort(key=lambda name: abs(models.get_model_weights(name).DEFAULT.meta["num_params"] - params))
        likely = family if plan_of(model).removed else family[:_CANDIDATES]  # removed blocks are not in that count
        yield from ((f"torchvision:{name}", torchvision_flags(model)) for name in likely)


def _params_before_cuts(model: nn.Module) -> float:
    total, plan = 0.0, plan_of(model)
    for name, parameter in model.named_parameters():
        size: float = parameter.numel()
        for each in plan.tensors.get(name, ()):
            size *= each.size / len(each.keep)
        total += size
    return total


def _uncut_widths(model: nn.Module) -> dict[str, int]:
    """Layers whose outputs were never cut. A head with another number of classes is among them."""
    plan = plan_of(model)
    return {
        name: len(layer.weight)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and not plan.axis(f"{name}.weight", 0)
    }


def _outline(model: nn.Module) -> list[Any]:
    """Every module's class and settings, and every tensor's shape."""
    modules = [
        (name, type(module), {key: _setting(value) for key, value in vars(module).items() if _matters(key)})
        for name, module in model.named_modules()
    ]
    return [modules, {name: tensor.shape for name, tensor in model.state_dict().items()}]


def _matters(key: str) -> bool:
    return not key.startswith("_") and key not in _IRRELEVANT


def _setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if isinstance(value, int | float | str | None) else getattr(value, "__qualname__", type(value))
