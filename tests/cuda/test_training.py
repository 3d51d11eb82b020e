"""A replayed step trains as one that is run, and a step that cannot be replayed is run."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from torch import nn

import slimcut
from slimcut.pruning.budget import Budget
from slimcut.pruning.request import Request
from slimcut.tasks import Classify
from slimcut.training import loop, replaying, stepper
from slimcut.training.optimisers import orthogonalise
from slimcut.training.packing import pack, unpack
from slimcut.training.shrinking import Goal
from slimcut.workflow.recipe import load_recipe
from tests.conftest import train

pytestmark = pytest.mark.cuda
SCHEDULE = replace(load_recipe(None, {}).train, epochs=12, batch_size=16, l1=0.0, flip=True, shift=0.1)
HALF = Goal(Request(Budget.parse(max_params="50%")))


@pytest.fixture
def there(data):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield data.served(torch.device("cuda", 0))


def network():
    return nn.Sequential(slimcut.create_model("vgg:16,M,32,32"), nn.Dropout(0.1))


@pytest.mark.parametrize(
    ("changes", "extra", "half"),
    [
        ({"optimizer": "muon"}, {"goal": HALF}, torch.bfloat16),
        ({"optimizer": "muon", "distort": 1, "self_distill": 0.5}, {}, torch.bfloat16),
        ({"optimizer": "sgd", "l1": "auto"}, {}, torch.float16),
        (
            {"optimizer": "adamw", "lr": 0.003, "distill": 0.5, "full_rate_steps": 500},
            {"teacher": True},
            torch.bfloat16,
        ),
    ],
)
def test_replaying_changes_no_weight(there, monkeypatch, changes, extra, half):
    monkeypatch.setattr(stepper, "half_type", lambda _: half)
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    course = loop.Course(
        replace(SCHEDULE, **changes), **({"teacher": network().eval()} if "teacher" in extra else extra)
    )
    other = copy.deepcopy(model := network())
    train(model, there, course)
    assert len(replays) > 180
    monkeypatch.setattr(replaying, "_REHEARSALS", 10**6)
    train(other, there, course)
    torch.testing.assert_close(model.state_dict(), other.state_dict())


def test_training_resumes_to_the_same_weights(there, every_step):
    course, kept = loop.Course(replace(SCHEDULE, optimizer="muon"), goal=HALF), []
    again = copy.deepcopy(model := network())
    train(model, there, course, keep=lambda state: kept.append(pack(state)))
    train(again, there, replace(course, resume=unpack(kept[60])))
    torch.testing.assert_close(again.state_dict(), model.state_dict())


class Moody(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.calls = factor, 0

    def count(self):
        self.calls += 1
        return 1 + 1 / self.calls

    def forward(self, x):
        return x * self.factor(self, x)


@pytest.mark.parametrize(
    ("factor", "replays"),
    [
        (lambda *_: 2, True),
        (lambda *_: random.random(), False),
        (lambda *_: float(torch.rand(())), False),
        (lambda _, x: 1 if x.sum() > 0 else 2, False),
        (lambda _, x: torch.tensor([1.0]).to(x.device), False),
        (lambda module, _: module.count(), False),
    ],
)
def test_only_a_step_that_python_has_no_part_in_is_replayed(there, factor, replays):
    with stepper.stepping(network().append(Moody(factor)), Classify(), there, SCHEDULE) as steps:
        steps.model.train()
        for images, labels in there.shuffled(32):
            assert steps.step(images, labels, 0.5, 1000, lambda: None).isfinite().all()
        assert steps.passes.replays == replays


def test_matrices_in_a_padded_batch_are_orthogonalised_as_they_are_alone():
    here = [torch.randn(shape) for shape in ((16, 27), (24, 144), (40, 200), (400, 30), (300, 250), (7, 216))]
    there = [each.cuda() for each in here]
    orthogonalise(here), orthogonalise(there)
    torch.testing.assert_close([each.cpu() for each in there], here, atol=1e-4, rtol=0)


def test_batches_are_those_of_the_cpu(data, there):
    for ours, theirs in zip(
        *(each.shuffled(32, True, 0.1, 0.3, 0.2, seed=1, skip=2) for each in (data, there)), strict=True
    ):
        torch.testing.assert_close([each.cpu() for each in theirs], list(ours), atol=1e-3, rtol=0)
