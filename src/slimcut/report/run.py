"""A run's result and settings, as the page and the plots read them. What a run did not record is simply absent."""

import math
from dataclasses import dataclass

from slimcut.metric import ACCURACY, Metric
from slimcut.result import Details, Epoch, Examples, Figures, Result, Setup, metric_of

_Z = 1.96


def interval(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    pull = _Z**2 / images
    centre, reach = accuracy + pull / 2, _Z * math.sqrt(accuracy * (1 - accuracy) / images + pull / (4 * images))
    return max(0, (centre - reach) / (1 + pull)), min(1, (centre + reach) / (1 + pull))


@dataclass(frozen=True)
class Step:
    """The score at one point of the run, on the validation and on the reported images."""

    name: str
    validation: float | None
    reported: float | None


@dataclass(frozen=True)
class ClassRow:
    number: int
    name: str
    images: int
    scores: dict[str, float]  # by model, with the result's last

    @property
    def after(self) -> float:
        return [*self.scores.values()][-1]


@dataclass(frozen=True)
class Run:
    result: Result
    setup: Setup
    examples: Examples | None = None

    @property
    def metric(self) -> Metric:
        return metric_of(self.result)

    @property
    def before(self) -> Figures:
        return self.result.before

    @property
    def levels(self) -> list[Figures]:
        """Those of a sweep."""
        return self.result.levels

    @property
    def swept(self) -> str:
        """The cost that a sweep's levels lower."""
        return self.result.levels_of if self.result.levels_of in ("macs", "latency_ms") else "params"

    @property
    def afters(self) -> dict[str, Figures]:
        return (
            {"after": self.result.after}
            if self.result.after
            else {f"{each.level:.0%} level": each for each in self.levels}
        )

    @property
    def after(self) -> Figures:
        """For a sweep, its deepest level."""
        return [*self.afters.values()][-1]

    @property
    def starts_trained(self) -> bool:
        return self.before.trained is not False

    @property
    def stages(self) -> list[tuple[str, Details]]:
        """In a sweep, each level follows as a stage that may both cut and train."""
        return [*((each.name, each) for each in self.result.stages), *(self.afters.items() if self.levels else ())]

    @property
    def epochs(self) -> list[Epoch]:
        return [epoch for _, stage in self.stages for epoch in stage.epochs]

    def interval(self, model: Figures) -> tuple[float, float] | None:
        """At 95%, for the choice of images."""
        if self.metric == ACCURACY:
            return interval(model.score, self.result.images)
        if model.score_error is None:
            return None
        low, high = model.score - _Z * model.score_error, model.score + _Z * model.score_error
        return (max(0, low), min(1, high)) if self.metric.is_share else (low, high)

    @property
    def steps(self) -> list[Step]:
        steps = []
        if self.starts_trained and not self.before.sparsified:
            steps.append(Step("as given", self.before.val_score, self.before.score))
        for stage in self.result.stages:
            name = stage.name + ": not kept" * (stage.kept is False)
            if stage.val_score_right_after_cut is not None and stage.recovery != "none":
                steps.append(Step(f"{name}: just cut", stage.val_score_right_after_cut, None))
                name = f"{name}: recovered"
            steps.append(Step(name, stage.val_score, stage.score))
        for name, each in self.afters.items():
            exported = f"exported as {each.precision or 'fp32'}"
            if self.levels:
                exported = f"{name}: {'fine-tuned, ' * bool(each.epochs)}exported"
                steps.append(Step(f"{name}: just cut", each.val_score_right_after_cut, None))
                if each.recovery != "none":
                    steps.append(Step(f"{name}: recovered", each.val_score_recovered, None))
            if each.onnx_bytes:
                steps.append(Step(exported, each.val_score, each.score))
        return steps

    @property
    def classes(self) -> list[ClassRow]:
        """Each one that has images, the worst in the result first."""
        models = {**({"before": self.before} if self.starts_trained else {}), **self.afters}
        rows = [
            ClassRow(
                number, each.name, each.images, {name: model.by_class[number] or 0.0 for name, model in models.items()}
            )
            for number, each in enumerate(self.result.classes)
            if each.images
        ]
        return sorted(rows, key=lambda row: self.metric.lost(row.after, 0))
