"""Decide whether a command may resume or replace what its folder holds, and then take the folder."""

from dataclasses import replace
from typing import Any

from torch import nn

from slimcut.card import card_of, with_card
from slimcut.errors import SlimcutError
from slimcut.progress import log
from slimcut.units import format_duration
from slimcut.workflow.config import Config
from slimcut.workflow.rundir.fingerprint import differences
from slimcut.workflow.rundir.folder import RunFolder
from slimcut.workflow.rundir.journal import Journal
from slimcut.workflow.settings import Recipe


def resume_or_refuse(config: Config, settings: dict[str, Any], folder: RunFolder, journal: Journal) -> None:
    """Resume an unfinished run of this same command, and refuse to replace anything else unasked."""
    earlier = journal.earlier(settings)
    changed = differences(earlier.settings if earlier else folder.earlier_settings(), settings)
    if earlier and not changed:
        log.info(f"Resuming the unfinished run in {config.out}, which has used {format_duration(earlier.seconds)}.")
        journal.resume(earlier)
    elif earlier and not config.overwrite:
        raise SlimcutError(
            f"{config.out} holds an unfinished run with other settings: {changed}. Repeat its command to resume it, "
            f"choose another --out, or pass --overwrite to discard it."
        )
    folder.require_replaceable(
        config.overwrite or journal.resumed, changed and f", from a run with other settings: {changed}"
    )


def as_begun(inherited: dict[str, dict[str, Any]], recipe: Recipe, model: nn.Module) -> Recipe:
    """The recipe, and in place the model's card, with the defaults that a resumed run was begun under."""
    with_card(model, replace(card_of(model), **inherited.get("card", {})))
    train, finetune = (replace(getattr(recipe, table), **inherited.get(table, {})) for table in ("train", "finetune"))
    return replace(recipe, train=train, finetune=finetune)


def claim(folder: RunFolder, journal: Journal, settings: dict[str, Any], overwrite: bool) -> None:
    journal.claim()
    if not journal.resumed:
        folder.require_replaceable(overwrite)  # another command may have come and gone meanwhile
    folder.begin(journal.resumed)
    folder.drop_partial_files()
    journal.begin(settings)
