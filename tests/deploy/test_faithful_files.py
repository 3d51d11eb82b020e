"""The file is the model that was checked, and a cut leaves alone what it should."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.layers import BlurPool2d
from torch import nn
from torch.nn.utils import prune as masking
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.ops import FrozenBatchNorm2d

import slimcut
from slimcut.graph.layers import epsilon_of
from slimcut.graph.record import record
from tests.oracles import assert_same_outputs, enliven, silence_every_fourth
from tests.patterns import C2f, Net, block, chain

IMAGES = torch.randn(96, 3, 8, 8, generator=torch.Generator().manual_seed(0))
EXAMPLE = IMAGES[:2]


def reloaded(model, fresh, folder):
    slimcut.save(model, folder / "m.safetensors")
    return slimcut.load(folder / "m.safetensors", fresh)


def frozen(layer):
    return layer.requires_grad_(False)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(16, 16, 1, 1))

    def forward(self, x):
        return F.conv2d(x, self.weight)


CONSTANTS = {
    "blur": lambda: BlurPool2d(16),
    "buffer": Mixer,
    "frozen depthwise": lambda: frozen(nn.Conv2d(16, 16, 3, padding=1, groups=16)),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_the_refit_leaves_constants_alone(name, tmp_path):
    def build():
        return chain(block(16, 16), CONSTANTS[name](), width=16)

    model = enliven(build(), IMAGES)
    result = slimcut.prune(model, EXAMPLE, ratio=0.4, scope="layer", data=IMAGES)
    assert result.recovery == "refit"
    ours, plain = (
        [*each.layers[1].parameters(), *each.layers[1].buffers()] for each in (result.model, result.unrecovered)
    )
    assert ours and all(map(torch.equal, ours, plain))
    assert_same_outputs(reloaded(result.model, build(), tmp_path), result.model, IMAGES, 1e-6)


@pytest.mark.parametrize(("outputs", "refitted"), [(1, False), (4, True)])
def test_a_frozen_layer_with_one_output_is_a_constant_and_others_are_not(outputs, refitted):
    model = enliven(nn.Sequential(block(3, 16), block(16, 16), frozen(nn.Conv2d(16, outputs, 1))), IMAGES)
    result = slimcut.prune(model, EXAMPLE, ratio={"0": 0.5}, data=IMAGES)
    assert torch.equal(result.model[2].weight, model[2].weight) != refitted


class Deaf(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


def test_a_bias_is_added_only_where_it_is_read():
    def smaller(kind):
        model = enliven(nn.Sequential(block(3, 16), kind(16, 4, 1, bias=False)), IMAGES)
        model[0][1].weight.data[:8] = 0
        return model, slimcut.prune(model, EXAMPLE, ratio=0.5).model

    assert smaller(Deaf)[1][1].bias is None
    assert_same_outputs(*smaller(nn.Conv2d), IMAGES)


def test_a_bias_that_one_cut_adds_and_the_next_cuts_reloads(tmp_path):
    def build():
        return nn.Sequential(block(3, 16), nn.Conv2d(16, 16, 1, bias=False), nn.ReLU(), nn.Conv2d(16, 4, 1))

    model = enliven(build(), IMAGES)
    for _ in range(2):
        model = slimcut.prune(model, EXAMPLE, ratio=0.3, scope="layer").model
    assert model[1].bias is not None
    assert_same_outputs(reloaded(model, build(), tmp_path), model, IMAGES, 1e-6)


def test_parts_and_the_whole_can_be_cut_in_any_order_and_saved(tmp_path):
    def build():
        return chain(nn.Sequential(block(16, 32), block(32, 16)), width=16)

    model = enliven(build(), IMAGES)
    for whole in (False, True, False):
        if whole:
            model = slimcut.prune(model, EXAMPLE, ratio=0.25, scope="layer").model
        else:
            model.layers[0] = slimcut.prune(model.layers[0], model.stem(EXAMPLE), ratio=0.25).model
        assert_same_outputs(reloaded(model, build(), tmp_path), model, IMAGES, 1e-6)
    assert_same_outputs(reloaded(model.stem, build().stem, tmp_path), model.stem, IMAGES, 1e-6)


def test_a_cut_model_that_was_fused_is_refused_when_saving_and_still_exports(tmp_path):
    model = slimcut.prune(enliven(chain(width=16), IMAGES), EXAMPLE, ratio=0.5).model
    model.stem[0], model.stem[1] = fuse_conv_bn_eval(*model.stem[:2]), nn.Identity()
    with pytest.raises(slimcut.SlimcutError, match="fusing"):
        slimcut.save(model, tmp_path / "m.safetensors")
    slimcut.export_onnx(model, EXAMPLE, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


class Stored(C2f):
    def __init__(self):
        super().__init__(16, 16)
        self.half_of = 8
        self.c, self.in_channels, self.out_channels = 8, 16, 16
        self.image_size, self.patience = 16, 8  # they only happen to equal a width

    def for_export(self, x):
        return self.entry(x).split((self.half_of, self.c), 1)


def test_widths_that_a_module_keeps_for_later_follow_the_cut(tmp_path):
    model = enliven(chain(Stored(), width=16), IMAGES)
    small = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.25, "layers.0.entry": 0.5, "layers.0.exit": 0.75}).model
    for each in (small, reloaded(small, chain(Stored(), width=16), tmp_path)):
        part = each.layers[0]
        assert [half.shape[1] for half in part.for_export(each.stem(EXAMPLE))] == [4, 4]
        assert (part.in_channels, part.out_channels, part.image_size, part.patience) == (12, 4, 16, 8)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_a_cut_timm_model_takes_a_new_classifier(name):
    images = torch.randn(2, 3, 32, 32)
    small = slimcut.prune(timm.create_model(name).eval(), images, ratio=0.4, scope="layer").model
    assert small.num_features == small.forward_features(images).shape[1]
    small.reset_classifier(3)
    assert small(images).shape == (2, 3)


def test_a_kept_width_that_the_forward_pass_computes_with_stays():
    model = Net(lambda m, x: x / m.channels, 16, channels=16)
    small = slimcut.prune(model, EXAMPLE, ratio=0.5, scope="layer").model
    assert (small.channels, small.stem[0].out_channels) == (16, 8)


@pytest.mark.parametrize("amount", [{"threshold": 1e-6}, {"ratio": 0.25}])
def test_a_frozen_batch_norms_scales_count(amount):
    model = nn.Sequential(
        block(3, 16, norm=FrozenBatchNorm2d), block(16, 16, norm=FrozenBatchNorm2d), nn.Conv2d(16, 4, 1)
    )
    for part in model[:2]:
        part[1].weight[::4] = 0
    result = slimcut.prune(model, EXAMPLE, round_to=1, **amount)
    assert [result.widths[name] for name in ("0.0", "1.0")] == [(16, 12)] * 2
    assert_same_outputs(result.model, model, IMAGES)


def test_a_threshold_sees_through_prelu_and_widths_list_depthwise_layers():
    model = silence_every_fourth(enliven(chain(nn.PReLU(16), block(16, 16, groups=16), nn.PReLU(16), width=16), IMAGES))
    result = slimcut.prune(model, EXAMPLE, threshold=1e-6, round_to=1)
    assert list(result.widths.items())[:2] == [("stem.0", (16, 12)), ("layers.1.0", (16, 12))]
    assert_same_outputs(result.model, model, IMAGES)


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(block(3, 32), block(32, 32)), nn.Conv2d(32, 5, 1)
        self.aux = nn.Sequential(block(32, 64), nn.Conv2d(64, 5, 1))

    def forward(self, x):
        x = self.body(x)
        return (self.head(x), self.aux(x)) if self.training else self.head(x)


@pytest.mark.parametrize("data", [None, IMAGES])
def test_a_head_that_only_trains_is_cut_in_step_or_not_at_all(data):
    model = enliven(Auxiliary(), IMAGES)
    assert slimcut.prune(model, EXAMPLE, max_macs="60%", data=data).widths["aux.0.0"] == (64, 64)
    result = slimcut.prune(model, EXAMPLE, max_params="60%", data=data)
    assert result.widths["aux.0.0"][1] >= 40
    assert result.after.macs < 0.85 * result.before.macs


def test_a_masked_model_is_cut_as_its_plain_twin_is(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1))

    plain = enliven(build(), IMAGES)
    masked = copy.deepcopy(plain)
    for model in (plain, masked):
        for layer, name in ((model[0], "weight"), (model[3], "weight"), (model[3], "bias")):
            masking.l1_unstructured(layer, name, 0.3)
            if model is plain:
                masking.remove(layer, name)
    ours, theirs = (slimcut.prune(each, EXAMPLE, ratio=0.5, data=IMAGES).model for each in (masked, plain))
    assert_same_outputs(reloaded(ours, build(), tmp_path), theirs, IMAGES)
    assert masking.is_pruned(masked)
    with pytest.raises(slimcut.SlimcutError, match=r"prune\.remove"):
        slimcut.Slimmer(masked, EXAMPLE, torch.optim.SGD(masked.parameters(), 0.1), steps=20, max_params="50%")


def swapped(x):
    return torch.cat([x[:, 5:], x[:, :5]], 1)


BRANCHES = {
    "large": (lambda m, x: swapped(x) if x.shape[-1] > 300 else x, (1, 3, 320, 320)),
    "by an attribute": (lambda m, x: swapped(x) if x.size(2) >= m.limit else x, (1, 3, 100, 100)),
    "single": (lambda m, x: swapped(x) if len(x) == 1 else x, (1, 3, 8, 8)),
    "oblong": (lambda m, x: swapped(x) if x.shape[2] != x.shape[3] else x, (2, 3, 8, 12)),
    "odd": (lambda m, x: swapped(x) if x.shape[2] % 2 else x, (2, 3, 9, 9)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_inputs_shape_is_proved_too(name):
    body, shape = BRANCHES[name]
    model = silence_every_fourth(enliven(Net(body, 16, limit=100), IMAGES))
    small = slimcut.prune(model, EXAMPLE, threshold=1e-6, round_to=1).model
    assert small.tail[0].out_channels < 12
    assert_same_outputs(small, model, torch.randn(shape))


@pytest.mark.parametrize("when", ["in train mode", "with gradients", "in the backward pass"])
def test_running_out_of_memory_is_not_taken_for_a_trait_of_the_model(when):
    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def body(m, x):
        x = m.inner(x)
        if when == "in the backward pass" and x.requires_grad:
            x.register_hook(exhaust)
        elif {"in train mode": m.training, "with gradients": x.requires_grad}.get(when):
            exhaust()
        return x

    with pytest.raises(RuntimeError, match="allocate"):
        slimcut.prune(Net(body, 16, inner=block(16, 16)), EXAMPLE, ratio=0.5, data=IMAGES)


@pytest.mark.parametrize("operator", ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"])
def test_epsilon_is_read_under_each_backends_own_name(operator):
    *_, op = (each for each in record(nn.BatchNorm2d(3), EXAMPLE).ops if "batch_norm" in each.name)
    names = [each.name for each in getattr(torch.ops.aten, operator).default._schema.arguments]
    assert epsilon_of(replace(op, args={**dict.fromkeys(names), names[-1]: 1e-3})) == 1e-3


def test_a_pin_names_its_line_but_not_where_the_library_lies():
    graph = slimcut.analyze(torchvision.models.convnext_tiny(), torch.randn(1, 3, 32, 32))
    assert any(pin.source.startswith("torchvision/models/convnext.py:") for pin in graph.pins)
    assert "site-packages" not in str(graph)
