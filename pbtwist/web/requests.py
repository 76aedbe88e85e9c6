"""Reads what a request to the API asks for.

Whatever a route would ignore is refused, as it may have been meant to limit what the request does.
"""

import codecs
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import msgspec
from twisted.web.server import Request

from pbtwist.core.addresses import sender_name
from pbtwist.core.rows import LATEST_TIME
from pbtwist.core.text import suggestions, validation_text
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import BUCKET, SelectedField, split_fields
from pbtwist.query.request import Query, bucket_for, read_query
from pbtwist.query.terms import parse_conditions
from pbtwist.query.times import parse_duration, parse_time
from pbtwist.web.http import parameters

Route = TypeVar("Route", bound=Callable[..., Any])

_REPEATABLE = ("select", "where", "with")


class _SqlBody(msgspec.Struct, forbid_unknown_fields=True):
    sql: str


def takes(*names: str, with_body: bool = False) -> Callable[[Route], Route]:
    """Have a route refuse any other parameter, and unless `with_body`, any body."""

    def decorate(route: Route) -> Route:
        @wraps(route)
        def checked(api: object, request: Request, **parts: str) -> object:
            for name, values in parameters(request).items():
                if name not in names:
                    known = f"try {suggestions(name, names)}" if names else "this request takes none"
                    raise QueryError(f"there is no parameter {name[:100]!r}; {known}")
                if len(list(filter(str.strip, values))) > 1 and name not in _REPEATABLE:
                    raise QueryError(f"give `{name}` once")
            if not with_body and body(request).strip() not in (b"", b"{}"):
                raise QueryError("this request takes no body")
            return route(api, request, **parts)

        return cast(Route, checked)

    return decorate


def body(request: Request) -> bytes:
    assert request.content
    return request.content.read()


def every(request: Request, name: str) -> list[str]:
    """An empty parameter counts as absent, as that is what an unset Grafana variable gives."""
    return [value for value in parameters(request).get(name, ()) if value.strip()]


def one(request: Request, name: str, default: str = "") -> str:
    return next(iter(every(request, name)), default)


def chosen_format(request: Request, formats: Collection[str]) -> str:
    """The first of the formats is the default."""
    if (name := one(request, "format", next(iter(formats))).strip().lower()) not in formats:
        raise QueryError(f"there is no format {name[:100]!r}; try {' or '.join(formats)}")
    return name


def details(request: Request, known: Collection[str]) -> set[str]:
    wanted = {detail.strip() for text in every(request, "with") for detail in text.split(",")}
    if unknown := wanted - set(known):
        raise QueryError(f"`with` takes {' and '.join(known)}, and has {unknown.pop()[:100]!r}")
    return wanted


def reject_match(request: Request) -> dict[str, str]:
    wanted = {"sender": sender_name(one(request, "sender")), "reason": one(request, "reason").strip()}
    return {name: value for name, value in wanted.items() if value}


def statement(request: Request) -> str:
    try:
        return msgspec.json.decode(body(request).removeprefix(codecs.BOM_UTF8), type=_SqlBody).sql
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        why = validation_text(error, "it")
        raise QueryError(f'the body must be JSON such as {{"sql": "SELECT 1"}}: {why}') from None


def series_query(request: Request, now: int) -> Query:
    """Make the query for a chart, and choose its time buckets."""
    start = parse_time(one(request, "from", "now-1h"), now, 1000)
    if start > (end := parse_time(one(request, "to", "now"), now, 1000, end=True)):
        raise QueryError("`from` is after `to`")
    query = _query(request, now, *_table_and_fields(request), max(start, 0), max(end, 0))
    if not any(field.is_aggregate for field in query.fields):
        raise QueryError("a series needs an aggregate, such as AVG(name) or RATE(name)")
    bucket = bucket_for(query.end - query.start, max(1, _count(request, "points", "300")))
    fields = [SelectedField(BUCKET, "T", bucket=bucket), *query.fields]
    return replace(query, fields=fields, top=_count(request, "top", "0") or None)


def gauges_query(request: Request, now: int) -> Query:
    start = max(0, now - parse_duration(one(request, "last", "5m")))
    return _query(request, now, *_table_and_fields(request), start, now)


def values_query(request: Request, now: int, table: str, column: str) -> Query:
    start, end = (
        max(0, parse_time(text, now, 1000, end=name == "to")) if (text := one(request, name)) else default
        for name, default in (("from", 0), ("to", LATEST_TIME))
    )
    query = _query(request, now, table, ["T"], start, end)
    return replace(query, fields=[SelectedField(column, column)], limit=_count(request, "limit", "0") or None)


def _table_and_fields(request: Request) -> tuple[str, list[str]]:
    if not (table := one(request, "table")) or not (fields := split_fields(every(request, "select"))):
        raise QueryError("give `table`, and `select` at least once")
    return table, fields


def _count(request: Request, name: str, default: str) -> int:
    text = one(request, name, default).strip()
    if not (text.isdecimal() and len(text) < 10):
        raise QueryError(f"`{name}` must be a whole number, and is {text[:100]!r}")
    return int(text)


def _query(request: Request, now: int, table: str, fields: list[str], start: int, end: int) -> Query:
    where = parse_conditions(every(request, "where"))
    return read_query(
        {"table": table, "select_fields": fields, "where": where, "start_time": start, "end_time": end}, now
    )
