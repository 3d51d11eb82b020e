"""Choose the width at which an untrained network starts.

On a short clock, a wide network gets too few epochs to learn. So it is narrowed evenly until the time buys enough of
them, but never so far that sparse training has no channels left to choose among.
"""

from torch import nn

from slimcut.errors import NothingCutError
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost
from slimcut.pruning.prune import Pruner
from slimcut.workflow.job import Job

_ENOUGH_EPOCHS = 60
_HEADROOM = 1.5  # times the budget
_WORTH_IT = 0.8


def starting_model(job: Job, whole: Cost, budget: Budget, epochs_in_time: float) -> nn.Module:
    """The model itself, or a narrower copy. `epochs_in_time` is what the time buys at full width."""
    recipe = job.recipe
    if job.card.trained or recipe.start_width == "full" or not budget.limits or recipe.prune.points:
        return job.model
    wanted = min(_ENOUGH_EPOCHS, max(recipe.train.max_epochs, recipe.train.epochs) + recipe.finetune.epochs)
    share = max(epochs_in_time / wanted, _HEADROOM / budget.load(whole))
    if share > _WORTH_IT:
        return job.model
    limit = "max_macs" if budget.limits.keys() == {"macs"} else "max_params"
    request = recipe.prune.request(**{limit: f"{share:.4%}"}, scope="layer", criterion=None, recovery=None)
    try:
        narrow = Pruner(job.model, job.example).cut(request, fold=False)
    except NothingCutError:
        return job.model
    return narrow.model if budget.load(narrow.after) > 1.1 else job.model
