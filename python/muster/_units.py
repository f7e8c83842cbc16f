"""Sizes and durations, as the `muster` command reads them."""

from __future__ import annotations

import re
from decimal import Decimal

# A smaller number without a unit was probably meant as megabytes.
_SURELY_BYTES = 16 << 20
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millis"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "wk", "wks", "week", "weeks"), 604_800),
}
_PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", re.ASCII)


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)[ \t]*((?:([kmgtpe])(i?))?b?)", str(size).strip().lower(), re.ASCII)
    if not match or (not match[2] and 0 < Decimal(match[1]) < _SURELY_BYTES):
        raise ValueError(f"expected a size with a unit, such as 512MiB or 4G, not {size!r}")
    return int(Decimal(match[1]) * (1024 if match[4] else 1000) ** " kmgtpe".index(match[3] or " "))


def parse_duration(text: str) -> float:
    """In seconds."""
    parts = _PART.findall(text.lower())
    if not parts or _PART.sub("", text.lower()) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f"expected a duration with its unit, such as 10s or 1h 30m, not {text!r}")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def to_ms(seconds: float, least: int = 0) -> int:
    if (ms := round(float(seconds) * 1000)) < least:
        raise ValueError(f"{seconds} seconds is too short")
    return ms
