"""Show a model's channel groups, pins, costs and gammas."""

from dataclasses import asdict
from typing import Any

import torch

from slimcut.card import USUAL_SIZE, card_of, example_for
from slimcut.graph.state import stored_tensors
from slimcut.loading import ModelOptions, open_model, settle_preprocessing
from slimcut.pruning.costs import count_params, macs_on
from slimcut.pruning.score.gamma import gamma_channels
from slimcut.pruning.verify.analysis import analyze
from slimcut.tasks import Classify
from slimcut.training.sparsity import TOO_STRONG, TOO_WEAK, share_near_zero


def inspect(options: ModelOptions) -> dict[str, Any]:
    model = open_model(options)
    settle_preprocessing(
        model, options, Classify(), [(USUAL_SIZE, USUAL_SIZE)] * (not card_of(model).image_size)
    )  # the output names the size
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
