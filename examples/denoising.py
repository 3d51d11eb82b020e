"""A task of your own: remove noise from any folder of pictures, scored in PSNR.

slimcut run examples/denoising.py:Denoiser --task examples/denoising.py:Denoising --data photos/ --image-size 64 \\
    --max-params 25% --time 3m --out denoiser/
"""

import torch
import torch.nn.functional as F
from torch import nn

import slimcut

NOISE = 25 / 255


class Denoising(slimcut.Task):
    metric = slimcut.Metric("PSNR", unit="dB")

    def prepare(self, images, labels):
        return images + NOISE * torch.randn_like(images), images

    def loss(self, outputs, targets):
        return F.mse_loss(outputs, targets)

    def measure(self, outputs, targets):
        return -10 * (outputs.clamp(0, 1) - targets).square().mean((1, 2, 3)).clamp_min(1e-10).log10()


class Denoiser(nn.Module):
    """It predicts the noise, and takes that away."""

    def __init__(self, width=48, depth=4):
        super().__init__()
        layers = []
        for inputs in (3, *[width] * (depth - 1)):
            layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        self.noise = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))
        self.noise[-1].weight.data *= 0.1  # so that it starts near the identity

    def forward(self, images):
        return images - self.noise(images)
