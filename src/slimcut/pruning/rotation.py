"""Turn each attention head so that its first places carry the most, and a cut of the last ones loses the least.

Attention sees queries and keys only through their product, and values only through the layer that reads them, so the
basis of a head is free. With C the second moments of a head's signal and G those of the gradient that meets it, the
singular vectors of G^(1/2) C^(1/2) give the best basis for every size at once: a balanced truncation.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.layers import layer_call
from slimcut.graph.layout import fast_copy
from slimcut.graph.projections import Projection, free_bases
from slimcut.graph.record import watch
from slimcut.graph.state import copy_with, stored_tensors
from slimcut.graph.trace import Op
from slimcut.progress import tracked
from slimcut.pruning.calibration import Calibration, take
from slimcut.pruning.linear.unfolding import sample_places
from slimcut.pruning.score.taps import Tap

_SAMPLES = 0.2  # of the calibration samples
_RIDGE = 1e-4
_TOLERANCE = 5e-3  # relative; GPUs may convolve float32 with 10 bits of mantissa

Pair = tuple[Projection, Projection]


def rotated(model: nn.Module, example: Any, graph: ChannelGraph, calibration: Calibration) -> nn.Module:
    """A copy that computes the same, which is checked. The model itself if no head can be turned."""
    trace, tensors = graph.traces[0], stored_tensors(model)
    uses = Counter(call.key for call in map(layer_call, trace.ops) if call)
    pairs = [
        pair
        for attention, heads in zip(graph.attentions[0], graph.heads, strict=True)
        for pair in free_bases(trace, attention)
        if not graph.pinned[heads.values if pair[1].reads else heads.ids].all()
        and all(uses[each.call.key] == 1 for each in pair)
        and not (pair[1].reads and tensors[pair[1].call.weight][0, 0].numel() > 1)
    ]
    if not pairs:
        return model
    turned = copy_with(model, {})
    weights = stored_tensors(turned)
    for number, (signal, gradient) in _moments(fast_copy(model, example), pairs, calibration).items():
        _turn(weights, pairs[number], _basis(signal, gradient))
    for old, new in zip(*(watch(copy_with(each, {}, share=True), example) for each in (model, turned)), strict=True):
        tolerance = max(_TOLERANCE, 8 * torch.finfo(old.dtype).eps) if old.is_floating_point() else 0
        if old.shape != new.shape or not (new.float() - old.float()).norm() <= tolerance * old.float().norm():
            return model
    return turned


def _moments(model: nn.Module, pairs: Sequence[Pair], calibration: Calibration) -> dict[int, torch.Tensor]:
    """By pair, C and G as (2, heads, size, size). Values are taken where they are read, once they have been mixed."""
    tensors, generator = stored_tensors(model), torch.Generator().manual_seed(0)
    taken = [second if second.reads else first for first, second in pairs]
    numbers = defaultdict(list)
    for number, each in enumerate(taken):
        numbers[each.call.key].append(number)

    def note(op: Op, args: dict[str, Any], _: Callable[..., Any], output: torch.Tensor) -> Any:
        call = layer_call(op)
        return (numbers[call.key], args[call.input_arg], output.clone()) if call and call.key in numbers else None

    found: dict[int, torch.Tensor] = {}
    for batch in tracked(list(take(calibration.head, round(_SAMPLES * calibration.samples))), "turning the heads"):
        try:
            total = calibration.distance.probe(calibration.run(model, batch, tap := Tap(note), True), generator)
        except SlimcutError:  # it runs only without gradients
            break
        for (some, inputs, output), gradient in tap.with_gradients(total):
            for number in some:
                own = taken[number]
                signal, back = (
                    each.detach().movedim(1, -1).flatten(0, -2).float()
                    for each in (inputs if own.reads else output, gradient)
                )
                if own.reads:  # their mean can go into the bias
                    signal, back = signal - signal.mean(0), back @ tensors[own.call.weight].detach().flatten(1).float()
                if emphasis := calibration.emphasis.get(own.call.key):
                    signal = signal[sample_places(signal, len(signal), number, emphasis)]
                heads = torch.stack([signal, back])[:, :, own.places].transpose(1, 2)
                found[number] = found.get(number, 0) + (heads.mT @ heads).cpu().double()
    return found


def _basis(signal: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    def root(moments: torch.Tensor) -> torch.Tensor:
        level = moments.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-300
        factor: torch.Tensor = torch.linalg.cholesky(moments / level + _RIDGE * torch.eye(moments.shape[1]))
        return factor

    weighing = root(gradient).mT
    left: torch.Tensor = torch.linalg.svd(weighing @ root(signal)).U
    return left.mT @ weighing


@torch.no_grad()
def _turn(tensors: Mapping[str, torch.Tensor], pair: Pair, basis: torch.Tensor) -> None:
    """Each place gets weights of the same norm on both sides, which keeps low precision and training in range."""
    weights = [each.call.own(tensors[each.call.weight]).transpose(0, int(each.reads)) for each in pair]
    old = [weight[each.places].flatten(2).cpu().double() for each, weight in zip(pair, weights, strict=True)]
    bases = [basis, torch.linalg.inv(basis).mT]
    first, second = ((each @ rows).norm(dim=2, keepdim=True) + 1e-12 for each, rows in zip(bases, old, strict=True))
    bases = [bases[0] * (second / first).sqrt(), bases[1] * (first / second).sqrt()]
    for each, weight, rows, turn in zip(pair, weights, old, bases, strict=True):
        weight[each.places] = (turn @ rows).to(weight).unflatten(2, weight.shape[1:])
        if pieces := [
            tensors[name][stretch] if name else weight.new_zeros(stretch.stop) for name, stretch in each.bias
        ]:
            bias = torch.cat(pieces)
            bias[each.places] = (turn @ bias[each.places].cpu().double()[..., None])[..., 0].to(bias)
            for piece, values in zip(pieces, bias.split(list(map(len, pieces))), strict=True):
                piece.copy_(values)
