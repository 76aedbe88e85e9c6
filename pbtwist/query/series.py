"""Makes the query for a chart from the parameters of a URL, and chooses its time buckets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pbtwist.core.text import suggestions
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import BUCKET, SelectedField, split_fields
from pbtwist.query.request import Query, read_query
from pbtwist.query.terms import parse_term
from pbtwist.query.times import SECOND, parse_time

_PARAMETERS = ("table", "select", "where", "from", "to", "points", "top")
_DAY = 86400
_BUCKETS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)


def series_query(parameters: Mapping[str, Sequence[str]], now: int) -> Query:
    """An empty parameter counts as absent, as that is what an unset Grafana variable gives."""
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
