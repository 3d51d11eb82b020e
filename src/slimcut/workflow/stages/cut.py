"""One cut, chosen and recovered on the training images."""

import time
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from slimcut.data.batches import Mixed
from slimcut.deploy.exporter import Exporter
from slimcut.errors import NothingCutError, NotMetError
from slimcut.graph.state import copy_with
from slimcut.progress import log, progress_bar
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.mixer import Mixer
from slimcut.pruning.pruner import PROTECT, Pruner
from slimcut.pruning.request import CHANNELS, Request
from slimcut.result import Details, Kind
from slimcut.units import format_count, format_duration
from slimcut.workflow.inputs.reading import Inputs
from slimcut.workflow.measuring import lowered
from slimcut.workflow.rundir.records import Made
from slimcut.workflow.runner import Runner, State, Step, Turn

HARMLESS = 0.005  # of the score
_JUDGED = 0.25  # validation images on which mixes are compared, as a share of the calibration images


@dataclass(frozen=True, kw_only=True)
class Cut(Step):
    kind: Kind = "cut"
    request: Request
    calibration: int  # images
    views: int = 1  # of each, for the refit
    lasting: float = 1  # the share of its harm that is expected to outlast the training after it
    lowers: bool = False  # whether the landing also finds the layers that its file must keep in float

    def mixer(self, model: nn.Module, inputs: Inputs, exporter: Exporter) -> Mixer:
        """On the command's device."""
        example, distance = inputs.example.to(inputs.training.device), inputs.task.distance(inputs.card.activation)
        model = model if example.is_cpu else copy_with(model, {}).to(example.device)
        unseen = Mixed(inputs.validation.drawn(round(_JUDGED * self.calibration)), inputs.seed)
        data = partial(Calibration, inputs.calibration, example, self.calibration, distance, unseen, self.views)
        lower = partial(lowered, inputs=inputs, exporter=exporter, hurried=True)
        gauge = replace(exporter.gauge, lower=lower if self.lowers else None)
        return Mixer(Pruner(model, example, data, gauge=gauge), self.lasting, distance)

    def make(self, state: State, inputs: Inputs, turn: Turn) -> tuple[nn.Module, Made]:
        return self.make_with(
            state.scored[0] if state.scored else self.mixer(state.model, inputs, turn.exporter), self.request, inputs
        )

    def make_with(self, mixer: Mixer, request: Request, inputs: Inputs) -> tuple[nn.Module, Made]:
        log.info("{}: choosing channels by {}, recovery {}...".format(self.name, *request.methods(has_data=True)))
        start, metric = time.monotonic(), inputs.task.metric
        with progress_bar(self.name, self.overhead):
            result = mixer.prune(request)
        seconds, plain = time.monotonic() - start, inputs.validate(result.unrecovered.cpu()).score
        log.info(
            f"{self.name}: {result.channels_removed:.0%} of channels go and {format_count(result.after.params)} "
            f"parameters remain, in {format_duration(seconds)}. Validation {metric.name} is {metric.show(plain)} right "
            f"after the cut."
        )
        for way in (way for way in result.ways if way.way != CHANNELS):
            log.info(f"{self.name} also cuts the {way.way}: {way.what}.")
        details = Details(
            criterion=result.criterion,
            recovery=result.recovery,
            seconds=seconds,
            widths=dict(result.widths),
            channels_removed=result.channels_removed,
            val_score_right_after_cut=plain,
            blocks=list(result.blocks),
            ways=list(result.ways),
            mixes=list(result.mixes),
        )
        model, warnings = result.model.cpu(), list(result.warnings)
        if narrow := [each for each in warnings if each.endswith(PROTECT)]:
            harmless = metric.fall(*(inputs.validate(each).score for each in (mixer.pruner.model, model))) < HARMLESS
            warnings = [each for each in warnings if not (harmless and each in narrow)]
        return model, Made(details, plain if result.recovery == "none" else None, warnings, result.plan.to_json())

    def run(self, state: State, runner: Runner, later: float = 0) -> State:
        try:
            return super().run(state, runner, later)
        except NothingCutError as error:
            if not state.stages:
                raise
            raise NotMetError(
                f"{error} The trained model is in {runner.folder.place(runner.folder.root / 'stages')}."
            ) from error
