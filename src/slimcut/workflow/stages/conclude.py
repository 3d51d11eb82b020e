"""What every last stage ends with: result.json, and for most the report."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image

from slimcut.card import card_of
from slimcut.report.files import write_report
from slimcut.report.verdict import verdict
from slimcut.result import EXAMPLE_SIDE, ClassCount, Example, Examples, Result, as_json, metric_keys
from slimcut.training.sparsity import GAMMA_EDGES
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.measuring import Measured
from slimcut.workflow.runner import Runner, State

_SHOWN = 4  # images


def conclude(state: State, runner: Runner, files: Sequence[Path], **figures: Any) -> State:
    inputs, speeds = runner.inputs, runner.journal.record.speeds
    files = [*files, *(path for path in runner.folder.promised if path.suffix == ".yaml")]
    result = Result(
        met=state.failure is None,
        failure=state.failure,
        files=list(map(runner.folder.as_typed, files)),
        **metric_keys(inputs.task.metric),
        **figures,
        split=inputs.split,
        images=len(inputs.reported),
        seconds=runner.journal.elapsed,
        warnings=runner.warnings,
        stages=list(state.stages),
        max_drop=state.search,
        pins=speeds.trial.pins if speeds else None,
    )
    result = msgspec.structs.replace(result, verdict=verdict(result))
    runner.folder.write_json("result.json", as_json(result))
    return replace(state, result=result)


def conclude_with_report(state: State, runner: Runner, last: Measured, files: Sequence[str], **figures: Any) -> State:
    folder, names = runner.folder, runner.inputs.card.classes or ()
    if examples := _examples(runner.inputs, state.measured[0], last):
        folder.write_json("examples.json", examples)
    classes = [ClassCount(*pair) for pair in zip(names, last.counts, strict=False)]
    paths = [folder.root / name for name in (*files, "report.html")]
    state = conclude(state, runner, paths, **figures, classes=classes, gamma_edges=GAMMA_EDGES)
    write_report(folder.place(folder.root), folder.write)
    return state


def _examples(inputs: Inputs, before: Measured, after: Measured) -> Examples | None:
    """A few reported images, each with its target and both files' outputs, if the task can picture them."""
    task, card, sample = inputs.task, inputs.card, inputs.reported.drawn(_SHOWN)
    images, targets = (each.cpu() for each in next(sample.in_order(label="")))
    smaller = next(sample.with_card(card_of(after.model)).in_order(label=""))[0].cpu()
    outputs = [
        task.read(each.runtime(given), images if task.compares_sizes else given, card.activation)
        for each, given in ((before, images), (after, smaller))
    ]
    if task.picture(outputs[0][0], card) is None:
        return None
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (card.mean, card.std))
    seen = (255 * (images * std + mean)).round().clamp(0, 255).byte().permute(0, 2, 3, 1).squeeze(3).numpy()
    rows = []
    for at, file in enumerate(sample.images.pictures):
        pictures = [Image.fromarray(seen[at]), *(task.picture(each[at], card) for each in (targets, *outputs))]
        rows.append(Example(Path(file).name if isinstance(file, str) else "", list(map(_png, pictures))))
    key = task.picture(torch.arange(len(card.classes))[None], card) if card.classes else None
    return Examples(rows, [f"#{colour.tobytes().hex()}" for colour in np.asarray(key.convert("RGB"))[0]] if key else [])


def _png(picture: Image.Image | None) -> bytes | None:
    if picture is None:
        return None
    picture.thumbnail((EXAMPLE_SIDE, EXAMPLE_SIDE))
    picture.save(content := io.BytesIO(), "png")
    return content.getvalue()
