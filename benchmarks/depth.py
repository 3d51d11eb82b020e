"""How the time to analyse, cut and check grows with depth: python -m benchmarks.depth"""

import statistics
import time

import torch

import slimcut
from slimcut.models.cifar_resnet import CifarResNet

RUNS = 3


def seconds(depth: int) -> float:
    model, example = CifarResNet(depth), torch.randn(1, 3, 64, 64)
    start = time.perf_counter()
    slimcut.prune(model, example, max_params="70%")
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds(20)
    print("| Layers | Seconds | ms a layer |\n|--:|--:|--:|")
    for depth in (56, 110, 254, 506, 1004):
        median = statistics.median(seconds(depth) for _ in range(RUNS))
        print(f"| {depth:,} | {median:.1f} | {1000 * median / depth:.1f} |", flush=True)
