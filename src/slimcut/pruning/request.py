"""What to cut: a budget or one classic selector, with the options that qualify it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slimcut.errors import SlimcutError
from slimcut.pruning.budget import Budget
from slimcut.pruning.score.criteria import FROM_DATA, FROM_WEIGHTS
from slimcut.units import parse_share

RECOVERIES = ("refit", "bn", "none")
CHANNELS, DEPTH, RESOLUTION = WAYS = "channels", "depth", "resolution"


def parse_ways(given: Sequence[str]) -> tuple[str, ...]:
    """From names, or from one text with commas."""
    names = {each.strip().lower() for each in (given if isinstance(given, str) else ",".join(given)).split(",")} - {""}
    if not names or not names <= set(WAYS):
        raise SlimcutError(f"What may be cut is one or more of {', '.join(WAYS)}; not {given!r}.")
    return tuple(way for way in WAYS if way in names)


@dataclass(frozen=True)
class Request:
    budget: Budget = field(default_factory=Budget)
    ratio: float | str | Mapping[str, float | str] | None = None
    threshold: float | None = None
    scope: str = "global"
    protect: Sequence[str] = ()
    round_to: int | None = None
    criterion: str | None = None
    recovery: str | None = None
    cut: Sequence[str] | None = None  # of WAYS; None is channels, and depth too where it can be weighed

    def __post_init__(self) -> None:
        if bool(self.budget) + (self.ratio is not None) + (self.threshold is not None) != 1:
            raise SlimcutError(
                "Say how much to cut in exactly one way: a budget (max size, params, MACs or latency, or several "
                "of them), a ratio, or a threshold."
            )
        if self.scope not in ("global", "layer"):
            raise SlimcutError(f"The scope is 'global' or 'layer', not {self.scope!r}.")
        if self.threshold is not None and not (isinstance(self.threshold, int | float) and self.threshold > 0):
            raise SlimcutError(f"The threshold must be a number above 0, such as 0.01, not {self.threshold!r}.")
        if self.round_to is not None and not (isinstance(self.round_to, int) and self.round_to >= 1):
            raise SlimcutError(f"Widths are rounded to a whole number from 1 up, not {self.round_to!r}.")
        for name, known in (("criterion", (*FROM_DATA, *FROM_WEIGHTS)), ("recovery", RECOVERIES)):
            if getattr(self, name) not in (*known, None):
                raise SlimcutError(f"The {name} is one of {', '.join(known)}, not {getattr(self, name)!r}.")
        if self.threshold is not None and self.criterion not in ("gamma", None):
            raise SlimcutError(f"A threshold compares gammas. Give the {self.criterion} criterion a budget or a ratio.")
        if isinstance(self.protect, str):
            object.__setattr__(self, "protect", (self.protect,))
        self.shares()
        if self.cut is not None:
            object.__setattr__(self, "cut", parse_ways(self.cut))
            if self.cut != (CHANNELS,) and not self.weighs(has_data=True):
                raise SlimcutError(
                    "Depth and resolution are weighed against channels by their harm for a budget. Give a budget, with "
                    "the global scope and the reconstruction criterion, or cut only channels."
                )

    def weighs(self, has_data: bool) -> bool:
        """Whether channels are priced in a unit that the other ways can be compared with."""
        return has_data and bool(self.budget) and self.scope == "global" and self.criterion in (None, "reconstruction")

    def ways(self, has_data: bool) -> Sequence[str]:
        if self.cut not in (None, (CHANNELS,)) and not has_data:
            raise SlimcutError("Depth and resolution need `data`: batches of inputs, with or without labels.")
        mends = self.weighs(has_data) and self.recovery in (None, "refit")
        return self.cut or ((CHANNELS, DEPTH) if mends else (CHANNELS,))

    def methods(self, has_data: bool) -> tuple[str, str]:
        """The criterion and the recovery: as asked, or else the best that is possible."""
        criterion = self.criterion or ("reconstruction" if has_data and self.threshold is None else "gamma")
        recovery = self.recovery or ("refit" if has_data else "none")
        if not has_data and (criterion in FROM_DATA or recovery != "none"):
            needy = f"{criterion} criterion" if criterion in FROM_DATA else f"{recovery} recovery"
            raise SlimcutError(f"The {needy} needs `data`: batches of inputs, with or without labels.")
        return criterion, recovery

    def shares(self) -> float | dict[str, float] | None:
        """The ratio as numbers."""
        if isinstance(self.ratio, Mapping):
            return {name: parse_share(share, f"the ratio of {name}") for name, share in self.ratio.items()}
        return None if self.ratio is None else parse_share(self.ratio, "the ratio")
