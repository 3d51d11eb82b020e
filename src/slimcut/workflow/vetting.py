"""Before any long work, make sure that trained weights are the right ones and do know these images."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from slimcut.data.batches import Batches
from slimcut.deploy.measure import accuracy
from slimcut.errors import SlimcutError
from slimcut.loading import ModelOptions, example_for, has_statistics
from slimcut.models.heads import find_heads
from slimcut.progress import log
from slimcut.training.head import head_inputs, held_out_guesses
from slimcut.workflow.feeding import Misfeeding, misfeeding
from slimcut.workflow.matching import Matched, open_with_data
from slimcut.workflow.scoring import are_near_chance, guesser, score

_GLANCE, _SAMPLE = 64, 1024  # images
_CLEAR_LEAD = 0.3  # over chance, which a glance does not give by luck


def choose_weights(
    matched: Matched, options: ModelOptions, data: str, images: Batches | None, device: torch.device
) -> None:
    """In place. Of averaged and plain weights in one file, the average is used unless `images` show it worse."""
    if len(keys := matched.weight_keys) < 2:
        return
    why = ""
    if images and not matched.new_head:
        other, sample = open_with_data(replace(options, weights_key=keys[1]), data).model, images.drawn(_SAMPLE)
        averaged, plain = (score(each, sample, device) for each in (matched.model, other))
        why = f" On {len(sample):,} images, the averaged ones score {averaged:.1%} and the plain ones {plain:.1%}."
        if plain > averaged:
            matched.model.load_state_dict(other.state_dict())
            keys = keys[::-1]
    log.info(f"{options.weights} holds averaged (EMA) and plain weights.{why} Using {keys[0]!r}; see --weights-key.")


def find_misfeeding(
    matched: Matched, options: ModelOptions, images: Batches, others: Batches, device: torch.device
) -> Misfeeding | None:
    keys = ("image_size", "mean", "std", "resize")
    if matched.by_wordnet and all(getattr(matched.stated, key) == getattr(images.card, key) for key in keys):
        return None
    if matched.new_head:
        if not (options.pretrained and (options.mean or options.std)):
            return None
        example = example_for(images.card)
        inputs = partial(head_inputs, matched.model, find_heads(matched.model, example)[0], example, device=device)
        return misfeeding(
            lambda some, _: held_out_guesses(*inputs(some.in_order())), images, None, options, matched.stated
        )
    rescales = getattr(matched.model, "transform_input", False) is True
    return misfeeding(guesser(matched.model, device), images, others, options, matched.stated, rescales)


def require_skill(
    matched: Matched, options: ModelOptions, training: Batches, reported: Batches, device: torch.device
) -> str | None:
    """Stop if the model is fed wrongly or only guesses: a cut would carefully preserve its mistakes.

    Returns a warning for a model that guesses but may simply be untrained.
    """
    found = find_misfeeding(matched, options, training, reported, device)
    guessing = None if matched.new_head else _guessing(matched.model, training, reported, device)
    if guessing and (found or options.weights or options.pretrained or has_statistics(matched.model)):
        card, lead = training.card, f"{found.message}\nOther" if found else "The likely"
        raise SlimcutError(
            f"{guessing} {lead} causes:\n"
            f"  Normalisation: it was given mean {card.mean} and std {card.std}. See --mean and --std.\n"
            f"  Class order: its outputs were read as {', '.join((card.classes or ())[:4])}, ... See --classes.\n"
            f"  Image size: it was given {card.image_size} px. See --image-size and --resize.\n"
            f"If it has never been trained on these classes, run `slimcut train` or `slimcut finetune` first."
        )
    if found:
        raise SlimcutError(found.message)
    return guessing


def _guessing(model: nn.Module, training: Batches, reported: Batches, device: torch.device) -> str | None:
    """A glance clears most models. The reported images have a say, since a cut needs no labels in train/."""
    guess, classes = guesser(model, device), len(training.card.classes or ())
    for images, count in ((training, _GLANCE), (training, _SAMPLE), (reported, _SAMPLE)):
        sample = images.drawn(count)
        right = guess(sample, False) == sample.images.labels
        lucky = count == _GLANCE and accuracy(right) < _CLEAR_LEAD + 1 / classes
        if not lucky and not are_near_chance(right, sample.images.labels, classes):
            return None
    return f"Before any cut, the model scores {accuracy(right):.1%} on {len(right):,} images: near chance."
