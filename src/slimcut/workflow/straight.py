"""Train straight to a budget: one stage, in which the network shrinks as it learns."""

from dataclasses import replace

from torch import nn

from slimcut.pruning.budget import Budget
from slimcut.training.loop import Task
from slimcut.training.shrinking import Goal
from slimcut.workflow.clock import Clock
from slimcut.workflow.fitting import fit
from slimcut.workflow.job import Job
from slimcut.workflow.start import Start

_SETTLING = 200  # steps; a narrow start leaves the head wide


def train_to_budget(job: Job, start: Start, budget: Budget, clock: Clock, shrinks: bool) -> nn.Module:
    """It has the epochs of both stages that it stands for. A model that already fits only trains."""
    train, finetune = job.recipe.train, job.recipe.finetune
    schedule = replace(
        train,
        epochs=train.epochs + finetune.epochs,
        max_epochs=train.most_epochs(True) + (finetune.most_epochs(True) if finetune.epochs else 0),
        l1=0.0,
        optimizer="muon" if train.optimizer == "auto" else train.optimizer,  # ahead of a separate cut, SGD does better
        settling=train.settling or _SETTLING,
    )
    request = job.recipe.prune.request(**budget.as_arguments())
    goal = Goal(request, job.exporter.gauge, start.macs_weight) if shrinks and not start.fits else None
    seconds = clock.allot(1, rounds=0, exports=1, needed=True)
    stage = fit(job, start.model, Task(schedule, "slimming", seconds, goal=goal), clock)
    job.record(stage, "slimmed")
    return stage.model
