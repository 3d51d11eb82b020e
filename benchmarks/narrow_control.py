"""The control for training to a budget: VGG-11 narrowed evenly to 3 MB, then trained in slimcut's own loop.

python -m benchmarks.narrow_control CIFAR10 OUT TIME
"""

import sys

import torch
from torch import nn

import slimcut
from benchmarks.timed import run_timed

if __name__ == "__main__":
    data, out, time = sys.argv[1:]
    whole = slimcut.create_model("vgg11-slim")
    narrow = slimcut.prune(whole, torch.randn(2, 3, 32, 32), max_size="3MB", scope="layer").model
    layers = (each for each in narrow.features if isinstance(each, nn.Conv2d | nn.MaxPool2d))
    model = "vgg:" + ",".join(str(getattr(each, "out_channels", "M")) for each in layers)
    run_timed(["train", model, "--data", data, "--l1", 0, "--optimizer", "muon", "--time", time, "--out", out])
