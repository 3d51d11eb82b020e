"""Network Slimming's L1 penalty on gamma (Liu et al., 2017), and a check on whether it is working."""

import torch
from torch import nn

from slimcut.graph.state import gammas
from slimcut.training.schedule import Schedule

NEAR_ZERO = 0.01
GAMMA_EDGES = [10 ** (step / 6) for step in range(-24, 7)]
TOO_WEAK, TOO_STRONG = 0.1, 0.6
_AUTO_PULL = 2.0  # in all, "auto" moves an unopposed gamma this many times the mean gamma
_AUTO_MOST = 0.03
_EARLY = 0.3  # the share of the total pull after which a forecast is made


def gamma_magnitudes(model: nn.Module) -> torch.Tensor:
    return torch.cat([torch.zeros(0), *(gamma.detach().abs().float().cpu() for gamma in gammas(model))])


def gamma_histogram(model: nn.Module) -> list[int]:
    """How many |gamma| lie between each two of GAMMA_EDGES. The outer bins take all that lie beyond."""
    bins = torch.bucketize(gamma_magnitudes(model), torch.tensor(GAMMA_EDGES[1:-1]), right=True)
    return bins.bincount(minlength=len(GAMMA_EDGES) - 1).tolist()


def share_near_zero(magnitudes: torch.Tensor) -> float:
    return float((magnitudes < NEAR_ZERO).sum()) / max(len(magnitudes), 1)


class Penalty:
    """A fixed strength acts on every gamma throughout. "auto" is sized to the length of the stage, and once the
    share `wanted` of gammas is near zero it holds only those down: more dead channels would be wasted width.
    """

    def __init__(self, model: nn.Module, schedule: Schedule, wanted: float) -> None:
        self._wanted = min(max(wanted, 1.2 * TOO_WEAK), 0.9 * TOO_STRONG)
        self._model, self._schedule = model, schedule
        self._gammas = gammas(model)
        self._start = gamma_magnitudes(model)
        self._total_rate = schedule.penalised_rate()
        self._pull = _AUTO_PULL * float(self._start.mean()) * (1 - schedule.momentum)
        self.advised = False
        self.strength = 0.0

    def apply(self, done: float, total_steps: float) -> None:
        """Add the subgradient of strength * |gamma|. Call it between backward and the optimiser's step."""
        if not self._gammas or not self._schedule.penalised(done):
            return
        values = torch.cat([*self._gammas]).detach()
        pull = values.sign()
        if self._schedule.l1 == "auto":  # compared on the device, so that a GPU need not stop for the answer
            enough = (values.abs() < NEAR_ZERO).float().mean() >= self._wanted
            pull *= ~enough | (values.abs() < 2 * NEAR_ZERO)
            # Under SGD each step moves gamma by rate * strength / (1 - momentum).
            self.strength = min(_AUTO_MOST, self._pull / max(total_steps * self._total_rate, 1e-12))
        else:
            self.strength = self._schedule.l1
        for gamma, own in zip(self._gammas, pull.split([len(each) for each in self._gammas]), strict=True):
            if gamma.grad is not None:
                gamma.grad.add_(own, alpha=self.strength)

    def advice(self, done: float) -> str | None:
        """What is wrong with the penalty and what to change, said once and as early as it can be known."""
        if self.advised or not self._schedule.l1 or not self._gammas:
            return None
        now = gamma_magnitudes(self._model)
        share = share_near_zero(now)
        pulled = self._schedule.penalised_rate(done) / self._total_rate if self._total_rate else float(done >= 1)
        # Gammas slow down as they fall, so a straight line through their fall so far is the best case.
        forecast = share_near_zero(self._start - (self._start - now) / pulled) if pulled >= _EARLY else 1.0
        self.advised = share > TOO_STRONG or max(share, forecast) < TOO_WEAK
        if not self.advised:
            return None
        state = f"{share:.0%} of gammas are under {NEAR_ZERO}"
        if share > TOO_STRONG:
            return (
                f"The L1 penalty is too strong: {state}, and over {TOO_STRONG:.0%} costs accuracy. "
                f"Unless you mean to cut that much, lower it to about --l1 {self.strength / 3:.1g}."
            )
        if not self.strength:
            return f"The L1 penalty is too weak: {state}, as it never started. Lower l1_after in the recipe."
        return (
            f"The L1 penalty is too weak: {state}, and at this pace fewer than {TOO_WEAK:.0%} will get there. "
            f"Raise it to about --l1 {self.strength * 3:.1g}, or train for longer."
        )
