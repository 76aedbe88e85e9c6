"""Writes the SQL that makes one row of each group.

Most aggregates share one pass over the table. Each counter and each PERCENTILES takes a pass of its own, and `together`
joins the results by their keys.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pbtwist.query.fields import SelectedField
from pbtwist.query.inputs import Input
from pbtwist.query.times import SECOND
from pbtwist.query.values import (
    NUMBERS,
    WIDE,
    SqlValue,
    as_double,
    as_json,
    first,
    json_object,
    named,
    numbers,
    scaled,
    without_nan,
)

PERCENTILES = (1, 5, 25, 50, 75, 95, 99)


class Selected(NamedTuple):
    field: SelectedField
    column: str | None  # This is the exact name, or None where COUNT counts rows.
    label: str  # The names of its columns in SQL start with this.


class Subquery(NamedTuple):
    sql: str
    values: dict[str, SqlValue]  # For each label, an enclosing query selects these expressions.


@dataclass(frozen=True)
class Grouping:
    keys: Sequence[Selected]
    time: Selected | None  # This is one of the keys.
    totals: bool = False  # If set, each group also gets a row for the whole range, whose time is null.

    def values(self, source: Input) -> dict[str, SqlValue]:
        values = {}
        for field, column, label in self.keys:
            value = source.value(column or "")
            if field.bucket:
                value = {"int": f"({value['int']} // {field.bucket} * {field.bucket})"}
            values[label] = scaled(value, field.factor, field.key)
        return values

    def clause(self, keys: Mapping[str, SqlValue], *more: str) -> str:
        every = [*more, *names(keys)]
        if not (self.totals and self.time):
            return f"GROUP BY {', '.join(every) or '()'}"
        timeless = [name for name in every if name not in names({self.time.label: keys[self.time.label]})]
        return f"GROUP BY GROUPING SETS (({', '.join(every)}), ({', '.join(timeless)}))"


def names(values: Mapping[str, SqlValue]) -> list[str]:
    return [name for label, value in values.items() for name in named(value, label).values()]


def plain(source: Input, grouping: Grouping, aggregates: Sequence[Selected], distinct: bool = True) -> Subquery:
    keys = grouping.values(source)
    if not aggregates:
        return _subquery(f"SELECT {'DISTINCT' * distinct} {_list(keys)} FROM {source.rows}", keys)
    results = {
        label: scaled(_aggregate(field, source.value(column) if column else {"int": "1"}), field.factor, field.key)
        for field, column, label in aggregates
    }
    rows = f"SELECT *, {_list(keys)} FROM {source.rows}" if keys else f"FROM {source.rows}"
    sql = f"SELECT {_list(results, names(keys))} FROM ({rows}) {grouping.clause(keys)} HAVING count(*) > 0"
    return _subquery(sql, keys | results)


def rates(source: Input, grouping: Grouping, aggregates: Sequence[Selected], start: int) -> Subquery:
    """Compute RATE and INCREASE of one counter, from the intervals that end at or after `start`."""
    field, column, _ = aggregates[0]
    now, last = (numbers(source.value(column or "", prefix), repr(field.key)) for prefix in ("", "last_"))
    time, last_time = (source.value("T", prefix)["int"] for prefix in ("", "last_"))
    rise = {kind: f"({now[kind]}::{WIDE[kind]} - {last[kind]}::{WIDE[kind]})" for kind in now}
    if len(rise) > 1:
        exact = next(iter(rise.values()))
        rise["double"] = f"(CASE WHEN {exact} IS NULL THEN {as_double(now)} - {as_double(last)} END)"
    rose = first(f"{sql} >= 0" for sql in rise.values())

    keys = grouping.values(source)
    rises = named(rise, "rise")
    sums = ", ".join([*names(keys), *(f"sum({name}) AS {name}" for name in rises.values()), "sum(length) AS length"])
    sql = f"""SELECT series, {_list(keys | {"rise": rise})}, {time} - {last_time} AS length
        FROM {source.rows} AND {time} >= {start} AND {time} > {last_time} AND {rose}"""
    sql = f"SELECT series, {sums} FROM ({sql}) GROUP BY ALL"
    if grouping.totals and grouping.time:
        sql = f"SELECT {sums} FROM ({sql}) {grouping.clause(keys, 'series')}"

    whole_rise = " + ".join(f"coalesce({name}::DOUBLE, 0)" for name in rises.values())
    functions = {"RATE": {"double": f"sum(({whole_rise}) * {SECOND} / length)"}, "INCREASE": _sum(rises)}
    results = {
        label: scaled(functions[field.function or ""], field.factor, field.key) for field, _, label in aggregates
    }
    sql = f"SELECT {_list(results, names(keys))} FROM ({sql}) GROUP BY ALL HAVING count(*) > 0"
    return _subquery(sql, keys | results)


def percentiles(source: Input, grouping: Grouping, aggregate: Selected) -> Subquery:
    """Compute exact percentiles, by nearest rank.

    DuckDB's own quantiles are either approximate or held wholly in memory.
    """
    field, column, label = aggregate
    value = scaled(numbers(source.value(column or ""), repr(field.key)), field.factor, field.key)
    kind, sample = next(iter(value.items())) if len(value) == 1 else ("double", as_double(value))
    keys = grouping.values(source)
    group = f"PARTITION BY {', '.join(names(keys))}" if keys else ""
    counts = f"""SELECT {_list(keys, [f"{sample} AS x", "count(*) AS n"])}
        FROM {source.rows} AND {sample} IS NOT NULL GROUP BY ALL"""
    ranks = f"""SELECT *, sum(n) OVER ({group} ORDER BY x ROWS UNBOUNDED PRECEDING) AS reached,
        sum(n) OVER ({group}) AS total FROM ({counts})"""
    members = [(f"{p:02}", {kind: f"(min(x) FILTER (reached * 100 >= total * {p}))"}) for p in PERCENTILES]
    results: dict[str, SqlValue] = {label: {"json": json_object(members)}}
    sql = f"SELECT {_list(results, names(keys))} FROM ({ranks}) GROUP BY ALL HAVING count(*) > 0"
    return _subquery(sql, keys | results)


def together(passes: Sequence[Subquery], grouping: Grouping) -> Subquery:
    if len(passes) == 1:
        return passes[0]
    values = {label: value for each in passes for label, value in each.values.items()}
    keys = names({key.label: values[key.label] for key in grouping.keys})
    results = [f"any_value({name}) AS {name}" for name in names(values) if name not in keys]
    union = " UNION ALL BY NAME ".join(f"({each.sql})" for each in passes)
    return Subquery(f"SELECT {', '.join(keys + results)} FROM ({union}) GROUP BY ALL HAVING count(*) > 0", values)


def _subquery(sql: str, values: Mapping[str, SqlValue]) -> Subquery:
    return Subquery(sql, {label: named(value, label) for label, value in values.items()})


def _list(values: Mapping[str, SqlValue], others: Iterable[str] = ()) -> str:
    items = (
        f"{value[kind]} AS {name}" for label, value in values.items() for kind, name in named(value, label).items()
    )
    return ", ".join([*others, *items])


def _aggregate(field: SelectedField, value: SqlValue) -> SqlValue:
    match field.function:
        case "COUNT":
            return {"int": f"({' + '.join(f'count({sql})' for sql in without_nan(value).values())})"}
        case "COUNT_DISTINCT":
            return {"int": f"({' + '.join(f'count(DISTINCT {sql})' for sql in without_nan(value).values())})"}
        case "MIN" | "MAX":
            return _extreme(field, value)
    value = numbers(value, repr(field.key))
    if field.function == "SUM":
        return _sum(value)
    total = as_double(_sum(value))
    return {"double": f"({total} / nullif({' + '.join(f'count({sql})' for sql in value.values())}, 0))"}


def _sum(value: SqlValue) -> SqlValue:
    """A group's sum is exact unless a double is in it."""
    sums = {kind: f"sum({sql})" for kind, sql in value.items()}
    if len(sums) == 1:
        return sums
    (kind, exact), (_, real) = sums.items()
    return {kind: f"(CASE WHEN {real} IS NULL THEN {exact} END)", "double": f"({real} + coalesce({exact}, 0)::DOUBLE)"}


def _extreme(field: SelectedField, value: SqlValue) -> SqlValue:
    if "string" in value and not value.keys() & NUMBERS:
        return {"string": f"{field.function}({value['string']})"}
    best = {kind: f"{field.function}({sql})" for kind, sql in numbers(value, repr(field.key)).items()}
    if len(best) == 1:
        return best
    (kind, exact), (_, real) = best.items()
    real_wins = f"coalesce({real} {'<' if field.function == 'MIN' else '>'} {exact}::DOUBLE, {exact} IS NULL)"
    return {kind: f"(CASE WHEN NOT {real_wins} THEN {exact} END)", "double": f"(CASE WHEN {real_wins} THEN {real} END)"}


def class_of(values: Sequence[SqlValue]) -> SqlValue:
    """Hash the values in a way that no release of DuckDB changes, into the 53 bits that JavaScript keeps."""
    text = ", ".join(f"coalesce({as_json(value)}, 'null')" for value in values) or "''"
    return {"int": f"(md5_number_lower(concat_ws(',', {text})) >> 11)"}
