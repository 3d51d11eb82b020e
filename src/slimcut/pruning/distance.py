"""How far a model's outputs are from the original's, without labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from slimcut.graph.activation import are_probabilities, log_chances

_PLAIN_SHARE = 0.05
_SHIFT = 1 / 56  # of the side

Outputs = Sequence[Sequence[torch.Tensor]]
"""A model's, for each of several batches."""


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
    is_sparse: bool = False  # whether a few places of each image, and others in the next, are all that counts

    def terms(self, number: int, original: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        # A softmax flattens the errors of all but the doubtful samples, so it is undone.
        read = (None if number else self.read) or (log_chances if are_probabilities(original) else torch.Tensor.float)
        old, new = read(original.detach()).float(), read(output).float()
        return (_by_shape if number else self.weigh)(old, new - old).flatten()

    def __call__(self, originals: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> float:
        """Summed over the samples. Outputs whose shape depends on the weights, such as detections, are passed over."""
        return sum(
            float(self.terms(number, original, output).square().sum().nan_to_num(torch.inf))
            for number, (original, output) in enumerate(zip(originals, outputs, strict=False))
            if _comparable(original) and original.shape == output.shape
        )

    def follows(self, original: Sequence[int], smaller: Sequence[int]) -> bool:
        """Whether an output of the second shape, for a smaller input, can be compared with one of the first."""
        axes = slice(2 if len(original) == 4 else None)
        return tuple(original[axes]) == tuple(smaller[axes])

    def noise(
        self, originals: Outputs, batches: Sequence[torch.Tensor], run: Callable[[torch.Tensor], list[torch.Tensor]]
    ) -> float:
        """How far a shift of the image moves class scores. Any new view does that much, and it costs no accuracy."""
        if not all(each.ndim == 2 for each in originals[0]):
            return 0
        return self.between(originals, [run(nudged(each, _SHIFT)[0]) for each in batches])

    def between(self, originals: Outputs, outputs: Outputs) -> float:
        """For one sample, from the outputs for several batches, which may be those for a smaller input.

        A smaller input scales all class scores, which costs no accuracy. So they count mostly by the KL divergence
        that is left at the best temperature.
        """
        pairs = [(old, list(map(_sized_like, new, old))) for old, new in zip(originals, outputs, strict=True)]
        distance = sum(self(*pair) for pair in pairs) / max(1, sum(len(old[0]) for old, _ in pairs if old))
        if self.weigh is not _by_shape or not all(old and _are_scores(old[0], new[0]) for old, new in pairs):
            return distance
        read = log_chances if are_probabilities(originals[0][0]) else torch.Tensor.float
        old, new = (read(torch.cat([each[0] for each in side])) for side in (originals, outputs))
        wanted = old.log_softmax(1)
        given = ((new * 2 ** (step / 8)).log_softmax(1) for step in range(-8, 9))
        divergence = min(float((wanted.exp() * (wanted - each)).sum(1).mean().nan_to_num(torch.inf)) for each in given)
        return divergence + _PLAIN_SHARE * distance

    def probe(self, outputs: Sequence[torch.Tensor], generator: torch.Generator) -> torch.Tensor | None:
        """A random scalar whose change, squared, is on average the distance moved (Hutchinson, 1989)."""
        if (values := self._live(outputs, outputs)) is None:
            return None
        return values @ (2 * torch.randint(2, values.shape, generator=generator) - 1).to(values)

    def loss(self, originals: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """The distance with its gradient, if any output has one."""
        return None if (values := self._live(originals, outputs)) is None else values.square().sum()

    def _live(self, originals: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
        pairs = enumerate(zip(originals, outputs, strict=True))
        live = [
            self.terms(at, old, new)
            for at, (old, new) in pairs
            if _comparable(new) and new.requires_grad and old.shape == new.shape
        ]
        return torch.cat(live) if live else None


def nudged(images: torch.Tensor, share: float) -> tuple[torch.Tensor, int]:
    """Moved up and to the left by that share of their width, with the number of pixels."""
    steps = max(1, round(share * images.shape[-1]))
    return F.pad(images[..., steps:, steps:], (0, steps, 0, steps), "replicate"), steps


def _are_scores(original: torch.Tensor, output: torch.Tensor) -> bool:
    return _comparable(original) and original.ndim == 2 and original.shape == output.shape


def _sized_like(output: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    maps = output.ndim == original.ndim == 4 and output.shape != original.shape and _comparable(output)
    return F.interpolate(output.float(), original.shape[2:], mode="bilinear") if maps else output


def _comparable(output: torch.Tensor) -> bool:
    return output.is_floating_point() and output.numel() > 0
