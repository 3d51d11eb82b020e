"""VGG with BatchNorm and one linear layer, as in Network Slimming (Liu et al., 2017)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from slimcut.errors import SlimcutError

LAYOUTS = {
    "vgg11-slim": "64,M,128,M,256,256,M,512,512,M,512,512,M",
    "vgg13-slim": "64,64,M,128,128,M,256,256,M,512,512,M,512,512,M",
    "vgg16-slim": "64,64,M,128,128,M,256,256,256,M,512,512,512,M,512,512,512,M",
    "vgg19-slim": "64,64,M,128,128,M,256,256,256,256,M,512,512,512,512,M,512,512,512,512,M",
}
_MOST_WEIGHTS = 500_000_000


class VGG(nn.Module):
    """`layout` lists the width of each conv-BN-ReLU block, with "M" for a 2x2 max pool."""

    def __init__(self, layout: Sequence[int | str], num_classes: int = 10) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        width = 3
        for entry in layout:
            if isinstance(entry, str):
                layers.append(nn.MaxPool2d(2, ceil_mode=True))  # rounding up lets images under 32 px through
            else:
                layers += [nn.Conv2d(width, entry, 3, padding=1, bias=False), nn.BatchNorm2d(entry), nn.ReLU(True)]
                width = entry
        for later in [each for each in layers if isinstance(each, nn.Conv2d)][1:]:
            _pass_on(later.weight)
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.classifier(self.features(images).mean((2, 3)))
        return logits


@torch.no_grad()
def _pass_on(weight: torch.Tensor) -> None:
    """Start near the identity, so that a network with no shortcuts learns as soon as a shallow one.

    It pairs the last channels, since those are what a narrower start keeps.
    """
    count = min(weight.shape[:2])
    weight[-count:].mul_(0.5)[:, -count:, 1, 1].diagonal().add_(1)


def parse_layout(text: str) -> list[int | str]:
    entries = text.upper().replace(",", " ").split()
    layout: list[int | str] = [int(entry) if entry.isdecimal() and len(entry) < 9 else entry for entry in entries]
    widths = [entry for entry in layout if isinstance(entry, int)]
    if not widths or 0 in widths or len(widths) + layout.count("M") != len(layout):
        raise SlimcutError(f"Cannot read the widths {text!r}. List numbers and M for pooling, as in vgg:32,M,64,64,M.")
    if sum(9 * first * second for first, second in pairwise([3, *widths])) > _MOST_WEIGHTS:
        raise SlimcutError(f"These widths make over {_MOST_WEIGHTS:,} weights, which is the limit for a built-in VGG.")
    return layout
