import copy
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import slimcut
from slimcut.pruning.budget import Budget
from slimcut.pruning.request import Request
from slimcut.training.loop import Course
from slimcut.training.optimisers import Muon, orthogonalise
from slimcut.training.shrinking import Goal
from slimcut.workflow.recipe import load_recipe
from tests.conftest import train
from tests.patterns import Flatten

CLASSIC = load_recipe("vgg-cifar10", {})
PLAIN = replace(CLASSIC.train, epochs=1, max_epochs=1, milestones=(), l1=0.0, l1_after=0, flip=False, shift=0)


def trained(model, data, schedule=PLAIN, seconds=None, **changes):
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    return model, train(model, data, Course(replace(schedule, **changes), seconds=seconds))


def test_the_penalty_pulls_every_gamma_whatever_its_name_and_nothing_else(data):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(4)]
    model = nn.Sequential(*layers, nn.Linear(4, 3))
    model[1].weight.data[0] = -1
    without, with_it = (trained(model, data, batch_size=300, l1=l1)[0].state_dict() for l1 in (0.0, 0.5))
    for name, start in model.state_dict().items():
        pull = 0.1 * 0.5 * start.sign() if name in ("1.weight", "4.weight") else 0
        torch.testing.assert_close(with_it[name], without[name] - pull)


def test_a_gradient_scaler_does_not_divide_the_penalty_away(data, monkeypatch):
    monkeypatch.setattr("slimcut.training.stepper.half_type", lambda _: torch.float16)
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=256))
    model = slimcut.create_model("vgg:4")
    without, with_it = (trained(model, data, batch_size=300, l1=l1)[0].features[1].weight for l1 in (0.0, 0.5))
    torch.testing.assert_close(with_it, without - 0.1 * 0.5)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_mixed_precision_trains_and_shrinks(data, monkeypatch, half):
    monkeypatch.setattr("slimcut.training.stepper.half_type", lambda _: half)
    model, types = slimcut.create_model("vgg:8,M,16"), set()
    model.classifier.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    schedule = replace(load_recipe(None, {}).train, epochs=3, batch_size=16, l1=0.0)
    history = train(model, data, Course(schedule, goal=Goal(Request(Budget.parse(max_params=1200)))))
    assert half in types
    assert history[-1].params <= 1200
    assert history[-1].train_score > 0.8


@pytest.mark.parametrize("shape", [(16, 144), (96, 16), (1, 27)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
def test_muon_keeps_a_gradients_directions_and_evens_out_their_sizes(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = scale * torch.logspace(0, -1.2, min(shape))
    orthogonalise([matrix := left * sizes @ right])
    core = left.T @ matrix @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=2e-3, rtol=0)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.3


def test_batch_norm_has_no_weight_decay(data):
    model = slimcut.create_model("vgg:4")
    without, with_it = (trained(model, data, batch_size=300, weight_decay=decay)[0] for decay in (0.0, 0.5))
    assert torch.equal(with_it.features[1].weight, without.features[1].weight)
    assert not torch.equal(with_it.features[0].weight, without.features[0].weight)


def test_the_classic_schedule():
    schedule = CLASSIC.train
    rates = [schedule.rate(epoch / 120) for epoch in (0, 39.9, 40, 60, 80, 119)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.001, 1e-4, 1e-4])
    assert [schedule.penalised(epoch / 120) for epoch in (4.9, 5)] == [False, True]
    assert [CLASSIC.finetune.rate(done) for done in (0, 0.5, 1)] == pytest.approx([0.005, 0.0025, 0])


def test_the_penalty_waits_for_the_warm_up(data):
    history = trained(slimcut.create_model("vgg:4"), data, epochs=3, l1=1e-3, l1_after=2)[1]
    assert [epoch.l1 for epoch in history] == [0, 0, 1e-3]


@pytest.mark.parametrize(("l1", "verdict"), [(1e-6, "too weak"), (0.1, "too strong"), ("auto", None)])
def test_the_health_check_speaks_early_and_once(data, l1, verdict):
    schedule = replace(load_recipe(None, {}).train, epochs=12, l1_after=0.5, batch_size=8, l1=l1)
    history = trained(slimcut.create_model("vgg:16,M,32"), data, schedule)[1]
    advice = [(epoch.epoch, epoch.advice) for epoch in history if epoch.advice]
    if verdict:
        [(when, text)] = advice
        assert when <= 6
        assert verdict in text
        assert "--l1" in text
    else:
        assert not advice
        assert 0.1 <= history[-1].near_zero <= 0.6


def test_settling_holds_back_the_weights_but_not_batch_norm(data):
    model = slimcut.create_model("vgg:4")
    settled, sudden = (trained(model, data, batch_size=300, settling=steps)[0] for steps in (200, 0))
    start = model.classifier.weight
    torch.testing.assert_close(settled.classifier.weight - start, 0.1 * (sudden.classifier.weight - start))
    assert not torch.equal(settled.classifier.weight, start)
    assert torch.equal(settled.features[1].weight, sudden.features[1].weight)


def test_frozen_blocks_keep_their_weights_and_statistics(data):
    model = slimcut.create_model("vgg:4,M,4,4")
    tuned = trained(model, data, freeze=2)[0]
    changed = {name for name, each in tuned.state_dict().items() if not torch.equal(each, model.state_dict()[name])}
    assert {name.rpartition(".")[0] for name in changed} == {"features.7", "features.8", "classifier"}
    assert all(each.requires_grad for each in tuned.parameters())


def test_the_schedule_runs_to_its_end_when_time_is_the_limit(data, monkeypatch):
    monkeypatch.setattr("slimcut.training.loop.time", SimpleNamespace(monotonic=count().__next__))
    history = trained(slimcut.create_model("vgg:4"), data, seconds=200, decay="cosine", max_epochs=10**6, batch_size=8)[
        1
    ]
    assert 198 <= history[-1].seconds <= 205
    assert history[-1].lr < 0.001 * PLAIN.lr


def test_a_model_that_views_its_feature_maps_trains(data):
    history = trained(Flatten(lambda x: x.view(len(x), -1)), data, epochs=3, batch_size=16, lr=0.02)[1]
    assert history[-1].train_score > 0.8


def test_distilling_faint_feature_maps_does_not_diverge(data):
    teacher = trained(slimcut.create_model("vgg:16,M,64"), data, epochs=6, batch_size=16, lr=0.05)[0]
    with torch.no_grad():  # the same function, as sparse training leaves it
        teacher.features[5].weight *= 0.02
        teacher.features[5].bias *= 0.02
        teacher.classifier.weight *= 50
    images = next(data.shuffled(300))[0]
    student = slimcut.prune(teacher, images[:2], ratio={"features.4": 0.9}, data=images).model
    student.features[5].weight.data *= 0.5  # so that there is something to learn
    student.classifier.weight.data *= 0.05
    schedule = replace(PLAIN, epochs=3, batch_size=16, lr=0.003, distill=0.5)
    history = train(student, data, Course(schedule, teacher=teacher))
    assert history[-1].loss < history[0].loss
    assert history[-1].train_score > 0.8


def test_divergence_stops_with_its_cause(data):
    with pytest.raises(slimcut.SlimcutError, match="learning rate"):
        trained(slimcut.create_model("vgg:4"), data, epochs=3, batch_size=8, lr=1e30)


def test_a_relative_step_of_muon_follows_the_size_of_each_weight():
    gradient, steps = torch.randn(8, 4, 3, 3), []
    start = torch.randn(8, 4, 3, 3)
    for scale in (1, 100):
        weight = torch.nn.Parameter(scale * start)
        weight.grad = gradient / scale
        Muon([weight], 1e-3, 0.9, 0, relative=True).step()
        steps.append(weight.detach() / scale - start)
    torch.testing.assert_close(*steps, atol=1e-5, rtol=0)
    assert 0.003 < steps[0].norm() / start.norm() < 0.006
