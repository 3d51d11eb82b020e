"""Torch-Pruning from scratch on a clock: BN-scale sparse training, one global cut, then fine-tuning.

python -m benchmarks.rival_training MODEL DATA PARAMETERS MINUTES

It trains on slimcut's batches and in channels_last, so the comparison does not rest on a slow data loader.
"""

import copy
import math
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_pruning
from torch import nn

from slimcut.card import card_of, example_for
from slimcut.data.batches import Batches
from slimcut.data.sources import open_data
from slimcut.loading import ModelOptions, open_model, settle_preprocessing
from slimcut.models.heads import find_heads
from slimcut.pruning.costs import count_params, macs_on
from slimcut.tasks import Classify
from slimcut.tasks.evaluation import evaluate

SPARSE_SHARE, L1, RATE, BATCH = 0.4, 1e-3, 0.05, 64


def train_until(end: float, model: nn.Module, data: Batches, penalise: Callable[[], None] = lambda: None) -> float:
    """One cycle of SGD. Returns the epochs done."""
    model.to(memory_format=torch.channels_last).train()
    optimiser = torch.optim.SGD(model.parameters(), RATE, 0.9, weight_decay=5e-4, nesterov=True, foreach=True)
    start, seen = time.monotonic(), 0
    while True:
        for images, labels in data.shuffled(BATCH, True, 0.0625):
            done = (time.monotonic() - start) / (end - start)
            if done >= 1:
                model.zero_grad()
                return seen / len(data)
            optimiser.param_groups[0]["lr"] = RATE * min(1, 0.01 + done / 0.1) * (1 + math.cos(math.pi * done)) / 2
            optimiser.zero_grad()
            F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
            penalise()
            optimiser.step()
            seen += len(labels)


def pruner(model: nn.Module, example: torch.Tensor, ratio: float) -> torch_pruning.pruner.BNScalePruner:
    return torch_pruning.pruner.BNScalePruner(
        model.eval(),
        example,
        torch_pruning.importance.BNScaleImportance(),
        reg=L1,
        global_pruning=True,
        pruning_ratio=ratio,
        ignored_layers=[model.get_submodule(name) for name in find_heads(model, example)],
    )


def cut_to(model: nn.Module, example: torch.Tensor, parameters: int) -> nn.Module:
    """The deepest cut that is still at or above the budget, which favours it."""
    low, high, best = 0.0, 0.95, model
    for _ in range(10):
        trial = copy.deepcopy(model)
        pruner(trial, example, (low + high) / 2).step()
        if count_params(trial) >= parameters:
            low, best = (low + high) / 2, trial
        else:
            high = (low + high) / 2
    return best


if __name__ == "__main__":
    end = time.monotonic() + 60 * float(sys.argv[4])
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    options, dataset = ModelOptions(sys.argv[1]), open_data(sys.argv[2])
    model = open_model(options)
    settle_preprocessing(model, options, Classify(), dataset.typical_sides())
    card = card_of(model)
    example, data = example_for(card)[:1], Batches(dataset.for_training()[0], card)
    sparsifier = pruner(model, example, 0.5)
    middle = time.monotonic() + SPARSE_SHARE * (end - time.monotonic())
    epochs = train_until(middle, model, data, lambda: sparsifier.regularize(model))
    model = cut_to(model, example, int(sys.argv[3]))
    widths = [each.out_channels for each in model.modules() if isinstance(each, nn.Conv2d)]
    print(
        f"{count_params(model):,} parameters, {macs_on(model, example) / 1e6:.1f} million MACs, widths {widths}",
        flush=True,
    )
    print(f"epochs: {epochs + train_until(end, model, data):.1f}")
    print(f"accuracy: {evaluate(Classify(), model, Batches(dataset.reported[1], card)).score:.2%}")
