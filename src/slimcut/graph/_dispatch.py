"""Everything that slimcut uses of torch's private interface."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as Norm
from torch.nn.modules.conv import _ConvNd as Conv
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "BatchNorm",
    "Conv",
    "Norm",
    "Schema",
    "TorchDispatchMode",
    "integer_product",
    "metadata_of",
    "operator_name",
    "pre_hooks",
    "rebuild_buckets",
    "schema_of",
    "set_singular_vectors",
    "state_dict_hooks",
    "storage_of",
]

WEIGHT_NORMS, SPECTRAL_NORMS = (WeightNorm, _WeightNorm), (SpectralNorm, _SpectralNorm)  # as hook and parametrisation


@dataclass(frozen=True)
class Schema:
    name: str
    defaults: dict[str, Any]  # every argument, in order
    pointwise: bool
    data_dependent: bool


def operator_name(operator: Any) -> str:
    """The name that rules go by, from a string, an overload or an overload packet."""
    if not isinstance(operator, str):
        operator = getattr(operator, "overloadpacket", operator)._qualified_op_name
    return str(operator).removeprefix("aten::").removesuffix("_")


@cache
def schema_of(func: Any) -> Schema:
    dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return Schema(
        name=operator_name(func),
        defaults={argument.name: argument.default_value for argument in func._schema.arguments},
        pointwise=torch.Tag.pointwise in func.tags,
        data_dependent=func.namespace != "aten" or not dynamic.isdisjoint(func.tags),
    )


def rebuild_buckets(wrapper: Any) -> None:
    """Make a DistributedDataParallel fit parameters that have changed shape, as unpickling it would."""
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    wrapper.reducer._remove_autograd_hooks()
    wrapper._has_rebuilt_buckets = False
    wrapper.__setstate__(wrapper.__getstate__())
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)


def pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def state_dict_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def metadata_of(state_dict: Any) -> dict[str, Any]:
    """What modules have noted beside their tensors, by module name. `torch.save` keeps it."""
    return dict(getattr(state_dict, "_metadata", None) or {})


def set_singular_vectors(layer: Any, left: torch.Tensor, right: torch.Tensor) -> None:
    """Those by which a spectral norm of either kind estimates the largest singular value."""
    norm = layer.parametrizations.weight[0] if hasattr(layer, "parametrizations") else None
    for held, vector in zip(
        (norm._u, norm._v) if norm else (layer.weight_u, layer.weight_v), (left, right), strict=True
    ):
        held.copy_(vector)


def integer_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Of two int8 matrices, exactly, in int32."""
    return torch._int_mm(left, right)


def storage_of(tensor: torch.Tensor) -> int:
    """A number shared by a tensor and all of its views."""
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)
