"""What it means for a cut to be right, stated without slimcut's own checker."""

import copy

import torch
from torch import nn

import slimcut
from slimcut.graph.example import call, tensors_in
from slimcut.graph.state import batch_norms
from slimcut.graph.weight_norms import without_weight_norms
from slimcut.pruning.cut import cut
from tests.absent import Absent


def outputs(model, example):
    with torch.no_grad():
        return list(tensors_in(call(model.eval(), example)))


def assert_same_outputs(first, second, example, tolerance=1e-4):
    for one, other in zip(outputs(first, example), outputs(second, example), strict=True):
        assert one.shape == other.shape
        assert (one - other).norm() <= tolerance * other.norm()


def enliven(model, example):
    """Random gammas and betas, with statistics to match, so that every channel shows in the output."""
    with torch.no_grad():
        for norm in batch_norms(model):
            norm.momentum = 1.0
            if norm.affine:
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.uniform_(0, 0.5)
        if any(isinstance(each, nn.LayerNorm | nn.GroupNorm) for each in model.modules()):
            for name, each in model.named_parameters():  # they start with even attention and silent branches
                if each.ndim == 2 and name.endswith("weight"):
                    each.normal_(0, each.shape[1] ** -0.5)
                elif each.numel() > 1 and each.std() == 0:
                    each.uniform_(*((-0.2, 0.2) if "bias" in name else (0.3, 1)))
        call(model.train(), example)
        for norm in batch_norms(model):
            norm.momentum = 0.1
            if norm.track_running_stats:
                norm.running_var += 0.1
    return model.eval()


def silence_every_fourth(model):
    with torch.no_grad():
        for norm in batch_norms(model):
            if norm.affine:
                norm.weight[::4] = norm.bias[::4] = 0
    return model


def with_consumers_zeroed(model, result):
    """The original, with zeros fed to each layer in place of the input channels that it lost."""
    masked = copy.deepcopy(model)
    names = {id(tensor): name for name, tensor in masked.named_parameters()}
    for layer in masked.modules():
        if isinstance(layer, nn.Linear):
            axis, trailing = 1, 0
        elif isinstance(layer, nn.modules.conv._ConvNd) and not 1 < layer.groups == layer.in_channels:
            axis, trailing = int(not layer.transposed), len(layer.kernel_size)
        else:
            continue
        if columns := result.plan.axis(names.get(id(layer.weight)), axis):
            mask = torch.from_numpy(columns.mask).to(layer.weight.device).view(-1, *[1] * trailing)
            layer.register_forward_pre_hook(lambda _, args, mask=mask: args[0] * mask)
    return masked


def assert_cut_is_right(model, example, result, fresh, folder, tolerance=1e-4):
    """It equals the masked original, trains a step, and reloads to the same outputs."""
    assert type(result.model) is type(model)
    assert result.after.params == sum(each.numel() for each in result.model.parameters()) < result.before.params
    plain, blends = without_weight_norms(model), len(result.graph.blended) or result.graph.heads
    blends = blends or any(isinstance(each, nn.RNNBase) for each in model.modules())
    reference = Absent(plain, result.plan) if blends else with_consumers_zeroed(plain, result)
    assert_same_outputs(cut(model, result.plan), reference, example, tolerance)
    assert [each.shape for each in outputs(result.model, example)] == [each.shape for each in outputs(model, example)]

    before = copy.deepcopy(result.model.state_dict())
    optimiser = torch.optim.SGD(result.model.parameters(), 1e-4)
    sum(each.square().mean() for each in tensors_in(call(result.model.train(), example))).backward()
    nn.utils.clip_grad_norm_(result.model.parameters(), 100, error_if_nonfinite=True)
    optimiser.step()
    assert any(not torch.equal(before[name], each) for name, each in result.model.named_parameters())

    slimcut.save(result.model, folder / "small.safetensors")
    assert_same_outputs(slimcut.load(folder / "small.safetensors", model=fresh), result.model, example, 1e-6)
