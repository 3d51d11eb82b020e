"""Tell from a model's answers that its outputs stand for the classes in another order."""

import csv
import io
import math
import shlex
from collections.abc import Callable

import torch

from slimcut.data.batches import Batches
from slimcut.tasks.noise import clearly_better

_SECOND_SAMPLE = 128  # images


def wrong_order(
    guess: Callable[[Batches], torch.Tensor], guesses: torch.Tensor, sample: Batches, others: Batches, stored: bool
) -> str | None:
    """The finding and its remedy, if `guesses` on the sample suggest another order and `others` bear it out.

    `stored` says that the order comes from the model's file.
    """
    classes, labels = sample.card.classes or (), sample.images.labels
    order = _convincing(_likeliest(guesses, labels, len(classes)), guesses, labels)
    moved = (order != torch.arange(len(classes))).nonzero()[:, 0]
    if not len(moved):
        return None
    quota = torch.zeros(len(classes), dtype=torch.long).index_fill_(0, moved, math.ceil(_SECOND_SAMPLE / len(moved)))
    second = others.subset(others.images.by_class(quota))
    if len(second):
        again = guess(second)
        if (order[again] == second.images.labels).sum() <= (again == second.images.labels).sum():
            return None
    old, new = (float((each == labels).float().mean()) for each in (guesses, order[guesses]))
    some = "; ".join(f"output {at} is {classes[order[at]]!r}, not {classes[at]!r}" for at in moved[:3].tolist())
    names = [classes[label] for label in order.tolist()]
    csv.writer(listed := io.StringIO()).writerow(names)
    option = shlex.quote(listed.getvalue().strip())
    remedy = f"Name the classes in the order of the model's outputs:\n  --classes {option}"
    if stored:
        remedy = f"The folders or the file name them wrongly. For the file:\n  slimcut.save(..., classes={names})"
    return (
        f"The class order is not the model's: {some}. In that order it scores {new:.1%} on {len(labels):,} images, "
        f"and as it is {old:.1%}. {remedy}"
    )


def _likeliest(guesses: torch.Tensor, labels: torch.Tensor, classes: int) -> torch.Tensor:
    """A label for each output. The pairs that occur most go first, and in a tie an output keeps its own."""
    pairs, counts = torch.stack([labels, guesses], 1).unique(dim=0, return_counts=True)
    ranked = pairs[(counts + 0.5 * (pairs[:, 0] == pairs[:, 1])).argsort(descending=True)].tolist()
    label_of, free = dict[int, int](), set(range(classes))
    for label, output in (*ranked, *((each, each) for each in range(classes))):
        if output not in label_of and label in free:
            label_of[output] = label
            free.remove(label)
    return torch.tensor([label_of[each] if each in label_of else free.pop() for each in range(classes)])


def _convincing(order: torch.Tensor, guesses: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Only those cycles of the new order under which their classes are clearly recognised better."""
    kept, left = torch.arange(len(order)), set(range(len(order)))
    while left:
        cycle = [left.pop()]
        while (following := int(order[cycle[-1]])) != cycle[0]:
            cycle.append(following)
        left -= set(cycle)
        own = torch.isin(labels, torch.tensor(cycle))
        after = (order[guesses] == labels)[own]
        # The order was fitted to these very images, so a model that only guesses gains a little from it too.
        if len(cycle) > 1 and clearly_better((guesses == labels)[own], after) and after.float().mean() > 1 / 3:
            kept[cycle] = order[cycle]
    return kept
