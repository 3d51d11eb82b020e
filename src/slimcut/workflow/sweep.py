"""Cut one model at several levels from one scoring pass, and judge the usual acceptance test."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from slimcut.errors import SlimcutError
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.training.loop import Task
from slimcut.workflow.accept import accept, measure_before, warn_of_precision, with_latencies
from slimcut.workflow.clock import Clock, epoch_seconds
from slimcut.workflow.cutting import cut, pruner_for
from slimcut.workflow.finishing import conclude_with_report, keep_masks
from slimcut.workflow.fitting import finetune_in, fit
from slimcut.workflow.job import Job
from slimcut.workflow.opening import begin
from slimcut.workflow.rehearsal import rehearse

_LIMITS = {0.3: 2.0, 0.5: 5.0}  # by level, the points that a cut must lose less than


def sweep(job: Job) -> dict[str, Any]:
    recipe, model = job.recipe, job.model
    levels = recipe.sweep.levels
    sparse = recipe.sweep.train and recipe.seconds != 0 and recipe.train.epochs > 0
    tunes = bool(recipe.seconds and recipe.finetune.epochs)
    if not job.card.trained and not sparse:
        raise SlimcutError(
            "A sweep needs a trained model. Give --weights or --pretrained, or run `slimcut train` first."
        )
    requests = [_request(job, level) for level in levels]
    trial = rehearse(job, [requests[0], requests[-1]])
    epoch = epoch_seconds(job, model, recipe.train) if recipe.seconds else 0
    clock = Clock(job, recipe.seconds, epoch, trial.planning, trial.export)
    clock.ration_calibration(len(levels))
    begin(job)
    if sparse:
        seconds = clock.allot(recipe.time_share if tunes else 1, len(levels), exports=len(levels) + 1, needed=True)
        job.record(stage := fit(job, model, Task(recipe.train, "sparse training", seconds), clock), "sparse")
        model = stage.model
    accepted = [measure_before(job, model)]

    pruner = pruner_for(job, model)
    scoring = job.journal.remember("seconds of scoring", lambda: _score(pruner, requests[0]))
    rows: list[dict[str, Any]] = [{"level": 0, "channels_removed": 0, "sparsified": sparse}]
    for left, level, request in zip(reversed(range(len(levels))), levels, requests, strict=True):
        name = f"{100 * level:g}"
        stage = cut(job, pruner, request, f"level {name}%")
        details, notes, recovered = stage.details, stage.notes, stage.val_accuracy
        for warning in notes["warnings"]:
            job.warn(warning)
        if tunes:
            seconds = clock.allot(1 / (left + 1), left, exports=left + 1)
            stage = finetune_in(job, clock, seconds, stage, f"level {name}% fine-tune", model) or stage
        files = [job.folder.root / "levels" / f"remove-{name}{suffix}" for suffix in (".safetensors", ".onnx")]
        saved, exported = map(job.folder.place, files)
        accepted.append(accept(job, stage.model, saved, exported, f"level {name}%", job.exporter))
        warn_of_precision(job, accepted[-1].figures)
        rows.append({"level": level, "channels_removed": notes["channels_removed"], **details, **stage.details})
        rows[-1]["val_accuracy_recovered"] = recovered
        rows[-1] |= {"limit": _LIMITS.get(level), "files": list(map(job.folder.as_typed, files))}
        rows[-1]["masks"] = keep_masks(job, model, stage.model)

    figures = with_latencies(job, accepted, Budget({}))[0]
    for row, own in zip(rows, figures, strict=True):
        row.update(
            own,
            points_lost=round(100 * (figures[0]["accuracy"] - own["accuracy"]), 9),
            params_removed=1 - own["params"] / figures[0]["params"],
            compression=figures[0]["params"] / own["params"],
        )
    checks = acceptance(rows)
    verdicts = {check["passed"] for check in checks}
    return conclude_with_report(
        job,
        ["sweep.csv", "result.json", "levels"],
        before=rows[0],
        levels=rows[1:],
        levels_of=recipe.sweep.unit,
        checks=checks,
        accepted=False if False in verdicts else None if None in verdicts else True,
        scoring_seconds=scoring,
    )


def _score(pruner: Pruner, request: Request) -> float:
    """Returns the seconds that it took. The pruner keeps the scores."""
    log.info("Scoring the channels...")
    start = time.monotonic()
    pruner.scores(request)
    return time.monotonic() - start


def _request(job: Job, level: float) -> Request:
    if job.recipe.sweep.unit == "channels":
        return job.recipe.prune.request(ratio=level)
    return job.recipe.prune.request(max_params=f"{1 - level:.8%}")


def acceptance(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """`rows` starts with the uncut model. A check whose level was not run has `passed` None."""
    lost = {row["level"]: row["points_lost"] for row in rows}
    checks = [
        {
            "check": f"under {limit:g} points lost at {level:.0%}",
            "passed": lost[level] < limit if level in lost else None,
        }
        for level, limit in _LIMITS.items()
    ]
    falling = all(later["params"] < earlier["params"] for earlier, later in pairwise(rows))
    return [*checks, {"check": "parameters fall at each level", "passed": falling}]
