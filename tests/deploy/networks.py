"""Small networks with what makes mobile ones hard to quantise."""

import torch
from torch import nn

from tests.oracles import enliven

IMAGES = torch.randn(288, 3, 16, 16, generator=torch.Generator().manual_seed(0))
IMAGES += torch.randn(288, 3, 1, 1, generator=torch.Generator().manual_seed(1))


def unit(inputs, outputs, kernel, activation=nn.Identity, **how):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **how),
        nn.BatchNorm2d(outputs),
        activation(),
    )


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, activation):
        super().__init__()
        self.expand, self.depthwise = unit(inputs, 48, 1, activation), unit(48, 48, 3, activation, groups=48)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(48, 8, 1), nn.ReLU(), nn.Conv2d(8, 48, 1), nn.Hardsigmoid()
        )
        self.project, self.shortcut = (
            unit(48, outputs, 1),
            unit(inputs, outputs, 1) if inputs != outputs else nn.Identity(),
        )

    def forward(self, x):
        wide = self.depthwise(self.expand(x))
        return self.project(wide * self.gate(wide)) + self.shortcut(x)


def mobile(activation=nn.Hardswish, spread=1):
    """`spread` makes one channel of the first map so many times as large, and the next layer reads it as before."""
    blocks = unit(3, 16, 3, activation, stride=2), Inverted(16, 16, activation), Inverted(16, 24, activation)
    model = enliven(nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5)), IMAGES).eval()
    with torch.no_grad():
        norm = model[1].expand[1]
        norm.weight[0] *= spread
        norm.bias[0] = norm.bias[0].abs() * spread
        model[1].depthwise[0].weight[0] /= spread
    return model


def error(made, model, images):
    with torch.no_grad():
        wanted = model(images)
    return float((torch.as_tensor(made) - wanted).norm() / (wanted - wanted.mean(0)).norm())
