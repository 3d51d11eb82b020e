"""A recipe's settings as checked values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from slimcut.deploy.target import Target
from slimcut.errors import SlimcutError
from slimcut.pruning.budget import ARGUMENTS, Budget
from slimcut.pruning.request import CHANNELS, Request, parse_ways
from slimcut.training.schedule import Schedule
from slimcut.units import parse_duration, parse_points, parse_share

LEVELS = {
    "remove_params": "params",
    "remove_channels": "channels",
    "remove_macs": "macs",
    "remove_latency": "latency_ms",
}
SELECTORS = (*ARGUMENTS, "ratio", "threshold")


@dataclass(frozen=True)
class Pruning:
    scope: str
    protect: tuple[str, ...]
    protect_first: int
    rounds: tuple[float | str, ...]
    max_rounds: int
    max_size: int | str | None = None
    max_params: int | str | None = None
    max_macs: int | str | None = None
    max_latency: str | float | None = None
    ratio: float | str | dict[str, float | str] | None = None
    threshold: float | None = None
    round_to: int | None = None
    min_accuracy: float | str | None = None
    max_drop: float | str | None = None
    criterion: str | None = None
    recovery: str | None = None
    calibration: int | None = None
    cut: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.rounds and (self.ratio is not None or self.threshold is not None):
            raise SlimcutError("Rounds have ratios of their own. Combine them with a budget, not a ratio or threshold.")
        if self.max_rounds < 1 or self.protect_first < 0 or 0 in self.round_ratios:
            raise SlimcutError("max_rounds and each round's ratio must be above 0, and protect_first 0 or more.")
        if self.floor is not None and not self.rounds:
            raise SlimcutError("An accuracy floor stops rounds of pruning. Add them, as in --rounds 30%,20%.")
        if self.points is not None and (self.rounds or self.ratio is not None or self.threshold is not None):
            raise SlimcutError(
                "--max-drop finds its own cut. Combine it with a budget, not a ratio, threshold or rounds."
            )
        if self.calibration is not None and self.calibration < 1:
            raise SlimcutError(f"Calibration needs at least 1 image, not {self.calibration}.")
        if self.cut is not None:
            object.__setattr__(self, "cut", parse_ways(self.cut))
        if self.cut not in (None, (CHANNELS,)) and (
            self.rounds or self.ratio is not None or self.threshold is not None
        ):
            raise SlimcutError(
                "Rounds, ratios and thresholds count channels. For --cut depth or resolution, give a budget."
            )
        self.request()

    @property
    def selector(self) -> dict[str, Any]:
        """The budget, ratio or threshold."""
        return {key: getattr(self, key) for key in SELECTORS if getattr(self, key) is not None}

    @property
    def cuts(self) -> bool:
        return bool(self.selector or self.rounds or self.points)

    @property
    def round_ratios(self) -> list[float]:
        return [parse_share(ratio, "the ratio of a round") for ratio in self.rounds]

    @property
    def floor(self) -> float | None:
        return None if self.min_accuracy is None else parse_share(self.min_accuracy, "the accuracy floor")

    @property
    def points(self) -> float | None:
        return None if self.max_drop is None else parse_points(self.max_drop, "the accuracy drop")

    @cached_property
    def budget(self) -> Budget:
        return Budget.parse(**self.selector)

    def request(self, **selector: Any) -> Request:
        """With the recipe's options: another selector, or else its first cut, or a stand-in if a search will choose."""
        options = {key: getattr(self, key) for key in ("scope", "protect", "round_to", "criterion", "recovery")}
        if not selector and self.selector:
            selector = {"budget": self.budget, "ratio": self.ratio, "threshold": self.threshold}
        if not selector and not self.rounds:
            selector = (
                {"budget": Budget(shares={"params": 0.5})} if self.cut not in (None, (CHANNELS,)) else {"ratio": 0.5}
            )
        return Request(**options, **selector or {"ratio": self.rounds[0]}, cut=(CHANNELS,) if self.rounds else self.cut)


@dataclass(frozen=True)
class Sweep:
    train: bool  # whether sparse training comes first
    remove_params: tuple[float | str, ...] | None = None
    remove_channels: tuple[float | str, ...] | None = None
    remove_macs: tuple[float | str, ...] | None = None
    remove_latency: tuple[float | str, ...] | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, key) is not None for key in LEVELS) > 1:
            raise SlimcutError(
                "A sweep's levels are shares of the parameters, channels, MACs or latency. Give only one list."
            )
        if not self.levels or not self.levels[0]:
            raise SlimcutError("A sweep needs levels above 0, such as 30%,50%,70%.")

    @property
    def unit(self) -> str:
        return next((unit for key, unit in LEVELS.items() if getattr(self, key) is not None), "params")

    @property
    def levels(self) -> list[float]:
        given = (level for key in LEVELS for level in getattr(self, key) or ())
        return sorted({round(parse_share(level, "a sweep's level"), 6) for level in given})


@dataclass(frozen=True)
class Recipe:
    time: str
    shrink: bool  # whether a budget is reached during training, where that is possible
    start_width: str
    time_share: float  # of the training time, the part before the cut
    train: Schedule
    prune: Pruning
    finetune: Schedule
    sweep: Sweep
    deploy: Target

    def __post_init__(self) -> None:
        if self.start_width not in ("auto", "full"):
            raise SlimcutError(f"start_width is 'auto' or 'full', not {self.start_width!r}.")
        if not 0 < self.time_share < 1:
            raise SlimcutError(f"time_share must lie between 0 and 1, not {self.time_share}.")
        _ = self.seconds

    @property
    def seconds(self) -> float | None:
        return None if self.time in ("auto", "none") else parse_duration(self.time, "the time")

    @property
    def shrinks(self) -> bool:
        prune = self.prune
        searches = prune.rounds or prune.points or not prune.budget or prune.cut not in (None, (CHANNELS,))
        return self.shrink and not searches and self.trains(self.train)

    def trains(self, schedule: Schedule) -> bool:
        return self.seconds != 0 and schedule.epochs > 0
