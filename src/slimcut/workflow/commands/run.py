"""Carry out a command that has a run folder, alone or as one of torchrun's processes."""

import shutil
import time
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from platform import python_version

import torch

from slimcut.card import card_of, example_for
from slimcut.data.boxes import write_boxes, yaml_in
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.onnx.tracing import require_within_limit
from slimcut.deploy.profiles.profile import read_profile
from slimcut.devices import choose_device
from slimcut.progress import log
from slimcut.pruning.calibration import default_samples
from slimcut.result import DryRun, Result, Setup
from slimcut.training.team import Team, joined
from slimcut.units import format_duration
from slimcut.workflow.clock import Facts
from slimcut.workflow.config import Config
from slimcut.workflow.inputs.matching import Matched, open_with_data
from slimcut.workflow.inputs.preparing import check_sizes, prepare, recipe_for
from slimcut.workflow.inputs.reading import Inputs, choose_splits, read_inputs
from slimcut.workflow.planner import make_plan, needs_of
from slimcut.workflow.recipe import load_recipe
from slimcut.workflow.rehearsal import rehearse
from slimcut.workflow.rundir.claiming import as_begun, claim, resume_or_refuse
from slimcut.workflow.rundir.fingerprint import settings_of
from slimcut.workflow.rundir.folder import RunFolder, require_replaceable
from slimcut.workflow.rundir.journal import Journal
from slimcut.workflow.runner import Runner
from slimcut.workflow.settings import Recipe
from slimcut.workflow.stages.finetune import by_teacher_alone
from slimcut.workflow.workers import assist

_MODEL_FILES = {"run": (".safetensors", ".onnx"), "demo": (".safetensors", ".onnx"), "sweep": ()}
_STEMS = {"run": "model", "sweep": "levels/remove-*"}
_LIBRARIES = ("slimcut", "torch", "torchvision", "timm", "onnx", "onnxruntime")


def carry_out(config: Config) -> Result | DryRun | None:
    """None on any rank but 0. All that can be checked is checked before anything is written, cheapest first."""
    config = _with_profile(config)
    engine = load_recipe(config.recipe, config.flags).deploy.engine
    engine.require()
    device, read = choose_device(config.device), (config.model.name, config.model.weights, config.teacher)
    folder = RunFolder(config.out, _MODEL_FILES.get(config.command, (".safetensors",)), read)
    if engine.convert and (stem := _STEMS.get(config.command)):
        folder.promise(stem + each for each in engine.written)
    journal = Journal(folder.journal, config.started or time.monotonic())
    with joined(device) as team:
        torch.manual_seed(config.seed)
        matched = open_with_data(config.model, config.data)
        if card_of(matched.model).detector:
            names = ["levels/remove-*.pt" if config.command == "sweep" else "model.pt"]
            read_too = filter(None, [yaml_in(Path(config.data.path).expanduser().resolve())])
            folder.promise(names + ["data.yaml", "dataset"] * matched.dataset.new_ids, read_too)
        recipe = recipe_for(config, matched)
        needs = needs_of(config.command, recipe, card_of(matched.model).trained)
        if needs.exports:
            require_within_limit(matched.model)
        splits = choose_splits(matched, recipe.prune.points if config.command in ("run", "prune") else None)
        check_sizes(config.model.name, matched, splits, recipe, team.size)
        if not team.leads:
            assist(read_inputs(config, matched, splits, device, leads=False)[0], team)
            return None
        settings = settings_of(config, recipe, matched.model, (splits.training, splits.validation, splits.reported))
        result: Result | DryRun | None = None
        try:
            if not config.dry_run:
                resume_or_refuse(config, settings, folder, journal)
                recipe = as_begun(journal.record.inherited, recipe, matched.model)
            exporter = Exporter(matched.model, example_for(card_of(matched.model)), recipe.deploy)
            inputs, warnings = prepare(config, matched, splits, recipe, device, journal)
            model, speeds = rehearse(needs, recipe, inputs, exporter, journal, team.size)
            plan = make_plan(config.command, recipe, _facts(inputs, recipe, exporter, journal, team), speeds)
            outline = plan.outline(speeds.elapsed)
            pace = f", at about {plan.clock.epoch:.1f} s an epoch" * bool(plan.clock.epoch)
            log.info("\n".join([*plan.notes, f"Estimated time on {device}: {format_duration(outline.seconds)}{pace}."]))
            if config.dry_run:
                result = outline
            else:
                claim(folder, journal, settings, config.overwrite)
                runner = Runner(inputs, plan.clock, journal, folder, exporter, team, warnings)
                _write_setup(config, recipe, plan.calibration, matched.dataset.made_split, runner)
                _write_labels(matched, folder)
                outcome = runner.run(plan.stages, model)
                folder.publish()
                result = outcome
        finally:
            journal.close(finished=isinstance(result, Result))
        team.share(None)
        return result


def _with_profile(config: Config) -> Config:
    """A profile's runtime, precision and threads hold unless others are typed, which it then refuses."""
    typed = config.flags.get("deploy", {})
    if "profile" not in typed:
        return config
    return replace(config, flags={**config.flags, "deploy": read_profile(typed["profile"]).settings | typed})


def _facts(inputs: Inputs, recipe: Recipe, exporter: Exporter, journal: Journal, team: Team) -> Facts:
    return Facts(
        inputs.card.trained,
        len(inputs.training),
        len(inputs.validation),
        len(inputs.reported),
        min(
            recipe.prune.calibration or default_samples(inputs.example, inputs.task.distance(inputs.card.activation)),
            len(inputs.training),
        ),
        exporter.samples,
        team.size,
        by_teacher_alone(recipe.finetune, inputs),
        inputs.new_head,
        begun=frozenset((*journal.record.allotments, *journal.record.finished)),
    )


def _write_labels(matched: Matched, folder: RunFolder) -> None:
    """Ultralytics reads a class by its id, so a model whose ids have changed needs labels of its own."""
    if (path := folder.root / "dataset") in folder.promised:
        dataset, place = matched.dataset, folder.place(path)
        if place.exists():  # from an attempt that was interrupted
            require_replaceable([place], overwrite=True)
            shutil.rmtree(place)
        splits = {"train": dataset.train or dataset.reported[1], "val": dataset.reported[1]}
        folder.write("data.yaml", write_boxes(place, splits, card_of(matched.model)))


def _write_setup(config: Config, recipe: Recipe, calibration: int, made_split: bool, runner: Runner) -> None:
    """The settings that the run really uses, and any split that was made for it."""
    inputs = runner.inputs
    setup = Setup(
        command=config.command,
        arguments=config.arguments,
        model=asdict(config.model),
        data=config.data.path,
        seed=config.seed,
        device=str(inputs.training.device),
        processes=runner.team.size,
        threads=torch.get_num_threads(),
        preprocessing=inputs.card.preprocessing(),
        calibration=calibration,
        recipe=asdict(recipe),
        versions={
            "python": python_version(),
            **{name: version(name) for name in (*_LIBRARIES, *recipe.deploy.engine.libraries)},
        },
        settings=runner.journal.record.settings,
    )
    runner.folder.write_json("config.json", setup)
    if made_split:
        home = (str(Path.home()), "~") if config.data.path.startswith("~") else ("", "")
        parts = {"held_out": inputs.reported.images, "validation": inputs.validation.images}
        files = {name: [str(each).replace(*home, 1) for each in part.pictures] for name, part in parts.items()}
        runner.folder.write_json("split.json", files)
