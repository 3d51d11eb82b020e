"""What to cut: a budget or one classic selector, with the options that qualify it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slimcut.errors import SlimcutError
from slimcut.pruning.budget import Amount
from slimcut.units import parse_share


@dataclass(frozen=True)
class Request:
    max_size: Amount | None = None
    max_params: Amount | None = None
    max_macs: Amount | None = None
    ratio: float | str | Mapping[str, float | str] | None = None
    threshold: float | None = None
    scope: str = "global"
    protect: Sequence[str] = ()
    round_to: int | None = None

    def __post_init__(self) -> None:
        if self.has_budget + (self.ratio is not None) + (self.threshold is not None) != 1:
            raise SlimcutError(
                "Say how much to cut in exactly one way: a budget (max size, max params, max MACs, or several of "
                "them), a ratio, or a threshold."
            )
        if self.scope not in ("global", "layer"):
            raise SlimcutError(f"The scope is 'global' or 'layer', not {self.scope!r}.")
        if self.threshold is not None and not (isinstance(self.threshold, int | float) and self.threshold > 0):
            raise SlimcutError(f"The threshold must be a number above 0, such as 0.01, not {self.threshold!r}.")
        if self.round_to is not None and not (isinstance(self.round_to, int) and self.round_to >= 1):
            raise SlimcutError(f"Widths are rounded to a whole number from 1 up, not {self.round_to!r}.")
        if isinstance(self.protect, str):
            object.__setattr__(self, "protect", (self.protect,))
        self.shares()

    @property
    def has_budget(self) -> bool:
        return (self.max_size, self.max_params, self.max_macs) != (None, None, None)

    def shares(self) -> float | dict[str, float] | None:
        """The ratio as numbers."""
        if isinstance(self.ratio, Mapping):
            return {name: parse_share(share, f"the ratio of {name}") for name, share in self.ratio.items()}
        return None if self.ratio is None else parse_share(self.ratio, "the ratio")
