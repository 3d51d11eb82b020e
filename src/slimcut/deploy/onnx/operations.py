"""ONNX's operations on float tensors, in PyTorch. Settings have ONNX's names, and whole numbers come as NumPy's.

A function returns NotImplemented for a form that it does not have.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def padded(x: Tensor, pads: Any, value: float = 0, mode: str = "constant") -> Tensor:
    """ONNX lists the starts of the last axes, and then their ends."""
    pairs = np.reshape(pads, (2, -1)).T[::-1].flatten().tolist()
    return F.pad(x, pairs, mode, value if mode == "constant" else None) if any(pairs) else x


def _even(x: Tensor, pads: Any, value: float = 0) -> tuple[Tensor, Any]:
    """With the padding that is left for PyTorch's layer, which takes one for both ends."""
    starts, ends = np.reshape(pads or [0] * 2 * (x.ndim - 2), (2, -1)).tolist()
    return (x, starts) if starts == ends else (padded(x, pads, value), 0)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **how: Any) -> Any:
    if how.get("auto_pad", "NOTSET") != "NOTSET":
        return NotImplemented
    x, padding = _even(x, how.get("pads"))
    convolve = getattr(F, f"conv{x.ndim - 2}d")
    return convolve(x, weight, bias, how.get("strides", 1), padding, how.get("dilations", 1), how.get("group", 1))


def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, **how: Any) -> Any:
    same, padding = _even(x, how.get("pads"))
    if same is not x or "output_shape" in how or how.get("auto_pad", "NOTSET") != "NOTSET":
        return NotImplemented
    settings = how.get("strides", 1), padding, how.get("output_padding", 0), how.get("group", 1)
    return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, bias, *settings, how.get("dilations", 1))


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, **how: Any) -> Any:
    if how.get("transA") or how.get("alpha", 1) != 1 or how.get("beta", 1) != 1:
        return NotImplemented
    return F.linear(x, weight if how.get("transB") else weight.T, bias)


def _max_pool(x: Tensor, kernel_shape: Any, strides: Any = 1, dilations: Any = 1, **how: Any) -> Any:
    x, padding = _even(x, how.get("pads"), -math.inf)
    pool = getattr(F, f"max_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, strides, padding, dilations, ceil_mode=bool(how.get("ceil_mode")))


def _average_pool(x: Tensor, kernel_shape: Any, strides: Any = 1, **how: Any) -> Any:
    same, padding = _even(x, how.get("pads"))
    flags = bool(how.get("ceil_mode")), bool(how.get("count_include_pad"))
    return (
        getattr(F, f"avg_pool{x.ndim - 2}d")(x, kernel_shape, strides, padding, *flags) if same is x else NotImplemented
    )


def _resize(x: Tensor, _roi: Any = None, scales: Any = None, sizes: Any = None, **how: Any) -> Any:
    form = how.get("mode", "nearest"), how.get("coordinate_transformation_mode", "half_pixel")
    if x.ndim != 4 or "axes" in how or how.get("antialias"):
        return NotImplemented
    extent = {"scale_factor": scales[2:].tolist()} if sizes is None else {"size": sizes[2:].tolist()}
    if form == ("nearest", "asymmetric") and how.get("nearest_mode") == "floor":
        return F.interpolate(x, **extent)
    if form[0] == "linear" and form[1] in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return F.interpolate(x, **extent, mode="bilinear", align_corners=form[1] == "align_corners")
    return NotImplemented


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    if axes is not None or (mode != "constant" and np.reshape(pads, (2, -1))[:, :2].any()):
        return NotImplemented
    if mode == "constant":
        return padded(x, pads, 0 if value is None else float(value))
    return padded(x, np.reshape(pads, (2, -1))[:, 2:], mode={"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    steps, parts = np.ones_like(starts) if steps is None else steps, [slice(None)] * x.ndim
    for axis, *bounds in zip(range(len(starts)) if axes is None else axes, starts, ends, steps, strict=True):
        parts[axis] = slice(*map(int, bounds))
    return x[tuple(parts)] if min(steps) > 0 else NotImplemented


def _gather(x: Tensor, indices: Any, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (torch.tensor(indices) if indices.ndim else int(indices),)]


def _split(x: Tensor, sizes: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.split(math.ceil(x.shape[axis] / num_outputs) if sizes is None else sizes.tolist(), axis)


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), tuple(np.ravel(axes))).shape)


def _reduce(
    way: Callable[..., Tensor], x: Tensor, given: Any = None, axes: Any = (), keepdims: int = 1, **_: Any
) -> Any:
    axes = np.ravel(axes if given is None else given).tolist()
    return way(x, dim=axes, keepdim=bool(keepdims)) if axes else NotImplemented


def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    return F.hardtanh(x, -math.inf if low is None else float(low), math.inf if high is None else float(high))


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (
        F.hardsigmoid(x) if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5 else (alpha * x + beta).clamp(0, 1)
    )


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, **how: Any) -> Any:
    same = scale.shape == x.shape[axis:]
    return F.layer_norm(x, scale.shape, scale, bias, how.get("epsilon", 1e-5)) if same else NotImplemented


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **how: Any) -> Any:
    """Written out, since the statistics may be computed, and then need a gradient."""
    gain, sides = scale * (variance + how.get("epsilon", 1e-5)).rsqrt(), [1] * (x.ndim - 2)
    return x * gain.view(-1, *sides) + (bias - mean * gain).view(-1, *sides)


# From which input on an operation reads settings, not data.
SETTINGS_FROM = dict.fromkeys(("Clip", "Pad", "Resize"), 1)

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Relu")},
    **{name: getattr(torch, name.lower()) for name in ("Sigmoid", "Sqrt", "Tanh", "MatMul")},
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div")},
    "Pow": lambda x, exponent: x ** torch.as_tensor(exponent),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean([*range(2, x.ndim)], True),
    "GlobalMaxPool": lambda x: x.amax([*range(2, x.ndim)], True),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "Clip": _clip,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.relu() - slope * (-x).relu(),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Softplus": F.softplus,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": F.hardswish,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, len(scale), scale, bias, epsilon),
    "Identity": lambda x: x,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(np.ravel(axes).tolist()),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or [*reversed(range(x.ndim))]),
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())),
    "Where": lambda mask, first, second: torch.where(torch.tensor(mask, device=first.device), first, second),
}
