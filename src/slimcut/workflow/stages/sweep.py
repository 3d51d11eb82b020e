"""Cut one model at several levels from one scoring pass, and judge the usual acceptance test."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec

from slimcut.metric import Metric
from slimcut.progress import log
from slimcut.pruning.budget import Budget
from slimcut.pruning.request import Request
from slimcut.result import Check, Figures
from slimcut.workflow.measuring import keep_masks, measure_files, precision_warnings, timed
from slimcut.workflow.runner import Runner, Stage, State
from slimcut.workflow.settings import Recipe
from slimcut.workflow.stages.conclude import conclude_with_report
from slimcut.workflow.stages.cut import Cut
from slimcut.workflow.stages.finetune import Finetune

_FALLS = {"params": "parameters fall", "macs": "MACs fall", "latency_ms": "latency falls"}
_LIMITS = {0.3: 2.0, 0.5: 5.0}  # by level, what a cut must lose less than: points of a share, or else percent


def level_request(recipe: Recipe, level: float) -> Request:
    if recipe.sweep.unit == "channels":
        return recipe.prune.request(ratio=level)
    return recipe.prune.request(budget=Budget(shares={recipe.sweep.unit: 1 - level}))


@dataclass(frozen=True, kw_only=True)
class ScoreChannels(Stage):
    name: str = "score the channels"
    cut: Cut

    def run(self, state: State, runner: Runner) -> State:
        log.info("Scoring the channels...")
        start, mixer = time.monotonic(), self.cut.mixer(state.model, runner.inputs, runner.exporter)
        mixer.pruner.scores(self.cut.request)
        return replace(state, scored=(mixer, time.monotonic() - start))


@dataclass(frozen=True, kw_only=True)
class Level(Stage):
    level: float
    cut: Cut
    finetune: Finetune | None
    export: float  # seconds

    @classmethod
    def of(cls, level: float, cut: Cut, finetune: Finetune | None, export: float) -> "Level":
        name, key = f"level {100 * level:g}%", f"level_{100 * level:g}".replace(".", "_")
        finetune = finetune and replace(finetune, name=f"{name} fine-tune", key=f"{key}_finetune")
        overhead = cut.overhead + export + (finetune.overhead if finetune else 0)
        demand = finetune.demand if finetune else None
        cut = replace(cut, name=name, key=key)
        return cls(name=name, overhead=overhead, demand=demand, level=level, cut=cut, finetune=finetune, export=export)

    def run(self, state: State, runner: Runner) -> State:
        cut, folder, inputs = runner.perform(self.cut, state), runner.folder, runner.inputs
        runner.warn(*cut.made.warnings)
        tuned = runner.perform(self.finetune, cut, self.export) if self.finetune else cut
        stem = folder.root / "levels" / f"remove-{100 * self.level:g}"
        where = folder.place(stem), self.cut.key
        found = measure_files(tuned.model, *where, inputs, runner.exporter, runner.journal, bool(runner.clock.limit))
        runner.warn(*precision_warnings(found.figures, inputs))
        details = [msgspec.structs.asdict(each.made.details) for each in (cut, tuned)]
        figures = msgspec.structs.replace(
            found.figures,
            **{key: value for each in details for key, value in each.items() if value not in (None, [], {})},
            level=self.level,
            limit=_LIMITS.get(self.level),
            val_score_recovered=cut.score,
            files=[
                folder.as_typed(stem) + suffix for suffix in (*found.suffixes, *[".pt"] * bool(inputs.card.detector))
            ],
            masks=keep_masks(state.model, tuned.model, inputs),
        )
        return replace(state, measured=(*state.measured, replace(found, figures=figures)))


@dataclass(frozen=True, kw_only=True)
class Compare(Stage):
    name: str = "compare and report"
    unit: str

    def run(self, state: State, runner: Runner) -> State:
        metric, ((whole, *others), latency, _) = runner.inputs.task.metric, timed(state.measured, runner.exporter)
        rows = [
            msgspec.structs.replace(
                row,
                points_lost=round(metric.lost(whole.score, row.score), 9),
                params_removed=1 - row.params / whole.params,
                compression=whole.params / row.params,
            )
            for row in (msgspec.structs.replace(whole, level=0, channels_removed=0), *others)
        ]
        checks = acceptance(rows, metric, "params" if self.unit == "channels" else self.unit)
        verdicts = {check.passed for check in checks}
        return conclude_with_report(
            *(state, runner, state.measured[-1], ["sweep.csv", "result.json", "levels"]),
            before=rows[0],
            levels=rows[1:],
            levels_of=self.unit,
            latency=latency,
            checks=checks,
            accepted=False if False in verdicts else None if None in verdicts else True,
            scoring_seconds=state.scored and state.scored[1],
        )


def acceptance(rows: Sequence[Figures], metric: Metric, key: str = "params") -> list[Check]:
    """`rows` starts with the uncut model, and `key` is the cost that the levels lower."""
    lost = {row.level: round(100 * metric.fall(rows[0].score, row.score), 9) for row in rows}
    unit = " points" if metric.is_share else "%"
    checks = [
        Check(f"under {limit:g}{unit} lost at {level:.0%}", lost[level] < limit if level in lost else None)
        for level, limit in _LIMITS.items()
    ]
    return [
        *checks,
        Check(
            f"{_FALLS[key]} at each level", all(getattr(new, key) < getattr(old, key) for old, new in pairwise(rows))
        ),
    ]
