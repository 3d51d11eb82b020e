"""The commands that take one model and train nothing: inspect and export."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from slimcut.card import card_of
from slimcut.data.batches import Batches, Mixed
from slimcut.data.sources import DEMO_DATA, open_data
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.files import write_atomically
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.graph.layout import best_device
from slimcut.graph.state import stored_tensors
from slimcut.loading import USUAL_SIZE, ModelOptions, example_for, open_model, settle_preprocessing
from slimcut.pruning.costs import count_params, macs_on
from slimcut.pruning.score.gamma import gamma_channels
from slimcut.pruning.verify.analysis import analyze
from slimcut.training.sparsity import TOO_STRONG, TOO_WEAK, share_near_zero
from slimcut.workflow.evaluating import in_runtime, open_trained, threads_for, vetted
from slimcut.workflow.folder import RunFolder, require_replaceable
from slimcut.workflow.journal import Journal
from slimcut.workflow.matching import (
    open_classifier,
)
from slimcut.workflow.scoring import score


def inspect(options: ModelOptions) -> dict[str, Any]:
    model = open_model(options)
    settle_preprocessing(model, options, card_of(model).image_size or USUAL_SIZE)  # the output names the size
    example = example_for(card_of(model))
    graph = analyze(model, example)
    tensors = stored_tensors(model)
    magnitudes = torch.cat([torch.zeros(0), *(tensors[name].detach().abs().float() for name in gamma_channels(graph))])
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
    if data:
        matched = open_trained(options, data)
        if target.precision == "int8" and not matched.dataset.train:
            raise SlimcutError(f"int8 is calibrated on training images, and {data} has no train/ folder.")
        model, (sample, reported) = matched.model, vetted(matched, options, data, strict=True)
    else:
        model, photographs = open_classifier(options), open_data(DEMO_DATA).reported[1]
        sample = photographs
    exporter = Exporter(model, example_for(card_of(model)), target)
    drawn = sample.subset(torch.arange(min(len(sample), exporter.samples * 9 // 8)))
    exported = exporter.exported(model, Mixed(Batches(drawn, card_of(model)), 0))
    contents = [exported.content, *(exporter.saved(model) for _ in paths[1:])]
    figures: dict[str, Any] = {"bytes": len(exported.content)}
    if data:
        runtime = OnnxModel(exported.content, threads_for(target))
        figures |= in_runtime(runtime, reported, matched.dataset.reported[0], target)
        figures |= {} if target.precision == "fp32" else {"fp32_accuracy": score(model, reported, best_device())}
    with Journal(folder.journal, 0).borrowed():
        require_replaceable(paths, overwrite)
        for each, content in zip(paths, contents, strict=True):
            write_atomically(each, content)
    return {
        "file": str(path),
        "files": list(map(str, paths)),
        "params": count_params(model),
        "macs": macs_on(model, example_for(card_of(model))),
        "precision": target.precision,
        "kept_in_float": exported.kept,
        **figures,
    }


def _inputs(options: ModelOptions) -> set[Path]:
    return {Path(each).expanduser().resolve() for each in (options.name, options.weights) if each}
