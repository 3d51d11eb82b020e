"""Before any long work, make sure that the task works, and that trained weights are right and know these images."""

from dataclasses import replace

import torch

from slimcut.card import example_for
from slimcut.data.batches import Batches
from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.graph.layout import fast_copy
from slimcut.loading import ModelOptions, has_statistics
from slimcut.progress import log
from slimcut.tasks.base import Predict, Task
from slimcut.tasks.evaluation import Evaluation, evaluate, predictor
from slimcut.training.head import head_inputs
from slimcut.units import format_image_size
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.feeding import Misfeeding, misfeeding, spread_sample
from slimcut.workflow.inputs.matching import Matched, open_with_data

_GLANCE, _SAMPLE = 64, 1024  # images
_CLEAR_LEAD = 0.3  # over chance, which a glance does not give by luck


def check_task(matched: Matched, images: Batches) -> None:
    """Of a user's own task, on one batch."""
    task, example, method = matched.task, example_for(images.card), "prepare"
    if type(task).__module__.startswith("slimcut."):
        return
    try:
        inputs, targets = next(images.in_order(label=""))
        if inputs.shape[1:] != example.shape[1:]:
            raise ValueError(f"its inputs must keep the images' shape, {tuple(example.shape[1:])}")
        result, method = fast_copy(matched.model, example).to(images.device)(inputs), "loss"
        outputs = task.read(result, inputs, images.card.activation)
        if not (loss := task.loss(outputs, targets)).requires_grad or loss.ndim:
            raise ValueError("it must give one number, with a gradient")
        method = "measure"
        if len(rows := task.measure(outputs.detach(), targets)) != len(inputs):
            raise ValueError("it must give one row for each image")
        method = "score"
        float(task.score(rows.cpu()))
    except SlimcutError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise SlimcutError(f"The task's `{method}` fails on the first batch ({first_line(error)}).") from error


def choose_weights(matched: Matched, options: ModelOptions, data: DataOptions, images: Batches | None) -> None:
    """In place. Of averaged and plain weights in one file, the average is used unless `images` show it worse."""
    if len(keys := matched.weight_keys) < 2:
        return
    why, metric = "", matched.task.metric
    if images and not matched.new_head:
        other, sample = open_with_data(replace(options, weights_key=keys[1]), data).model, images.drawn(_SAMPLE)
        averaged, plain = (evaluate(matched.task, each, sample).score for each in (matched.model, other))
        why = f" On {len(sample):,} images, the averaged ones score {metric.show(averaged)}"
        why += f" and the plain ones {metric.show(plain)}."
        if metric.lost(plain, averaged) > 0:
            matched.model.load_state_dict(other.state_dict())
            keys = keys[::-1]
    log.info(f"{options.weights} holds averaged (EMA) and plain weights.{why} Using {keys[0]!r}; see --weights-key.")


def find_misfeeding(matched: Matched, options: ModelOptions, images: Batches, others: Batches) -> Misfeeding | None:
    """`images` are tried, and `others` confirm a wrong order."""
    task, model, stated, card = matched.task, matched.model, matched.stated, images.card
    if matched.by_wordnet and all(
        getattr(stated, key) == getattr(card, key) for key in ("image_size", "mean", "std", "resize")
    ):
        return None
    sample = spread_sample(images, task)

    def by_features(some: Batches, _swapped: bool) -> Evaluation:
        rows = task.measure_features(*head_inputs(model, example_for(card), some.in_order(), some.device))
        return Evaluation(task, torch.zeros(0) if rows is None else rows, len(card.classes or ()))

    if matched.new_head:
        overridden = options.pretrained and (options.mean or options.std)
        return (
            misfeeding(by_features, images, by_features(sample, False), options, stated, False) if overridden else None
        )
    predict = predictor(model, images.device)
    usual = evaluate(task, predict, sample)

    def measure(some: Batches, swapped: bool) -> Evaluation:
        return evaluate(task, (lambda batch: predict(batch.flip(1))) if swapped else predict, some)

    if found := task.wrong_order(
        predict, usual.rows, sample, others, set(card.classes or ()) <= set(stated.classes or ())
    ):
        return Misfeeding(found, bool(options.classes))
    return misfeeding(measure, images, usual, options, stated, True, getattr(model, "transform_input", False) is True)


def check_above_chance(matched: Matched, options: ModelOptions, training: Batches, reported: Batches) -> str | None:
    """Stop if the model is fed wrongly or only guesses: a cut would carefully preserve its mistakes.

    Returns a warning for a model that guesses but may simply be untrained.
    """
    found = find_misfeeding(matched, options, training, reported)
    guessing = None
    if not matched.new_head:
        guessing = _guessing(matched.task, predictor(matched.model, training.device), training, reported)
    if guessing and (found or options.weights or options.pretrained or has_statistics(matched.model)):
        card, lead = training.card, f"{found.message}\nOther" if found else "The likely"
        raise SlimcutError(
            f"{guessing} {lead} causes:\n"
            f"  Normalisation: it was given mean {card.mean} and std {card.std}. See --mean and --std.\n"
            f"  Class order: its outputs were read as {', '.join((card.classes or ())[:4])}, ... See --classes.\n"
            f"  Image size: it was given {format_image_size(card.image_size)} px. See --image-size and --resize.\n"
            f"If it has never been trained on these classes, run `slimcut train` or `slimcut finetune` first."
        )
    if found:
        raise SlimcutError(found.message)
    return guessing


def _guessing(task: Task, predict: Predict, training: Batches, reported: Batches) -> str | None:
    """A glance clears most models. The reported images have a say, since a cut needs no labels in train/."""
    for images, count in ((training, _GLANCE), (training, _SAMPLE), (reported, _SAMPLE)):
        found = evaluate(task, predict, images.drawn(count))
        lucky = count == _GLANCE and task.metric.is_share and found.score < _CLEAR_LEAD + 1 / max(1, found.classes)
        if not lucky and not found.near_chance:
            return None
    return (
        f"Before any cut, the model scores {task.metric.show(found.score)} on {len(found.rows):,} images: near chance."
    )
