"""The CPU's faster routes give PyTorch's values and gradients."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slimcut.training.shortcuts import Shortcuts
from slimcut.training.winograd import convolve


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 3), (4, 4), (7, 7), (8, 8), (2, 9), (5, 1), (16, 16), (13, 6)])
def test_small_maps_get_a_convolutions_values_and_gradients(size):
    operands = torch.randn(3, 5, *size, requires_grad=True), torch.randn(7, 5, 3, 3, requires_grad=True)
    probe = torch.randn(3, 7, *size)
    ours, theirs = (
        (result, *torch.autograd.grad(result, operands, probe))
        for result in (convolve(*operands), F.conv2d(*operands, padding=1))
    )
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_only_plain_convolutions_take_the_small_map_route(options):
    layer = nn.Conv2d(128, 128, 3, **{"padding": 1, **options}).to(memory_format=torch.channels_last)
    images = torch.randn(64, 128, 4, 4)
    with Shortcuts():
        result = layer(images)
    assert torch.equal(result, layer(images)) == bool(options)
    torch.testing.assert_close(result, layer(images), atol=1e-4, rtol=0)


def also_read_elsewhere(norm, images):
    maps = norm(images).relu_()
    return F.max_pool2d(maps, 2).mul_(2), maps.square()


def frozen(norm, images):
    norm.bias.requires_grad_(False)
    return (F.max_pool2d(norm(images).relu(), 2),)


POOLED = {  # with whether the shortcut applies
    "plain": (True, lambda norm, images: (nn.MaxPool2d(2)(nn.ReLU(True)(norm(images))),)),
    "overlapping": (True, lambda norm, images: (F.max_pool2d(F.relu(norm(images)), 3, 2, 1),)),
    "rounded up": (True, lambda norm, images: (F.max_pool2d(norm(images).relu(), 2, ceil_mode=True),)),
    "also read elsewhere": (True, also_read_elsewhere),
    "with places": (False, lambda norm, images: F.max_pool2d(norm(images).relu(), 2, return_indices=True)[:1]),
    "still statistics": (False, lambda norm, images: (F.max_pool2d(norm.eval()(images).relu(), 2),)),
    "frozen": (False, frozen),
    "changed after the ReLU": (False, lambda norm, images: (F.max_pool2d(norm(images).relu() - 1, 2),)),
    "added before it": (False, lambda norm, images: (F.max_pool2d(norm(images).add_(images).relu_(), 2),)),
    "no BatchNorm": (False, lambda norm, images: (F.max_pool2d(images.relu(), 2),)),
}


@pytest.mark.parametrize("case", POOLED)
def test_a_pool_after_batch_norm_and_relu_keeps_its_gradients(case):
    (applies, forward), found = POOLED[case], []
    for mode in (nullcontext(), Shortcuts()):
        torch.manual_seed(0)
        images = (2 * torch.randn(32, 16, 33, 31) + 3).contiguous(memory_format=torch.channels_last).requires_grad_()
        norm = nn.BatchNorm2d(16)
        norm.load_state_dict({"weight": torch.linspace(-1, 2, 16), "bias": torch.randn(16)}, strict=False)
        norm.weight.data[5] = 0  # as after fading
        with mode:
            results = forward(norm, images)
        nodes = [node := results[0].grad_fn, *(each for each, _ in node.next_functions if each)]
        sum((each * torch.randn(each.shape)).sum() for each in results).backward()
        found.append((results, images.grad, norm.weight.grad, norm.bias.grad, norm.running_var))
    assert any("Pooled" in each.name() for each in nodes) == applies
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_model_that_recomputes_its_activations_trains():
    layers = nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU(), nn.MaxPool2d(2)
    block, images = nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(64, 128, 8, 8)
    with Shortcuts():
        result = checkpoint(block, images, use_reentrant=False)
    ours, theirs = (torch.autograd.grad(each.square().mean(), block[0].weight) for each in (result, block(images)))
    torch.testing.assert_close(ours, theirs)
