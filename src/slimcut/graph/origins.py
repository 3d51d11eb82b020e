"""Tell which of a new model's weights are still the random numbers that they were made with."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from slimcut.graph._dispatch import TorchDispatchMode, schema_of
from slimcut.graph.example import tensors_in


class _Draws(TorchDispatchMode):
    """Follows random numbers from storage to storage. Loading a weight copies over them; a seed changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: WeakSet[torch.UntypedStorage] = WeakSet()
        self.trained = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), schema_of(func).name
        self.trained |= name.endswith("_backward")
        sources = args[1:] if name in ("copy", "fill", "zero", "set") else args
        drawn = torch.Tag.nondeterministic_seeded in func.tags or any(map(self.holds, tensors_in(sources)))
        for tensor in (each for each in tensors_in(result) if each.layout == torch.strided):
            (self.drawn.add if drawn else self.drawn.discard)(tensor.untyped_storage())
        return result

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.drawn


def built_with_origins(build: Callable[[], Any]) -> tuple[Any, set[str]]:
    """What `build` returns and, if that is a model, the names of its parameters that are still random."""
    with _Draws() as draws:
        model = build()
    parameters = model.named_parameters() if isinstance(model, nn.Module) and not draws.trained else ()
    return model, {name for name, each in parameters if nn.parameter.is_lazy(each) or draws.holds(each)}
