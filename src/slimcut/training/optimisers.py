"""A schedule's optimisers: SGD, AdamW, or Muon (Jordan et al., 2024) for the convolutions with either for the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv
from slimcut.graph.state import batch_norms, has_layer_norms
from slimcut.training.replaying import Replayed
from slimcut.training.schedule import Schedule

_MUON_RATE = 0.2  # of the schedule's, which is in SGD's terms
_RELATIVE_RATE = 5.0  # of AdamW's, as a share of the typical singular value
_QUINTIC = 3.4445, -4.775, 2.0315  # steep at 0, and keeps singular values near 1 once they get there
_ITERATIONS = 3
_MOST_ROWS = 192  # a larger matrix is treated in blocks, or this would cost a fifth of a wide network's step


def orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """For each of a batch: the same singular vectors, with all but the faintest singular values near 1.

    The Newton-Schulz iteration runs on the Gram matrix, which for a 3x3 kernel is a ninth the size. `torch.optim.Muon`
    takes no kernels, and computes in bfloat16, which is slow on most CPUs.
    """
    gram = matrices @ matrices.mT
    # Scaled in two steps, so that a faint gradient's squares do not underflow.
    largest = gram.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1) + 1e-30
    largest = largest * (torch.linalg.matrix_norm(gram / largest, keepdim=True) + 1e-3)
    gram /= largest
    product = None
    for left in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        factor.diagonal(dim1=1, dim2=2).add_(_QUINTIC[0])
        product = factor * largest.rsqrt() if product is None else factor @ product
        gram = factor @ gram @ factor if left else gram
    assert product is not None
    return torch.bmm(product, matrices)


def orthogonalise(matrices: Sequence[torch.Tensor]) -> None:
    """In place. Zeros around a matrix change nothing, so on an accelerator those of about one size go as one batch."""
    batches: dict[object, list[torch.Tensor]] = defaultdict(list)
    for wide in (each.T if len(each) > each.shape[1] else each for each in matrices):
        for block in wide.chunk(math.ceil(len(wide) / _MOST_ROWS)):
            batches[len(batches) if block.is_cpu else block.shape[1].bit_length() // 2].append(block)
    for blocks in batches.values():
        if len(blocks) == 1:
            blocks[0].copy_(orthogonalised(blocks[0][None])[0])
            continue
        padded = blocks[0].new_zeros(len(blocks), *(max(each.shape[axis] for each in blocks) for axis in (0, 1)))
        for block, place in zip(blocks, padded, strict=True):
            place[: len(block), : block.shape[1]] = block
        for block, place in zip(blocks, orthogonalised(padded), strict=True):
            block.copy_(place[: len(block), : block.shape[1]])


class Muon(Optimizer):
    """`lr` and `weight_decay` are in SGD's terms: the same values shrink the weights at the same pace.

    If it is `relative`, they are in AdamW's, and a step is in proportion to the weight's own singular values.
    """

    def __init__(
        self, weights: Iterable[torch.Tensor], lr: float, momentum: float, weight_decay: float, relative: bool = False
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._update, self._relative = Replayed(self._updated), relative

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        weights = [each for each in group["params"] if each.grad is not None]
        for weight in (each for each in weights if not self.state[each]):
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        if weights:
            held = ((each, each.grad, self.state[each]["momentum_buffer"]) for each in weights)
            places = tuple(each.data_ptr() for some in held for each in some)
            self._update(places, weights[0].device, weights[0].new_full((), group["lr"]))

    def _updated(self, rate: torch.Tensor) -> None:
        [group] = self.param_groups
        weights, momentum = [each for each in group["params"] if each.grad is not None], group["momentum"]
        means = (self.state[each]["momentum_buffer"].lerp_(each.grad, 1 - momentum) for each in weights)
        ahead = (each.grad.lerp(mean, momentum) for each, mean in zip(weights, means, strict=True))
        updates = [each.movedim(1, -1).contiguous() for each in ahead]  # which takes no copy in channels_last
        orthogonalise([each.flatten(1) for each in updates])
        stays = (1 - rate * (group["weight_decay"] / (1 if self._relative else 1 - momentum))).clamp_min(0)
        for weight, update in zip(weights, updates, strict=True):
            rows, columns = len(weight), weight[0].numel()
            step = rate * weight.norm() if self._relative else rate
            factor = (
                _RELATIVE_RATE / min(rows, columns) ** 0.5
                if self._relative
                else _MUON_RATE * max(1, rows / columns) ** 0.5
            )
            weight.mul_(stays).addcmul_(update.movedim(-1, 1), step, value=-factor)


def optimisers_for(model: nn.Module, schedule: Schedule) -> list[Optimizer]:
    """BatchNorm has no weight decay."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    if not trainable:
        raise SlimcutError("Every parameter of the model is frozen, so there is nothing to train.")
    in_norms = {each for norm in batch_norms(model) for each in norm.parameters(recurse=False)}
    dense: list[Any] = [
        each for each in model.modules() if isinstance(each, Conv) and each.groups == 1 and not each.transposed
    ]
    if has_layer_norms(model):  # there, linear layers do the work of convolutions; the last is likely the head
        dense += [each for each in model.modules() if isinstance(each, nn.Linear)][:-1]
    kernels = {each.weight for each in dense if schedule.optimizer.startswith("muon")}
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trainable if each not in in_norms and each not in kernels]},
        {"params": [each for each in trainable if each in in_norms], "weight_decay": 0.0},
    ]
    rate, momentum, decay = schedule.lr, schedule.momentum, schedule.weight_decay
    plain: Optimizer
    if adapts := schedule.optimizer.endswith("adamw"):
        plain = AdamW(groups, rate, (momentum, 0.999), weight_decay=decay, foreach=True)
    else:
        plain = SGD(
            groups, rate, momentum, weight_decay=decay, nesterov=schedule.nesterov and momentum > 0, foreach=True
        )
    matrices = [each for each in trainable if each in kernels]
    optimisers = [plain, Muon(matrices, rate, momentum, decay, adapts)] if matrices else [plain]
    return [each for each in optimisers if any(group["params"] for group in each.param_groups)]
