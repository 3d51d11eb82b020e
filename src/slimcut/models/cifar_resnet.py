"""The CIFAR-10 ResNets of He et al. (2016), section 4.2, with their weightless "option A" shortcuts."""

import torch
import torch.nn.functional as F
from torch import nn

DEPTHS = {f"cifar-resnet{depth}": depth for depth in (20, 32, 44, 56, 110)}


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, self.stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.stride > 1:
            side = (out.shape[1] - x.shape[1]) // 2  # computed, not stored, so that the padded channels can be cut
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, side, side))
        return F.relu(out + x)


class CifarResNet(nn.Module):
    """`depth` is 6n + 2, for n blocks in each of three stages."""

    def __init__(self, depth: int, num_classes: int = 10) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Sequential:
            return nn.Sequential(Block(inputs, width), *(Block(width, width) for _ in range((depth - 2) // 6 - 1)))

        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(images))))))
        logits: torch.Tensor = self.linear(x.mean((2, 3)))
        return logits
