"""The commands that take one model and train nothing: inspect, eval and export."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from slimcut.card import card_of
from slimcut.data.batches import Batches
from slimcut.data.sources import open_data
from slimcut.deploy.files import write_atomically
from slimcut.deploy.measure import accuracy, latencies_ms
from slimcut.deploy.onnx_file import OnnxModel, to_onnx
from slimcut.errors import SlimcutError
from slimcut.graph.layout import best_device
from slimcut.pruning.analysis import analyze
from slimcut.pruning.costs import count_params, macs_on
from slimcut.training.sparsity import TOO_STRONG, TOO_WEAK, gamma_magnitudes, share_near_zero
from slimcut.workflow.api import measure
from slimcut.workflow.folder import RunFolder
from slimcut.workflow.inputs import ModelOptions, complete, example_for, match_head, open_model, settle_preprocessing
from slimcut.workflow.job import score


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


def evaluate(options: ModelOptions, data: str) -> dict[str, Any]:
    path = Path(options.name).expanduser()
    if path.suffix.lower() == ".onnx":
        if not path.is_file():
            raise SlimcutError(f"The model file {path} does not exist.")
        runtime = OnnxModel(path)
        card = complete(runtime.card, options, len(runtime.card.mean or options.mean or "rgb"))
        if not card.image_size:
            raise SlimcutError(f"{path} does not say what size its images are. Give --image-size.")
        dataset = open_data(data, card.classes)
        if runtime(example_for(card))[0].shape[1:] != (len(dataset.classes),):
            raise _wrong_outputs(dataset.classes)
        split, images = dataset.reported[0], Batches(dataset.reported[1], card)
        figures = {
            "accuracy": accuracy(runtime, images.in_order()),
            "bytes": path.stat().st_size,
            "latency_ms": latencies_ms([partial(runtime, example_for(card)[:1])])[0],
            "runtime": "ONNX Runtime",
        }
    else:
        model = open_model(options)
        dataset = open_data(data, card_of(model).classes)
        settle_preprocessing(model, options, dataset)
        if match_head(model, dataset.classes):
            raise _wrong_outputs(dataset.classes)
        split, images = dataset.reported[0], Batches(dataset.reported[1], card_of(model))
        figures = asdict(measure(model, example_for(card_of(model))[:1]))
        figures.update(accuracy=score(model, images, best_device()), runtime="PyTorch")
        if options.is_saved_file:
            figures["bytes"] = path.stat().st_size
    return {**figures, "split": split, "images": len(images)}


def export(options: ModelOptions, data: str | None, out: Path, overwrite: bool) -> dict[str, Any]:
    """With `data`, the export is compared with the model on real images and then scored."""
    folder = RunFolder(out, (".onnx",))
    if not overwrite:
        folder.require_free()
    path = folder.models[".onnx"]
    model = open_model(options)
    settle_preprocessing(model, options, None)
    card = card_of(model)
    sample = example_for(card)
    if data:
        sample = next(Batches(open_data(data, card.classes).reported[1], card).in_order())[0]
    write_atomically(path, to_onnx(model, sample))
    figures = evaluate(ModelOptions(str(path)), data) if data else {"bytes": path.stat().st_size}
    return {"file": str(path), "params": count_params(model), "macs": macs_on(model, sample[:1]), **figures}
