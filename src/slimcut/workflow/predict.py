"""Classify images with a saved model of either type, prepared as its file says."""

import math
from pathlib import Path
from typing import Any

import torch

from slimcut.data.batches import read_splits
from slimcut.data.folders import image_files
from slimcut.data.images import Images
from slimcut.errors import SlimcutError
from slimcut.graph.activation import class_logits
from slimcut.graph.example import tensors_in
from slimcut.loading import ModelOptions, example_for
from slimcut.workflow.matching import class_count, open_runnable


def predict(options: ModelOptions, paths: list[Path], top: int) -> dict[str, Any]:
    """A folder stands for all the images in it. Classes that have no names go by their numbers."""
    model, card = open_runnable(options)
    files = []
    for path in (each.expanduser() for each in paths):
        found = list(image_files(path)) if path.is_dir() else [str(path)]
        if not found:
            raise SlimcutError(f"{path} holds no images.")
        files += found
    with torch.no_grad():
        shape = next(tensors_in(model(example_for(card)))).shape
        outputs = class_count(shape)
        if outputs is None or (card.classes and outputs != len(card.classes)):
            raise SlimcutError(
                f"The model gives outputs of shape {tuple(shape)}, not one score for each of its classes."
            )
        names = card.classes or [str(number) for number in range(outputs)]
        [batches] = read_splits([Images(files, torch.zeros(len(files)))], card)
        logits = (class_logits(model(images), len(images), card.activation) for images, _ in batches.in_order())
        # Several sigmoids each give their own class's probability.
        own = card.activation == "sigmoid" and math.prod(shape[1:]) > 1
        best = [(each.sigmoid() if own else each.softmax(1)).topk(min(top, len(names))) for each in logits]
    chances, labels = (torch.cat(part).tolist() for part in zip(*best, strict=True))
    tops = [
        [{"class": names[label], "probability": chance} for label, chance in zip(*pair, strict=True)]
        for pair in zip(labels, chances, strict=True)
    ]
    return {"predictions": [{"image": file, **each[0], "top": each} for file, each in zip(files, tops, strict=True)]}
