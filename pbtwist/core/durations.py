"""Reads lengths of time. Settings and queries both use this parser, so they accept the same spellings."""

import re
from decimal import Decimal

_DAY = 86400
_UNITS: dict[str, Decimal | int] = {
    "ns nanosecond": Decimal("1e-9"),
    "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s microsecond": Decimal("1e-6"),
    "ms msec millisecond": Decimal("1e-3"),
    "s sec second": 1,
    "m min minute": 60,
    "h hr hour": 3600,
    "d day": _DAY,
    "w wk week": 7 * _DAY,
    "mo month": 30 * _DAY,
    "y yr year": 365 * _DAY,
}
"""Each unit's first spelling is its symbol, and the others may have a plural."""
_SECONDS_IN = {
    spelling: seconds
    for names, seconds in _UNITS.items()
    for spelling in (*names.split(), *(f"{word}s" for word in names.split()[1:]))
}
_PART = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*+([^\W\d]++)[\s,]*+")


def parse_seconds(text: str) -> Decimal:
    """Return the exact number of seconds in "500ms", "1.5 hours" or "1h30m". Any other text raises ValueError.

    A month is 30 days, and a year 365.
    """
    lower = text.lower().strip()
    parts = _PART.findall(lower) if re.fullmatch(f"(?:{_PART.pattern})+", lower) else []
    if not parts or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(
            f"{text!r} is not a length of time: write a number and a unit (ms, s, m, h, d, w, mo, y),"
            " such as 90s, 1.5d or 1h30m"
        )
    return sum((Decimal(number) * _SECONDS_IN[unit] for number, unit in parts), Decimal())
