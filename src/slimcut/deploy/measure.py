"""The one way that latency is measured."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from slimcut.graph.example import call, tensors_in
from slimcut.graph.state import copy_with
from slimcut.progress import tracked


@dataclass(frozen=True)
class Timing:
    """In milliseconds."""

    median: float
    quartiles: tuple[float, float]


def timings(calls: Sequence[Callable[[], object]], rounds: int = 7, seconds: float = 0.02) -> list[Timing]:
    """The calls take turns, so that a busy spell slows them alike. A turn is a warm-up and `seconds` of timed calls."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in tracked(range(rounds), "timing"):
        for run, samples in zip(calls, times, strict=True):
            run()
            end = (now := time.perf_counter()) + seconds
            while (start := now) < end:
                count = 0
                while now == start:  # a coarse clock stands still for several calls
                    run()
                    count, now = count + 1, time.perf_counter()
                samples.append(1000 * (now - start) / count)
    quartiles = (statistics.quantiles(samples, method="inclusive") for samples in times)
    return [Timing(median, (low, high)) for low, median, high in quartiles]


def torch_timings(pairs: Sequence[tuple[nn.Module, Any]], threads: int | None = None, rounds: int = 7) -> list[Timing]:
    """Of one call of each model on its example, in eval mode and on the example's device."""

    def run(model: nn.Module, example: Any) -> None:
        call(model, example)
        if not next(tensors_in(example)).is_cpu:
            torch.accelerator.synchronize()

    usual = torch.get_num_threads()
    torch.set_num_threads(threads or usual)
    try:
        with torch.no_grad():
            return timings(
                [partial(run, copy_with(each, {}, share=True).eval(), given) for each, given in pairs], rounds
            )
    finally:
        torch.set_num_threads(usual)
