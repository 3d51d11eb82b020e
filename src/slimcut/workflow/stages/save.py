"""The end of a command that runs one stage: write the safetensors file, and measure it in PyTorch."""

from dataclasses import asdict, dataclass, field, replace

import msgspec

from slimcut.api import measure, save
from slimcut.card import card_of, example_for
from slimcut.deploy.files import write_atomically
from slimcut.deploy.store import load
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.result import Figures
from slimcut.tasks.evaluation import evaluate
from slimcut.units import format_latency
from slimcut.workflow.measuring import scores_of, write_for_ultralytics
from slimcut.workflow.rundir.folder import unpruned_beside
from slimcut.workflow.runner import Runner, Stage, State
from slimcut.workflow.stages.conclude import conclude
from slimcut.workflow.stages.search import overshoot


@dataclass(frozen=True, kw_only=True)
class Save(Stage):
    name: str = "save"
    cuts: bool = False  # whether the stage before it does
    budget: Budget = field(default_factory=Budget)
    points: float | None = None

    def run(self, state: State, runner: Runner) -> State:
        path, exporter, inputs = runner.folder.models[".safetensors"], runner.exporter, runner.inputs
        write_atomically(runner.folder.place(path), exporter.saved(state.model))
        paths = [path]
        if inputs.card.detector and not runner.folder.single:
            write_for_ultralytics(state.model, runner.folder.place(path).with_suffix(""))
            paths.insert(0, path.with_suffix(".pt"))
        if self.cuts:
            save(inputs.model, runner.folder.place(unpruned_beside(path)))
        given, made = (evaluate(inputs.task, each, inputs.at(each).reported) for each in (inputs.model, state.model))
        old = {"score": given.score, "score_error": given.error, "trained": inputs.card.trained}
        new, state = {"score": made.score}, state.reported_as(made.score)
        failure = state.failure or overshoot(self.points, scores_of(given), scores_of(made), given.counts, inputs)
        if limit := self.budget.limits.get("latency_ms"):  # such a budget is one on the exported file
            kind = "predicted" if exporter.profile else "runtime" if exporter.target.engine.convert else "onnx"
            key = f"{kind}_latency_ms"
            old[key], new[key] = exporter.uncut_ms, exporter.latency(state.model)
            if new[key] > limit:
                failure = f"Timed again, it takes {format_latency(new[key])}, over {format_latency(limit)}."
        if exporter.target.precision == "int8":
            log.info(
                "The model stays fp32 and trainable. `slimcut export --precision int8` writes the file that is int8."
            )
        before, after = (
            msgspec.convert(
                asdict(measure(model, example_for(card_of(model), 1)))
                | figures
                | {"image_size": card_of(model).image_size},
                Figures,
            )
            for model, figures in ((inputs.model, old), (load(runner.folder.place(path), inputs.uncut), new))
        )
        return conclude(replace(state, failure=failure), runner, paths, before=before, after=after)
