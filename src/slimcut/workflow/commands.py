"""Carry out a command that has a run folder, alone or as one of torchrun's processes."""

from typing import Any

from slimcut.training.team import joined
from slimcut.workflow import run, stages, sweep
from slimcut.workflow.job import Job, Order
from slimcut.workflow.workers import assist

_VERBS = {
    "run": run.run,
    "demo": run.run,
    "train": stages.train_stage,
    "prune": stages.prune_stage,
    "finetune": stages.finetune_stage,
    "sweep": sweep.sweep,
}


def carry_out(order: Order) -> dict[str, Any]:
    """The result, which is empty on any rank but 0."""
    with joined() as team:
        job = Job(order, team)
        if not team.leads:
            job.read_images()
            assist(job)
            return {}
        result = None
        try:
            job.look_at_folder()
            job.read_images()
            result = _VERBS[order.command](job)
        finally:
            job.journal.close(finished=result is not None)
        team.share(None)
        return result
