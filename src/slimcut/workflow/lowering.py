"""What a command holds an int8 file to, and the images that it distils it on."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count

import torch
from torch import nn

from slimcut.augmentation import spliced
from slimcut.data.batches import Batches
from slimcut.deploy.int8.distil import Lessons
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.runnable import Runnable
from slimcut.tasks import Task
from slimcut.tasks.evaluation import evaluate

_MOST_LOST = 0.02  # of the score
_SECOND_OPINION, _UNSEEN = 1000, 256  # images
_BATCH_VALUES, _BATCHES = 2_400_000, (4, 64)
_SHIFT, _MOST_EPOCHS, _MOST_STEPS = 0.125, 300, 30_000


def within_two_points(
    task: Task, model: nn.Module, validation: Batches, training: Batches
) -> Callable[[Runnable], bool]:
    """A few validation images can show such a loss by chance. Then training images have to show it too."""
    splits = validation.at_one_size(), training.drawn(_SECOND_OPINION).at_one_size()
    in_float = cache(lambda at: evaluate(task, model, splits[at]))

    def will_do(file: Runnable) -> bool:
        before, after = in_float(0), evaluate(task, file, splits[0])
        if task.metric.fall(before.score, after.score) <= _MOST_LOST + 1e-9:
            return True
        drop, bound = task.drop(before.rows, after.rows)
        if drop > 2 * (bound - drop):
            return False
        return task.metric.fall(in_float(1).score, evaluate(task, file, splits[1]).score) <= _MOST_LOST + 1e-9

    return will_do


def lessons_from(training: Batches, validation: Batches, seed: int, seconds: Callable[[], float]) -> Lessons:
    """Images are mirrored, shifted and spliced. Resampling would blur away the values that get clipped."""
    size = min(_BATCHES[1], max(_BATCHES[0], _BATCH_VALUES // (3 * math.prod(training.card.shape))))
    steps = training.steps(size)

    def batches(start: int) -> Iterator[Inputs]:
        for epoch in count(start // steps):
            chance = torch.Generator().manual_seed(own := (seed + epoch) % 2**63)
            yield from ([spliced(images, chance)] for images, _ in training.shuffled(size, True, _SHIFT, seed=own))

    unseen = [[images.cpu()] for images, _ in validation.drawn(_UNSEEN).at_one_size().in_order(label="")]
    return Lessons(batches, unseen, seconds, min(_MOST_STEPS, _MOST_EPOCHS * steps), training.device)
