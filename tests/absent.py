"""The original model with NaN wherever a plan removes a number, run by arithmetic in which NaN means "not there".

It knows nothing of the channel graph, so it is a second opinion on cuts under LayerNorm and in attention.
"""

import copy

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from slimcut.graph.example import call
from slimcut.graph.kernels import PlainKernels
from slimcut.pruning.cut import sliced

NAN = float("nan")


class Absent(nn.Module):
    def __init__(self, model, plan):
        super().__init__()
        self.model = copy.deepcopy(model)
        tensors = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        for name, cuts in plan.tensors.items():
            if name in tensors:
                numbers = torch.arange(tensors[name].numel(), device=tensors[name].device).view(tensors[name].shape)
                tensors[name].data[~torch.isin(numbers, sliced(name, numbers, cuts))] = NAN

    def forward(self, *args, **kwargs):
        with sdpa_kernel(SDPBackend.MATH), PlainKernels(), _Arithmetic():
            return call(self.model, kwargs or args)


def _product(multiply, left, right, bias=None):
    """A sum with no terms is not there."""
    terms = multiply(*((~each.isnan()).to(each.dtype) for each in (left, right)))
    result = multiply(left.nan_to_num(0), right.nan_to_num(0)).masked_fill(terms < 0.5, NAN)
    return result if bias is None else result + bias


def _standardised(x, axes, eps, centred=True):
    x = x - x.nanmean(axes, True) if centred else x
    return x * (x.square().nanmean(axes, True) + eps).rsqrt()


def _affine(x, weight, bias):
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _per_channel(vector, x):
    return None if vector is None else vector.view(-1, *[1] * (x.ndim - 2))


class _Arithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__.lstrip("_"), kwargs or {}
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if not isinstance(first, torch.Tensor) or not hasattr(self, f"_{name}") or not first.isnan().any():
            return result
        first.copy_(getattr(self, f"_{name}")(func, *args, **kwargs).reshape(first.shape))
        return result

    def _mm(self, func, left, right):
        return _product(func, left, right)

    _bmm = _mm

    def _addmm(self, _, bias, left, right, beta=1, alpha=1):
        return beta * bias + alpha * _product(torch.matmul, left, right)

    _baddbmm = _addmm

    def _convolution(self, func, x, weight, bias, *rest):
        def convolve(x, weight):
            return func(x, weight, None, *rest)

        result = _product(convolve, x, weight)
        live = (~result.isnan()).flatten(2).any(2).view(*result.shape[:2], *[1] * (x.ndim - 2))
        result = result.nan_to_num(0).masked_fill(~live, NAN)  # places that see only padding are there too
        return result if bias is None else result + _per_channel(bias, x)

    def _deform_conv2d(self, func, x, weight, offset, mask, bias, *rest):
        return func(x.nan_to_num(0), weight.nan_to_num(0), offset, mask, bias, *rest).masked_fill(
            _per_channel(weight.isnan().flatten(1).all(1), x), NAN
        )

    def _native_layer_norm(self, _, x, shape, weight, bias, eps):
        return _affine(_standardised(x, tuple(range(-len(shape), 0)), eps), weight, bias)

    def _fused_rms_norm(self, _, x, shape, weight, eps):
        return _affine(_standardised(x, tuple(range(-len(shape), 0)), eps or 1e-7, False), weight, None)

    def _native_group_norm(self, _, x, weight, bias, count, _channels, _places, groups, eps):
        unit = _standardised(x.reshape(count, groups, -1), 2, eps).view(x.shape)
        return _affine(unit, _per_channel(weight, x), _per_channel(bias, x))

    def _mean(self, _, x, axes=None, keepdim=False, dtype=None):
        return x.nanmean(axes)

    def _sum(self, _, x, axes=None, keepdim=False, dtype=None):
        return x.nansum(axes) + 0 * x.nanmean(axes)

    def _amax(self, _, x, axes, keepdim=False):
        return x.nan_to_num(-torch.inf).amax(axes) + 0 * x.nanmean(axes)

    _max = _amax

    def _var(self, _, x, axes, correction=1, keepdim=False):
        return (x - x.nanmean(axes, True)).square().nansum(axes) / (
            (~x.isnan()).sum(axes) - correction
        ) + 0 * x.nanmean(axes)

    def _std(self, *args, **kwargs):
        return self._var(*args, **kwargs).sqrt()

    def _linalg_vector_norm(self, func, x, order=2, axes=None, keepdim=False, dtype=None):
        return func(x.nan_to_num(0), order, axes) + 0 * x.nanmean(axes)
