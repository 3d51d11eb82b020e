"""Pair what is noted during a forward pass with the gradients that come back to the same places."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from slimcut.errors import raise_if_out_of_memory
from slimcut.graph.example import tensors_in
from slimcut.graph.trace import Op

_Note = TypeVar("_Note")


def gradients_of(total: torch.Tensor | None, inputs: list[Any]) -> tuple[torch.Tensor | None, ...]:
    """None wherever there is no gradient, as in a model that was written for inference alone."""
    try:
        return torch.autograd.grad(total, inputs, allow_unused=True) if total is not None else (None,) * len(inputs)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        return (None,) * len(inputs)


class Tap(Generic[_Note]):
    """An intercept. `note` gets each operation as it does, with the first result, and gives None to pass it over."""

    def __init__(self, note: Callable[[Op, dict[str, Any], Callable[..., Any], torch.Tensor], _Note | None]) -> None:
        self._note = note
        self._noted: list[tuple[_Note, GradientEdge]] = []
        self._last: tuple[_Note, torch.Tensor] | None = None

    def _settle(self) -> None:
        """An output joins the graph once its operation returns, and the next may already overwrite it."""
        if self._last and self._last[1].grad_fn:
            self._noted.append((self._last[0], get_gradient_edge(self._last[1])))
        self._last = None

    def __call__(self, op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
        self._settle()
        result = run()
        output = next(tensors_in(result), None)
        if output is not None and output.numel() and (note := self._note(op, args, run, output)) is not None:
            self._last = note, output
        return result

    def with_gradients(self, total: torch.Tensor | None) -> Iterator[tuple[_Note, torch.Tensor]]:
        """Leaves out the places where the gradient of `total` is absent, zero or not finite."""
        self._settle()
        gradients = gradients_of(total, [edge for _, edge in self._noted]) if self._noted else ()
        for (note, _), gradient in zip(self._noted, gradients, strict=True):
            if gradient is not None and 0 < gradient.abs().amax() < torch.inf:
                yield note, gradient
