"""Turns times, as people type them, into microseconds since 1970. A time that is unclear raises QueryError."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, tzinfo
from decimal import Decimal

from pbtwist.core.durations import parse_seconds
from pbtwist.query.errors import QueryError

SECOND = 1_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_NUMBER = r"\d{1,20}(?:\.\d{1,9})?"
_RELATIVE = re.compile(r"(?:now\s*|(?=-))(?:([-+])(.*))?", re.IGNORECASE)
_DATES = ("%Y %b %d", "%Y/%m/%d", "%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f")


def parse_duration(text: str) -> int:
    """Return the number of microseconds in a length of time such as "1h30m"."""
    try:
        return int(parse_seconds(text) * SECOND)
    except ValueError as error:
        raise QueryError(str(error)) from None


def parse_time(text: str, now: int, unit: int | None, zone: tzinfo | None = UTC, end: bool = False) -> int:
    """A bare number counts in `unit` microseconds, or without one, in the unit that its size suggests.

    A date that names no zone is in `zone`, or without one, in local time. If it has no time of day, it stands for its
    first microsecond, or with `end`, for its last.
    """
    text = text.strip()
    if relative := _RELATIVE.fullmatch(text):
        sign, length = relative.groups()
        return now + (parse_duration(length) * int(f"{sign}1") if sign else 0)
    if re.fullmatch(_NUMBER, text):
        return int(Decimal(text) * (unit or _likely_unit(text)))
    with suppress(ValueError, OverflowError):
        moment, is_day = _parse_date(text)
        moment = datetime.combine(moment, time.max) if is_day and end else moment
        moment = moment.replace(tzinfo=zone) if zone and not moment.tzinfo else moment.astimezone(UTC)
        return (moment - EPOCH) // timedelta(microseconds=1)
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", text):
        raise QueryError(f"{text!r} could have the day or the month first; write it as YYYY-MM-DD")
    raise QueryError(f"{text!r} is not a time, such as now, now-10m, 2026-05-17 or 2026-05-17T14:30:00Z")


def is_relative(text: str) -> bool:
    """Say whether the time counts from now, as `now-10m` and `-10m` do."""
    return bool(_RELATIVE.fullmatch(text.strip()))


def instant_in(value: str, now: int, zone: tzinfo | None, end: bool) -> int | None:
    """If a term's value is a time other than a bare number, return that in nanoseconds, as `parse_time` would."""
    if len(value) > 64 or not re.search(r"(?i)^\s*now|\d{4}[-/ ]| \d{4}", value):
        return None
    with suppress(QueryError):
        first, last = (parse_time(value, now, 1, zone, each) for each in (False, end))
        finer = re.search(r":\d\d\.\d{6}(\d{1,3})", value)
        return last * 1000 + (int(finer[1].ljust(3, "0")) if finer else 999 * (last > first))
    return None


def _likely_unit(number: str) -> Decimal:
    """Return the microseconds in whichever of s, ms, µs and ns puts the time between 2001 and 2286."""
    digits = len(number.partition(".")[0])
    if digits in (10, 13, 16, 19) or not Decimal(number):
        return Decimal(10) ** (16 - digits)
    raise QueryError(f"{number} is not a recent time in s, ms, µs or ns since 1970; write a date as YYYY-MM-DD")


def _parse_date(text: str) -> tuple[datetime, bool]:
    """Return the moment, and whether the text has only a date."""
    for date in _DATES:
        for clock in _CLOCKS:
            with suppress(ValueError):
                return datetime.strptime(text.replace(",", ""), date + clock), not clock
    return datetime.fromisoformat(re.sub(r" ?(UTC|GMT)$", "Z", text.upper())), False
