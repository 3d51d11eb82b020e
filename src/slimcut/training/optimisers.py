"""A schedule's optimisers: SGD, AdamW, or Muon (Jordan et al., 2024) for the convolutions with either for the rest."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from slimcut.errors import SlimcutError
from slimcut.graph._dispatch import Conv
from slimcut.graph.state import batch_norms
from slimcut.training.schedule import Schedule

_MUON_RATE = 0.2  # of the schedule's, which is in SGD's terms
_RELATIVE_RATE = 5.0  # of AdamW's, as a share of the typical singular value
_QUINTIC = 3.4445, -4.775, 2.0315  # steep at 0, and keeps singular values near 1 once they get there
_ITERATIONS = 3
_MOST_ROWS = 192  # a larger matrix is treated in blocks, or this would cost a fifth of a wide network's step


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors, with all but the faintest singular values near 1.

    The Newton-Schulz iteration runs on the Gram matrix, which for a 3x3 kernel is a ninth the size. `torch.optim.Muon`
    takes no kernels, and computes in bfloat16, which is slow on most CPUs.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    if len(matrix) > _MOST_ROWS:
        return torch.cat([orthogonalised(each) for each in matrix.chunk(math.ceil(len(matrix) / _MOST_ROWS))])
    gram = matrix @ matrix.T
    largest = gram.trace() + 1e-30  # scaled in two steps, so that a faint gradient's squares do not underflow
    largest = largest * ((gram / largest).norm() + 1e-3)
    gram /= largest
    product = None
    for left in reversed(range(_ITERATIONS)):
        factor = torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        factor.diagonal().add_(_QUINTIC[0])
        product = factor * largest.rsqrt() if product is None else factor @ product
        gram = factor @ gram @ factor if left else gram
    assert product is not None
    return torch.mm(product, matrix)


class Muon(Optimizer):
    """`lr` and `weight_decay` are in SGD's terms: the same values shrink the weights at the same pace.

    If it is `relative`, they are in AdamW's, and a step is in proportion to the weight's own singular values.
    """

    def __init__(
        self, weights: Iterable[torch.Tensor], lr: float, momentum: float, weight_decay: float, relative: bool = False
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._relative = relative

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            rate, momentum = group["lr"], group["momentum"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                ahead = weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum)
                rows = ahead.movedim(1, -1)  # which flattens without a copy in channels_last
                update = orthogonalised(rows.flatten(1)).reshape(rows.shape).movedim(-1, 1)
                outputs, inputs = len(weight), weight[0].numel()
                if self._relative:
                    update *= _RELATIVE_RATE * weight.norm() / min(outputs, inputs) ** 0.5
                factor = 1 if self._relative else _MUON_RATE * max(1, outputs / inputs) ** 0.5
                weight.mul_(max(0, 1 - rate * group["weight_decay"] / (1 if self._relative else 1 - momentum)))
                weight.add_(update, alpha=-rate * factor)


def optimisers_for(model: nn.Module, schedule: Schedule) -> list[Optimizer]:
    """BatchNorm has no weight decay."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    if not trainable:
        raise SlimcutError("Every parameter of the model is frozen, so there is nothing to train.")
    in_norms = {each for norm in batch_norms(model) for each in norm.parameters(recurse=False)}
    dense = (each for each in model.modules() if isinstance(each, Conv) and each.groups == 1 and not each.transposed)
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
