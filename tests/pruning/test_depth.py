"""Residual blocks are found in unmodified models, and only those that can really go."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import slimcut
from slimcut.pruning.cut import cut
from slimcut.pruning.verify.blocks import removable_blocks, without
from tests.oracles import assert_same_outputs, enliven
from tests.patterns import C2f, Net, block
from tests.pruning.test_recovery import error, pictures

EXAMPLE = torch.randn(2, 3, 8, 8)


def blocks_of(model, example=EXAMPLE):
    return removable_blocks(model, example, slimcut.analyze(model, example).traces)


def branch():
    return nn.Sequential(block(16, 24), block(24, 16)[:2])


class Residual(nn.Module):
    def __init__(self, after=F.relu):
        super().__init__()
        self.branch, self.after = branch(), after

    def forward(self, x, *_):
        out = self.branch(x)
        out += x
        return self.after(out)


def silenced(model, *norms):
    model = copy.deepcopy(model)
    for parameter in (each for name in norms for each in model.get_submodule(name).parameters()):
        parameter.data.zero_()
    return model


def flat(m, x):
    x = x - 1
    return F.relu(x + 0.5 * m.n2(m.c2(m.n1(m.c1(x)).relu_())))


@pytest.mark.parametrize(
    ("build", "name", "last_norm"),
    [
        (lambda: Net(lambda m, x: m.a(x), 16, a=Residual()), "a", "a.branch.1.1"),
        (lambda: Net(lambda m, x: m.a(x - 1), 16, a=Residual()), "a.branch", "a.branch.1.1"),
        (lambda: Net(lambda m, x: m.a(x), 16, a=Residual(F.silu)), "a.branch", "a.branch.1.1"),
        (lambda: Net(lambda m, x: m.a(x, 3), 16, a=Residual()), "a.branch", "a.branch.1.1"),
        (lambda: Net(lambda m, x: x + F.dropout(m.a(x), 0.1, m.training), 16, a=branch()), "a", "a.1.1"),
        (lambda: Net(lambda m, x: m.a(x).mul_(2) * x, 16, a=Residual(torch.clone)), "a.branch", "a.branch.1.1"),
        (lambda: Net(lambda m, x: m.a(x), 16, a=C2f(16, 16, 1)), "a.necks.0", "a.necks.0.1.1"),
        (
            lambda: Net(
                flat, 16, c1=nn.Conv2d(16, 8, 1), n1=nn.BatchNorm2d(8), c2=nn.Conv2d(8, 16, 1), n2=nn.BatchNorm2d(16)
            ),
            "c1 to n2",
            "n2",
        ),
    ],
    ids=[
        "whole",
        "negative input",
        "other activation",
        "more arguments",
        "sum outside",
        "written",
        "c2f",
        "loose layers",
    ],
)
def test_without_a_block_the_model_is_the_original_with_that_branch_silent(build, name, last_norm, tmp_path):
    model = enliven(build(), pictures(32))
    [found] = blocks_of(model)
    shallow = cut(model, without([found]))
    assert found.name == name
    assert_same_outputs(shallow, silenced(model, last_norm), EXAMPLE, 1e-6)
    assert error(shallow, model, pictures(16)) > 1e-4
    assert found.weights.isdisjoint(shallow.state_dict())
    slimcut.save(small := slimcut.prune(shallow, EXAMPLE, ratio=0.3).model, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors", build()), small, EXAMPLE, 1e-6)
    slimcut.export_onnx(small, EXAMPLE, tmp_path / "m.onnx")
    small.train()(EXAMPLE).sum().backward()


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.b(x) + m.a(x),
        lambda m, x: x + m.a(x + m.a(x)),
        lambda m, x: torch.maximum(x + (y := m.a(x)), y),
        lambda m, x: x + m.a(x).sigmoid(),
        lambda m, x: x + 1 / (2 + m.a(x).abs()),
        lambda m, x: x + m.a(x) * m.a[0][0].in_channels,
        lambda m, x: (x + (y := m.a(x))) * (y if m.training else 1),
        lambda m, x: x + F.conv2d(x, m.b[0].weight, padding=1),
    ],
    ids=["projection", "shared", "read again", "sigmoid", "quotient", "attribute", "read in training", "functional"],
)
def test_what_cannot_be_proved_stays(body):
    assert not blocks_of(enliven(Net(body, 16, a=branch(), b=block(16, 16)), pictures(8)))


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (torchvision.models.resnet18, 5),
        (torchvision.models.mobilenet_v2, 10),
        (torchvision.models.efficientnet_b0, 9),
        (lambda: timm.create_model("resnet26"), 4),
        (lambda: timm.create_model("resnetv2_18"), 5),
        (lambda: timm.create_model("convnext_atto"), 12),
        (lambda: slimcut.create_model("cifar-resnet20"), 7),
    ],
)
def test_library_networks_lose_every_block_with_a_plain_shortcut_and_reload(build, count, tmp_path):
    model, example = build().eval(), torch.randn(2, 3, 32, 32)
    found = blocks_of(model, example)
    assert len(found) == count
    slimcut.save(shallow := cut(model, without(found)), tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors"), shallow, example, 1e-6)


@pytest.fixture
def idle_block():
    """The second of three blocks hardly counts."""
    model = enliven(Net(lambda m, x: m.a(x), 16, a=nn.Sequential(*(Residual() for _ in range(3)))), pictures(64))
    for parameter in model.a[1].branch[1][1].parameters():
        parameter.data *= 1e-3
    return model


def test_depth_is_taken_unasked_where_it_wins(idle_block):
    options, unseen = {"max_macs": "72%", "data": pictures(400)}, pictures(64)
    mixed, narrow = (slimcut.prune(idle_block, EXAMPLE, **options, cut=each) for each in (None, "channels"))
    assert (mixed.blocks, narrow.blocks) == (("a.1",), ())
    assert mixed.widths["a.1.branch.0.0"] == (24, 0)
    assert mixed.before == narrow.before
    assert mixed.before.macs - sum(way.macs for way in mixed.ways) == mixed.after.macs <= 0.72 * mixed.before.macs
    assert error(mixed.model, idle_block, unseen) < 0.5 * error(narrow.model, idle_block, unseen)
    assert_same_outputs(cut(idle_block, mixed.plan), mixed.unrecovered, EXAMPLE, 0.5)
    assert isinstance(idle_block.a[1], Residual)


def test_depth_alone_spares_protected_blocks_and_is_refitted(idle_block):
    result = slimcut.prune(idle_block, EXAMPLE, max_params="80%", data=pictures(400), cut="depth", protect="a.1")
    assert result.blocks in (("a.0",), ("a.2",))
    assert all(new in (0, old) for old, new in result.widths.values())
    unseen = pictures(64)
    assert error(result.model, idle_block, unseen) < 0.7 * error(result.unrecovered, idle_block, unseen)
    with pytest.raises(slimcut.UnreachableBudgetError, match="Let channels be cut too"):
        slimcut.prune(idle_block, EXAMPLE, max_params="2%", data=pictures(64), cut="depth")


def test_a_block_that_was_narrowed_can_go_later(idle_block, tmp_path):
    narrow = slimcut.prune(idle_block, EXAMPLE, ratio=0.25, scope="layer").model
    small = slimcut.prune(narrow, EXAMPLE, max_params="75%", data=pictures(200), cut="depth").model
    slimcut.save(small, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors", idle_block), small, EXAMPLE, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_macs": "50%", "cut": "depth"}, "need `data`"),
        ({"ratio": 0.5, "cut": "channels,depth", "data": EXAMPLE}, "Give a budget"),
        ({"max_macs": "50%", "cut": "width", "data": EXAMPLE}, "channels, depth, resolution"),
    ],
)
def test_a_way_that_cannot_be_taken_is_refused(idle_block, options, message):
    with pytest.raises(slimcut.SlimcutError, match=message):
        slimcut.prune(idle_block, EXAMPLE, **options)
