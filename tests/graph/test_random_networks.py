"""Seeded property test: any composition of the awkward blocks is cut correctly."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import slimcut
from tests.oracles import assert_cut_is_right, assert_same_outputs, enliven, silence_every_fourth
from tests.patterns import C2f, SqueezeExcite, block, shuffle, swap


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def random_block(rng, width, depth):
    """A block and its output width. All widths are multiples of 8."""
    new = rng.choice([8, 16, 24])

    def inner(outputs):
        return random_chain(rng, width, outputs, rng.randint(0, 2) if depth else 0, depth - 1)

    return rng.choice(
        [
            lambda: (block(width, new), new),
            lambda: (block(width, new, groups=rng.choice([2, 4])), new),
            lambda: (block(width, width, groups=width), width),
            lambda: (block(width, 2 * width, groups=width), 2 * width),
            lambda: (C2f(width, new, 1), new),
            lambda: (SqueezeExcite(width), width),
            lambda: (nn.PReLU(width), width),
            lambda: (nn.BatchNorm2d(width), width),
            lambda: (nn.ConvTranspose2d(width, new, 1, groups=2), new),
            lambda: (Apply(lambda x, f: x + f(x), inner(width)), width),
            lambda: (Apply(lambda x, f: x * f(x).sigmoid(), inner(width)), width),
            lambda: (Apply(lambda x, f: f(f(x)), inner(width)), width),
            lambda: (Apply(lambda x, f: torch.cat([f(x), x], 1), inner(new)), width + new),
            lambda: (Apply(lambda x, f: F.pad(x, (0, 0, 0, 0, 4, 4)) + f(x), inner(width + 8)), width + 8),
            lambda: (Apply(lambda x: torch.cat([x, x], 1)), 2 * width),
            lambda: (Apply(lambda x: shuffle(x)), width),
            lambda: (Apply(lambda x: swap(x.chunk(2, 1))), width),
            lambda: (Apply(lambda x: swap(x.chunk(4, 1))), width),
            lambda: (Apply(lambda x: swap([x[:, :3], x[:, 3:]])), width),
            lambda: (Apply(lambda x: swap(x.split([2, width - 2], 1))), width),
            lambda: (Apply(lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2)), width),
            lambda: (Apply(lambda x: x.flip(1)), width),
        ]
    )()


def random_chain(rng, width, outputs, length, depth):
    layers = []
    for _ in range(length):
        layer, width = random_block(rng, width, depth)
        layers.append(layer)
    return nn.Sequential(*layers, block(width, outputs, 1))


def random_network(seed):
    rng = random.Random(seed)
    body = random_chain(rng, 16, 16, rng.randint(2, 6), 2)
    return nn.Sequential(block(3, 16), body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 5))


@pytest.mark.parametrize("seed", range(40))
def test_random_network(seed, tmp_path):
    example = torch.randn(4, 3, 6, 6)
    model = enliven(random_network(seed), example)
    result = slimcut.prune(model, example, ratio=0.2 + seed % 4 * 0.2)
    assert_cut_is_right(model, example, result, random_network(seed), tmp_path)
    assert not any("other values" in pin.reason for pin in result.graph.pins), "a rule is wrong, and the check saved it"

    silent = slimcut.prune(silence_every_fourth(model), example, threshold=1e-6, round_to=1)
    assert_same_outputs(silent.model, model, example)
