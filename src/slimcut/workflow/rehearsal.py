"""Export and cut the model as it is, so that whatever would fail after the long stages fails now."""

import time
from collections.abc import Iterable
from dataclasses import asdict, replace

from slimcut.errors import NothingCutError
from slimcut.progress import log
from slimcut.pruning.costs import Cost
from slimcut.pruning.request import Request
from slimcut.training.freezing import first_blocks
from slimcut.workflow.cutting import pruner_for
from slimcut.workflow.job import Job


def rehearse(job: Job, requests: Iterable[Request], trains: bool = False) -> tuple[Cost, float, float]:
    """The uncut model's cost, and the seconds that planning a cut and one export take. No image is read."""
    whole, planning, export = job.journal.remember("rehearsal", lambda: _rehearse(job, requests, trains))
    return Cost(**whole), planning, export


def _rehearse(job: Job, requests: Iterable[Request], trains: bool) -> tuple[dict[str, int], float, float]:
    for schedule in (job.recipe.train, job.recipe.finetune):
        first_blocks(job.model, job.example, schedule.freeze)
    log.info("Checking that the model can be cut and exported...")
    start = time.monotonic()
    pruner = pruner_for(job, job.model, calibrated=False)
    analysed = time.monotonic()
    whole = pruner.whole_file
    export = time.monotonic() - analysed
    for request in requests:
        try:
            pruner.cut(replace(request, criterion=None, recovery=None))
        except NothingCutError:
            if request.threshold is None or not trains:  # gammas only fall under a threshold in training
                raise
    return asdict(whole), time.monotonic() - start - export, export
