"""Run the tests that need an NVIDIA GPU, then time training and a cut on it. It needs no data: the images are noise.

python -m benchmarks.gpu [tests] [training] [cut]
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn

import slimcut
from slimcut.card import card_of
from slimcut.data.batches import Batches
from slimcut.data.images import Images
from slimcut.tasks import Classify
from slimcut.training.loop import Course, train
from slimcut.workflow.recipe import load_recipe

GPU, TURNS, PLAIN_STEPS = torch.device("cuda", 0), 3, 100
SCHEDULE = replace(load_recipe(None, {}).train, epochs=2, l1=0.0, flip=True, shift=0.125)
Loop = Callable[[nn.Module, Batches], float]  # gives images a second


def plain(model: nn.Module, data: Batches, mixed: bool = False) -> float:
    """Its batches are ready on the GPU, so it pays nothing for loading or augmentation."""
    model = model.to(GPU, memory_format=torch.channels_last if mixed else torch.contiguous_format).train()
    optimiser = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
    batches = list(islice(data.shuffled(SCHEDULE.batch_size), PLAIN_STEPS))
    for some in (batches[:10], batches):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for images, labels in some:
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, mixed):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
    torch.cuda.synchronize()
    return PLAIN_STEPS * SCHEDULE.batch_size / (time.perf_counter() - start)


def ours(model: nn.Module, data: Batches, optimizer: str) -> float:
    """Over the second epoch, with augmentation, and with the validation that ends the first."""
    course = Course(replace(SCHEDULE, optimizer=optimizer))
    first, second = train(model, Classify(), data, data.drawn(2000), course)[0]
    return data.steps(SCHEDULE.batch_size) * SCHEDULE.batch_size / (second.seconds - first.seconds)


LOOPS: dict[str, Loop] = {
    "plain": plain,
    "plain, bfloat16 and channels_last": partial(plain, mixed=True),
    "slimcut, SGD": partial(ours, optimizer="sgd"),
    "slimcut, Muon": partial(ours, optimizer="muon"),
}


def training() -> None:
    pictures = list(torch.randint(256, (48_000, 32, 32, 3), dtype=torch.uint8).numpy())
    card = replace(card_of(slimcut.create_model("vgg11-slim")), classes=tuple("0123456789"))
    data = Batches(Images(pictures, torch.randint(10, (len(pictures),))), card).served(GPU)
    for network in ("vgg11-slim", "cifar-resnet56"):
        turns = [
            {name: loop(slimcut.create_model(network), data) for name, loop in LOOPS.items()} for _ in range(TURNS)
        ]
        for name in LOOPS:
            speed = statistics.median(each[name] for each in turns)
            ratio = statistics.median(each[name] / each["plain"] for each in turns)
            print(f"{network}, {name}: {speed:,.0f} images/s, {ratio:.2f}x", flush=True)


def cut() -> None:
    model, images = slimcut.create_model("timm:resnet50"), torch.randn(1152, 3, 224, 224, device=GPU)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1)  # timm starts each block's last at zero, and so leaves it dead
        norm.momentum = 1
    with torch.no_grad():
        model.to(GPU).train()(images[:64])
    start = time.perf_counter()
    result = slimcut.prune(model.eval(), images[:2], max_macs="50%", data=images.split(64))
    torch.cuda.synchronize()
    figures = f"{time.perf_counter() - start:.1f} s, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU"
    print(f"ResNet-50 to half its MACs, on 1,024 images, with the recovery {result.recovery}: {figures}", flush=True)


def tests() -> None:
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "4", "tests/cuda"], check=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for part in (tests, cut, training):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
