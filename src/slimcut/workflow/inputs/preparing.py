"""Suit the recipe to the model and its task, and make the model ready for its first stage."""

from dataclasses import replace

import torch

from slimcut.card import card_of, example_for
from slimcut.errors import SlimcutError
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record_eval
from slimcut.graph.state import has_layer_norms
from slimcut.graph.trace import owner
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import count_params
from slimcut.pruning.request import DEPTH, RESOLUTION, WAYS
from slimcut.training.freezing import first_blocks
from slimcut.training.head import start_in_own_units
from slimcut.units import format_count, format_image_size
from slimcut.workflow.config import Config
from slimcut.workflow.inputs.checks import check_above_chance, check_task, choose_weights
from slimcut.workflow.inputs.matching import Matched
from slimcut.workflow.inputs.reading import Inputs, Splits, fit_new_head, open_teacher, read_inputs
from slimcut.workflow.inputs.unlabelled import model_labelled
from slimcut.workflow.recipe import load_recipe
from slimcut.workflow.rundir.journal import Journal
from slimcut.workflow.settings import Recipe

_STAGES = ("train", "finetune")
_HEAD_SHARE = 0.06  # of the time
_BLIND = 0.01  # mAP


def recipe_for(config: Config, matched: Matched) -> Recipe:
    model, metric = matched.model, matched.task.metric
    suited = ["trained"] * card_of(model).trained + [matched.task.name] + ["backbone"] * matched.new_decoder
    own_rate = config.recipe not in (None, "default") or any(config.flags.get(each, {}).get("lr") for each in _STAGES)
    suited += ["layer-norm"] * (
        has_layer_norms(model) and not card_of(model).trained and not own_rate and not matched.new_decoder
    )
    suited += ["unlabelled"] * bool(matched.dataset.unlabelled)
    recipe, example = load_recipe(config.recipe, config.flags, suited), example_for(card_of(model))
    needs_labels = recipe.train.epochs or recipe.finetune.distill != 1 or config.command == "train"
    if matched.dataset.unlabelled and needs_labels:
        raise SlimcutError(f"{matched.dataset.no_labels} Without labels, a model can only be cut and distilled.")
    if recipe.prune.floor is not None and not metric.is_share:
        raise SlimcutError(f"--min-accuracy is a share, and {metric.name} is none. Give --max-drop instead.")
    if metric.is_share and (recipe.prune.points or 0) >= 100:
        raise SlimcutError("--max-drop counts points, of which there are 100: 1.0 lets 93% fall to 92%.")
    for schedule in (recipe.train, recipe.finetune):
        first_blocks(model, example, schedule.freeze)
    calls = filter(None, map(layer_call, record_eval(model, example).ops))
    first = list(dict.fromkeys(owner(call.weight) for call in calls))[: recipe.prune.protect_first]
    prune = replace(recipe.prune, protect=(*recipe.prune.protect, *first), cut=_ways(config, recipe, matched))
    return replace(recipe, prune=prune)


def _ways(config: Config, recipe: Recipe, matched: Matched) -> tuple[str, ...] | None:
    """A trained model's input may shrink unasked for a budget of speed, unless the user has set its size."""
    prune, resizable, sweeps = recipe.prune, matched.task.resizable, config.command == "sweep"
    limited = {recipe.sweep.unit} if sweeps else {*prune.budget.limits, *prune.budget.shares}
    for_speed = not limited.isdisjoint(("macs", "latency_ms"))
    if RESOLUTION in (prune.cut or ()) and not resizable:
        raise SlimcutError("Your task's score may mean something else at another size, so its resolution is not cut.")
    if prune.cut == (RESOLUTION,) and not for_speed:
        raise SlimcutError("A smaller input saves no parameters or bytes. Give --max-macs or --max-latency.")
    if prune.cut or not for_speed or not resizable or config.model.image_size or not card_of(matched.model).trained:
        return prune.cut
    usual = prune.request(budget=Budget(shares={"macs": 0.5})).ways(has_data=True)
    return WAYS if DEPTH in usual and not recipe.shrinks else None


def check_sizes(name: str, matched: Matched, splits: Splits, recipe: Recipe, processes: int) -> None:
    """And say what the command works on."""
    card, split = card_of(matched.model), matched.dataset.reported[0]
    outputs = f"{len(card.classes)} outputs, " if card.classes else ""
    log.info(
        f"{name}: {format_count(count_params(matched.model))} parameters, task {card.task}, {outputs}"
        f"{format_image_size(card.image_size)} px. Images: {len(splits.training):,} to train on, "
        f"{len(splits.validation):,} to decide on, {len(splits.reported):,} {split} images to report on."
    )
    smallest = min(len(splits.training), recipe.train.batch_size, recipe.finetune.batch_size)
    if smallest < 2 * processes:
        raise SlimcutError(
            f"A batch of {smallest} images is too small to share among {processes} processes: BatchNorm needs 2 in "
            f"each. Raise --batch-size, or start fewer."
        )


def prepare(
    config: Config, matched: Matched, splits: Splits, recipe: Recipe, device: torch.device, journal: Journal
) -> tuple[Inputs, list[str]]:
    """Read the images; choose and test a trained model's weights, and fit its new head. Also returns warnings."""
    inputs, copies = read_inputs(config, matched, splits, device, leads=True)
    matched, warnings = replace(matched, task=inputs.task), [copies]
    check_task(matched, inputs.training)
    if not inputs.card.trained:
        start_in_own_units(inputs.model, inputs.example, inputs.task)
        if config.command != "prune" and not recipe.trains(recipe.train) and not recipe.trains(recipe.finetune):
            warnings.append("The model is untrained and will not be trained, so it will guess at random.")
    elif inputs.card.detector:  # it is fed as Ultralytics feeds it
        if inputs.validate(inputs.model).score < _BLIND:
            warnings.append("The model finds next to none of the labelled objects. Was it trained on such images?")
    elif "reported" in matched.dataset.unlabelled:
        choose_weights(matched, config.model, config.data, None)
        warnings.append(
            "The images have no labels, so every score is agreement with the uncut model, and not accuracy. Nor can "
            "they show whether the model is fed as it was trained."
        )
    elif matched.dataset.unlabelled:
        choose_weights(matched, config.model, config.data, None)
        if not splits.validation.classed:
            warnings.append("train/ has no labels, so validation scores are agreement with the uncut model.")
        if not journal.resumed:
            warnings.append(check_above_chance(matched, config.model, inputs.reported, inputs.reported))
    else:
        if matched.dataset.made_split and not matched.new_head:
            warnings.append("The images came with no split. If the model was trained on them, its score is overstated.")
        choose_weights(matched, config.model, config.data, inputs.validation)
        if config.command not in ("train", "finetune") and not journal.resumed:  # those two teach it other images
            warnings.append(check_above_chance(matched, config.model, inputs.training, inputs.reported))
        if matched.new_head:
            known, deadline = journal.record.head_images, journal.elapsed + _HEAD_SHARE * (recipe.seconds or 0)
            hurried = bool(recipe.seconds) and not known
            journal.record.head_images = fit_new_head(inputs, known, lambda: hurried and journal.elapsed > deadline)
    if config.command == "finetune" and recipe.finetune.distill:
        inputs = replace(inputs, teacher=open_teacher(config, inputs))
        if not inputs.labelled and not inputs.teacher:
            raise SlimcutError(f"{matched.dataset.no_labels} Without labels, fine-tuning needs a --teacher.")
        if "reported" in matched.dataset.unlabelled and inputs.teacher:  # it is the original, and MODEL is its cut
            own, shown = (
                model_labelled(each, inputs.teacher, inputs.task) for each in (inputs.validation, inputs.reported)
            )
            inputs = replace(inputs, validation=own, reported=shown)
    for warning in filter(None, warnings):
        log.warning(warning)
    return inputs, list(filter(None, warnings))
