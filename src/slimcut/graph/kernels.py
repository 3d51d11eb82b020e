"""Keep PyTorch from its fused kernels, so that every layer shows in a trace as one product with its own weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class PlainKernels(TorchFunctionMode):
    """Under any such mode, `nn.MultiheadAttention` and the transformer layers also leave their fast paths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # On strided tokens, a linear layer adds its bias in a second step, or repeats its weight over the batch.
        if count := 1 if func is F.linear else 3 if func is F.multi_head_attention_forward else 0:
            dense = {id(each): each.contiguous() for each in {id(each): each for each in args[:count]}.values()}
            args = (*(dense[id(each)] for each in args[:count]), *args[count:])
        elif func in _RECURRENT:
            with _without(torch.backends.mkldnn), _without(torch.backends.cudnn):
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def _without(backend: Any) -> Iterator[None]:
    enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = enabled
