"""Export and cut the model as it is, so that whatever would fail after the long stages fails now."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from slimcut.data.batches import Mixed
from slimcut.errors import NothingCutError
from slimcut.progress import log
from slimcut.pruning.costs import Cost
from slimcut.pruning.request import Request
from slimcut.training.freezing import first_blocks
from slimcut.workflow.cutting import pruner_for
from slimcut.workflow.job import Job

_STRICTNESS = 2  # a search stops just within its tolerance, and a cut or more training would then start another


@dataclass(frozen=True)
class Rehearsal:
    whole: Cost  # of the uncut model, at the precision asked for
    planning: float  # seconds for a cut
    export: float  # seconds, once the network has been traced


def rehearse(job: Job, requests: Sequence[Request], trains: bool = False, exports: bool = True) -> Rehearsal:
    known = job.journal.remember("the rehearsal", lambda: _rehearse(job, requests, trains, exports))
    job.exporter.kept |= known["kept"]
    if requests[0].max_latency is not None:
        if not job.exporter.uncut:
            job.exporter.anchor(job.model)
        job.exporter.uncut_ms = known["whole"]["latency_ms"]
    job.figures["pins"] = known["pins"]
    return Rehearsal(Cost(**known["whole"]), known["planning"], known["export"])


def _rehearse(job: Job, requests: Sequence[Request], trains: bool, exports: bool) -> dict[str, Any]:
    for schedule in (job.recipe.train, job.recipe.finetune):
        first_blocks(job.model, job.example, schedule.freeze)
    log.info(f"Checking that the model can be cut{' and exported' * exports}...")
    first, exporter = requests[0], job.exporter
    lowered, measured = exporter.target.precision != "fp32", (first.max_size, first.max_latency) != (None, None)
    export = 0.0
    for _ in range(2 * (exports or measured)):  # the first traces, and the second shows how long the rest will take
        start = time.monotonic()
        exporter.size(job.model)
        export = time.monotonic() - start
    if lowered and job.card.trained and (exports or measured):  # the layers that stay in float count in size and time
        exporter.exported(job.model, Mixed(job.training, job.order.seed), _STRICTNESS)
    if first.max_latency is not None:
        log.info("Timing the model and each of its layers...")
        exporter.anchor(job.model)
    start = time.monotonic()
    pruner = pruner_for(job, job.model, calibrated=False)
    whole = pruner.whole(first)
    for request in requests:
        try:
            pruner.cut(replace(request, criterion=None, recovery=None))
        except NothingCutError:
            # Gammas only fall under a threshold in training, and a lower precision may be enough on its own.
            enough = exports and lowered and measured and request.budget(whole).load(whole) <= 1
            if not enough and (request.threshold is None or not trains):
                raise
    return {
        "whole": asdict(whole),
        "planning": time.monotonic() - start,
        "export": export,
        "kept": exporter.kept,
        "pins": [line for group in pruner.graph.groups for line in group.describe_pins()],
    }
