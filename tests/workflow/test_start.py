"""The widths at which an untrained network starts."""

import pytest
import torch
from torch import nn

import slimcut
from slimcut.pruning.costs import Cost, Gauge, count_params, macs_on, values_written
from slimcut.pruning.verify.analysis import analyze
from slimcut.workflow.recipe import load_recipe
from slimcut.workflow.speeds import Speeds, Trial
from slimcut.workflow.start import choose_start, narrowed


def test_a_channel_holds_the_values_of_every_layer_that_writes_it():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Conv2d(8, 4, 1), nn.Conv2d(4, 2, 4)
    graph = analyze(nn.Sequential(*layers), torch.randn(2, 3, 8, 8))
    values = values_written(graph, 2)
    assert [values[graph.layers[name]].tolist() for name in "023"] == [[64 + 16] * 8, [16] * 4, [1] * 2]


def test_a_start_at_the_budget_spares_large_maps_unless_the_run_began_under_the_earlier_rule():
    model, example = slimcut.create_model("vgg:64,M,128,M,128,M,256"), torch.randn(2, 3, 32, 32)
    whole = Cost(count_params(model), macs_on(model, example), 0)
    recipe, firsts = load_recipe(None, {"time": "10m", "prune": {"max_params": "15%"}}), []
    for rule in (2, 3):
        start = choose_start(recipe, False, Speeds(Trial(whole, 0.5), 3, 10, 1e-4, 150, start_rule=rule))
        narrow = narrowed(start, model, example, Gauge(), recipe.prune.budget, whole)
        assert count_params(narrow) / whole.params == pytest.approx(0.145, abs=0.005)
        firsts.append(narrow.features[0].out_channels)
    assert firsts == [32, 24]
