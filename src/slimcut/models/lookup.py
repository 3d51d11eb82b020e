"""Build an architecture by name. A saved file may name one of these, so nothing here imports code by name."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from slimcut.card import IMAGENET_MEAN, IMAGENET_STD, Card, with_card
from slimcut.errors import SlimcutError, first_line
from slimcut.models import hugging_face
from slimcut.models.cifar_resnet import DEPTHS, CifarResNet
from slimcut.models.unet import WIDTHS, UNet, parse_widths
from slimcut.models.vgg import LAYOUTS, VGG, parse_layout
from slimcut.models.yolo import opening as yolo

BUILT_IN = (*LAYOUTS, *DEPTHS, "unet")
TORCHVISION_FLAGS = ("aux_logits", "transform_input")  # these change the network, and `weights=` changes them
_CROP_MODES = {"squash": "stretch", "border": "pad"}  # timm's
_OPTIONS = {*TORCHVISION_FLAGS, "in_chans", "num_classes"}


def is_architecture(name: str) -> bool:
    return name in BUILT_IN or name.startswith(("vgg:", "unet:", "timm:", "torchvision:", hugging_face.PREFIX))


def build(
    name: str, pretrained: bool = False, options: Mapping[str, Any] | None = None, for_weights: bool = False
) -> nn.Module:
    """The network with its own head, carrying a card with whatever preprocessing it declares.

    `for_weights` sets it up as for its pretrained weights, without fetching them.
    """
    library, _, member = name.partition(":")
    options = dict(options or {})
    if name.startswith(hugging_face.PREFIX):
        return hugging_face.configured(member, options.get("config", {}))
    if name.startswith(yolo.PREFIX) and options:
        return yolo.configured(options)
    if not options.keys() <= _OPTIONS or not all(
        isinstance(value, int) and 0 <= value <= 1024 for value in options.values()
    ):
        raise SlimcutError(f"{name} cannot be built with the options {options}.")
    if not is_architecture(name):
        raise SlimcutError(
            f"Unknown model {name!r}.{_suggestion(name, BUILT_IN)} A model is a built-in (vgg11-slim, cifar-resnet56, "
            f"vgg:32,M,64,M, unet), timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, a YOLO's .pt file or a file "
            f"that slimcut saved."
        )
    if library in ("timm", "torchvision"):
        try:
            return (_from_timm if library == "timm" else _from_torchvision)(
                member, pretrained, options, pretrained or for_weights
            )
        except SlimcutError:
            raise
        except Exception as error:  # each hub client has exceptions of its own
            raise SlimcutError(f"Cannot {'fetch' if pretrained else 'build'} {name} ({first_line(error)}).") from error
    if pretrained:
        raise SlimcutError(f"{name} has no pretrained weights. Give a file with --weights, or train it from scratch.")
    if library == "unet":
        return with_card(
            UNet(parse_widths(member or WIDTHS)), Card(name, trained=False, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        )
    model = CifarResNet(DEPTHS[name]) if name in DEPTHS else VGG(parse_layout(LAYOUTS.get(name, member)))
    return with_card(model, Card(name, trained=False, image_size=32, mean=IMAGENET_MEAN, std=IMAGENET_STD))


def _suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1))


def _from_timm(name: str, pretrained: bool, options: dict[str, Any], trained: bool) -> nn.Module:
    import timm  # slow to import

    if not timm.is_model(name) or ":" in name or "/" in name:
        raise SlimcutError(f"timm has no model {name!r}.{_suggestion(name, timm.list_models())}")
    model = timm.create_model(name, pretrained=pretrained, **options)
    config = vars(model)["pretrained_cfg"]
    card = Card(f"timm:{name}", options, {}, pretrained, None, config["input_size"][-1], config["mean"], config["std"])
    if trained:
        resize = _CROP_MODES.get(config.get("crop_mode"), "crop")
        card = replace(card, crop=min(config["crop_pct"], 1.0), interpolation=config["interpolation"], resize=resize)
        if resize == "pad":
            card = replace(card, fill=tuple(round(255 * each) for each in config["mean"]))
    return with_card(model, card)


def _from_torchvision(name: str, pretrained: bool, options: dict[str, Any], trained: bool) -> nn.Module:
    from torchvision import models  # slow to import

    if name not in models.list_models():
        raise SlimcutError(f"torchvision has no model {name!r}.{_suggestion(name, models.list_models())}")
    weights = models.get_model_weights(name).DEFAULT
    if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None  # or an untrained model would download its backbone
    if name in ("googlenet", "inception_v3") and not pretrained:
        options["init_weights"] = False  # their own initialisation warns that it is slow
        options.setdefault("transform_input", trained)
    model: nn.Module = models.get_model(name, weights=weights if pretrained else None, **options)
    if getattr(model, "aux_classifier", None) is not None:  # a segmenter's second output, which only helps training
        model.aux_classifier = None  # type: ignore[assignment]
    preset = vars(weights.transforms())
    size = preset.get("crop_size", [224])[0]
    mean, std = preset.get("mean", IMAGENET_MEAN), preset.get("std", IMAGENET_STD)
    card = Card(f"torchvision:{name}", torchvision_flags(model), {}, pretrained, None, size, mean, std)
    if trained and "crop_size" in preset:
        card = replace(
            card, crop=min(size / preset["resize_size"][0], 1.0), interpolation=preset["interpolation"].value
        )
    return with_card(model, card)


def torchvision_flags(model: nn.Module) -> dict[str, bool]:
    return {flag: getattr(model, flag) for flag in TORCHVISION_FLAGS if hasattr(model, flag)}
