"""Reads a query from its JSON, or from the parameters of a chart's URL, or raises QueryError.

Its structure is checked here, and its names in `plan`.
"""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated, Literal

import msgspec

from pbtwist.core.rows import LATEST_TIME
from pbtwist.core.text import suggestions, unknown_field, validation_text
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import BUCKET, SelectedField, parse_field, split_fields
from pbtwist.query.terms import Op, parse_term
from pbtwist.query.times import SECOND, parse_time

MAX_FIELDS = 2048
MAX_TERMS = 1000

_PARAMETERS = ("table", "select", "where", "from", "to", "points", "top")
_DAY = 86400
_BUCKETS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _JsonTerm(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: object
    op: Annotated[int, msgspec.Meta(ge=min(Op).value, le=max(Op).value)]
    value2: object = None
    suffix: "_JsonTerm | None" = None  # This is Contrail's way to AND a second tag.


class _JsonQuery(msgspec.Struct, forbid_unknown_fields=True):
    table: str
    start_time: int | float | str
    end_time: int | float | str
    select_fields: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_FIELDS)]
    where: list[list[_JsonTerm] | _JsonTerm] | None = None
    filter: list[list[_JsonTerm] | _JsonTerm] | None = None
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
    start, end = (parse_time(str(time), now, unit=1) for time in (body.start_time, body.end_time))
    if start > end:
        raise QueryError(f"the start, {body.start_time}, is after the end, {body.end_time}")
    return Query(
        body.table,
        [parse_field(text) for text in body.select_fields],
        min(max(start, 0), LATEST_TIME + 1),
        min(max(end, 0), LATEST_TIME),
        _any_of(body.where or [], "where"),
        _any_of(body.filter or [], "filter"),
        body.sort_fields or (),
        body.sort == 2,
        body.limit or None,
        body.top or None,
        now=now,
    )


def _any_of(items: list[list[_JsonTerm] | _JsonTerm], clause: str) -> AnyOf:
    lists = [item for item in items if isinstance(item, list)]
    if lists and len(lists) < len(items):
        raise QueryError(f"`{clause}` must be a list of terms or a list of such lists, and is a mixture")
    lists = lists or [[item for item in items if isinstance(item, _JsonTerm)]]
    any_of = [[term for each in all_of for term in _terms(each)] for all_of in lists]
    if sum(map(len, any_of)) > MAX_TERMS:
        raise QueryError(f"`{clause}` has more than {MAX_TERMS} terms")
    return any_of if all(any_of) else ()


def _terms(term: _JsonTerm) -> list[Term]:
    def text(value: object, key: str) -> str:
        if not isinstance(value, str | int | float | Decimal):
            raise QueryError(f"the term on {term.name!r}, with op {term.op}, needs a string or a number as `{key}`")
        return str(value).lower() if isinstance(value, bool) else str(value)

    second = text(term.value2, "value2") if term.op in (Op.IN_RANGE, Op.NOT_IN_RANGE) else ""
    own = Term(term.name, Op(term.op), text(term.value, "value"), second)
    return [own, *(_terms(term.suffix) if term.suffix else ())]


def series_query(parameters: Mapping[str, Sequence[str]], now: int) -> Query:
    """Make the query for a chart, and choose its time buckets.

    An empty parameter counts as absent, as that is what an unset Grafana variable gives.
    """
    for name in parameters.keys() - set(_PARAMETERS):
        raise QueryError(f"there is no parameter {name!r}; try {suggestions(name, _PARAMETERS)}")

    def every(name: str) -> list[str]:
        return [value for value in parameters.get(name, ()) if value.strip()]

    def one(name: str, default: str = "") -> str:
        values = every(name) or [default]
        if len(values) > 1 or not values[0]:
            raise QueryError(f"give `{name}` once")
        return values[0]

    def count(name: str, default: str) -> int:
        text = one(name, default).strip()
        if not (text.isdecimal() and len(text) < 10):
            raise QueryError(f"`{name}` must be a whole number, and is {text!r}")
        return int(text)

    start, end = (parse_time(one(name, default), now, 1000) for name, default in (("from", "now-1h"), ("to", "now")))
    if start > end:
        raise QueryError("`from` is after `to`")
    body = {
        "table": one("table"),
        "select_fields": split_fields(every("select")),
        "where": [parse_term(term) for term in every("where")],
        "start_time": max(start, 0),
        "end_time": max(end, 0),
        "top": count("top", "0"),
    }
    if not body["select_fields"]:
        raise QueryError("give `select` at least once")
    query = read_query(body, now)
    if not any(field.is_aggregate for field in query.fields):
        raise QueryError("a series needs an aggregate, such as AVG(name) or RATE(name)")
    bucket = bucket_for(query.end - query.start, max(1, count("points", "300")))
    return replace(query, fields=[SelectedField(BUCKET, "T", bucket=bucket), *query.fields])


def bucket_for(length: int, points: int) -> int:
    """Return the shortest round bucket that cuts `length` into at most `points`. Lengths are in microseconds."""
    least = -(-length // (points * SECOND))
    return next((seconds for seconds in _BUCKETS if seconds >= least), -(-least // _DAY) * _DAY) * SECOND
