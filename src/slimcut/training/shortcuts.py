"""Faster routes to the same values and gradients, for training in float32 on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from slimcut.training.winograd import convolve, pays

_LARGE = 500_000  # values; a smaller feature map is in the cache anyway


class _Pooled(torch.autograd.Function):
    """Gives the result of BatchNorm, ReLU and a max pool a gradient that goes straight to the BatchNorm's operands.

    It writes the large map once, where their own three backward passes go over it about nine times.
    """

    @staticmethod
    def forward(
        ctx: Any, given: torch.Tensor, gamma: torch.Tensor, _beta: torch.Tensor, known: tuple[torch.Tensor, ...]
    ) -> torch.Tensor:
        pooled, *others = known
        ctx.save_for_backward(given, gamma, pooled, *others)
        return pooled.clone()  # which the model may write to

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given, gamma, pooled, places, mean, scale = ctx.saved_tensors
        rows, pooled, places, gradient = (
            each.permute(0, 2, 3, 1).flatten(1, 2) for each in (given, pooled, places, gradient)
        )
        gradient = pooled.sign().mul_(gradient)
        of_beta = gradient.sum((0, 1))
        of_gamma = rows.gather(1, places).sub_(mean).mul_(gradient).sum((0, 1)) * scale
        gain, share = gamma * scale, len(gamma) / given.numel()
        slope = -share * gain * scale * of_gamma
        of_rows = torch.addcmul(-share * gain * of_beta - slope * mean, rows, slope)
        of_rows.scatter_add_(1, places, gradient.mul_(gain))
        return of_rows.unflatten(1, given.shape[2:]).permute(0, 3, 1, 2), of_gamma, of_beta, None


def _norm_behind(images: torch.Tensor) -> Any:
    """The autograd node of a BatchNorm that learns, and whose rectified result is this large map in channels_last."""
    relu: Any = images.grad_fn
    if not relu or relu.name() != "ReluBackward0" or images.numel() < _LARGE or images.stride(1) != 1:
        return None
    norm = relu.next_functions[0][0]
    learns = norm.name() == "NativeBatchNormBackward0" and norm._saved_training
    return norm if learns and all(hasattr(node, "variable") for node, _ in norm.next_functions[1:]) else None


def _is_plain(images: torch.Tensor) -> bool:
    """Not under `torch.utils.checkpoint`, which would repeat the pass without the shortcuts."""
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) or torch.is_autocast_enabled("cpu")
    return images.ndim == 4 and images.is_cpu and images.dtype == torch.float32 and not hooked


class Shortcuts(TorchFunctionMode):
    """Within it, a model takes them where they pay."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):  # stride, padding, dilation and groups
            images, weight, bias = args[:3]
            if _is_plain(images) and weight.dtype == images.dtype and pays(images, weight):
                result = convolve(images, weight)
                return result if bias is None else result + bias[:, None, None]
        if func is F.max_pool2d and _is_plain(args[0]) and (norm := _norm_behind(args[0])):
            pooled, places = func(args[0].detach(), *args[1:], **kwargs | {"return_indices": True})
            gamma, beta = (node.variable for node, _ in norm.next_functions[1:])
            known = pooled, places, norm._saved_result1, norm._saved_result2  # its mean, and 1 over its deviation
            return _Pooled.apply(norm._saved_input, gamma, beta, known)
        return func(*args, **kwargs or {})
