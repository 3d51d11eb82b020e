"""How far a model's outputs are from the original's, without labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from slimcut.graph.activation import are_probabilities, log_chances

_PLAIN_SHARE = 0.05


def relative_change(original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """Its squares sum, for each sample, to the mean squared change over the original's variance."""
    spread = original.std(correction=0) if original.numel() > 1 else original.abs().sum()
    return change.flatten() / (spread + 1e-12) * (len(original) / original.numel() if original.ndim else 1) ** 0.5


def class_change(original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """For class scores on axis 1: mostly a KL divergence, to second order, and for the rest the plain error.

    The temperature follows the scores' spread, or a confident model would hide all but its few doubtful samples.
    """
    temperature = original.var(1).mean().sqrt() / 2 + 1e-12
    chances, change = (original / temperature).softmax(1), change / temperature
    fisher = chances.sqrt() * (change - (chances * change).sum(1, keepdim=True))
    return torch.cat([fisher, change * (_PLAIN_SHARE / original.shape[1]) ** 0.5])


def _by_shape(original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """An output of one row for each sample may be class scores."""
    return (class_change if original.ndim == 2 and original.shape[1] > 1 else relative_change)(original, change)


@dataclass(frozen=True)
class Distance:
    """The two functions are for a model's first output. The others, and by default all, are judged by their shape."""

    weigh: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _by_shape  # linear in the change
    read: Callable[[torch.Tensor], torch.Tensor] | None = None

    def _terms(self, number: int, original: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        # A softmax flattens the errors of all but the doubtful samples, so it is undone.
        read = (None if number else self.read) or (log_chances if are_probabilities(original) else torch.Tensor.float)
        old, new = read(original.detach()).float(), read(output).float()
        return (_by_shape if number else self.weigh)(old, new - old).flatten()

    def __call__(self, originals: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> float:
        """Summed over the samples. Outputs whose shape depends on the weights, such as detections, are passed over."""
        return sum(
            float(self._terms(number, original, output).square().sum().nan_to_num(torch.inf))
            for number, (original, output) in enumerate(zip(originals, outputs, strict=False))
            if _comparable(original) and original.shape == output.shape
        )

    def probe(self, outputs: Sequence[torch.Tensor], generator: torch.Generator) -> torch.Tensor | None:
        """A random scalar whose change, squared, is on average the distance moved (Hutchinson, 1989)."""
        live = [(number, each) for number, each in enumerate(outputs) if _comparable(each) and each.requires_grad]
        if not live:
            return None
        values = torch.cat([self._terms(number, each, each) for number, each in live])
        return values @ (2 * torch.randint(2, values.shape, generator=generator) - 1).to(values)


def _comparable(output: torch.Tensor) -> bool:
    return output.is_floating_point() and output.numel() > 0
