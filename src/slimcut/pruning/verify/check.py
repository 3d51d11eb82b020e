"""Check a plan numerically: the cut model must equal the original with the removed channels' consumers zeroed,
and with LayerNorm, attention and the like working over the channels that stay.

Real weights can hide a wrong cut: a zero gamma makes any order right, and a deep network with random statistics
ignores its input. So both models get random values in every tensor that is cut, and the output of each convolution
and linear layer is first compared and then replaced by the same unit noise. Every layer is thus tested on a live
input, no rounding error builds up, and a mismatch points at the layer that has it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import reshaped
from slimcut.graph.fallbacks import Fault
from slimcut.graph.flow import Mask
from slimcut.graph.layers import LayerCall, layer_call
from slimcut.graph.record import Interrupt, record
from slimcut.graph.state import copy_with, stored_tensors
from slimcut.graph.trace import Op, Trace, Value
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import Plan
from slimcut.pruning.verify.reference import BLENDING, blended_argument, over_kept

_TOLERANCE = 1e-4  # relative
_TF32_TOLERANCE = 2e-3  # GPUs may convolve float32 with 10 bits of mantissa
_MISMATCH = "gives other values after the cut"


def without_chance(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
    """Run an operation with dropout and other random draws replaced by their mean."""
    result = run()
    if op.name == "native_dropout":
        return args["input"].clone(), result[1].fill_(True)
    if op.name == "bernoulli":
        return result.fill_(args["p"] if isinstance(args.get("p"), float) and result.is_floating_point() else 1)
    if op.name in ("rand", "rand_like", "uniform", "randn", "randn_like", "normal"):
        return result.fill_(0.5)
    return result


def kept_inputs(plan: Plan, call: LayerCall, like: torch.Tensor) -> torch.Tensor | None:
    """A mask that broadcasts over the layer's input, if the layer consumes channels that the plan removes."""
    columns = None if call.depthwise else plan.axis(call.weight, call.in_axis)
    return torch.from_numpy(columns.mask).to(like.device).view(-1, *[1] * (like.ndim - 2)) if columns else None


def kept_outputs(plan: Plan, call: LayerCall, output: torch.Tensor) -> torch.Tensor:
    """The channels of the original layer's output that the cut layer still makes, as it scales them."""
    rows = plan.axis(call.weight, 0 if call.depthwise else call.out_axis)
    if not rows:
        return output
    mask = call.own(rows.mask)
    kept = output[:, torch.from_numpy(mask.repeat(output.shape[1] // len(mask)))]
    gains = plan.gains.get(call.weight)
    return kept * call.own(kept.new_tensor(gains)).view(-1, *[1] * (kept.ndim - 2)) if gains else kept


def check_plan(model: nn.Module, example: Any, plan: Plan, graph: ChannelGraph, keep: Mask) -> Fault | None:
    """The first place where the cut model gives other values, in the mode of any of the graph's traces."""
    generator = torch.Generator().manual_seed(0)
    tensors = stored_tensors(model)
    randomised = {name: _random_like(tensors[name], generator) for name in plan.tensors}
    reference = copy_with(model, randomised, share=True)
    smaller = cut(reference, plan, share=True)
    for number, trace in enumerate(graph.traces):
        given = example if trace.shapes is None else reshaped(example, trace.shapes)
        expected = _Expected(reference, given, plan, trace.train, partial(graph.kept, number, keep=keep))
        wrong = expected.first_mismatch(smaller)
        # The positive control: a check that passes a layer with its inputs rotated has proved nothing.
        if wrong is None and expected.consumers and expected.first_mismatch(smaller, spoil=True) is None:
            return Fault(number, _index_of(trace, expected.consumers[0]), "hides whether its inputs are cut correctly")
        if wrong is not None:
            return Fault(number, _index_of(trace, wrong), _MISMATCH)
    return None


def _index_of(trace: Trace, call_number: int) -> int:
    """The operation that is the nth layer call, or the last one if the mismatch is in the model's outputs."""
    calls = [index for index, op in enumerate(trace.ops) if layer_call(op)]
    return calls[call_number] if call_number < len(calls) else len(trace.ops) - 1


def _random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    if tensor.squeeze().ndim > 1:
        bound = 1 / math.sqrt(tensor[0].numel())
        values = torch.empty(tensor.shape).uniform_(-bound, bound, generator=generator)
    else:  # positive, as variances must be, and no two alike
        values = 0.5 + torch.randperm(tensor.numel(), generator=generator).view(tensor.shape) / tensor.numel()
    return values.to(tensor) if tensor.is_contiguous() else torch.empty_like(tensor).copy_(values)


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    least = _TOLERANCE if actual.is_cpu else _TF32_TOLERANCE
    tolerance = max(least, 2 * torch.finfo(actual.dtype).eps) if actual.is_floating_point() else 0
    actual, expected = (each.float().nan_to_num(0, 0, 0) for each in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm())


class _Expected:
    """What each layer of the cut model must give, and the noise that then goes on in its place."""

    def __init__(
        self, reference: nn.Module, example: Any, plan: Plan, train: bool, kept: Callable[[Value], dict[int, Mask]]
    ) -> None:
        self._example, self._train = example, train
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._outputs: list[torch.Tensor] = []
        self.consumers: list[int] = []
        generator = torch.Generator().manual_seed(1)

        def intercept(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
            if op.name in BLENDING:
                return over_kept(op, args, run, kept(op.args[blended_argument(op)]))
            if not (call := layer_call(op)):
                return without_chance(op, args, run)
            inputs = args[call.input_arg]
            if (mask := kept_inputs(plan, call, inputs)) is not None:
                self.consumers.append(len(self._layers))
                inputs = inputs.where(mask, 0)
            output = run(**{call.input_arg: inputs})
            noise = torch.randn(output.shape, generator=generator).to(output)
            self._layers.append((kept_outputs(plan, call, output).clone(), kept_outputs(plan, call, noise)))
            return output.copy_(noise)

        self._failed = bool(record(reference, example, train, intercept, self._outputs).error)

    def first_mismatch(self, smaller: nn.Module, spoil: bool = False) -> int | None:
        """The number of the first layer call that differs; one past the last if only the outputs do."""
        passed = 0

        def intercept(op: Op, args: dict[str, Any], run: Callable[..., Any]) -> Any:
            nonlocal passed
            call = layer_call(op)
            if not call:
                return without_chance(op, args, run)
            inputs = args[call.input_arg]
            if spoil and passed in self.consumers:
                inputs = inputs.roll(1, 1) if inputs.shape[1] > 1 else -inputs
            output = run(**{call.input_arg: inputs})
            if passed == len(self._layers) or not _close(output, self._layers[passed][0]):
                raise Interrupt
            passed += 1
            return output.copy_(self._layers[passed - 1][1])

        outputs: list[torch.Tensor] = []
        try:
            failed = bool(record(smaller, self._example, self._train, intercept, outputs).error)
        except Interrupt:
            return passed
        same = (passed, failed, len(outputs)) == (len(self._layers), self._failed, len(self._outputs))
        return None if same and all(map(_close, outputs, self._outputs)) else passed
