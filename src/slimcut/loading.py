"""Turn MODEL and its options into a network that carries its preprocessing."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from slimcut.card import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    PIXEL_TYPES,
    USUAL_SIZE,
    Card,
    card_of,
    example_for,
    updated,
    with_card,
)
from slimcut.deploy.checkpoint import read_checkpoint
from slimcut.deploy.runtimes.table import runtime_of
from slimcut.deploy.store import rebuild
from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv
from slimcut.graph.activation import final_activation
from slimcut.graph.record import record, record_eval
from slimcut.graph.state import copy_with
from slimcut.graph.trace import owner
from slimcut.models import hugging_face
from slimcut.models.factory import from_factory, with_random_weights
from slimcut.models.heads import find_heads, is_headless, resize_heads
from slimcut.models.lookup import build, is_architecture
from slimcut.models.weight_files import Weights, choices_for
from slimcut.models.weights import load_weights, require_finite
from slimcut.models.yolo.opening import open_yolo
from slimcut.progress import log, progress_bar
from slimcut.tasks import Task
from slimcut.units import format_image_size

_DENSE_SIZES = {False: 256, True: 512}  # the side of the largest square that is taken unasked, by whether it is trained
_STRIDE = 32  # that many segmenters need their sides to be multiples of


@dataclass(frozen=True)
class ModelOptions:
    name: str
    pretrained: bool = False
    weights: Path | None = None
    factory: str | None = None  # the user's class, for a saved file that needs it
    image_size: int | tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: str | None = None
    crop: float | None = None
    pixel_range: tuple[float, ...] | None = None
    classes: tuple[str, ...] | None = None
    weights_key: str | None = None

    def __post_init__(self) -> None:
        if self.name.startswith(hugging_face.PREFIX) and not self.weights:  # such a name is that of its weights
            object.__setattr__(self, "pretrained", True)

    @property
    def is_saved_file(self) -> bool:
        return self.name.lower().endswith((".safetensors", ".pt")) or Path(self.name).is_file()


@dataclass(frozen=True)
class Opened:
    model: nn.Module
    blank_head: bool = False  # whether the head is random, on a body that is trained
    weight_keys: tuple[str, ...] = ()  # where in the file its weights are, and where any other fitting ones are


def open_model(options: ModelOptions) -> nn.Module:
    """The model as the user gave it, with its weights."""
    opened = open_for_classes(options, len(options.classes or ()), head_optional=False)
    if len(keys := opened.weight_keys) > 1:
        log.warning(f"Using the averaged (EMA) weights, {keys[0]!r}. For the plain ones: --weights-key '{keys[1]}'.")
    return opened.model


def open_for_classes(options: ModelOptions, classes: int | None, head_optional: bool = True) -> Opened:
    """`classes` is for a factory that needs the number."""
    if options.pretrained and (options.weights or not is_architecture(options.name)):
        raise SlimcutError("--pretrained fetches the weights of a timm: or torchvision: model, in place of --weights.")
    if options.is_saved_file:
        if (path := Path(options.name).expanduser()).suffix.lower() == ".pt" and not options.weights:
            if not path.is_file():
                raise SlimcutError(f"The model file {path} does not exist. slimcut downloads no YOLO weights.")
            with progress_bar("opening the model"):
                if detector := open_yolo(path):
                    return Opened(detector)
        if (
            options.weights
            or Path(options.name).suffix.lower() in (".pt", ".pth", ".th", ".ckpt", ".py")
            or runtime_of(options.name)
        ):
            raise SlimcutError(
                f"{options.name} cannot be used this way. MODEL is a .safetensors file that slimcut saved or a YOLO's "
                f".pt file, on its own; or an architecture such as timm:resnet18 or file.py:factory, with --weights "
                f"FILE."
            )
        return Opened(load_saved(Path(options.name), options.factory))
    with progress_bar("opening the model"):
        if options.name.startswith(hugging_face.PREFIX):
            opened = Opened(*hugging_face.fetch(options.name.removeprefix(hugging_face.PREFIX)))
        elif is_architecture(options.name) or ":" not in options.name:
            opened = Opened(build(options.name, options.pretrained, for_weights=bool(options.weights)))
        else:
            opened = _from_factory(options, classes)
        if options.weights:
            opened = _with_weights(opened.model, options, options.weights, head_optional)
    opened.model.eval()
    return opened


def _from_factory(options: ModelOptions, classes: int | None) -> Opened:
    """A factory may load weights itself, for all of the model or all but its head."""
    model, random = with_random_weights(options.name, classes)
    heads = _last_layers(model, options.image_size) if random else []
    body = {name: each.numel() for name, each in model.named_parameters() if each.ndim > 1 and owner(name) not in heads}
    loaded = 2 * sum(size for name, size in body.items() if name in random) < sum(body.values()) or not random
    used = has_statistics(model)
    with_card(model, replace(card_of(model), trained=loaded if used is None else used))
    blank_head = loaded and bool(heads) and f"{heads[0]}.weight" in random
    config = vars(model).get("pretrained_cfg")  # timm's; it holds while the user has not trained the network further
    if config and (blank_head or (loaded and is_headless(model))) and len(config["mean"]) == _channels(model):
        with_card(model, replace(card_of(model), mean=config["mean"], std=config["std"]))
    return Opened(model, blank_head)


def _with_weights(model: nn.Module, options: ModelOptions, path: Path, head_optional: bool) -> Opened:
    choices = choices_for(model, path.expanduser(), options.weights_key)
    weights = next(iter(choices.values()))
    if getattr(model, "aux_classifier", True) is None:  # a torchvision segmenter is built without its training head
        weights = {name: each for name, each in weights.items() if not name.startswith("aux_classifier.")}
    model = _shaped_like(model, weights)
    heads = _last_layers(model, options.image_size or card_of(model).image_size)
    resize_heads(model, {name: len(weights[f"{name}.weight"]) for name in heads if f"{name}.weight" in weights})
    absent = [name for name in heads if head_optional and f"{name}.weight" not in weights]
    load_weights(model, weights, path, [name for name in model.state_dict() if owner(name) in absent])
    require_finite(model, path)
    with_card(model, replace(card_of(model), trained=True))
    differ = any(
        not torch.equal(each, other[name])
        for other in choices.values()
        for name, each in weights.items()
        if name in other
    )
    return Opened(model, bool(heads) and heads[0] in absent, tuple(choices) if differ else ())


def _shaped_like(model: nn.Module, weights: Weights) -> nn.Module:
    """A library's network, without the classifier or the auxiliary heads that the weights were saved without."""
    card, present = card_of(model), {owner(name) for name in weights}
    options = dict(card.options)
    if card.architecture and card.architecture.startswith("timm:"):
        classifier = vars(model)["pretrained_cfg"].get("classifier") or ()
        if present.isdisjoint([classifier] if isinstance(classifier, str) else classifier):
            options["num_classes"] = 0
        elif is_headless(model):
            options["num_classes"] = 2  # any width, until it is resized
    elif options.get("aux_logits") and not any(name.lower().startswith("aux") for name in present):
        options["aux_logits"] = False
    return model if options == card.options else build(str(card.architecture), options=options, for_weights=True)


def load_saved(path: Path, own_class: nn.Module | str | None) -> nn.Module:
    """The user's class may be given as an uncut instance or as a factory."""
    checkpoint = read_checkpoint(path := path.expanduser())
    if isinstance(own_class, str):
        own_class = from_factory(own_class, len(checkpoint.card.classes or ()))
    model = rebuild(checkpoint, own_class, path)
    # It may have been built here but trained in the user's own loop.
    return with_card(
        model, replace(card_of(model), trained=card_of(model).trained or has_statistics(model) is not False)
    )


def has_statistics(model: nn.Module) -> bool | None:
    """Whether the model has seen data. Without BatchNorm there is no telling."""
    means = [buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")]
    return any(mean.any() for mean in means) if means else None


def _last_layers(model: nn.Module, size: int | tuple[int, int] | None) -> list[str]:
    """The heads, or none if the model runs at no size that can be guessed."""
    for side in () if is_headless(model) else [size] if size else (USUAL_SIZE, 32, 28, 64, 96, 128):
        with suppress(SlimcutError):
            example = torch.zeros(2, _channels(model), *Card(image_size=side).shape)
            return find_heads(copy_with(model, {}, share=True), example)
    return []


def _channels(model: nn.Module) -> int:
    return 1 if next((layer.in_channels for layer in model.modules() if isinstance(layer, Conv)), 3) == 1 else 3


def settle_preprocessing(
    model: nn.Module, options: ModelOptions, task: Task, sides: Sequence[tuple[int, int]] = ()
) -> None:
    """Flags come first, then what the model says. An untrained model is not tied to a size, so it takes the data's."""
    card = card_of(model)
    size = card.image_size
    stated = size and (card.trained or card.classes)
    if task.dense and not card.task and (card.resize, card.crop) == ("crop", 1):
        card = replace(card, resize="stretch")
    if task.normalisation and not (card.trained and card.mean):
        card = replace(card, mean=task.normalisation[:1], std=task.normalisation[1:])
    if sides and not stated and task.dense:
        width, height = (statistics.median_low(each) for each in zip(*sides, strict=True))
        scale = min(1, _DENSE_SIZES[card.trained] / math.sqrt(width * height))
        size = max(1, round(scale * height)), max(1, round(scale * width))
    elif sides and not stated:
        usual = max(card.shape) if size else 0
        size = min(
            statistics.median_high(map(min, sides)), usual if usual and card.architecture else max(usual, USUAL_SIZE)
        )
    card = complete(replace(card, image_size=size), options, _channels(model))
    if task.dense and not stated and not options.image_size and record(model, example_for(card)).error:
        height, width = (max(1, round(side / _STRIDE)) * _STRIDE for side in card.shape)
        card = replace(card, image_size=(height, width))
    try:
        record_eval(model, example_for(card))
    except SlimcutError as error:
        raise SlimcutError(f"{error} If it needs another size, set --image-size.") from error
    with_card(model, replace(card, activation=final_activation(model, example_for(card))))


def _require_yolo_input(card: Card, options: ModelOptions) -> None:
    for key in ("mean", "std", "resize", "crop", "pixel_range"):
        if getattr(options, key) not in (None, getattr(card, key, None)):
            raise SlimcutError(
                f"A YOLO is fed as Ultralytics feeds it, so --{key.replace('_', '-')} cannot be changed."
            )
    stride, sides = card.head.stride, Card(image_size=options.image_size or card.image_size).shape
    if any(side % stride for side in sides):
        nearest = format_image_size([-(-side // stride) * stride for side in sides])
        raise SlimcutError(f"This YOLO needs sides that are multiples of {stride}, as in --image-size {nearest}.")


def complete(card: Card, options: ModelOptions, channels: int) -> Card:
    """The card with the user's flags applied and one mean and std for each colour channel."""
    if card.detector:
        _require_yolo_input(card, options)
    elif len(options.classes or ()) == 1:
        raise SlimcutError("--classes needs two names or more with commas between them, or a file that exists.")
    if options.resize not in (None, card.resize):  # the model's crop belongs to its own way of resizing
        card = replace(card, crop=1.0, fill=Card().fill)
    if options.image_size and card.full_size and Card(image_size=options.image_size).shape != card.shape:
        card = replace(card, full_size=None)
    if options.pixel_range is not None:
        card = replace(card, pixel_ranges=dict.fromkeys(PIXEL_TYPES, options.pixel_range))
    card = updated(card, {key: getattr(options, key) for key in ("image_size", "mean", "std", "resize", "crop")})
    if not card.image_size:
        raise SlimcutError(f"{options.name} does not say what size its images are. Give --image-size.")
    if card.trained and not (card.mean and card.std):
        log.warning("The model does not say how its images are normalised. Taking ImageNet's; see --mean and --std.")
    mean, std = (
        given or (usual if channels == 3 else (round(sum(usual) / 3, 3),))
        for given, usual in ((card.mean, IMAGENET_MEAN), (card.std, IMAGENET_STD))
    )
    if not {len(mean), len(std)} <= {1, channels}:
        raise SlimcutError(f"The model takes {channels}-channel images, so give mean and std that many numbers.")
    return replace(card, mean=mean * (channels // len(mean)), std=std * (channels // len(std)))
