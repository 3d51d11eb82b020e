"""A run's JSON, as the page and the plots read it. What a run did not record is simply absent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_Z = 1.96

Figures = Mapping[str, Any]


def interval(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    pull = _Z**2 / images
    centre, reach = accuracy + pull / 2, _Z * math.sqrt(accuracy * (1 - accuracy) / images + pull / (4 * images))
    return max(0, (centre - reach) / (1 + pull)), min(1, (centre + reach) / (1 + pull))


@dataclass(frozen=True)
class Step:
    """Accuracy at one point of the run, on the validation and on the reported images."""

    name: str
    validation: float | None
    reported: float | None


@dataclass(frozen=True)
class Run:
    result: Figures
    config: Figures

    @property
    def before(self) -> Figures:
        before: Figures = self.result["before"]
        return before

    @property
    def levels(self) -> list[Figures]:
        """Those of a sweep."""
        return list(self.result.get("levels", ()))

    @property
    def afters(self) -> dict[str, Figures]:
        return {f"{level['level']:.0%} level": level for level in self.levels} or {"after": self.result["after"]}

    @property
    def after(self) -> Figures:
        """For a sweep, its deepest level."""
        return [*self.afters.values()][-1]

    @property
    def starts_trained(self) -> bool:
        return bool(self.before.get("trained", True))

    @property
    def stages(self) -> list[Figures]:
        """In a sweep, each level follows as a stage that may both cut and train."""
        return [*self.result["stages"], *({**each, "name": name} for name, each in self.afters.items() if self.levels)]

    @property
    def epochs(self) -> list[Figures]:
        return [epoch for stage in self.stages for epoch in stage.get("epochs", ())]

    @property
    def steps(self) -> list[Step]:
        steps = []
        if self.starts_trained and not self.before.get("sparsified"):
            steps.append(Step("as given", self.before.get("val_accuracy"), self.before["accuracy"]))
        for stage in self.result["stages"]:
            name = stage["name"] + ": not kept" * (not stage.get("kept", True))
            if "val_accuracy_right_after_cut" in stage and stage.get("recovery") != "none":
                steps.append(Step(f"{name}: just cut", stage["val_accuracy_right_after_cut"], None))
                name = f"{name}: recovered"
            steps.append(Step(name, stage["val_accuracy"], stage["accuracy"]))
        for name, each in self.afters.items():
            if self.levels:
                steps.append(Step(f"{name}: just cut", each["val_accuracy_right_after_cut"], None))
                if each["recovery"] != "none":
                    steps.append(Step(f"{name}: recovered", each["val_accuracy_recovered"], None))
            if "onnx_bytes" in each:
                exported = (
                    f"{name}: {'fine-tuned, ' * ('epochs' in each)}exported"
                    if self.levels
                    else f"exported as {each.get('precision', 'fp32')}"
                )
                steps.append(Step(exported, each.get("val_accuracy"), each["accuracy"]))
        return steps

    @property
    def classes(self) -> list[Figures]:
        """Each one that has images, with its `number` and an accuracy for every model; the worst `after` first."""
        models = {**({"before": self.before} if self.starts_trained else {}), **self.afters}
        rows = [
            {
                **each,
                "number": number,
                "accuracies": {
                    name: model["right_by_class"][number] / each["images"] for name, model in models.items()
                },
            }
            for number, each in enumerate(self.result.get("classes", ()))
            if each["images"]
        ]
        return sorted(rows, key=lambda row: [*row["accuracies"].values()][-1])
