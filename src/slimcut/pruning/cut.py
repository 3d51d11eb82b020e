"""Apply a plan: a copy of the model whose tensors really are smaller."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv, Norm
from slimcut.graph.blocks import ZEROS
from slimcut.graph.example import tensors_in
from slimcut.graph.state import copy_with, is_size, stored_tensors
from slimcut.graph.trace import owner
from slimcut.graph.weight_norms import weight_norms, with_weight_norms, without_weight_norms
from slimcut.pruning.plan import AxisCut, Plan, plan_of, remember_plan

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Zero(nn.Module):
    """Stands in for a removed branch, where the module that adds it to the trunk has to stay."""

    def __init__(self, results: int = 0) -> None:
        """With a number of `results`, it gives a tuple of that length, as attention does with its weights."""
        super().__init__()
        self.results = results

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        zeros = torch.zeros_like(next(tensors_in((args, kwargs))))
        return (zeros, None)[: self.results] or zeros


@torch.inference_mode(False)
def cut(model: nn.Module, plan: Plan, share: bool = False) -> nn.Module:
    """The copy keeps the class, dtype, device, memory format, `requires_grad` and weight sharing of the original.

    With `share`, uncut parameters are not copied: right for a model that is only run and then dropped.
    """
    if not (norms := weight_norms(model)).keys().isdisjoint(plan.tensors):
        return with_weight_norms(cut(without_weight_norms(model), plan, share), norms)
    if plan.removed:
        model = _with_stand_ins(model, plan.removed)
    tensors = stored_tensors(model)
    modules = dict(model.named_modules())
    added = {f"{layer}.bias" for layer in plan.biases} - tensors.keys()  # a saved plan may also list cuts of these
    plan = replace(plan, tensors={name: cuts for name, cuts in plan.tensors.items() if name not in added})
    for name in (
        *plan.tensors.keys() - tensors.keys(),
        *{*map(owner, (*plan.sizes, *plan.scales)), *plan.biases} - modules.keys(),
    ):
        raise SlimcutError(f"The plan cuts {name}, which this model does not have. Is it the same architecture?")
    left = {name: sliced(name, tensors[name], cuts) for name, cuts in plan.tensors.items()}
    for name, gains in plan.gains.items():
        left[name].mul_(left[name].new_tensor(gains).view(-1, *[1] * (left[name].ndim - 1)))
    smaller = copy_with(model, left, share)
    for new, old in zip(smaller.modules(), modules.values(), strict=True):
        for kind in type(new).__mro__:
            if follow := _WIDTHS.get(kind) or _WIDTHS.get(f"{kind.__module__}.{kind.__name__}"):
                follow(new, old)
    for name, widths in plan.sizes.items():
        _set_size(smaller.get_submodule(owner(name)), name, widths)
    for name, scale in plan.scales.items():
        held, attribute = vars(smaller.get_submodule(owner(name))), name.rpartition(".")[2]
        if type(held.get(attribute)) is not float:
            raise SlimcutError(f"The plan sets {name}, which this model does not have. Is it the same architecture?")
        held[attribute] = scale
    _add_biases(smaller, plan.biases)
    remember_plan(smaller, plan)
    return smaller


def _with_stand_ins(model: nn.Module, removed: Mapping[str, str]) -> nn.Module:
    model = copy_with(model, {}, share=True)
    modules = dict(model.named_modules())
    for name, kind in removed.items():
        if name not in modules:
            raise SlimcutError(f"The plan removes {name}, which this model does not have. Is it the same architecture?")
        model.set_submodule(
            name, (Zero(ZEROS.index(kind)) if kind in ZEROS else nn.Identity()).train(modules[name].training)
        )
    return model


def require_rebuildable(model: nn.Module) -> None:
    """A file holds the cuts and the weights. If layers changed after the cut, no uncut model leads to it."""
    model = without_weight_norms(model)
    plan, tensors = plan_of(model), stored_tensors(model)
    changed = [
        name
        for name, cuts in plan.tensors.items()
        if name not in tensors or any(tensors[name].shape[each.axis] * each.groups != len(each.keep) for each in cuts)
    ]
    for name, layer in model.named_modules():
        if isinstance(layer, Conv | nn.Linear) and layer.bias is not None and name not in plan.biases:
            rows = plan.axis(f"{name}.weight", int(getattr(layer, "transposed", False)))
            changed += [f"{name}.bias"] * bool(rows and f"{name}.bias" in tensors.keys() - plan.tensors.keys())
    if changed:
        raise SlimcutError(
            f"{changed[0]} was removed, added or resized after the cut, as by fusing, so a saved file could not be "
            f"loaded. Save the model before that step and repeat it after loading, or use export_onnx."
        )


def sliced(name: str, tensor: torch.Tensor, cuts: Iterable[AxisCut]) -> torch.Tensor:
    result = tensor.detach()
    for each in cuts:
        fits = 0 <= each.axis < result.ndim and result.shape[each.axis] * each.groups == each.size
        if not fits or len(result) % each.groups or np.ptp(each.mask.reshape(each.groups, -1).sum(1)):
            raise SlimcutError(
                f"The plan does not fit {name}, of shape {tuple(tensor.shape)}: it expects {each.size} channels on "
                f"axis {each.axis}. Pass the model as it was before any cut."
            )
        # Each group of a grouped convolution is a block of rows, and keeps its own columns.
        columns = torch.from_numpy(np.reshape(each.keep, (each.groups, -1)) % result.shape[each.axis]).to(result.device)
        blocks = [
            block.index_select(each.axis, columns[group]) for group, block in enumerate(result.chunk(each.groups))
        ]
        result = torch.cat(blocks) if each.groups > 1 else blocks[0]
    # A 1x1 kernel is contiguous in both formats, but convolutions go by its strides.
    last = tensor.ndim in _FORMATS and tensor.stride(1) == 1 and tensor.stride(-1) > 1
    return result.clone(memory_format=_FORMATS[tensor.ndim]) if last else result.contiguous()


def _convolution_widths(new: Conv, old: Conv) -> None:
    if new.weight.shape != old.weight.shape:
        rows, columns = new.weight.shape[:2]
        if old.groups == old.in_channels > 1:
            new.groups = old.groups * rows // len(old.weight)
        sides = rows, columns * new.groups
        new.in_channels, new.out_channels = sides if getattr(new, "transposed", False) else reversed(sides)


def _norm_width(new: Norm, _: Norm) -> None:
    vector = new.weight if new.weight is not None else new.running_mean
    new.num_features = new.num_features if vector is None else len(vector)


def _attention_widths(new: nn.MultiheadAttention, _: nn.MultiheadAttention) -> None:
    packed = new.in_proj_weight is not None
    weights = [new.in_proj_weight] * 3 if packed else [new.q_proj_weight, new.k_proj_weight, new.v_proj_weight]
    new.embed_dim, new.kdim, new.vdim = (each.shape[1] for each in weights)
    new.head_dim = new.embed_dim // new.num_heads


# How the size attributes of torch's own layers follow their tensors. Each gets the cut layer and the original.
_WIDTHS: dict[type | str, Callable[[Any, Any], None]] = {
    "torchvision.ops.deform_conv.DeformConv2d": _convolution_widths,  # by name, since that is slow to import
    Conv: _convolution_widths,
    Norm: _norm_width,
    nn.Linear: lambda new, _: vars(new).update(out_features=new.weight.shape[0], in_features=new.weight.shape[1]),
    nn.MultiheadAttention: _attention_widths,
    nn.Embedding: lambda new, _: vars(new).update(embedding_dim=new.weight.shape[1]),
    nn.RNNBase: lambda new, _: vars(new).update(input_size=new.weight_ih_l0.shape[1]),
    nn.RNNCellBase: lambda new, _: vars(new).update(input_size=new.weight_ih.shape[1]),
    nn.PReLU: lambda new, _: vars(new).update(num_parameters=len(new.weight)),
}


def _set_size(module: nn.Module, name: str, widths: tuple[int, ...]) -> None:
    attribute = name.rpartition(".")[2]
    old = vars(module).get(attribute)
    if not is_size(old) or len(widths) != (len(old) if isinstance(old, list | tuple) else 1):
        raise SlimcutError(
            f"The plan sets the size {name}, which this model does not have. Is it the same architecture?"
        )
    setattr(module, attribute, type(old)(widths) if isinstance(old, list | tuple) else widths[0])


def _add_biases(model: nn.Module, layers: Iterable[str]) -> None:
    """Give each of these layers a bias of zeros."""
    for name in layers:
        layer = model.get_submodule(name)
        if not isinstance(layer, Conv | nn.Linear) or layer.bias is not None:
            raise SlimcutError(f"The plan adds a bias to {name}, which cannot take one. Is it the same architecture?")
        width = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        layer.bias = nn.Parameter(layer.weight.new_zeros(width), layer.weight.requires_grad)
