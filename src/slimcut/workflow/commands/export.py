"""Write a model as it is for one runtime."""

from pathlib import Path
from typing import Any

import torch

from slimcut.card import card_of, example_for
from slimcut.data.batches import Batches, Mixed, batches_of
from slimcut.data.sources import DEMO_DATA, open_data
from slimcut.deploy.export import Care
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.files import write_atomically
from slimcut.deploy.runtimes.converted import paths_of
from slimcut.deploy.runtimes.table import runtime_of
from slimcut.deploy.target import Target
from slimcut.devices import CPU
from slimcut.errors import SlimcutError
from slimcut.loading import ModelOptions
from slimcut.pruning.costs import count_params, macs_on
from slimcut.result import Evaluated
from slimcut.tasks.evaluation import evaluate
from slimcut.workflow.commands.evaluate import figures_of, open_checked
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.matching import open_without_data
from slimcut.workflow.inputs.reading import served
from slimcut.workflow.lowering import within_two_points
from slimcut.workflow.rundir.folder import RunFolder, require_replaceable
from slimcut.workflow.rundir.journal import Journal


def export(
    options: ModelOptions, data: DataOptions | None, out: Path, overwrite: bool, target: Target, device: torch.device
) -> Evaluated:
    """With `data`, the file is calibrated and compared on its training images and then scored.

    Without, the comparison runs on the demo's photographs, which is not enough to calibrate int8.
    """
    if target.precision == "int8" and not data:
        raise SlimcutError("int8 is calibrated on training images. Give --data.")
    (engine := target.engine).require()
    if (named := runtime_of(out.name)) not in (None, engine):
        raise SlimcutError(
            f"{engine.title}'s file ends in {engine.suffixes[0]}, so --out cannot be {out}. See --runtime."
        )
    folder = RunFolder(out.with_suffix(".onnx") if named else out, (".onnx",))
    path = out.expanduser() if named else folder.root / f"model{engine.suffixes[0]}"
    paths = list((places := paths_of(path, engine)).values())
    if target.precision == "fp16" and not engine.convert:
        read = {Path(each).expanduser().resolve() for each in (options.name, options.weights) if each}
        taken = folder.single or path.with_suffix(".safetensors").resolve() in read
        paths.append(path.with_suffix(".fp16.safetensors" if taken else ".safetensors"))
    require_replaceable(paths, overwrite)
    if data:
        matched, sample, reported = open_checked(options, data, device, strict=True)
        model, task = matched.model, matched.task
        if target.precision == "int8" and not matched.dataset.train:
            raise SlimcutError(f"int8 is calibrated on training images, and {data.path} has no train/ folder.")
    else:
        (model, task), sample = open_without_data(options), open_data(DEMO_DATA).reported[1]
    card = card_of(model)
    exporter = Exporter(model, example_for(card), target)
    count = exporter.samples * 9 // 8
    sample = sample if target.precision == "int8" else sample.subset(torch.arange(min(len(sample), count)))
    pool = served(batches_of(sample, card) if data else Batches(sample, card), task, CPU)
    drawn = pool.subset(torch.arange(min(len(pool), count)))
    others = pool.subset(torch.arange(len(drawn) if len(pool) > 2 * len(drawn) else 0, len(pool)))  # that judge int8
    labelled = data and not matched.dataset.unlabelled
    exported = exporter.exported(
        model,
        Mixed(drawn, 0),
        (task.fitted(reported if matched.dataset.unlabelled else drawn) if data else task).distance(card.activation),
        Care(will_do=within_two_points(task.fitted(drawn), model, others, pool) if labelled else None),
    )
    figures: dict[str, Any] = {
        "bytes": exported.size,
        "precision": target.precision,
        "kept_in_float": dict(exported.kept),
    }
    if data:
        figures |= figures_of(exporter.opened(exported), task, reported, matched.dataset.reported[0], target)
        figures["fp32_score"] = (
            None if target.precision == "fp32" else evaluate(task, model, reported.at_one_size()).score
        )
    contents = {places[suffix]: content for suffix, content in exported.files.items()}
    contents |= {each: exporter.saved(model) for each in paths[len(places) :]}
    with Journal(folder.journal, 0).borrowed():
        require_replaceable(paths, overwrite)
        for each, content in contents.items():
            write_atomically(each, content)
    figures |= {"params": count_params(model), "macs": macs_on(model, example_for(card))}
    return Evaluated(file=str(path), files=list(map(str, paths)), **figures)
