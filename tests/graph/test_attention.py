import copy

import numpy as np
import pytest
import timm
import torch
from torch import nn

import slimcut
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.graph.projections import free_bases
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import Plan, plan_for
from slimcut.pruning.rotation import rotated
from slimcut.pruning.verify.analysis import Analysis
from slimcut.pruning.verify.check import check_plan
from tests.absent import Absent
from tests.attentions import FUSED, KINDS, Kind, fused
from tests.oracles import assert_cut_is_right, assert_same_outputs, enliven, outputs

each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
EXAMPLE = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def lively(kind):
    return enliven(kind.build(), EXAMPLE)


def error(model, original, images):
    [ours], [theirs] = outputs(model, images), outputs(original, images)
    return float((ours - theirs).norm() / (theirs - theirs.mean(0)).norm())


@each_kind
def test_what_a_class_allows_is_found_and_the_rest_is_said(kind):
    graph = slimcut.analyze(kind.build(), EXAMPLE)
    assert [len(ids) for ids, _ in graph.head_sets()] == [4, 4] * kind.heads
    assert [not graph.pinned[each.ids].any() for each in graph.heads] == [kind.places] * 2
    assert graph.groups[0].prunable == 32
    assert ("ties the size of all heads" in str(graph)) != kind.heads


@each_kind
@pytest.mark.parametrize("left", ["60%", "8%"])
def test_cut_is_right(kind, left, tmp_path):
    model = lively(kind)
    result = slimcut.prune(model, EXAMPLE, max_macs=left)
    assert result.after.macs == pytest.approx(slimcut.measure(result.model, EXAMPLE).macs, abs=1)
    assert not any("other values" in pin.reason for pin in result.graph.pins)
    assert_cut_is_right(model, EXAMPLE, result, kind.build(), tmp_path)


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.heads and name != "einsum"])
@pytest.mark.parametrize("gone", [[1], [0, 1, 3]])
def test_heads_and_places_go_together_and_the_stored_sizes_follow(name, gone):
    kind = KINDS[name]
    analysis = Analysis(model := lively(kind), EXAMPLE)
    graph = analysis.graph
    keep = np.ones_like(graph.pinned)
    keep[graph.by_heads.heads[0].ids[gone]] = False
    keep[graph.heads[0].ids[[2, 5]]] = keep[graph.heads[0].values[[2, 5]]] = not kind.places
    assert analysis.accepts(keep)
    small = cut(model, plan := plan_for(graph, keep))
    first, second = (block.attention for block in small.blocks)
    assert (first.num_heads, first.head_dim) == (4 - len(gone), 8 - 2 * kind.places)
    assert (second.num_heads, second.head_dim, second.scale) == (4, 8, 8**-0.5)
    assert_same_outputs(small, Absent(model, plan), EXAMPLE)


def test_a_wrong_softmax_scale_is_caught():
    graph = slimcut.analyze(model := lively(KINDS["fused"]), EXAMPLE)
    keep = np.ones_like(graph.pinned)
    keep[graph.heads[1].ids[:2]] = False
    plan = plan_for(graph, keep)
    assert Plan.from_json(plan.to_json()) == plan
    assert check_plan(model, EXAMPLE, plan, graph, keep) is None
    assert check_plan(model, EXAMPLE, Plan(plan.tensors, plan.sizes), graph, keep)


def test_both_of_timms_ways_to_attend_stay_right():
    model = enliven(
        timm.create_model("deit_tiny_patch16_224", depth=2, img_size=32), example := torch.randn(2, 3, 32, 32)
    )
    small = slimcut.prune(model, example, ratio={"blocks.0.attn.qkv": 0.5}).model
    assert (small.blocks[0].attn.head_dim, small.blocks[0].attn.attn_dim, small.embed_dim) == (32, 96, 192)
    unfused = copy.deepcopy(small)
    unfused.blocks[0].attn.fused_attn = False
    assert_same_outputs(unfused, small, example)


@each_kind
def test_turning_the_heads_changes_the_weights_and_not_the_function(kind):
    graph = slimcut.analyze(model := lively(kind), EXAMPLE)
    assert len(list(free_bases(graph.traces[0], graph.attentions[0][0]))) == kind.turns
    turned = rotated(model, EXAMPLE, graph, Calibration([torch.randn(64, 3, 8, 8)], EXAMPLE))
    assert (turned is not model) == bool(kind.turns and kind.places)
    assert_same_outputs(turned, model, torch.randn(8, 3, 8, 8), 1e-3)


@pytest.mark.parametrize("name", ["fused", "separate", "interleaved"])
def test_heads_of_low_rank_are_narrowed_without_loss(name):
    """No place is zero, so only a rotation shows that half of them are of no use."""
    model = lively(KINDS[name])
    graph = slimcut.analyze(model, EXAMPLE)
    with torch.no_grad():
        for attention in graph.attentions[0]:
            for first, _ in free_bases(graph.traces[0], attention):
                flat = torch.randn(8, 4) @ torch.randn(4, 8) / 4
                weight, bias = (
                    model.get_parameter(first.call.weight.replace("weight", key)) for key in ("weight", "bias")
                )
                weight[first.places], bias[first.places] = flat @ weight[first.places], bias[first.places] @ flat.T
    images, layers = torch.randn(320, 3, 8, 8), ["qkv"] if name != "separate" else ["q", "v"]
    ratio = {f"blocks.*.attention.{layer}": 0.5 for layer in layers}
    result = slimcut.prune(model, EXAMPLE, ratio=ratio, data=images[:256].split(32))
    assert result.model.blocks[1].attention.head_dim == 4
    assert error(result.model, model, images[256:]) < 0.02


@pytest.mark.parametrize("name", ["separate", "rotary", "relative positions"])
def test_a_head_that_nothing_reads_goes_first(name):
    model = lively(KINDS[name])
    model.blocks[1].attention.out.weight.data[:, 16:24] = 0
    images = torch.randn(320, 3, 8, 8)
    result = slimcut.prune(model, EXAMPLE, max_params="94%", data=images[:256].split(32), cut="channels")
    assert [block.attention.num_heads for block in result.model.blocks] == [4, 3]
    assert error(result.model, model, images[256:]) < 0.02


@pytest.mark.parametrize("name", ["fused", "windows", "torch", "torch, three inputs"])
def test_a_refit_mends_a_cut_through_the_trunk(name):
    model, images = lively(KINDS[name]), torch.randn(1088, 3, 8, 8)
    result = slimcut.prune(model, EXAMPLE, ratio=0.25, scope="layer", data=images[:1024].split(64))
    assert result.model.norm.normalized_shape == (24,)
    assert error(result.model, model, images[1024:]) < 0.8 * error(result.unrecovered, model, images[1024:])


@pytest.mark.parametrize("criterion", ["taylor", "norm"])
def test_the_other_criteria_rank_queries_too(criterion, tmp_path):
    model, data = lively(KINDS["separate"]), torch.randn(64, 3, 8, 8).split(16)
    result = slimcut.prune(model, EXAMPLE, max_params="50%", data=data, criterion=criterion)
    assert all(block.attention.q.out_features >= 8 for block in result.model.blocks)


@pytest.mark.parametrize("name", ["fused", "torch"])
def test_a_silent_branch_is_removed_whole(name, tmp_path):
    model, images = lively(KINDS[name]), torch.randn(128, 3, 8, 8)
    last = next(each for each in model.blocks[0].attention.modules() if isinstance(each, nn.Linear))
    last.weight.data.zero_(), last.bias.data.zero_()
    result = slimcut.prune(model, EXAMPLE, max_params="80%", data=images.split(32), cut="depth")
    assert result.blocks == ("blocks.0.norm1 to blocks.0.attention",)
    assert error(result.model, model, images) < 0.02
    slimcut.save(result.model, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors", KINDS[name].build()), result.model, images[:3])


def test_a_threshold_keeps_the_channels_that_a_norm_blends():
    def conv(inputs):
        return [nn.Conv2d(inputs, 8, 1), nn.BatchNorm2d(8)]

    model = nn.Sequential(*conv(3), nn.GroupNorm(2, 8), *conv(8), nn.ReLU(), nn.Conv2d(8, 2, 1)).eval()
    for norm in (model[1], model[4]):
        norm.weight.data[::4] = 0
    result = slimcut.prune(model, EXAMPLE, threshold=1e-6, round_to=1)
    assert (result.widths["0"], result.widths["3"]) == ((8, 8), (8, 6))
    assert_same_outputs(result.model, model, EXAMPLE)


@pytest.mark.parametrize("name", ["separate", "torch", "rotary"])
def test_slimmer_shrinks_a_transformer_that_learns(name):
    model = KINDS[name].build(classes=3)
    whole = sum(each.numel() for each in model.parameters())
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    slimmer = slimcut.Slimmer(model, EXAMPLE, optimiser, steps=120, max_params="40%")
    for _ in range(120):
        labels = torch.randint(3, (32,))
        images = torch.randn(32, 3, 8, 8) + nn.functional.one_hot(labels, 3)[..., None, None]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model.train()(images), labels).backward()
        optimiser.step()
        slimmer.step()
    assert 0.25 * whole < sum(each.numel() for each in model.parameters()) <= 0.4 * whole
    assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.9


def test_attention_that_the_exporter_cannot_fuse_is_written_out(tmp_path):
    def five_axes(m, x):
        return m.merged(
            nn.functional.scaled_dot_product_attention(*(each[:, :, None] for each in fused(m, x)))[:, :, 0]
        )

    small = slimcut.prune(lively(Kind(five_axes, FUSED)), EXAMPLE, max_params="50%").model
    slimcut.export_onnx(small, EXAMPLE, tmp_path / "m.onnx")
    torch.testing.assert_close(OnnxModel(tmp_path / "m.onnx")(EXAMPLE), outputs(small, EXAMPLE), atol=1e-4, rtol=0)
