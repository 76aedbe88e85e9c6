"""Reads a query from its JSON, or raises QueryError.

Its structure is checked here, and its names in `plan`.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import time
from decimal import Decimal
from typing import Annotated, Literal

import msgspec

from pbtwist.core.rows import LATEST_TIME
from pbtwist.core.text import suggestions, unknown_field, validation_text
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField, parse_field
from pbtwist.query.terms import MAX_TERMS, Op, parse_conditions
from pbtwist.query.times import SECOND, instant_in, parse_time

MAX_FIELDS = 2048

_DAY = 86400
_BUCKETS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Offset = Annotated[str, msgspec.Meta(pattern=r"^(Z|[-+]([01][0-9]|2[0-3]):[0-5][0-9])\Z")]


class _JsonTerm(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: object
    op: Annotated[int, msgspec.Meta(ge=min(Op).value, le=max(Op).value)]
    value2: object = None
    suffix: "_JsonTerm | None" = None  # This is Contrail's way to AND a second tag.
    zone: _Offset = "Z"  # A time that names no zone is at this offset from UTC.
    zone2: _Offset | None = None  # This is for the upper end of a range or a day, if clocks change in between.


_JsonClause = list[list[_JsonTerm] | _JsonTerm] | str


class _JsonQuery(msgspec.Struct, forbid_unknown_fields=True):
    table: str
    start_time: int | float | str
    end_time: int | float | str
    select_fields: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_FIELDS)]
    where: _JsonClause | None = None
    filter: _JsonClause | None = None
    sort_fields: Annotated[list[str], msgspec.Meta(max_length=MAX_FIELDS)] | None = None
    sort: Literal[0, 1, 2] | None = None
    limit: _Count | None = None
    top: _Count | None = None
    # Contrail's clients send these with every query, though they concern only its flow tables.
    dir: object = None
    session_type: object = None
    is_service_instance: object = None


@dataclass(frozen=True)
class Term:
    name: str
    op: Op
    value: str
    value2: str = ""
    period: tuple[int, int] | None = None  # If its values are times, these are their first and last nanosecond.


AnyOf = Sequence[Sequence[Term]]
"""A row matches if it meets all the terms of any one list. With no lists, every row matches."""


@dataclass(frozen=True)
class Query:
    table: str
    fields: Sequence[SelectedField]
    start: int = 0
    end: int = LATEST_TIME
    where: AnyOf = ()
    filter: AnyOf = ()
    sort_fields: Sequence[str] = ()
    descending: bool = False
    limit: int | None = None
    top: int | None = None
    totals: bool = False  # If set, a `top` with buckets also gives the rows that it was ranked by, and the next one.
    merge: bool = True  # If set, equal rows become one even where there is no aggregate.
    now: int = 0  # It was asked at this time.


def parse_query(text: bytes, now: int) -> Query:
    try:
        # A Decimal keeps all the digits of a number in a condition.
        return read_query(msgspec.json.Decoder(float_hook=Decimal).decode(text.removeprefix(codecs.BOM_UTF8)), now)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ArithmeticError) as error:
        raise QueryError(f"the query is not valid JSON: {error}") from None


def read_query(document: object, now: int) -> Query:
    try:
        body = msgspec.convert(document, _JsonQuery, strict=False)
    except msgspec.ValidationError as error:
        text = validation_text(error, "the query")
        if unknown := unknown_field(error):
            name, is_nested = unknown
            text += f"; try {suggestions(name, (_JsonTerm if is_nested else _JsonQuery).__struct_fields__)}"
        raise QueryError(text) from None
    start, end = parse_time(str(body.start_time), now, 1), parse_time(str(body.end_time), now, 1, end=True)
    if start > end:
        raise QueryError(f"the start, {body.start_time}, is after the end, {body.end_time}")
    return Query(
        body.table,
        [parse_field(text) for text in body.select_fields],
        min(max(start, 0), LATEST_TIME + 1),
        min(max(end, 0), LATEST_TIME),
        _any_of(body.where or [], "where", now),
        _any_of(body.filter or [], "filter", now),
        body.sort_fields or (),
        body.sort == 2,
        body.limit or None,
        body.top or None,
        now=now,
    )


def _any_of(items: _JsonClause, clause: str, now: int) -> AnyOf:
    if isinstance(items, str):
        items = msgspec.convert(parse_conditions([items]), list[list[_JsonTerm] | _JsonTerm])
    lists = [item for item in items if isinstance(item, list)]
    if lists and len(lists) < len(items):
        raise QueryError(f"`{clause}` must be a list of terms or a list of such lists, and is a mixture")
    lists = lists or [[item for item in items if isinstance(item, _JsonTerm)]]
    chained = [[term for each in all_of for term in _chained(each)] for all_of in lists]
    if sum(map(len, chained)) > MAX_TERMS:
        raise QueryError(f"`{clause}` has more than {MAX_TERMS} terms")
    return [[_term(each, now) for each in all_of] for all_of in chained] if all(chained) else ()


def _chained(term: _JsonTerm) -> list[_JsonTerm]:
    return [term, *(_chained(term.suffix) if term.suffix else ())]


def _term(term: _JsonTerm, now: int) -> Term:
    def text(value: object, key: str) -> str:
        if not isinstance(value, str | int | float | Decimal):
            raise QueryError(f"the term on {term.name!r}, with op {term.op}, needs a string or a number as `{key}`")
        return str(value).lower() if isinstance(value, bool) else str(value)

    is_range = term.op in (Op.IN_RANGE, Op.NOT_IN_RANGE)
    low = text(term.value, "value")
    high = text(term.value2, "value2") if is_range else low
    zone, zone2 = (time.fromisoformat(f"00:00{each}").tzinfo for each in (term.zone, term.zone2 or term.zone))
    first, last = instant_in(low, now, zone, end=False), instant_in(high, now, zone2, end=True)
    period = None if first is None or last is None else (first, last)
    return Term(term.name, Op(term.op), low, high if is_range else "", period)


def bucket_for(length: int, points: int) -> int:
    """Return the shortest round bucket that cuts `length` into at most `points`. Lengths are in microseconds."""
    least = -(-length // (points * SECOND))
    return next((seconds for seconds in _BUCKETS if seconds >= least), -(-least // _DAY) * _DAY) * SECOND
