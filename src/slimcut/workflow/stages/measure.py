"""Measure the model that the result is compared with."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from slimcut.deploy.exporter import Exporter
from slimcut.deploy.target import Target
from slimcut.workflow.measuring import measure_files
from slimcut.workflow.runner import Runner, Stage, State


@dataclass(frozen=True, kw_only=True)
class Baseline(Stage):
    """Always in fp32, in the same runtime: the model as given, or as it is after sparse training."""

    name: str = "measure before"
    sparsified: bool = False

    def run(self, state: State, runner: Runner) -> State:
        inputs = runner.inputs
        model = state.model if self.sparsified else inputs.model
        target = Target(latency_threads=runner.exporter.threads, runtime=runner.exporter.target.runtime)
        exporter = Exporter(model, inputs.example, target, tracer=runner.exporter.tracer)
        with TemporaryDirectory() as folder:
            before = measure_files(model, Path(folder, "model"), "before", inputs, exporter, runner.journal)
        said = {"trained": inputs.card.trained or self.sparsified, "sparsified": self.sparsified}
        return replace(state, measured=(replace(before, figures=msgspec.structs.replace(before.figures, **said)),))
