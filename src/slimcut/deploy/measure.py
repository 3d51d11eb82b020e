"""The one way that accuracy and latency are measured."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from slimcut.errors import SlimcutError
from slimcut.graph.example import tensors_in

_ROUNDS, _SECONDS_A_ROUND = 5, 0.04


def accuracy(predict: Callable[[torch.Tensor], Any], batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Top-1, from 0 to 1."""
    right = right_answers(predict, batches)
    return int(right.sum()) / len(right)


def right_answers(
    predict: Callable[[torch.Tensor], Any], batches: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> torch.Tensor:
    """For each image, whether its class scores highest."""
    right = []
    with torch.no_grad():
        for images, labels in batches:
            logits = next(tensors_in(predict(images)))
            if logits.ndim != 2 or logits.shape[1] <= labels.max():
                raise SlimcutError(
                    f"The model gives outputs of shape {tuple(logits.shape)}, not one score for each of the classes."
                )
            right += (logits.argmax(1).cpu() == labels).tolist()
    return torch.tensor(right)


def latencies_ms(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median time of each call after a warm-up. They take turns, so that a busy spell slows them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, samples in zip(calls, times, strict=True):
            call()
            end = time.perf_counter() + _SECONDS_A_ROUND
            while (start := time.perf_counter()) < end:
                call()
                samples.append(time.perf_counter() - start)
    return [1000 * statistics.median(samples) for samples in times]
