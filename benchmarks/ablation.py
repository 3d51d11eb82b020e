"""Every criterion against every recovery, on a trained model with no training.

python -m benchmarks.ablation MODEL WEIGHTS DATA MAX_MACS
"""

import sys
from pathlib import Path

from slimcut.card import card_of
from slimcut.data.batches import Batches, Mixed
from slimcut.data.sources import open_data
from slimcut.graph.layout import best_device
from slimcut.loading import ModelOptions, example_for, open_model
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.workflow.scoring import score

if __name__ == "__main__":
    name, weights, data, max_macs = sys.argv[1:]
    model, dataset = open_model(ModelOptions(name, weights=Path(weights))), open_data(data)
    card = card_of(model)
    training, reported = (Batches(images, card) for images in (dataset.for_training()[0], dataset.reported[1]))
    pruner = Pruner(model, example_for(card), Mixed(training, seed=0))
    print("| Criterion | `none` | `bn` | `refit` |\n|---|--:|--:|--:|")
    for criterion in ("gamma", "norm", "taylor", "reconstruction"):
        requests = (Request(max_macs=max_macs, criterion=criterion, recovery=each) for each in ("none", "bn", "refit"))
        scores = (score(pruner.prune(request).model, reported, best_device()) for request in requests)
        print(f"| `{criterion}` | {' | '.join(f'{each:.2%}' for each in scores)} |", flush=True)
