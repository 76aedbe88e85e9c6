"""Reads lengths of time. Settings and queries both use this parser, so they accept the same spellings."""

import re
from collections.abc import Callable
from decimal import Decimal

from pbtwist.core.text import counted

LENGTHS = "a number and a unit (ms, s, m, h, d, w, mo, y), such as 90s, 1.5d or 1h30m"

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


class AmbiguousLength(ValueError):
    """Minutes or months may be meant."""

    def __init__(self, text: str, number: str) -> None:
        super().__init__(f"{text!r} could mean minutes or months; write {number}min or {number}mo")


def parse_seconds(text: str) -> Decimal:
    """Return the exact number of seconds in "500ms", "1.5 hours" or "1h30m". Any other text raises ValueError.

    A month is 30 days, and a year 365. Case doesn't matter, except that many tools write months as a capital M.
    """
    return _total(text, lambda number, unit: unit == "M")


def parse_retention(text: str) -> Decimal:
    """Like `parse_seconds`, but refuse "6m" too: to take months for minutes would delete nearly all rows."""
    return _total(text, lambda number, unit: unit == "M" or (unit == "m" and Decimal(number) < 60))


def in_words(seconds: float) -> str:
    """Return "90 days", or "1 hour 30 minutes"."""
    words, left = [], Decimal(str(seconds))
    for unit in ("day", "hour", "minute"):
        count, left = divmod(left, _SECONDS_IN[unit])
        words += [counted(int(count), unit)] * bool(count)
    return " ".join(words + [f"{left.normalize():f} second{'s' * (left != 1)}"] * bool(left or not words))


def _total(text: str, may_be_months: Callable[[str, str], bool]) -> Decimal:
    parts = _PART.findall(text) if re.fullmatch(f"(?:{_PART.pattern})+", text.strip()) else []
    if not parts or any(unit.lower() not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f"{text!r} is not a length of time: write {LENGTHS}")
    units = [_SECONDS_IN[unit.lower()] for _, unit in parts]
    for place, (number, unit) in enumerate(parts):
        # It is minutes after hours, as in 1h30m, or before seconds alone, as in 6m30s. In 6M12h it may be months.
        is_minutes = 3600 in units[:place] or max(units[place + 1 :], default=0) == 1
        if may_be_months(number, unit) and not is_minutes:
            raise AmbiguousLength(text, number)
    return sum((Decimal(number) * unit for (number, _), unit in zip(parts, units, strict=True)), Decimal())
