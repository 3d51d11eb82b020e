"""Run a model or its exported file on images, prepared as its file says."""

import io
from pathlib import Path
from typing import Any

import torch
from PIL import Image, PngImagePlugin

from slimcut.card import MAKER, NO_CLASS, Card, card_of, example_for
from slimcut.data.batches import read_splits
from slimcut.data.folders import image_files
from slimcut.data.images import Images
from slimcut.data.mask_files import restored
from slimcut.data.pixels import sides
from slimcut.deploy.files import write_atomically
from slimcut.deploy.runtimes.table import runtime_of
from slimcut.errors import SlimcutError
from slimcut.graph.example import tensors_in
from slimcut.loading import ModelOptions
from slimcut.tasks import Detect
from slimcut.tasks.base import Predict
from slimcut.tasks.evaluation import predictor
from slimcut.workflow.inputs.matching import named_task, open_exported, open_without_data, task_without_data
from slimcut.workflow.rundir.folder import require_replaceable


@torch.no_grad()
def predict(
    options: ModelOptions,
    paths: list[Path],
    device: torch.device,
    task_name: str | None,
    top: int,
    out: Path | None,
    overwrite: bool,
) -> dict[str, Any]:
    """A folder stands for all the images in it. Outputs that are pictures, such as masks, are written under `out`."""
    named = None if task_name == Detect.name else named_task(task_name)
    run: Predict
    if engine := runtime_of(options.name):
        run, card = open_exported(options, engine)
    else:
        model = open_without_data(options, named)[0]
        run, card = predictor(model, device), card_of(model)
    shape = next(tensors_in(result := run(example := example_for(card).to(device)))).shape
    task = task_without_data(card, shape, named)
    if (outputs := task.width(shape)) is None or (outputs and card.classes and outputs != len(card.classes)):
        raise SlimcutError(f"The model gives outputs of shape {tuple(shape)}, not one score for each of its classes.")
    if out and task.picture(task.read(result, example, card.activation)[0], card) is None:
        raise SlimcutError("--out is for outputs that are pictures, such as masks. For these, use --json.")
    files = _files(paths, out and out.expanduser())
    require_replaceable((each for _, each in files if each), overwrite)
    [batches] = read_splits([Images([file for file, _ in files], torch.zeros(len(files)))], card)
    predictions: list[dict[str, Any]] = []
    for images, _ in batches.served(device).in_order():
        found = task.read(run(images), images, card.activation).float().cpu()
        for at, said in enumerate(task.describe(found, card, top)):
            file, path = files[len(predictions)]
            said = task.placed(said, sides(file) or card.shape, card)
            if path and (picture := task.picture(found[at], card)):
                write_atomically(path, _png(picture, file, card))
            predictions.append({"image": file, **said, **({"file": str(path)} if path else {})})
    return {"predictions": predictions}


def _files(paths: list[Path], out: Path | None) -> list[tuple[str, Path | None]]:
    """Each image, and where its picture goes: by its place in the folder that was named."""
    files, taken = [], dict[Path, str]()
    for path in (each.expanduser() for each in paths):
        found = list(image_files(path)) if path.is_dir() else [str(path)]
        if not found:
            raise SlimcutError(f"{path} holds no images.")
        for file in found:
            target = out and out / Path(file).relative_to(path if path.is_dir() else path.parent).with_suffix(".png")
            if target and taken.setdefault(target, file) != file:
                raise SlimcutError(f"{taken[target]} and {file} would both be written to {target}. Rename one.")
            files.append((file, target))
    for target in {each.resolve() for each in taken} & {Path(file).resolve() for file, _ in files}:
        raise SlimcutError(f"Writing to {out} would replace {target}, which is an input. Choose another --out.")
    return files


def _png(picture: Image.Image, file: str, card: Card) -> bytes:
    """A mask goes back to its image's size."""
    if picture.mode == "P" and (size := sides(file)):
        picture = restored(picture, size, card, 0 if NO_CLASS in (card.mask_values or ()) else NO_CLASS)
    (notes := PngImagePlugin.PngInfo()).add_text("Software", MAKER)
    picture.save(content := io.BytesIO(), "png", pnginfo=notes)
    return content.getvalue()
