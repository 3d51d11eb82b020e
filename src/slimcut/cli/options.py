"""The command line's options, declared once, and how their text becomes recipe settings."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from slimcut.errors import SlimcutError, first_line


def _option(kind: Any, help: str, *flags: str, default: Any = None, **details: Any) -> tuple[Any, Any, dict[str, Any]]:
    return kind, default, {"flags": flags, "help": help, **details}


def _flag(name: str, help: str) -> tuple[Any, Any, dict[str, Any]]:
    return _option(bool, help, name, default=False)


_DATA = "Class folders; images/ and masks/; a CSV file of labels; a data.yaml; a CIFAR folder; cifar10 or cifar100."

# By the panel that --help shows them in. A key's part after a dot tells apart two options of one name.
_PANELS = {
    None: {
        "data": _option(str, _DATA, default=..., metavar="DIR"),
        "data.optional": _option(str, "Calibrate, check and score on these images.", metavar="DIR"),
        "out": _option(Path, "The folder to write to.", default=...),
        "out.file": _option(Path, "The folder to write to, or the model file itself.", default=...),
        "out.demo": _option(Path, "The folder to write to: slimcut-demo.", default=Path("slimcut-demo")),
        "out.pictures": _option(Path, "A folder for outputs that are pictures, such as masks."),
        "top": _option(int, "How many classes to show for each image.", default=1, min=1),
        "recipe": _option(str, "default, vgg-cifar10, resnet18-imagenet100 or a TOML file.", metavar="NAME|FILE"),
        "seed": _option(int, "Seeds the initial weights and the order of images.", default=0, min=0, max=2**63 - 1),
        "device": _option(str, "cpu, cuda, cuda:1 or mps. By default, the accelerator that PyTorch finds."),
        "dry_run": _flag("--dry-run", "Check the inputs, print the stages with their times, and write nothing."),
        "overwrite": _flag("--overwrite", "Replace the files of an earlier run in --out."),
        "as_json": _flag("--json", "Print the result as one JSON object."),
    },
    "Task": {
        "task": _option(
            str, "classify, multilabel, regress, segment, detect or file.py:factory. By default, the data's."
        ),
        "ignore": _option(list[str], "Values in the masks that are no class: 11. 255 never is one."),
        "columns": _option(str, "The columns of the CSV file that are labels: age,height."),
    },
    "Model": {
        "pretrained": _flag("--pretrained", "Fetch a timm or torchvision model's weights."),
        "weights": _option(Path, "A state dict: .safetensors, .pt, .pth, .th or .ckpt."),
        "weights_key": _option(str, "Which state dict of the --weights file to use."),
        "factory": _option(str, "file.py:factory, when MODEL is a saved file of your own class."),
        "image_size": _option(str, "The model's input in pixels: 224, or height x width, 180x240."),
        "mean": _option(str, "For each colour, on a 0..1 scale: 0.485,0.456,0.406."),
        "std": _option(str, "Like --mean."),
        "classes": _option(
            str, "Its outputs in order; of a model that names its own, those to keep.", metavar="A,B|FILE"
        ),
        "resize": _option(str, "How an image is brought to the input's shape: crop, stretch or pad."),
        "crop": _option(float, "The share of each side that stays after that, such as 0.875."),
        "pixel_range": _option(str, "Black and white in images of over 8 bits: 0,4095."),
    },
    "How much to cut": {
        "max_size": _option(str, "What may remain of each file: 3MB, 3MiB or 50%."),
        "max_params": _option(str, "Parameters that may remain: 750k or 50%."),
        "max_macs": _option(str, "Multiply-accumulates that may remain: 40M or 47%."),
        "max_latency": _option(str, "Time that a call may take in the runtime: 2ms or 50%."),
        "max_drop": _option(str, "Find the smallest model within this many points of the metric: 1.0."),
        "remove_params": _option(list[str], "Levels as shares of the parameters: 30%,50%,70% by default."),
        "remove_channels": _option(list[str], "Levels as shares of the channels."),
        "remove_macs": _option(list[str], "Levels as shares of the MACs."),
        "remove_latency": _option(list[str], "Levels as shares of the time in the runtime."),
        "ratio": _option(list[str], "Share of channels to remove: 0.7, or LAYER=0.5,LAYER=0.3."),
        "threshold": _option(float, "Remove channels whose |gamma| is under this."),
        "scope": _option(str, "global ranks all channels together; layer cuts each layer alike."),
        "protect": _option(list[str], "Layers that keep all their channels: names or globs."),
        "round_to": _option(int, "Keep widths to multiples of this: 8 where that fits. 1 is off."),
        "rounds": _option(str, "Cut and fine-tune repeatedly: 30%,20%. The last ratio repeats."),
        "min_accuracy": _option(str, "Stop the rounds before the validation score falls under this: 85%."),
    },
    "How to cut": {
        "cut": _option(list[str], "What may shrink: channels, depth, resolution. By default, what suits the budget."),
        "criterion": _option(str, "Choose channels by reconstruction (default), taylor, gamma or norm."),
        "recovery": _option(str, "After the cut: refit (default), bn or none."),
        "calibration": _option(int, "Training images to choose and recover on: up to 2,048 by default."),
    },
    "Training": {
        "time": _option(str, "For the whole command: 90s, 60m, 1h30m. 0 means no training."),
        "time.sweep": _option(str, "Fine-tune the levels, within this time for the whole command."),
        "epochs": _option(int, "Epochs; in `run` and `sweep`, those of sparse training."),
        "finetune_epochs": _option(int, "Epochs of fine-tuning after each cut."),
        "lr": _option(float, "Peak learning rate; in `run`, that of the first stage."),
        "finetune_lr": _option(float, "Peak learning rate of fine-tuning."),
        "batch_size": _option(int, "Images in a training step."),
        "optimizer": _option(str, "muon, sgd, adamw or muon-adamw."),
        "shrink": _option(bool, "Reach the budget while training: the default if untrained.", "--shrink/--no-shrink"),
        "l1": _option(float, "A fixed strength for the penalty on gamma, such as 1e-4.", "--l1"),
        "freeze": _option(int, "Freeze this many first conv blocks in fine-tuning."),
        "distill": _option(float, "The share of fine-tuning's loss that the unpruned model gives; 0 to 1."),
        "teacher": _option(Path, "A saved model to distil from, if not the one that `prune` left."),
    },
    "Deployment": {
        "runtime": _option(str, "What to write, score and time: onnxruntime (default), openvino, ncnn or litert."),
        "precision": _option(str, "fp32 (default), fp16 or int8. Size and latency budgets count it."),
        "symmetric": _option(bool, "int8 in the symmetric QDQ form, for TensorRT.", "--symmetric"),
        "keep_float": _option(list[str], "Layers that stay fp32: names or globs."),
        "latency_batch": _option(int, "Images in a timed call: 1 by default."),
        "latency_threads": _option(int, "Threads of a timed call: as many as PyTorch uses by default."),
        "latency_threads.probe": _option(int, "Threads of a timed call: all of the device's cores by default."),
        "free_size": _option(bool, "Let the ONNX file take any height and width.", "--free-size"),
        "profile": _option(
            str, "Predict latency from the file that `slimcut profile` took on a device.", metavar="FILE"
        ),
    },
}
MODEL, TASK = (" ".join(_PANELS[panel]) for panel in ("Model", "Task"))
FORM = "runtime precision symmetric keep_float latency_batch"
DEPLOYMENT = f"{FORM} latency_threads free_size"
AMOUNT = "max_size max_params max_macs max_latency max_drop ratio threshold"
LEVELS = "remove_params remove_channels remove_macs remove_latency"
METHOD = "cut scope protect round_to criterion recovery calibration"
RUN = f"{MODEL} {TASK} recipe seed device dry_run overwrite"

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="vgg11-slim, cifar-resnet56, vgg:32,M,64,M, unet, timm:NAME, torchvision:NAME, hf:NAME, "
        "file.py:factory, a YOLO's .pt file, or a file that slimcut saved.",
    ),
]
File = Annotated[
    str, Argument(metavar="FILE", help="An exported file (.onnx, .xml, .ncnn.param or .tflite), or any MODEL.")
]


def parameters(keys: str) -> Iterator[Parameter]:
    """For a command's signature, from which typer makes its options."""
    for key in keys.split():
        [(panel, (kind, default, details))] = [(name, each[key]) for name, each in _PANELS.items() if key in each]
        details = dict(details, rich_help_panel=panel, show_default=False)
        annotation = Annotated[kind | None if default is None else kind, Option(*details.pop("flags"), **details)]  # type: ignore[valid-type]
        given = Parameter.empty if default is ... else default
        yield Parameter(key.partition(".")[0], Parameter.KEYWORD_ONLY, default=given, annotation=annotation)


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


def mask_values(texts: list[str] | None) -> tuple[int, ...] | None:
    values = items(texts)
    if not all(each.isdecimal() and len(each) <= 3 and int(each) <= 255 for each in values or ()):
        raise SlimcutError(
            f"Cannot read --ignore {','.join(values or ())!r}. Give mask values from 0 to 255, as in 11."
        )
    return None if values is None else tuple(sorted(set(map(int, values))))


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
    elif "," not in text and re.search(r"[/\\]|\.(txt|json|csv|names)$", text, re.IGNORECASE):
        raise SlimcutError(f"--classes takes names with commas between them, or a file. There is no file {text}.")
    else:
        names = [text]
    names = next(csv.reader(names, skipinitialspace=True)) if len(names) == 1 else names
    names = [name.strip() for name in names if name.strip()]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated or not names:
        raise SlimcutError(f"--classes names {repeated[0]!r} twice." if repeated else "--classes needs a name.")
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
            **{key: items(get(key)) for key in ("protect", "rounds", "cut")},
        },
        "finetune": {**(own if command == "finetune" else later), "freeze": get("freeze"), "distill": get("distill")},
        "sweep": {key: items(get(key)) for key in LEVELS.split()},
        "deploy": deploy_flags(given),
    }


def deploy_flags(given: dict[str, Any]) -> dict[str, Any]:
    flags = {key: given.get(key) for key in f"{DEPLOYMENT} profile".split()}
    flags["keep_float"] = items(given.get("keep_float"))
    return {key: value for key, value in flags.items() if value is not None}


def command_line(command: str, given: dict[str, Any]) -> tuple[str, ...]:
    """Arguments that give the same run again."""
    words = [command, given["model"]] if "model" in given else [command]
    for key, value in given.items():
        if key == "shrink" and value is False:
            words.append("--no-shrink")
        elif key not in ("model", "overwrite", "dry_run", "as_json") and value is not None and value is not False:
            flag = "--" + key.replace("_", "-")
            words += [flag] if value is True else [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return tuple(words)
