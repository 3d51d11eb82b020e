"""Replay work as a CUDA graph. A small network's step is a thousand kernels, each quicker to run than to launch."""

import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_REHEARSALS = 3
_WAITS = "called a synchronizing CUDA operation"  # torch's warning


class Replayed:
    """Calls `work` with tensors. On CUDA, a few calls with one `key` are watched, and later ones only run its kernels.

    The key must change whenever the work would read other tensors or take another path. A result lasts until the next
    call. Work that waits for the GPU, draws random numbers on the host or changes what `state` gives is never replayed.
    """

    def __init__(self, work: Callable[..., Any], state: Callable[[], object] = tuple) -> None:
        self._work, self._state = work, state
        self._key: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream: torch.cuda.Stream | None = None
        self._calls, self._repeatable = 0, True

    @property
    def replays(self) -> bool:
        return self._graph is not None

    def __call__(self, key: Hashable, device: torch.device, *tensors: torch.Tensor) -> Any:
        """With the key None, the work simply runs."""
        if key is None or key != self._key:
            self._key, self._graph, self._calls, self._result = key, None, 0, None
        if key is None or device.type != "cuda" or not self._repeatable:
            return self._work(*tensors)
        self._calls += 1
        self._stream = self._stream or torch.cuda.Stream(device)
        if self._calls <= _REHEARSALS:
            with _on(self._stream):  # the first call may also fill caches
                return self._work(*tensors) if self._calls == 1 else self._watched(tensors)
        if self._graph is None:
            self._inputs, graph = [each.clone() for each in tensors], torch.cuda.CUDAGraph()
            with _on(self._stream):
                graph.capture_begin(capture_error_mode="thread_local")  # another thread may be moving images
                try:
                    self._result = self._work(*self._inputs)
                finally:
                    graph.capture_end()
            self._graph = graph
        for held, given in zip(self._inputs, tensors, strict=True):
            held.copy_(given)
        self._graph.replay()
        return self._result

    def _watched(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        before, usual = (self._state(), _chance()), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._work(*tensors)
            finally:
                torch.cuda.set_sync_debug_mode(usual)
        waits = any(_WAITS in str(each.message) for each in caught)
        self._repeatable = not waits and before == (self._state(), _chance())
        return result


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    """A graph cannot be captured on the default stream."""
    usual = torch.cuda.current_stream(stream.device)
    stream.wait_stream(usual)
    with torch.cuda.stream(stream):
        yield
    usual.wait_stream(stream)


def _chance() -> object:
    _, words, *place = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), place, torch.get_rng_state().numpy().tobytes()
