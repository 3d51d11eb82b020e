"""The end of a run: write the files, confirm the budget on them, and gather what the report shows."""

from typing import Any

import numpy as np
from torch import nn

from slimcut.errors import NothingCutError, UnreachableBudgetError
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record_eval
from slimcut.graph.trace import owner
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import METRICS, Cost
from slimcut.pruning.plan import plan_of
from slimcut.report.files import write_report
from slimcut.training.sparsity import GAMMA_EDGES
from slimcut.workflow.accept import Accepted, accept, warn_of_precision, with_latencies
from slimcut.workflow.cutting import cut, pruner_for, record_cut
from slimcut.workflow.job import Job

_TRIMS, _TRIM_IMAGES = 2, 384


def deliver(job: Job, before: Accepted, model: nn.Module, budget: Budget, may_trim: bool) -> dict[str, Any]:
    """The result's `before`, `after`, `budget` and `failure`.

    Only the finished file shows which layers must stay in float and how fast it is. If that takes it over the budget,
    it is cut a little further and refitted.
    """
    for trim in range(_TRIMS + 1):
        saved, exported = (job.folder.place(job.folder.models[suffix]) for suffix in (".safetensors", ".onnx"))
        after = accept(job, model, saved, exported, f"after {trim} trims", job.exporter)
        (old, new), confirmed = with_latencies(job, [before, after], budget)
        cost = Cost(*(new[key] for key in METRICS))
        over = bool(budget.limits) and confirmed.load(cost) > 1
        failure = f"The result has {confirmed.describe(cost)}, over the budget of {confirmed.describe()}." * over
        if not over or not may_trim or trim == _TRIMS:
            break
        log.info(f"{failure} Trimming it.")
        amounts = budget.as_arguments()
        if load := confirmed.loads(cost).get("latency_ms"):  # as a share, since another timing might call it met
            amounts["max_latency"] = f"{0.999 / load:.4%}"
        request = job.recipe.prune.request(**amounts)
        if job.recipe.seconds and job.recipe.prune.calibration is None:  # the time is used up
            job.calibration, job.cut_seconds = min(job.calibration, _TRIM_IMAGES), None
        try:
            stage = cut(job, pruner_for(job, model), request, f"trim {trim + 1}")
        except (NothingCutError, UnreachableBudgetError):
            break
        job.warnings[:] = [each for each in job.warnings if not each.startswith("No cut lands closer")]  # outdated
        record_cut(job, stage)
        model = stage.model
    warn_of_precision(job, new)
    new["masks"] = keep_masks(job, before.model, after.model)
    return {"before": old, "after": new, "budget": confirmed.limits, "failure": failure or None}


def keep_masks(job: Job, given: nn.Module, model: nn.Module) -> dict[str, str]:
    """For each layer of the model as given, in forward order, a 1 for each output channel that stays and else a 0."""
    masks, plans = {}, (plan_of(given), plan_of(model))
    for op in record_eval(given, job.example).ops:
        if call := layer_call(op):
            axis = 0 if call.depthwise else call.out_axis
            earlier, now = (each.axis(call.weight, axis) for each in plans)
            positions = np.array(earlier.keep) if earlier else np.arange(op.outputs[0].shape[1])
            stays = np.isin(positions, now.keep) if now else np.ones(len(positions), bool)
            masks[owner(call.weight)] = "".join(map(str, stays.astype(int)))
    return masks


def conclude_with_report(job: Job, files: list[str], **figures: Any) -> dict[str, Any]:
    counts = job.by_class()
    result = job.conclude(
        **figures,
        classes=[{"name": name, "images": count} for name, count in zip(job.card.classes or (), counts, strict=True)],
        gamma_edges=GAMMA_EDGES,
        files=[job.folder.as_typed(job.folder.root / name) for name in (*files, "report.html")],
    )
    write_report(job.folder.place(job.folder.root), job.folder.write)
    return result
