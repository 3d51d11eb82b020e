"""Images a second in slimcut's training loop and in a plain PyTorch one, which take turns on the same network.

python -m benchmarks.throughput CIFAR10_FOLDER MODEL
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision import transforms

import slimcut
from slimcut.card import card_of
from slimcut.data.batches import Batches
from slimcut.data.images import Images, decode_all
from slimcut.data.sources import open_data
from slimcut.pruning.costs import macs_on
from slimcut.tasks import Classify
from slimcut.tasks.symmetries import USUAL_SHIFT
from slimcut.training.loop import Course, train
from slimcut.workflow.recipe import load_recipe

WORK = 600_000_000  # MACs for one image, times the steps in a turn
SCHEDULE = replace(load_recipe(None, {}).train, epochs=1, l1=0.0, flip=True, shift=USUAL_SHIFT)


class PerImage(torch.utils.data.Dataset):
    """Decoded images in memory, each transformed on its own, as torchvision's CIFAR10 serves them."""

    def __init__(self, images: Images, model: nn.Module) -> None:
        card = card_of(model)
        self.pixels, self.labels = decode_all(images.pictures, card).numpy(), images.labels.tolist()
        moves = transforms.RandomCrop(32, 2, padding_mode="reflect"), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([*moves, transforms.ToTensor(), transforms.Normalize(card.mean, card.std)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def plain(model: nn.Module, images: Images) -> None:
    optimiser = torch.optim.SGD(model.train().parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
    for batch, labels in torch.utils.data.DataLoader(PerImage(images, model), SCHEDULE.batch_size, shuffle=True):
        optimiser.zero_grad()
        F.cross_entropy(model(batch), labels).backward()
        optimiser.step()


def ours(model: nn.Module, images: Images, optimizer: str) -> None:
    data = Batches(images, card_of(model))
    train(model, Classify(), data, data.drawn(2), Course(replace(SCHEDULE, optimizer=optimizer)))


def rate(loop, model: nn.Module, images: Images) -> float:
    """From the second full batch's forward pass to the last one's, so without setting up."""
    times = []
    model.register_forward_pre_hook(lambda _, args: times.append(time.perf_counter()) if len(args[0]) > 2 else None)
    loop(model, images)
    return SCHEDULE.batch_size * (len(times) - 2) / (times[-1] - times[1])


def turn(name: str, network: str, images: Images) -> float:
    return rate(plain if name == "plain" else partial(ours, optimizer=name), slimcut.create_model(network), images)


def process(huge_pages: bool) -> ProcessPoolExecutor:
    """The slimcut command turns huge pages on, and torch reads that setting only once."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(huge_pages))
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(int).result()
    return pool


if __name__ == "__main__":
    everything, network = open_data(sys.argv[1]).train, sys.argv[2]
    steps = max(4, WORK // macs_on(slimcut.create_model(network), torch.zeros(1, 3, 32, 32)))
    images = everything.subset(torch.randperm(len(everything))[: (steps + 2) * SCHEDULE.batch_size])
    with process(False) as theirs, process(True) as own:
        pools = {"plain": theirs, "sgd": own, "muon": own}
        speeds = {name: pool.submit(turn, name, network, images).result() for name, pool in pools.items()}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.0f} images/s, {speed / speeds['plain']:.2f}x")
