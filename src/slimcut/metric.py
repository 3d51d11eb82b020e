"""What a score measures, and how to show and compare it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Metric:
    """The unit "%" marks a share from 0 to 1, of which 0.01 is a point. In any other unit a point is 1."""

    name: str
    unit: str = ""
    higher_is_better: bool = True

    @property
    def is_share(self) -> bool:
        return self.unit == "%"

    @property
    def title(self) -> str:
        return self.name.capitalize() if self.name.islower() else self.name

    def show(self, score: float, decimals: int = 1) -> str:
        return f"{score:.{decimals}%}" if self.is_share else self.show_points(score)

    def show_points(self, points: float, decimals: int = 2, sign: str = "") -> str:
        if self.is_share:
            return f"{points:{sign}.{decimals}f} points"
        return f"{points:{sign}{',.0f' if abs(points) >= 1000 else '.4g'}} {self.unit}".strip()

    @property
    def of_a_class(self) -> str:
        """mIoU is the mean of each class's IoU."""
        return self.name[1:] if self.name[:1] == "m" and self.name[1:2].isupper() else self.title

    def as_agreement(self) -> "Metric":
        """The same measure, with the original's outputs in the place of labels."""
        return replace(self, name="agreement" if self.higher_is_better else "disagreement")

    @property
    def is_agreement(self) -> bool:
        return self == self.as_agreement()

    def points(self, difference: float) -> float:
        return 100 * difference if self.is_share else difference

    def lost(self, before: float, after: float) -> float:
        """In points, and negative if `after` is the better."""
        return self.points(before - after if self.higher_is_better else after - before)

    def fall(self, before: float, after: float) -> float:
        """The loss on one scale for all metrics: as a share of the whole range, or else of `before`."""
        return self.lost(before, after) / (100 if self.is_share else abs(before) + 1e-30)

    def worsened(self, before: float, after: float) -> str:
        verb, amount = "fell" if self.higher_is_better else "rose", self.show_points(self.lost(before, after), 1)
        return f"{self.name} {verb} by {amount}, from {self.show(before)} to {self.show(after)}"


ACCURACY = Metric("accuracy", "%")
