"""Mend a cut model with calibration data, and no labels."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from slimcut.graph.layout import fast_copy
from slimcut.graph.state import constants, copy_with, stored_tensors
from slimcut.progress import tracked
from slimcut.pruning.calibration import Calibration, joined, take
from slimcut.pruning.plan import Plan
from slimcut.pruning.recover.recalibrate import recalibrate, restate
from slimcut.pruning.recover.refit import refit

_BN_SAMPLES, _BN_BATCH = 1024, 64
_RESTATE_BATCHES = 16


@dataclass(frozen=True)
class Cut:
    original: nn.Module
    smaller: nn.Module
    plan: Plan
    example: Any


def recover(cut: Cut, method: str, calibration: Calibration) -> nn.Module | None:
    """A copy of the cut model with new values, by "bn" or "refit". None if the refit is worse than none."""
    student = fast_copy(cut.smaller, cut.example)
    if method == "bn":
        batches = take(chain(calibration.held_out, calibration.stream(_BN_BATCH)), _BN_SAMPLES)
        recalibrate(student, tracked(list(joined(batches, _BN_BATCH)), "measuring statistics"))
        return _with_values(cut.smaller, student)
    original = fast_copy(cut.original, cut.example)
    checks = calibration.held_out or calibration.head
    wanted = [calibration.run(original, batch) for batch in tracked(checks, "checking the refit")]

    def error() -> float:
        given = [calibration.run(student, batch) for batch in tracked(checks, "checking the refit")]
        return calibration.distance.between(wanted, given)  # a squared error alone would favour scores gone flat

    before = error()
    refit(original, student, cut.plan, cut.example, calibration, constants(cut.smaller))
    restate(student, tracked(calibration.head[:_RESTATE_BATCHES], "measuring statistics"))
    finite = all(each.isfinite().all() for each in student.parameters())
    return _with_values(cut.smaller, student) if finite and error() <= before else None


def _with_values(model: nn.Module, source: nn.Module) -> nn.Module:
    """The working copy has other modes, memory formats and `requires_grad`, and has run; take only its numbers."""
    result, values = copy_with(model, {}), source.state_dict()  # a buffer that no file holds must not change
    with torch.no_grad():
        for name, tensor in stored_tensors(result).items():
            if name in values and tensor.shape == values[name].shape:
                tensor.copy_(values[name])
    return result
