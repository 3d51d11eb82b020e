"""The training loop on a GPU."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import slimcut
from slimcut.pruning.budget import Budget
from slimcut.pruning.request import Request
from slimcut.training import loop, stepper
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


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_a_network_shrinks_and_learns_in_mixed_precision(there, monkeypatch, optimizer, half):
    monkeypatch.setattr(stepper, "half_type", lambda _: half)
    epochs = train(network(), there, loop.Course(replace(SCHEDULE, optimizer=optimizer, lr=0.03), goal=HALF))
    assert epochs[-1].train_score > 0.8
    assert epochs[-1].params < 0.6 * epochs[0].params


def test_training_resumes_to_the_same_weights(there, every_step):
    course, kept = loop.Course(replace(SCHEDULE, optimizer="muon"), goal=HALF), []
    again = copy.deepcopy(model := network())
    train(model, there, course, keep=lambda state: kept.append(pack(state)))
    train(again, there, replace(course, resume=unpack(kept[60])))
    torch.testing.assert_close(again.state_dict(), model.state_dict())


def test_batches_are_those_of_the_cpu(data, there):
    for ours, theirs in zip(
        *(each.shuffled(32, True, 0.1, 0.3, 0.2, seed=1, skip=2) for each in (data, there)), strict=True
    ):
        torch.testing.assert_close([each.cpu() for each in theirs], list(ours), atol=1e-3, rtol=0)
