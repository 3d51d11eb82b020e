"""Turn MODEL, its options and --data into a network whose head and preprocessing fit the images."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from slimcut.card import IMAGENET_MEAN, IMAGENET_STD, Card, card_of, with_card
from slimcut.data.dataset import Dataset
from slimcut.deploy.runtime import OnnxModel
from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv
from slimcut.graph.record import record_eval
from slimcut.models.factory import from_factory
from slimcut.models.heads import find_heads, keep_rows, resize_heads
from slimcut.models.imagenet import imagenet_rows
from slimcut.models.lookup import build, is_architecture
from slimcut.models.weights import load_weights, read_weights, renamed_for, require_finite
from slimcut.progress import log
from slimcut.workflow.store import load, updated

_USUAL_SIZE = 224


@dataclass(frozen=True)
class ModelOptions:
    name: str
    pretrained: bool = False
    weights: Path | None = None
    factory: str | None = None  # the user's class, for a saved file that needs it
    image_size: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @property
    def is_saved_file(self) -> bool:
        return self.name.lower().endswith(".safetensors") or Path(self.name).is_file()


def open_model(options: ModelOptions, classes: int | None = None) -> nn.Module:
    """The model as the user gave it, with its weights. `classes` is for a factory that needs the number."""
    if options.pretrained and (options.weights or not is_architecture(options.name)):
        raise SlimcutError("--pretrained fetches the weights of a timm: or torchvision: model, in place of --weights.")
    if options.is_saved_file:
        if options.weights or Path(options.name).suffix.lower() in (".pt", ".pth", ".th", ".ckpt", ".onnx", ".py"):
            raise SlimcutError(
                f"{options.name} cannot be used this way. MODEL is a .safetensors file that slimcut saved, on its "
                f"own; or an architecture such as timm:resnet18 or file.py:factory, with --weights FILE."
            )
        return load_saved(Path(options.name), from_factory(options.factory, classes) if options.factory else None)
    if is_architecture(options.name) or ":" not in options.name:
        model = build(options.name, options.pretrained)
    else:
        # A factory may load weights itself, and treating those as random would throw them away.
        model = from_factory(options.name, classes)
        with_card(model, replace(card_of(model), trained=has_statistics(model) is not False))
    if options.weights:
        weights = renamed_for(model, read_weights(options.weights.expanduser()))
        size = options.image_size or card_of(model).image_size
        heads = [name for name in _last_layers(model, size) if f"{name}.weight" in weights]
        resize_heads(model, {name: len(weights[f"{name}.weight"]) for name in heads})
        load_weights(model, weights, options.weights)
        require_finite(model, options.weights)
        with_card(model, replace(card_of(model), trained=True))
    return model.eval()


def open_runnable(options: ModelOptions, threads: int | None = None) -> tuple[nn.Module | OnnxModel, Card]:
    """An ONNX file or any MODEL, with its complete preprocessing."""
    path = Path(options.name).expanduser()
    if path.suffix.lower() != ".onnx":
        model = open_model(options)
        settle_preprocessing(model, options, None)
        return model, card_of(model)
    if not path.is_file():
        raise SlimcutError(f"The model file {path} does not exist.")
    runtime = OnnxModel(path, threads)
    card = complete(runtime.card, options, len(runtime.card.mean or options.mean or "rgb"))
    if not card.image_size:
        raise SlimcutError(f"{path} does not say what size its images are. Give --image-size.")
    return runtime, card


def load_saved(path: Path, uncut: nn.Module | None) -> nn.Module:
    model = load(path.expanduser(), uncut)
    # It may have been built here but trained in the user's own loop.
    return with_card(
        model, replace(card_of(model), trained=card_of(model).trained or has_statistics(model) is not False)
    )


def has_statistics(model: nn.Module) -> bool | None:
    """Whether the model has seen data. Without BatchNorm there is no telling."""
    means = [buffer for name, buffer in model.named_buffers() if name.endswith("running_mean")]
    return any(mean.any() for mean in means) if means else None


def _last_layers(model: nn.Module, size: int | None) -> list[str]:
    """The heads, or none if the image size that the model needs is not known yet."""
    try:
        return find_heads(model, torch.zeros(2, _channels(model), size or _USUAL_SIZE, size or _USUAL_SIZE))
    except SlimcutError:
        return []


def _channels(model: nn.Module) -> int:
    return 1 if next((layer.in_channels for layer in model.modules() if isinstance(layer, Conv)), 3) == 1 else 3


def settle_preprocessing(model: nn.Module, options: ModelOptions, dataset: Dataset | None) -> None:
    """Flags come first, then what the model says. An untrained model is not tied to a size, so it takes the data's."""
    card = card_of(model)
    size = card.image_size or _USUAL_SIZE
    if dataset and not (card.image_size and (card.trained or card.classes)):
        size = min(dataset.typical_size() or size, max(size, _USUAL_SIZE) if card.architecture is None else size)
    with_card(model, complete(replace(card, image_size=size), options, _channels(model)))
    try:
        record_eval(model, example_for(card_of(model)))
    except SlimcutError as error:
        raise SlimcutError(f"{error} If it needs another size, set --image-size.") from error


def complete(card: Card, options: ModelOptions, channels: int) -> Card:
    """The card with the user's flags applied and one mean and std for each colour channel."""
    card = updated(card, {"image_size": options.image_size, "mean": options.mean, "std": options.std})
    if card.trained and not (card.mean and card.std):
        log.warning("The model does not say how its images are normalised. Taking ImageNet's; see --mean and --std.")
    mean, std = (
        given or (usual if channels == 3 else (round(sum(usual) / 3, 3),))
        for given, usual in ((card.mean, IMAGENET_MEAN), (card.std, IMAGENET_STD))
    )
    if not {len(mean), len(std)} <= {1, channels}:
        raise SlimcutError(f"The model takes {channels}-channel images, so give mean and std that many numbers.")
    return replace(card, mean=mean * (channels // len(mean)), std=std * (channels // len(std)))


def example_for(card: Card, batch: int = 2) -> torch.Tensor:
    size = card.image_size or _USUAL_SIZE
    return torch.randn(batch, len(card.mean or IMAGENET_MEAN), size, size, generator=torch.Generator().manual_seed(0))


def match_head(model: nn.Module, classes: tuple[str, ...]) -> bool:
    """Give the model one output for each class. Returns whether that took a new head, which is not yet fitted."""
    example = example_for(card_of(model))
    shapes = [value.shape for value in record_eval(model, example).outputs]
    if not shapes or len(shapes[0]) != 2:
        raise SlimcutError(
            f"The command line trains classifiers, but this model's outputs have the shapes {shapes}. "
            f"Use slimcut.prune from Python for other models."
        )
    outputs, card = shapes[0][1], card_of(model)
    rows = imagenet_rows(classes, outputs) if card.trained and not card.classes else None
    if rows or outputs != len(classes):
        heads = [
            name
            for name in find_heads(model, example)
            if len(getattr(model.get_submodule(name), "weight", ())) == outputs
        ]
        if rows:
            log.info(f"The class folders are WordNet ids, so the model keeps its own classifier for those {len(rows)}.")
            keep_rows(model, heads, rows)
        else:
            resize_heads(model, dict.fromkeys(heads, len(classes)))
        if record_eval(model, example).outputs[0].shape[1] != len(classes):
            raise SlimcutError(
                f"The model has {shapes[0][1]} outputs, and cannot be given {len(classes)} for this data."
            )
    with_card(model, replace(card_of(model), classes=classes))
    return not rows and outputs != len(classes)
