"""U-Net (Ronneberger et al., 2015) with BatchNorm, a stem that halves the image, and a light decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from slimcut.errors import SlimcutError

WIDTHS = "32,64,96,128,192"
_WIDEST, _DEEPEST = 2048, 8


def _block(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))


def _resized(small: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return F.interpolate(small, like.shape[2:], mode="bilinear")


class UNet(nn.Module):
    """`widths` are those at a half, a quarter and so on of the image's size, which can be any."""

    def __init__(self, widths: Sequence[int], num_classes: int = 3) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(3, widths[0], 2)])
        self.down.extend(
            nn.Sequential(_block(fine, coarse, 2), _block(coarse, coarse)) for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(_block(coarse + fine, fine) for coarse, fine in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x, skips = images, []
        for level in self.down:
            skips.append(x := level(x))
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([_resized(x, skip), skip], 1))
        return _resized(self.head(x), images)


def parse_widths(text: str) -> list[int]:
    entries = text.replace(",", " ").split()
    if not 2 <= len(entries) <= _DEEPEST or not all(
        each.isdecimal() and 0 < float(each) <= _WIDEST for each in entries
    ):
        raise SlimcutError(
            f"Cannot read the widths {text!r}. List 2 to {_DEEPEST} numbers up to {_WIDEST}, as in unet:16,32,64."
        )
    return list(map(int, entries))
