"""Cut a model in the middle of training. Every object keeps its identity, so whatever refers to it stays right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import rebuild_buckets
from slimcut.graph.state import is_size, stored_tensors
from slimcut.graph.trace import owner
from slimcut.pruning.cut import cut, sliced
from slimcut.pruning.plan import AxisCut, Plan, remember_plan

_WRAPPERS = (DistributedDataParallel, nn.DataParallel)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The DDP and `torch.compile` wrappers from the outside in, and last the model itself."""
    inner = model.module if isinstance(model, _WRAPPERS) else getattr(model, "_orig_mod", None)
    return [model] if inner is None else [model, *layers_of(inner)]


def twin_in(average: Any, model: nn.Module) -> nn.Module:
    """The copy of the model that an EMA is, or holds."""
    shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
    held = [average, *getattr(average, "__dict__", {}).values()]
    for candidate in (each for module in held if isinstance(module, nn.Module) for each in module.modules()):
        if candidate is not model and shapes == {name: each.shape for name, each in stored_tensors(candidate).items()}:
            return candidate
    raise SlimcutError(f"`ema` must be or hold a copy of the model, but this {type(average).__name__} does not.")


@torch.no_grad()
def cut_in_place(
    wrapped: nn.Module, plan: Plan, optimisers: Sequence[Optimizer] = (), twins: Sequence[nn.Module] = ()
) -> None:
    """The model, its gradients, its optimisers' state and its copies: all of them or, on an error, none."""
    *wrappers, model = layers_of(wrapped)
    tensors = stored_tensors(model)
    changes = [(each, cut(each, plan, share=True)) for each in (model, *twins)]
    states = [
        (state, {key: _carried(name, tensors[name], value, cuts) for key, value in state.items()})
        for name, cuts in plan.tensors.items()
        for optimiser in optimisers
        if (state := optimiser.state.get(tensors[name]))
    ]
    for each, smaller in changes:
        _become(each, smaller, plan)
    for state, carried in states:
        state.update(carried)
    for wrapper in wrappers:
        if isinstance(wrapper, DistributedDataParallel):
            with torch.enable_grad():
                rebuild_buckets(wrapper)


def _carried(name: str, parameter: torch.Tensor, value: Any, cuts: Sequence[AxisCut]) -> Any:
    """Optimiser state is a number, or shaped like its parameter, perhaps averaged along some axes as in Adafactor."""
    if isinstance(value, int | float | None) or (isinstance(value, torch.Tensor) and not value.ndim):
        return value
    if not isinstance(value, torch.Tensor) or not (
        value.ndim == parameter.ndim and all(n in (1, m) for n, m in zip(value.shape, parameter.shape, strict=True))
    ):
        raise SlimcutError(f"The optimiser's state for {name} is not shaped like it, so it cannot follow a cut.")
    return sliced(name, value, [each for each in cuts if value.shape[each.axis] > 1])


def _become(model: nn.Module, smaller: nn.Module, plan: Plan) -> None:
    old, new = stored_tensors(model), stored_tensors(smaller)
    for name, cuts in plan.tensors.items():
        gradient, old[name].grad = old[name].grad, None
        small = new[name]  # `set_`, unlike `.data =`, makes autograd forget the old shape
        old[name].set_(small.untyped_storage(), small.storage_offset(), small.shape, small.stride())
        if gradient is not None:
            old[name].grad = sliced(name, gradient, cuts)
    for module, changed in zip(model.modules(), smaller.modules(), strict=True):
        vars(module).update({key: value for key, value in vars(changed).items() if is_size(value) and value})
    for name, scale in plan.scales.items():
        setattr(model.get_submodule(owner(name)), name.rpartition(".")[2], scale)
    remember_plan(model, plan)
