"""The checker must catch cuts that have the right shapes and the wrong channels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import slimcut
from slimcut.graph.state import batch_norms
from slimcut.pruning.verify import check
from slimcut.pruning.verify.check import check_plan
from tests.patterns import PATTERNS, block


def planned(model, example):
    result = slimcut.prune(model, example, ratio=0.5, scope="layer")
    plan = replace(result.plan, biases=())
    proof = result.graph, np.ones_like(result.graph.pinned)  # no operation here blends channels
    assert check_plan(model, example, plan, *proof) is None
    return plan, proof


def scrambled(plan, name, axis):
    """The plan with one tensor keeping its channels in another order."""
    cuts = [
        replace(cut, keep=(cut.keep[1], cut.keep[0], *cut.keep[2:])) if cut.axis == axis else cut
        for cut in plan.tensors[name]
    ]
    return replace(plan, tensors={**plan.tensors, name: tuple(cuts)})


@pytest.mark.parametrize(
    "name", ["residual add", "concat", "c2f", "grouped conv", "depthwise", "per-channel parameters", "train-only head"]
)
def test_two_swapped_channels_are_caught_in_any_tensor(name):
    model, example = PATTERNS[name].build(), PATTERNS[name].example()
    plan, proof = planned(model, example)
    for tensor, cuts in plan.tensors.items():
        for cut in cuts:
            assert check_plan(model, example, scrambled(plan, tensor, cut.axis), *proof), (tensor, cut.axis)


def test_the_wrong_choice_of_channels_is_caught_and_located():
    model, example = PATTERNS["concat"].build(), PATTERNS["concat"].example()
    plan, proof = planned(model, example)
    rows, columns = plan.tensors["a.0.weight"]
    others = replace(columns, keep=tuple(sorted(set(range(16)) - set(columns.keep))))
    fault = check_plan(model, example, replace(plan, tensors={**plan.tensors, "a.0.weight": (rows, others)}), *proof)
    assert proof[0].traces[fault.trace].ops[fault.index].module == "a.0"


def test_zero_gammas_do_not_hide_a_scrambled_cut():
    model, example = PATTERNS["residual add"].build(), PATTERNS["residual add"].example()
    for norm in batch_norms(model):
        nn.init.zeros_(norm.weight)
    plan, proof = planned(model, example)
    assert check_plan(model, example, scrambled(plan, "a.0.weight", 0), *proof)


def test_depth_neither_hides_a_fault_nor_makes_one():
    model = nn.Sequential(block(3, 8), *(block(8, 8, 1) for _ in range(120)), nn.Conv2d(8, 2, 1))
    example = torch.randn(1, 3, 4, 4)
    plan, proof = planned(model, example)
    assert check_plan(model, example, scrambled(plan, "0.1.weight", 0), *proof)


def test_the_positive_control_rejects_a_check_that_cannot_fail(monkeypatch):
    model, example = PATTERNS["concat"].build(), PATTERNS["concat"].example()
    plan, proof = planned(model, example)
    monkeypatch.setattr(check, "_TOLERANCE", 1e9)
    assert "hides" in check_plan(model, example, plan, *proof).why
