"""Carry out a command that has a run folder, alone or as one of torchrun's processes."""

from pathlib import Path
from typing import Any

from slimcut.report.files import REPORT_FILES, read_run, write_report
from slimcut.training.team import joined
from slimcut.workflow import run, stages, sweep
from slimcut.workflow.folder import RunFolder, require_replaceable
from slimcut.workflow.job import Job, Order
from slimcut.workflow.journal import Journal
from slimcut.workflow.opening import look_at_folder, prepare
from slimcut.workflow.workers import assist

_VERBS = {
    "run": run.run,
    "demo": run.run,
    "train": stages.train_stage,
    "prune": stages.prune_stage,
    "finetune": stages.finetune_stage,
    "sweep": sweep.sweep,
}


def report(folder: Path) -> dict[str, Any]:
    """Make the page, plots and tables again, from the folder's JSON alone."""
    run_folder = RunFolder(folder, ())
    read_run(run_folder.root)
    with Journal(run_folder.journal, 0).borrowed():
        require_replaceable((run_folder.root / name for name in REPORT_FILES), overwrite=True)
        write_report(run_folder.root, run_folder.write)
    return {"file": str(run_folder.root / "report.html")}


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
            look_at_folder(job)
            job.read_images()
            prepare(job)
            outcome = _VERBS[order.command](job)
            job.folder.publish()
            result = outcome
        finally:
            job.journal.close(finished=result is not None)
        team.share(None)
        return result
