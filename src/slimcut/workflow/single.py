"""The commands that take one model and train nothing: inspect, eval and export."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from slimcut.card import card_of
from slimcut.data.batches import Batches
from slimcut.data.sources import DEMO_DATA, open_data
from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import accuracy, timings, torch_timings
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.graph.layout import best_device
from slimcut.pruning.analysis import analyze
from slimcut.pruning.costs import count_params, macs_on
from slimcut.training.sparsity import TOO_STRONG, TOO_WEAK, gamma_magnitudes, share_near_zero
from slimcut.workflow.exporting import Exporter
from slimcut.workflow.folder import RunFolder, require_replaceable
from slimcut.workflow.inputs import (
    ModelOptions,
    example_for,
    match_head,
    open_model,
    open_runnable,
    settle_preprocessing,
)
from slimcut.workflow.job import score
from slimcut.workflow.journal import Journal
from slimcut.workflow.store import to_bytes


def inspect(options: ModelOptions) -> dict[str, Any]:
    model = open_model(options)
    settle_preprocessing(model, options, None)
    example = example_for(card_of(model))
    graph = analyze(model, example)
    magnitudes = gamma_magnitudes(model)
    share = share_near_zero(magnitudes)
    health = "not sparse" if share < TOO_WEAK else "very sparse" if share > TOO_STRONG else "healthy"
    return {
        "params": count_params(model),
        "macs": macs_on(model, example),
        "image_size": card_of(model).image_size,
        "prunable_share": graph.prunable_share,
        "gamma": {"count": len(magnitudes), "near_zero": share, "health": health if len(magnitudes) else None},
        "groups": [
            {
                "layers": group.layers,
                "norms": group.norms,
                "consumers": group.consumers,
                "channels": group.channels,
                "prunable": group.prunable,
                "pins": [{"channels": count, **asdict(pin), "text": str(pin)} for pin, count in group.pins.items()],
            }
            for group in graph.groups
        ],
    }


def _wrong_outputs(classes: tuple[str, ...]) -> SlimcutError:
    return SlimcutError(f"The model does not have one output for each of the data's {len(classes)} classes.")


def evaluate(options: ModelOptions, data: str, target: Target) -> dict[str, Any]:
    """`target` says how to time it."""
    path, threads = Path(options.name).expanduser(), target.latency_threads or torch.get_num_threads()
    if path.suffix.lower() == ".onnx":
        runtime, card = open_runnable(options, threads)
        dataset = open_data(data, card.classes)
        if runtime(example_for(card))[0].shape[1:] != (len(dataset.classes),):
            raise _wrong_outputs(dataset.classes)
        images = Batches(dataset.reported[1], card)
        figures = {
            "accuracy": accuracy(runtime, images.in_order()),
            "bytes": path.stat().st_size,
            **timings([partial(runtime, example_for(card, target.latency_batch))])[0].figures(),
            "runtime": "ONNX Runtime",
        }
    else:
        model = open_model(options)
        dataset = open_data(data, card_of(model).classes)
        settle_preprocessing(model, options, dataset)
        if match_head(model, dataset.classes):
            raise _wrong_outputs(dataset.classes)
        images, example = (
            Batches(dataset.reported[1], card_of(model)),
            example_for(card_of(model), target.latency_batch),
        )
        figures = {
            "accuracy": score(model, images, best_device()),
            "params": count_params(model),
            "macs": macs_on(model, example),
            "bytes": path.stat().st_size if options.is_saved_file else len(to_bytes(model)),
            **torch_timings([model], example, threads)[0].figures(),
            "runtime": "PyTorch",
        }
    conditions = {"runtime": figures["runtime"], "batch": target.latency_batch, "threads": threads}
    return {**figures, "latency": conditions, "split": dataset.reported[0], "images": len(images)}


def export(options: ModelOptions, data: str | None, out: Path, overwrite: bool, target: Target) -> dict[str, Any]:
    """With `data`, the file is calibrated and compared on its training images and then scored.

    Without, the comparison runs on the demo's photographs, which is not enough to calibrate int8.
    """
    if target.precision == "int8" and not data:
        raise SlimcutError("int8 is calibrated on training images. Give --data.")
    folder = RunFolder(out, (".onnx",))
    paths = [path := folder.models[".onnx"]]
    if target.precision == "fp16":
        taken = folder.single or path.with_suffix(".safetensors").resolve() in _inputs(options)
        paths.append(path.with_suffix(".fp16.safetensors" if taken else ".safetensors"))
    require_replaceable(paths, overwrite)
    model = open_model(options)
    dataset = open_data(data, card_of(model).classes) if data else open_data(DEMO_DATA)
    settle_preprocessing(model, options, None)
    if data and match_head(model, dataset.classes):
        raise _wrong_outputs(dataset.classes)
    if target.precision == "int8" and not dataset.train:
        raise SlimcutError(f"int8 is calibrated on training images, and {data} has no train/ folder.")
    card, pool = card_of(model), dataset.train or dataset.reported[1]
    exporter = Exporter(model, example_for(card), target)
    drawn = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))[: exporter.samples * 9 // 8]
    exported = exporter.exported(model, Batches(pool.subset(drawn), card).in_order())
    contents = [exported.content, *(exporter.saved(model) for _ in paths[1:])]
    with Journal(folder.journal, 0).borrowed():
        require_replaceable(paths, overwrite)
        for each, content in zip(paths, contents, strict=True):
            write_atomically(each, content)
    figures: dict[str, Any] = (
        evaluate(ModelOptions(str(path)), data, target) if data else {"bytes": path.stat().st_size}
    )
    if data and target.precision != "fp32":
        figures["fp32_accuracy"] = score(model, Batches(dataset.reported[1], card), best_device())
    return {
        "file": str(path),
        "files": list(map(str, paths)),
        "params": count_params(model),
        "macs": macs_on(model, example_for(card)),
        "precision": target.precision,
        "kept_in_float": exported.kept,
        **figures,
    }


def _inputs(options: ModelOptions) -> set[Path]:
    return {Path(each).expanduser().resolve() for each in (options.name, options.weights) if each}
