"""Read and write amounts the way people type them: 3MB, 750k, 50%, 1h30m."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal

from slimcut.errors import SlimcutError

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)"
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_COUNTS = {"k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_SECONDS = {
    **dict.fromkeys(("hours", "hour", "hrs", "hr", "h"), 3600),
    **dict.fromkeys(("minutes", "minute", "mins", "min", "m"), 60),
    **dict.fromkeys(("seconds", "second", "secs", "sec", "s"), 1),
}
_MILLISECONDS = {"us": Decimal("0.001"), "μs": Decimal("0.001"), "ms": Decimal(1), "s": Decimal(1000)}
_LONGEST = 40
_SMALLEST_BARE = 100  # a bare 3 or 0.5 is far more likely to mean 3MB or 50% than three bytes or half a parameter


def _typed(value: object) -> str:
    """In lower case, with full-width and other look-alike characters made plain. Empty if no amount is so long."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    return text if len(text) <= _LONGEST else ""


def _split(value: object) -> tuple[Decimal, str] | None:
    text = _typed(value)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}((,\d{3})+\D*)?", text):  # a single comma before a unit might be a decimal one
        text = text.replace(",", "")
    match = re.fullmatch(_NUMBER + r"\s*([a-zμ]*|%)", re.sub(r"(?<=\d)_(?=\d)", "", text))
    return (Decimal(match[1]), match[2]) if match else None


def _limit(value: object, name: str, units: Mapping[str, int], whole: int, spelling: str) -> int:
    number, unit = _split(value) or (Decimal(0), "")
    if number > 0 and unit == "%":
        return int(number * whole / 100)
    if number > 0 and unit in units:
        return int(number * units[unit])
    if number >= _SMALLEST_BARE and not unit:
        return int(number)
    raise SlimcutError(f"Cannot read {name} {value!r}. Give a positive amount with its unit, such as {spelling}.")


def parse_size(value: object, name: str, whole: int) -> int:
    """Bytes, where a percentage is a share of `whole`."""
    return _limit(value, name, _BYTES, whole, "3MB, 800kB, 3MiB or 50%")


def parse_count(value: object, name: str, whole: int) -> int:
    """Parameters or MACs, where a percentage is a share of `whole`."""
    return _limit(value, name, _COUNTS, whole, "750k, 1.5M or 50%")


def parse_latency(value: object, name: str, whole: float) -> float:
    """Milliseconds, where a percentage is a share of `whole`."""
    number, unit = _split(value) or (Decimal(0), "")
    if number > 0 and unit in ("%", *_MILLISECONDS):
        return float(number) * whole / 100 if unit == "%" else float(number * _MILLISECONDS[unit])
    raise SlimcutError(f"Cannot read {name} {value!r}. Give a positive time with its unit, such as 2ms, 500us or 50%.")


def is_relative(value: object) -> bool:
    return _typed(value).endswith("%")


def parse_share(value: object, name: str) -> float:
    """A share from 0 up to, but not including, 1."""
    number, unit = _split(value) or (Decimal(1), "")
    share = float(number / 100 if unit == "%" else number)
    if unit not in ("", "%") or share >= 1:
        raise SlimcutError(f"Cannot read {name} {value!r}. Give a share under 100%, such as 0.3 or 30%.")
    return share


def parse_points(value: object, name: str) -> float:
    """Points of a metric: 1.5 and 1.5% are the same."""
    number, unit = _split(value) or (Decimal(0), "")
    if unit not in ("", "%") or number <= 0:
        raise SlimcutError(f"Cannot read {name} {value!r}. Give points above 0: 1.0 lets 93% fall to 92%.")
    return float(number)


def parse_duration(value: object, name: str) -> float:
    """Seconds. Only 0 may go without a unit."""
    text = re.sub(r"\s", "", _typed(value))
    part = _NUMBER + f"({'|'.join(_SECONDS)})"
    if text != "0" and not re.fullmatch(f"(?:{part})+", text):
        raise SlimcutError(f"Cannot read {name} {value!r}. Give a time with its unit, such as 90s, 60m or 1h30m.")
    return float(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text)))


def parse_image_size(value: object) -> tuple[int, int]:
    """Height and width."""
    match = re.fullmatch(r"(\d+)(?:\s*[x\u00d7*, ]\s*(\d+))?\s*(?:px)?", _typed(value))
    if not match:
        raise SlimcutError(f"Cannot read the image size {value!r}. Give pixels, as 224, or height x width, as 180x240.")
    return int(match[1]), int(match[2] or match[1])


def format_image_size(size: int | Sequence[int] | None) -> str:
    return str(size) if isinstance(size, int | None) else "x".join(map(str, dict.fromkeys(size)))


def _scaled(amount: int, units: tuple[str, ...], round_up: bool) -> str:
    power = min((len(str(amount)) - 1) // 3, len(units) - 1)
    hundredths = Decimal(amount) * 100 / 1000**power
    return f"{(math.ceil(hundredths) if round_up else round(hundredths)) / 100:g}{units[power]}"


def format_size(size: int, round_up: bool = False) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB"), round_up)


def format_count(count: int, round_up: bool = False) -> str:
    return _scaled(count, ("", "k", "M", "G"), round_up)


def format_latency(ms: float, round_up: bool = False) -> str:
    """To three digits."""
    decimals = max(0, 2 - math.floor(math.log10(ms))) if ms > 0 else 0
    return f"{math.ceil(round(ms * 10**decimals, 6)) / 10**decimals if round_up else ms:.{decimals}f}ms"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
