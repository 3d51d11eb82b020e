"""Give images that came without labels those that the uncut model gives them, so that a cut can be scored."""

import atexit
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from slimcut.data.batches import Batches
from slimcut.tasks import Task
from slimcut.tasks.evaluation import predictor


@torch.no_grad()
def model_labelled(batches: Batches, model: nn.Module, task: Task) -> Batches:
    """Masks go to temporary files, from which they are read like any others."""
    predict, card = predictor(model, batches.device), batches.card
    inputs = (images for images, _ in batches.in_order(label="labelling by the uncut model"))
    labels = (task.as_labels(task.read(predict(each), each, card.activation).float()).cpu() for each in inputs)
    if not card.mask_values:
        return batches.with_labels(torch.cat(list(labels)))
    folder, files = Path(tempfile.mkdtemp(prefix="slimcut-")), list[str]()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for picture in filter(None, (task.picture(mask, card) for some in labels for mask in some)):
        files.append(str(folder / f"{len(files)}.png"))
        picture.save(files[-1])
    return Batches(replace(batches.images, masks=files), card).served(batches.device)
