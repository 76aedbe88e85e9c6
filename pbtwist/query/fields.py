"""Parses a select field: `name`, `FUNCTION(name)` or `T=seconds`, then perhaps `* NUMBER` and `AS name`."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from pbtwist.core.text import suggestions
from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.times import SECOND

FUNCTIONS = ("SUM", "MIN", "MAX", "AVG", "COUNT", "COUNT_DISTINCT", "PERCENTILES", "CLASS", "RATE", "INCREASE")
BUCKET = "T="
MAX_LENGTH = 4096

_FIELD = re.compile(
    r"""(?: T \s*+ = \s*+ (?P<seconds> \d{1,11} (?:\.\d{1,6})? )
          | (?P<function> \w++ ) \s*+ \( \s*+ (?P<argument> [^\s()]++ ) \s*+ \)
          | (?P<name> [^\s()*=]++ ) )
        (?: \s*+ \* \s*+ (?P<factor> [-+]? (?:\d{1,18} (?:\.\d{0,18})? | \.\d{1,18}) (?:[eE][-+]?\d\d?)? ) )?
        (?: \s++ (?i:AS) \s++ (?P<alias> .+ ) )?""",
    re.VERBOSE,
)


class SelectedField(NamedTuple):
    key: str  # The answer calls the field this.
    name: str  # This names a column, as the user spelled it.
    function: str | None = None
    bucket: int | None = None  # The length is in microseconds.
    factor: Decimal | None = None
    alias: str | None = None

    @property
    def is_aggregate(self) -> bool:
        return self.function not in (None, "CLASS")


def parse_field(text: str) -> SelectedField:
    match = len(text) <= MAX_LENGTH and _FIELD.fullmatch(text.strip())
    if not match:
        raise QueryError(f"{text[:200]!r} is not a field, such as name, SUM(name), RATE(name) * 8 AS bps or T=60")
    alias, factor = match["alias"], Decimal(match["factor"]) if match["factor"] else None
    if match["seconds"]:
        if not (bucket := int(Decimal(match["seconds"]) * SECOND)):
            raise QueryError(f"{text!r}: a bucket must be longer than 0 seconds")
        return SelectedField(alias or BUCKET, "T", None, bucket, factor, alias)
    function = match["function"] and match["function"].upper()
    if function and function not in FUNCTIONS:
        raise BadField(f"{text!r}: there is no function {match['function']}; try {suggestions(function, FUNCTIONS)}")
    return SelectedField(alias or text, match["argument"] or match["name"], function, None, factor, alias)


def split_fields(texts: Iterable[str]) -> list[str]:
    """In a URL or on a command line, commas may separate fields."""
    return [field.strip() for text in texts for field in text.split(",") if field.strip()]
