"""Every criterion against every recovery, on a trained model with no training.

python -m benchmarks.ablation MODEL WEIGHTS DATA MAX_MACS
"""

import sys
from functools import partial
from pathlib import Path

from slimcut.card import card_of, example_for
from slimcut.data.batches import Batches, Mixed
from slimcut.data.sources import open_data
from slimcut.loading import ModelOptions, open_model
from slimcut.pruning.budget import Budget
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.tasks import Classify
from slimcut.tasks.evaluation import evaluate

if __name__ == "__main__":
    name, weights, data, max_macs = sys.argv[1:]
    model, dataset = open_model(ModelOptions(name, weights=Path(weights))), open_data(data)
    card = card_of(model)
    training, reported = (Batches(images, card) for images in (dataset.for_training()[0], dataset.reported[1]))
    pruner = Pruner(model, example_for(card), partial(Calibration, Mixed(training, seed=0), example_for(card)))
    print("| Criterion | `none` | `bn` | `refit` |\n|---|--:|--:|--:|")
    for criterion in ("gamma", "norm", "taylor", "reconstruction"):
        requests = (
            Request(Budget.parse(max_macs=max_macs), criterion=criterion, recovery=each)
            for each in ("none", "bn", "refit")
        )
        scores = (evaluate(Classify(), pruner.prune(request).model, reported).score for request in requests)
        print(f"| `{criterion}` | {' | '.join(f'{each:.2%}' for each in scores)} |", flush=True)
