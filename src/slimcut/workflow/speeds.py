"""Try on the model as it is all that a plan will do. Whatever would fail late fails now, and the rest is timed."""

import time
from collections.abc import Sequence

from msgspec import Struct
from torch import nn

from slimcut.deploy.export import Care
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.measure import torch_timings
from slimcut.errors import NothingCutError
from slimcut.graph.layout import fast_copy
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.costs import Cost, count_params
from slimcut.pruning.mixer import Mixer
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.training.loop import seconds_per_epoch
from slimcut.training.schedule import Schedule
from slimcut.workflow.inputs.reading import Inputs

AUTO_LIMIT = 3600.0  # seconds, for time = "auto"
_STRICTNESS = 2  # a search stops just within its tolerance, and a cut or more training would then start another
_TIMING_SHARE = 0.02  # of the whole time
_UNTIMED = 1.3  # for preparing the model and the batches


class Trial(Struct, frozen=True):
    """What trying a cut and an export has shown."""

    whole: Cost  # of the uncut model, at the precision asked for
    planning: float = 0  # seconds for a cut, without data
    export: float = 0  # seconds, once the network has been traced
    kept: dict[str, str] = {}  # the layers that must stay fp32
    pins: list[str] | None = None
    planned: list[str] | None = None  # where int8 takes more multiplications


class Speeds(Struct, frozen=True):
    """In seconds. They are journalled, so that a resumed command makes the same plan."""

    trial: Trial
    loading: float  # for the libraries
    elapsed: float  # by the time that these were known
    scoring: float | None  # for one image
    epoch: float  # for the whole team, at full width; 0 if nothing trains
    narrow: tuple[int, float] | None = None  # the parameters of a narrow start, and its epoch
    start_rule: int = 3  # by which `choose_start` makes widths of these; journals of version 4 have 2, earlier 1


def try_cuts(inputs: Inputs, exporter: Exporter, requests: Sequence[Request], trains: bool, exports: bool) -> Trial:
    log.info(f"Checking that the model can be {' and '.join(['cut'] * bool(requests) + ['exported'] * exports)}...")
    model, budget, export = inputs.model, requests[0].budget if requests else Budget(), 0.0
    lowered, measured = exporter.target.precision != "fp32", "bytes" in budget or "latency_ms" in budget
    for _ in range(2 * (exports or measured)):  # the first traces, and the second shows how long the rest will take
        start = time.monotonic()
        exporter.size(model)
        export = time.monotonic() - start
    if exporter.target.precision == "fp16" and inputs.card.trained and (exports or measured):
        # The layers that stay in float count in size and time.
        exporter.exported(model, inputs.calibration, inputs.task.distance(inputs.card.activation), Care(_STRICTNESS))
    if exporter.target.precision == "int8" and exports and measured:
        exporter.planned = []
        if inputs.card.trained:
            exporter.plan_equalising(model, inputs.calibration, inputs.task.distance(inputs.card.activation))
    if not requests:
        return Trial(Cost(count_params(model), 0, 0), export=export, kept=dict(exporter.kept))
    if "latency_ms" in budget:
        log.info(
            "Predicting latency from the profile." if exporter.profile else "Timing the model and each of its layers..."
        )
        exporter.anchor(model)
    start = time.monotonic()
    pruner = Pruner(model, inputs.example, gauge=exporter.gauge)
    whole, mixer = pruner.whole(requests[0]), Mixer(pruner, distance=inputs.task.distance(inputs.card.activation))
    for request in requests:
        try:
            mixer.try_reaching(request)
        except NothingCutError:
            # Gammas only fall under a threshold in training, and a lower precision may be enough on its own.
            enough = exports and lowered and measured and budget.of(whole).load(whole) <= 1
            if not enough and (request.threshold is None or not trains):
                raise
    pins = [line for group in pruner.graph.groups for line in group.describe_pins()]
    pins += pruner.graph.describe_heads()
    return Trial(whole, time.monotonic() - start, export, dict(exporter.kept), pins, exporter.planned)


def time_epoch(model: nn.Module, inputs: Inputs, schedule: Schedule, limit: float | None, processes: int) -> float:
    """For the whole team, from a few steps on one device."""
    patience = _TIMING_SHARE * (limit or AUTO_LIMIT)
    data = inputs.training if inputs.labelled or len(inputs.validation) < 2 else inputs.validation  # which has labels
    return (
        seconds_per_epoch(model, inputs.task, data, schedule, patience) * len(inputs.training) / len(data) / processes
    )


def time_scoring(inputs: Inputs) -> float:
    """A share of the training step would not do: for depthwise layers that is many times slower."""
    images = next(inputs.validation.in_order(label=""))[0]
    [timing] = torch_timings([(fast_copy(inputs.model, inputs.example).to(images.device), images)], rounds=2)
    return _UNTIMED * timing.median / 1000 / len(images)
