"""Thresholds, ratios and budgets remove what was asked for."""

import re

import pytest
import torch
from torch import nn
from torchvision.models import resnet18

import slimcut
from slimcut.graph.state import batch_norms
from tests.oracles import assert_same_outputs, enliven, silence_every_fourth
from tests.patterns import Net, block, chain

EXAMPLE = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def vgg():
    return enliven(slimcut.create_model("vgg:20,M,40,40,M,100"), EXAMPLE)


def widths(result):
    return [new for _, new in result.widths.values()][:-1]


def test_threshold_removes_exactly_the_small_gammas_of_either_sign(vgg):
    first, second = (norm.weight.data for norm in batch_norms(vgg)[:2])
    first[[1, 5]], first[7], second[3] = 0.009, -2, -0.001
    result = slimcut.prune(vgg, EXAMPLE, threshold=0.01, round_to=1)
    assert widths(result) == [18, 39, 40, 100]
    assert torch.equal(batch_norms(result.model)[0].weight, first[first.abs() > 0.01])


def test_rounding_a_threshold_only_keeps_more(vgg):
    batch_norms(vgg)[3].weight.data[:15] = 0
    assert widths(slimcut.prune(vgg, EXAMPLE, threshold=0.01, round_to=8)) == [20, 40, 40, 88]


def test_threshold_needs_every_path_into_a_trunk_closed():
    model = enliven(Net(lambda m, x: x + m.a(x), 16, a=block(16, 16)), EXAMPLE)
    model.stem[1].weight.data[[0, 1]] = model.a[1].weight.data[[1, 2]] = 0
    result = slimcut.prune(model, EXAMPLE, threshold=0.01)
    assert set(range(16)) - set(result.plan.axis("stem.0.weight", 0).keep) == {1}


def test_threshold_keeps_a_channel_that_also_bypasses_its_batch_norm():
    model = Net(lambda m, x: (y := m.conv(x)) + m.norm(y), 16, conv=nn.Conv2d(16, 16, 1), norm=nn.BatchNorm2d(16))
    nn.init.zeros_(model.norm.weight)
    with pytest.raises(slimcut.NothingCutError, match="the lowest has 1"):
        slimcut.prune(model, EXAMPLE, threshold=0.01)


def test_threshold_sees_a_live_path_written_through_a_view():
    def body(m, x):
        x = x.clone()
        x[:, :, :2].add_(m.conv(x)[:, :, :2])
        return x

    model = Net(body, 16, conv=nn.Conv2d(16, 16, 1))
    model.stem[1].weight.data[:4] = 0
    with pytest.raises(slimcut.NothingCutError):
        slimcut.prune(model, EXAMPLE, threshold=0.01)


def test_no_layer_is_emptied_and_a_collapse_is_pointed_out(vgg):
    nn.init.zeros_(batch_norms(vgg)[1].weight)
    result = slimcut.prune(vgg, EXAMPLE, threshold=0.01, round_to=1)
    assert widths(result) == [20, 1, 40, 100]
    assert [warning.split(":")[0] for warning in result.warnings] == ["features.4 loses over 90% of its channels"]


def test_global_ratio_removes_the_smallest_gammas(vgg):
    everything = torch.cat([norm.weight for norm in batch_norms(vgg)])
    kept = torch.cat([norm.weight for norm in batch_norms(slimcut.prune(vgg, EXAMPLE, ratio=0.7, round_to=1).model)])
    assert torch.equal(kept.sort().values, everything.sort().values[140:])


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_tied_gammas_give_the_amount_asked_for_evenly(scope):
    result = slimcut.prune(slimcut.create_model("vgg:20,M,40,40,M,100"), EXAMPLE, ratio="30%", scope=scope, round_to=1)
    assert widths(result) == [14, 28, 28, 70]


def test_named_ratios_and_protection(vgg):
    assert widths(slimcut.prune(vgg, EXAMPLE, ratio={"features.4": 0.5, "features.12": "10%"})) == [20, 20, 40, 90]
    result = slimcut.prune(vgg, EXAMPLE, ratio=0.5, scope="layer", protect=["features.0", "*.11"])
    assert widths(result) == [20, 20, 20, 100]


def test_trunk_channels_are_scored_over_all_their_batch_norms():
    model = Net(lambda m, x: x + m.a(x), 16, a=block(16, 16))
    model.stem[1].weight.data[:3], model.a[1].weight.data[:3] = torch.tensor([[0.0, 0.3, 1.0], [1.0, 0.3, 0.0]])
    result = slimcut.prune(model, EXAMPLE, ratio={"stem": 1 / 16})
    assert 1 not in result.plan.axis("a.0.weight", 0).keep


def test_each_group_of_a_grouped_conv_loses_its_own_weakest_channel():
    model = chain(block(16, 8, groups=4), width=8)
    model.stem[1].weight.data[[0, 5, 10, 15]] = 0.1
    result = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.25})
    assert set(range(16)) - set(result.plan.axis("stem.0.weight", 0).keep) == {0, 5, 10, 15}


def test_without_batch_norm_weight_norms_decide_and_a_threshold_is_refused():
    fused = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1))
    fused[0].weight.data[[2, 5]] *= 0.01
    assert slimcut.prune(fused, EXAMPLE, ratio=0.25).plan.axis("0.bias", 0).keep == (0, 1, 3, 4, 6, 7)
    with pytest.raises(slimcut.SlimcutError, match="no BatchNorm"):
        slimcut.prune(fused, EXAMPLE, threshold=0.01)


@pytest.mark.parametrize("name", ["vgg:32,M,64,64,M,128", "cifar-resnet20"])
@pytest.mark.parametrize("percent", [5, 20, 47, 70, 95])
def test_budgets_are_met_from_below_within_three_percent(name, percent):
    model = enliven(slimcut.create_model(name), EXAMPLE)
    whole = slimcut.measure(model, EXAMPLE)
    for metric in ("params", "macs"):
        small = slimcut.prune(model, EXAMPLE, **{f"max_{metric}": f"{percent}%"}).model
        assert 0.97 <= getattr(slimcut.measure(small, EXAMPLE), metric) / getattr(whole, metric) / percent * 100 <= 1


def test_combined_budgets_are_all_met(vgg):
    result = slimcut.prune(vgg, EXAMPLE, max_params="60%", max_macs="25%")
    assert result.after.params <= 0.6 * result.before.params
    assert 0.97 * 0.25 <= result.after.macs / result.before.macs <= 0.25


def test_a_size_budget_counts_the_files_as_written(vgg, tmp_path):
    small = slimcut.prune(vgg, EXAMPLE, max_size="60kB").model
    slimcut.save(small, tmp_path / "m.safetensors")
    slimcut.export_onnx(small, EXAMPLE, tmp_path / "m.onnx")
    assert 0.97 * 60_000 <= max(file.stat().st_size for file in tmp_path.iterdir()) <= 60_000


def test_round_to_holds_under_a_budget(vgg):
    result = slimcut.prune(vgg, EXAMPLE, max_params="30%", round_to=16)
    assert all(new % 16 == 0 or new == old for old, new in result.widths.values())
    assert result.after.params <= 0.3 * result.before.params


def test_an_unreachable_budget_names_one_that_is_reachable_and_the_pin_in_the_way():
    model = Net(lambda m, x: x.roll(1, 1), 16)
    with pytest.raises(
        slimcut.UnreachableBudgetError, match=r"stem\.0 keeps all 16 channels: they reach roll"
    ) as error:
        slimcut.prune(model, EXAMPLE, max_params=200)
    smallest = re.search(r"smallest reachable is (\S+) parameters", str(error.value))[1]
    assert slimcut.prune(model, EXAMPLE, max_params=smallest).widths["tail.0"] == (12, 1)


def test_a_layer_that_cannot_be_cut_is_pointed_out():
    result = slimcut.prune(Net(lambda m, x: x.roll(1, 1), 16), EXAMPLE, ratio={"stem": 0.5, "tail": 0.5})
    assert "stem.0 keeps all 16 channels: they reach roll" in result.warnings[0]


def test_macs_are_counted_for_one_sample():
    assert slimcut.measure(resnet18(), torch.zeros(2, 3, 224, 224)).macs == 1_814_073_344  # torchvision: 1.814 G
    assert slimcut.measure(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), torch.zeros(1, 4, 5, 5)).macs == 25 * 4 * 3 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one way"),
        ({"ratio": 0.5, "max_params": "50%"}, "exactly one way"),
        ({"ratio": 30}, "0.3 or 30%"),
        ({"ratio": 0.001}, "removes no channel"),
        ({"max_params": "100%"}, "already within"),
        ({"max_params": 0.5}, "750k"),
        ({"threshold": -1}, "above 0"),
        ({"ratio": 0.5, "round_to": 0}, "whole number"),
        ({"ratio": 0.5, "scope": "local"}, "'global' or 'layer'"),
        ({"ratio": 0.5, "protect": ["feature.0"]}, r"nearest names are features\.0"),
        ({"ratio": 0.5, "data": []}, "no batch"),
    ],
)
def test_bad_requests(vgg, arguments, message):
    with pytest.raises(slimcut.SlimcutError, match=message):
        slimcut.prune(vgg, EXAMPLE, **arguments)


def test_layers_of_one_trunk_cannot_have_two_ratios():
    with pytest.raises(slimcut.SlimcutError, match="share their channels"):
        slimcut.prune(Net(lambda m, x: x + m.a(x), 16, a=block(16, 16)), EXAMPLE, ratio={"stem": 0.5, "a": 0.25})


def test_an_example_that_does_not_fit_is_named(vgg):
    with pytest.raises(slimcut.SlimcutError, match=r"shape \(1, 5, 8, 8\)"):
        slimcut.prune(vgg, torch.zeros(1, 5, 8, 8), ratio=0.5)


CONSUMERS = {
    "before a BatchNorm": lambda: block(16, 8, 1),
    "with a bias": lambda: nn.Conv2d(16, 8, 3),
    "with no bias": lambda: nn.Conv2d(16, 8, 3, bias=False),
    "grouped": lambda: nn.Conv2d(16, 8, 1, groups=2),
    "behind a depthwise conv": lambda: nn.Sequential(block(16, 16, 1, groups=16), nn.Conv2d(16, 8, 1)),
    "linear": lambda: nn.Sequential(nn.MaxPool2d(8), nn.Flatten(), nn.Linear(64, 8)),
}


def constant_channels(consumer):
    model = enliven(nn.Sequential(block(3, 16), consumer), EXAMPLE)
    model[0][1].weight.data[::4], model[0][1].bias.data[::4] = 0, 2
    return model


@pytest.mark.parametrize("consumer", CONSUMERS.values(), ids=CONSUMERS)
def test_a_removed_channels_constant_is_folded_forward(consumer, tmp_path):
    model = constant_channels(consumer())
    small = slimcut.prune(model, EXAMPLE, threshold=1e-6).model
    assert small[0][0].out_channels == 12
    slimcut.save(small, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors", model), model, torch.randn(3, 3, 16, 16))


def test_a_threshold_keeps_a_constant_that_has_no_bias_to_go_to():
    def body(m, x):
        return nn.functional.conv2d(m.shift(x), m.kernel)

    model = enliven(Net(body, 8, shift=nn.BatchNorm2d(16), kernel=nn.Parameter(torch.randn(8, 16, 1, 1))), EXAMPLE)
    silence_every_fourth(model.stem)
    silence_every_fourth(model.tail)
    result = slimcut.prune(model, EXAMPLE, threshold=1e-6, round_to=1)
    assert (result.widths["stem.0"], result.widths["tail.0"]) == ((16, 16), (12, 9))
    assert_same_outputs(result.model, model, EXAMPLE)


def test_folding_is_exact_inside_a_padded_border():
    model = constant_channels(nn.Conv2d(16, 8, 3, padding=1))
    small = slimcut.prune(model, EXAMPLE, threshold=1e-6).model
    torch.testing.assert_close(small(EXAMPLE)[..., 1:-1, 1:-1], model(EXAMPLE)[..., 1:-1, 1:-1])


@pytest.mark.parametrize("batch_size", [1, 50])
def test_data_recalibrates_batch_norm(vgg, batch_size):
    images = 3 * torch.randn(100, 3, 16, 16) + torch.randn(100, 3, 1, 1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, torch.zeros(100)), batch_size)
    small = slimcut.prune(vgg, EXAMPLE, ratio=0.5, data=loader, recovery="bn").model
    torch.testing.assert_close(
        small.features[1].running_var, small.features[0](images).var((0, 2, 3)), rtol=0.01, atol=0
    )
    assert small.features[1].momentum == 0.1


@pytest.mark.parametrize("name", ["timm:convnext_zepto_rms", "cifar-resnet20"])
@pytest.mark.parametrize(("budget", "unit"), [("max_params", "params"), ("max_macs", "macs")])
def test_the_smallest_reachable_size_is_reachable_and_less_is_not(name, budget, unit):
    model, example = slimcut.create_model(name), torch.randn(2, 3, 32, 32)
    with pytest.raises(slimcut.UnreachableBudgetError) as refusal:
        slimcut.prune(model, example, **{budget: "0.001k"})
    result = slimcut.prune(model, example, **{budget: re.search(r"reachable is (\S+)", str(refusal.value))[1]})
    assert getattr(result.after, unit) < 0.05 * getattr(result.before, unit)
    with pytest.raises(slimcut.UnreachableBudgetError):
        slimcut.prune(model, example, **{budget: f"{0.9 * getattr(result.after, unit) / 1000:f}k"})
