"""Reads lengths of time. Settings and queries both use this parser, so they accept the same spellings."""

import re
from decimal import Decimal

_SECONDS_IN: dict[str, Decimal | int] = {"ms": Decimal("0.001"), "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = rf"(\d{{1,20}}(?:\.\d{{1,20}})?)({'|'.join(_SECONDS_IN)})"


def parse_seconds(text: str) -> Decimal:
    """Return the exact number of seconds in "500ms", "1.5 H" or "1h30m". Any other text raises ValueError."""
    compact = "".join(text.lower().split())
    if not re.fullmatch(f"(?:{_PART})+", compact):
        raise ValueError(
            f"{text!r} is not a length of time: write a number and a unit ({', '.join(_SECONDS_IN)}),"
            " such as 90s, 1.5d or 1h30m"
        )
    return sum((Decimal(number) * _SECONDS_IN[unit] for number, unit in re.findall(_PART, compact)), Decimal())
