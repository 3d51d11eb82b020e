"""How far a model's outputs are from the original's, without labels."""

from collections.abc import Sequence

import torch

from slimcut.graph.activation import are_probabilities, log_chances

_PLAIN_SHARE = 0.05


def weighted(original: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """A linear map of a change to an output. The sum of its squares is the distance.

    An output of one row for each sample may be class scores, so it counts mostly as a KL divergence, to second order.
    The temperature follows the scores' spread, or a confident model would hide all but its few doubtful samples.
    The plain relative error is the rest, and all of it for other outputs.
    """
    original, change = original.detach().float(), change.float()
    if original.ndim != 2 or original.shape[1] < 2:
        spread = original.std(correction=0) if original.numel() > 1 else original.abs().sum()
        return change.flatten() / (spread + 1e-12) * (len(original) / original.numel() if original.ndim else 1) ** 0.5
    temperature = original.var(1).mean().sqrt() / 2 + 1e-12
    chances, change = (original / temperature).softmax(1), change / temperature
    fisher = chances.sqrt() * (change - (chances * change).sum(1, keepdim=True))
    return torch.cat([fisher, change * (_PLAIN_SHARE / original.shape[1]) ** 0.5]).flatten()


def _scores(original: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """A softmax flattens the errors of all but the doubtful samples, so it is undone."""
    return log_chances(output) if are_probabilities(original) else output


def _comparable(output: torch.Tensor) -> bool:
    return output.is_floating_point() and output.numel() > 0


def distance(originals: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> float:
    """Summed over the samples. Outputs whose shape depends on the weights, such as detections, are passed over."""
    return sum(
        float(weighted(old, new - old).square().sum().nan_to_num(torch.inf))
        for original, output in zip(originals, outputs, strict=False)
        if _comparable(original) and original.shape == output.shape
        for old, new in [(_scores(original, original), _scores(original, output))]
    )


def probe(outputs: Sequence[torch.Tensor], generator: torch.Generator) -> torch.Tensor | None:
    """A random scalar. Its change, squared, is on average the distance that the outputs moved (Hutchinson, 1989)."""
    scores = (_scores(each, each) for each in outputs if _comparable(each) and each.requires_grad)
    terms = [weighted(each, each) for each in scores]
    if not terms:
        return None
    values = torch.cat(terms)
    return values @ (2 * torch.randint(2, values.shape, generator=generator) - 1).to(values)
