"""The command line's options, declared once, and how their text becomes recipe settings."""

import csv
import json
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from slimcut.errors import SlimcutError, first_line


def _panel(name: str) -> Any:
    return lambda *flags, **details: Option(*flags, rich_help_panel=name, show_default=False, **details)


_model, _amount, _method, _training = map(_panel, ("Model", "How much to cut", "How to cut", "Training"))
_deploy = _panel("Deployment")

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="vgg11-slim, cifar-resnet56, vgg:32,M,64,M, timm:NAME, torchvision:NAME, file.py:factory, "
        "or a file that slimcut saved.",
    ),
]
Data = Annotated[str, Option(metavar="DIR", help="Class folders, split or not; a CIFAR folder; cifar10 or cifar100.")]
Out = Annotated[Path, Option(help="The folder to write to.")]
OutOrFile = Annotated[Path, Option(help="The folder to write to, or the model file itself.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the files of an earlier run in --out.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Recipe = Annotated[
    str | None, Option(metavar="NAME|FILE", help="default, vgg-cifar10, resnet18-imagenet100 or a TOML file.")
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds the initial weights and the order of images.")]

Pretrained = Annotated[bool, _model("--pretrained", help="Fetch a timm or torchvision model's weights.")]
Weights = Annotated[Path | None, _model(help="A state dict: .safetensors, .pt, .pth, .th or .ckpt.")]
Factory = Annotated[str | None, _model(help="file.py:factory, when MODEL is a saved file of your own class.")]
ImageSize = Annotated[int | None, _model(help="The side of the model's square input, in pixels.")]
Mean = Annotated[str | None, _model(help="For each colour, on a 0..1 scale: 0.485,0.456,0.406.")]
Std = Annotated[str | None, _model(help="Like --mean.")]
Classes = Annotated[
    str | None,
    _model(metavar="A,B,C|FILE", help="The model's outputs in order; of a model that names its own, those to keep."),
]
Resize = Annotated[str | None, _model(help="How an image is made square: crop, stretch or pad.")]
Crop = Annotated[float | None, _model(help="The share of each side that stays after that, such as 0.875.")]
PixelRange = Annotated[str | None, _model(help="Black and white in images of over 8 bits: 0,4095.")]
WeightsKey = Annotated[str | None, _model(help="Which state dict of the --weights file to use.")]

MaxSize = Annotated[str | None, _amount(help="What may remain of each file: 3MB, 3MiB or 50%.")]
MaxParams = Annotated[str | None, _amount(help="Parameters that may remain: 750k or 50%.")]
MaxMacs = Annotated[str | None, _amount(help="Multiply-accumulates that may remain: 40M or 47%.")]
MaxLatency = Annotated[str | None, _amount(help="Time that a call may take in ONNX Runtime here: 2ms or 50%.")]
MaxDrop = Annotated[str | None, _amount(help="Find the smallest model within this many accuracy points: 1.0.")]
RemoveParams = Annotated[list[str] | None, _amount(help="Levels as shares of the parameters: 30%,50%,70% by default.")]
RemoveChannels = Annotated[list[str] | None, _amount(help="Levels as shares of the channels.")]
Ratio = Annotated[list[str] | None, _amount(help="Share of channels to remove: 0.7, or LAYER=0.5,LAYER=0.3.")]
Scope = Annotated[str | None, _amount(help="global ranks all channels together; layer cuts each layer alike.")]
Threshold = Annotated[float | None, _amount(help="Remove channels whose |gamma| is under this.")]
Protect = Annotated[list[str] | None, _amount(help="Layers that keep all their channels: names or globs.")]
RoundTo = Annotated[int | None, _amount(help="Keep widths to multiples of this: 8 where that fits. 1 is off.")]
Rounds = Annotated[str | None, _amount(help="Cut and fine-tune repeatedly: 30%,20%. The last ratio repeats.")]
MinAccuracy = Annotated[str | None, _amount(help="Stop the rounds before validation accuracy falls under this: 85%.")]

Criterion = Annotated[str | None, _method(help="Choose channels by reconstruction (default), taylor, gamma or norm.")]
Recovery = Annotated[str | None, _method(help="After the cut: refit (default), bn or none.")]
Calibration = Annotated[int | None, _method(help="Training images to choose and recover on: up to 2,048 by default.")]

Precision = Annotated[str | None, _deploy(help="fp32 (default), fp16 or int8. Size and latency budgets count it.")]
Symmetric = Annotated[bool | None, _deploy("--symmetric", help="int8 in the symmetric QDQ form, for TensorRT.")]
KeepFloat = Annotated[list[str] | None, _deploy(help="More layers that stay fp32: names or globs.")]
LatencyBatch = Annotated[int | None, _deploy(help="Images in a timed call: 1 by default.")]
LatencyThreads = Annotated[int | None, _deploy(help="Threads of a timed call: as many as PyTorch uses by default.")]

SweepTime = Annotated[str | None, _training(help="Fine-tune the levels, within this time for the whole command.")]
Time = Annotated[str | None, _training(help="For the whole command: 90s, 60m, 1h30m. 0 means no training.")]
Epochs = Annotated[int | None, _training(help="Epochs; in `run` and `sweep`, those of sparse training.")]
FinetuneEpochs = Annotated[int | None, _training(help="Epochs of fine-tuning after each cut.")]
Lr = Annotated[float | None, _training(help="Peak learning rate; in `run`, that of the first stage.")]
FinetuneLr = Annotated[float | None, _training(help="Peak learning rate of fine-tuning.")]
Optimizer = Annotated[str | None, _training(help="muon, sgd or adamw.")]
Shrink = Annotated[
    bool | None,
    _training("--shrink/--no-shrink", help="Reach the budget while training: the default for an untrained model."),
]
BatchSize = Annotated[int | None, _training(help="Images in a training step.")]
L1 = Annotated[float | None, _training("--l1", help="A fixed strength for the penalty on gamma, such as 1e-4.")]
Distill = Annotated[
    float | None, _training(help="The share of fine-tuning's loss that the unpruned model gives; 0 to 1.")
]
Teacher = Annotated[Path | None, _training(help="A saved model to distil from, if not the one that `prune` left.")]
Freeze = Annotated[int | None, _training(help="Freeze this many first conv blocks in fine-tuning.")]


def items(texts: list[str] | str | None) -> list[str] | None:
    """A list may be given with commas, by repeating the option, or both."""
    if texts is None:
        return None
    joined = texts if isinstance(texts, str) else ",".join(texts)
    return [item.strip() for item in joined.split(",") if item.strip()]


def numbers(text: str | None, flag: str) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.strip("()[] ").replace(",", " ").split()))
    except ValueError:
        raise SlimcutError(
            f"Cannot read {flag} {text!r}. Give numbers with commas between them: 0.5,0.5,0.5."
        ) from None


def class_names(text: str | None) -> tuple[str, ...] | None:
    """With commas between them; or a file with one on each line, one such line, or a JSON list or map."""
    if text is None:
        return None
    if os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113 (a long list is no error here)
        content = Path(path).read_bytes()
        try:
            text = content.decode(json.detect_encoding(content)).strip()
            names = _json_names(json.loads(text)) if path.lower().endswith(".json") else text.splitlines()
        except (ValueError, TypeError, RecursionError) as error:
            raise SlimcutError(f"Cannot read the classes in {path} ({first_line(error)}).") from error
    elif "," not in text:
        raise SlimcutError(f"--classes takes names with commas between them, or a file. There is no file {text}.")
    else:
        names = [text]
    names = next(csv.reader(names, skipinitialspace=True)) if len(names) == 1 else names
    names = [name.strip() for name in names if name.strip()]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated or len(names) < 2:
        raise SlimcutError(
            f"--classes names {repeated[0]!r} twice." if repeated else "--classes needs two names or more."
        )
    return tuple(names)


def _json_names(content: Any) -> list[str]:
    """A map goes from names to numbers, as torchvision's `class_to_idx` does, or from numbers to names."""
    if not isinstance(content, dict):
        return list(map(str, content))
    inverse = all(type(each) is int for each in content.values())
    pairs = sorted((value, key) if inverse else (int(key), value) for key, value in content.items())
    if [number for number, _ in pairs] != list(range(len(pairs))):
        raise ValueError("its numbers do not run from 0 up")
    return [str(name) for _, name in pairs]


def _ratio(texts: list[str] | None) -> str | dict[str, str] | None:
    parts = items(texts)
    if parts and all("=" in part for part in parts):
        return {name.strip(): share for name, _, share in (part.partition("=") for part in parts)}
    return None if parts is None else ",".join(parts)


def recipe_flags(command: str, given: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments in the shape of a recipe file."""
    get = given.get
    both = {key: get(key) for key in ("batch_size", "optimizer")}
    own = {"epochs": get("epochs"), "lr": get("lr"), **both}
    later = {"epochs": get("finetune_epochs"), "lr": get("finetune_lr"), **both}
    plain: tuple[str, ...] = ("max_size", "max_params", "max_macs", "scope", "threshold", "round_to", "min_accuracy")
    plain += ("max_latency", "max_drop", "criterion", "recovery", "calibration")
    return {
        "time": get("time"),
        "shrink": get("shrink"),
        "train": {} if command == "finetune" else {**own, "l1": get("l1")},
        "prune": {
            **{key: get(key) for key in plain},
            "ratio": _ratio(get("ratio")),
            "protect": items(get("protect")),
            "rounds": items(get("rounds")),
        },
        "finetune": {**(own if command == "finetune" else later), "freeze": get("freeze"), "distill": get("distill")},
        "sweep": {key: items(get(key)) for key in ("remove_params", "remove_channels")},
        "deploy": deploy_flags(given),
    }


def deploy_flags(given: dict[str, Any]) -> dict[str, Any]:
    flags = {key: given.get(key) for key in ("precision", "symmetric", "latency_batch", "latency_threads")}
    flags["keep_float"] = items(given.get("keep_float"))
    return {key: value for key, value in flags.items() if value is not None}


def command_line(command: str, given: dict[str, Any]) -> tuple[str, ...]:
    """Arguments that give the same run again."""
    words = [command, given["model"]] if "model" in given else [command]
    for key, value in given.items():
        if key == "shrink" and value is False:
            words.append("--no-shrink")
        elif key not in ("model", "overwrite", "as_json") and value is not None and value is not False:
            flag = "--" + key.replace("_", "-")
            words += [flag] if value is True else [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return tuple(words)
