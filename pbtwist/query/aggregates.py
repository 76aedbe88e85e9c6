"""Writes the SQL that makes one row of each group.

Most aggregates share one pass over the table. Each column with a rate, percentiles or LAST takes a pass of its own, and
`together` joins the results by their keys.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField
from pbtwist.query.inputs import Fields, LatestInput, RateInput, RowInput
from pbtwist.query.spreads import SpreadInput
from pbtwist.query.values import (
    DECIMAL,
    NUMBERS,
    SqlValue,
    as_double,
    as_json,
    merge,
    named,
    numbers,
    sort_keys,
    without_nan,
)
from pbtwist.series.arrays import NEVER
from pbtwist.series.totals import Function

_FROM_TOTALS = ("COUNT", "SUM", "AVG", "MIN", "MAX")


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
    timeless: bool = False  # If set, each group has one row for the whole range, whose time is null.

    @property
    def width(self) -> int:
        """A bucket is this many microseconds long."""
        return self.time.field.bucket or 1 if self.time and not self.timeless else NEVER

    def values(self, source: Fields) -> dict[str, SqlValue]:
        return {key.label: self._value(key, source) for key in self.keys}

    def _value(self, key: Selected, source: Fields) -> SqlValue:
        field, value = key.field, source.value(key.column or "")
        if key is self.time and (self.timeless or field.bucket):
            value = {"int": "NULL::BIGINT" if self.timeless else f"({value['int']} // {field.bucket} * {field.bucket})"}
        return value


def names(values: Mapping[str, SqlValue]) -> list[str]:
    return [name for label, value in values.items() for name in named(value, label).values()]


def plain(source: RowInput, grouping: Grouping, aggregates: Sequence[Selected], distinct: bool = True) -> Subquery:
    keys = grouping.values(source)
    totalled = (distinct or bool(aggregates)) and all(each.field.function in _FROM_TOTALS for each in aggregates)
    totalled = totalled and source.group(grouping.width, [each.column for each in aggregates if each.column])
    if not aggregates:
        return _subquery(f"SELECT {'DISTINCT' * distinct} {select_list(keys)} FROM {source.rows}", keys)
    results = {label: _aggregate(field, source, column, totalled) for field, column, label in aggregates}
    rows = f"SELECT *, {select_list(keys)} FROM {source.rows}" if keys else f"FROM {source.rows}"
    by = ", ".join(names(keys)) or "()"
    sql = f"SELECT {select_list(results, names(keys))} FROM ({rows}) GROUP BY {by} HAVING count(*) > 0"
    return _subquery(sql, keys | results)


def rates(source: RateInput, grouping: Grouping, aggregates: Sequence[Selected]) -> Subquery:
    """Select RATE and INCREASE of one counter. The input has worked them out for each group already."""
    if not source.counter:
        holds = " and ".join(column.kind for column in source.kinds)
        raise QueryError(f"{aggregates[0].field.key!r} needs numbers, and this column holds {holds}")
    kinds = numbers(merge({column.kind: "NULL" for column in source.counter}), "")
    source.width = grouping.width
    source.increases = any(each.field.function == "INCREASE" for each in aggregates)
    exact = whole = "(high::HUGEINT * 4294967296 + low)"
    if [column.kind for column in source.counter] == ["decimal"]:
        exact = f"({exact}::DECIMAL(29, 0) * 0.000000001)::{DECIMAL}"
    elif "decimal" in kinds:
        exact = f"({exact}::{DECIMAL} + real::{DECIMAL})"
    increase = {kind: f"({whole}::DOUBLE + real)" if kind == "double" else exact for kind in kinds}
    if len(increase) > 1:  # It is a double only if something that is not a whole number went into it.
        increase = {
            kind: f"(CASE WHEN real {'>' if kind == 'double' else '='} 0 THEN {sql} END)"
            for kind, sql in increase.items()
        }
    functions = {"RATE": {"double": "rate"}, "INCREASE": increase}
    values = grouping.values(source) | {label: functions[field.function or ""] for field, _, label in aggregates}
    return _subquery(f"SELECT {select_list(values)} FROM {source.name}", values)


def percentiles(source: SpreadInput, grouping: Grouping, aggregates: Sequence[Selected]) -> Subquery:
    """Compute exact percentiles of one column, by nearest rank.

    DuckDB's own quantiles are either approximate or held wholly in memory, and to sort all the values is slow. So they
    are counted in *bins*, each about 3% wider than the last, and only the bins that hold a wanted rank are sorted.
    """
    value = numbers(source.value(aggregates[0].column or ""), repr(aggregates[0].field.key))
    keys, sample = grouping.values(source), named(value, "x")
    binned = [*names(keys), "bin"]
    group = f"PARTITION BY {', '.join(names(keys))}" if keys else ""

    def holds(field: SelectedField) -> str:
        """A row stands for `n` values, the last of which has the rank `reached`."""
        numerator, denominator = ((field.percentile or Decimal(0)) / 100).as_integer_ratio()
        rank = f"greatest(1, (total::HUGEINT * {numerator} + {denominator - 1}) // {denominator})"
        return f"{rank} BETWEEN reached - n + 1 AND reached"

    # Any two FLOATs are so far apart that no rounding in asinh can put them in the wrong order.
    bin_of = f"floor(asinh(greatest(-1e38, least({as_double(sample)}, 1e38))::FLOAT::DOUBLE * 1e9) * 32)::SMALLINT"
    columns, is_number = select_list(keys | {"x": value}), f"{as_double(value)} IS NOT NULL"
    samples = f"""SELECT *, {bin_of} AS bin FROM (
        SELECT {columns}, count(*) AS n FROM {source.rows} AND {is_number} GROUP BY ALL
        UNION ALL SELECT {columns}, 1 AS n FROM {source.varied_rows} AND {is_number})"""
    bins = f"""SELECT *, (sum(n) OVER ({group}))::BIGINT AS total,
        (sum(n) OVER ({group} ORDER BY bin ROWS UNBOUNDED PRECEDING))::BIGINT AS reached
        FROM (SELECT {", ".join(binned)}, sum(n)::BIGINT AS n FROM samples GROUP BY ALL)
        QUALIFY {" OR ".join(holds(each.field) for each in aggregates)}"""
    same = " AND ".join(f"samples.{name} IS NOT DISTINCT FROM bins.{name}" for name in binned)
    near = f"SELECT samples.*, total, reached - bins.n AS below FROM samples JOIN ({bins}) AS bins ON {same}"
    ranks = f"""WITH samples AS MATERIALIZED ({samples}) SELECT *, below + sum(n) OVER (
        PARTITION BY {", ".join(binned)} ORDER BY {", ".join(sort_keys(sample))} ROWS UNBOUNDED PRECEDING) AS reached
        FROM ({near})"""
    results: dict[str, SqlValue] = {
        label: {kind: f"(min({sql}) FILTER ({holds(field)}))" for kind, sql in sample.items()}
        for field, _, label in aggregates
    }
    sql = f"SELECT {select_list(results, names(keys))} FROM ({ranks}) GROUP BY ALL HAVING count(*) > 0"
    return _subquery(sql, keys | results)


def latest(source: LatestInput, grouping: Grouping, aggregate: Selected) -> Subquery:
    """Select LAST of one column. The input has each series' latest row, and a group takes the newest of those.

    Of values that are equally new it takes the greatest, so that the answer doesn't depend on their order.
    """
    keys, value = grouping.values(source), source.reading()
    members = ", ".join(f"{name} := {value[kind]}" for kind, name in named(value, "x").items())
    size = f"size := {as_double(value)}, " if len(value.keys() & NUMBERS) > 1 else ""
    newest = f"max(struct_pack({source.READ_AT}, {size}{members}))"
    results: dict[str, SqlValue] = {
        aggregate.label: {kind: f"({newest}).{name}" for kind, name in named(value, "x").items()}
    }
    by = ", ".join(names(keys)) or "()"
    rows = f"SELECT {select_list(keys, ['*'])} FROM {source.rows}"
    return _subquery(
        f"SELECT {select_list(results, names(keys))} FROM ({rows}) GROUP BY {by} HAVING count(*) > 0", keys | results
    )


def among_best(grouping: Grouping, source: Fields) -> str:
    """Return a condition that holds for the groups in the table `best`, whose columns are named as the keys are."""
    same = (
        f"best.{name} IS NOT DISTINCT FROM {value[kind]}"
        for label, value in grouping.values(source).items()
        for kind, name in named(value, label).items()
    )
    return f"EXISTS (FROM best WHERE {' AND '.join(same)})"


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


def select_list(values: Mapping[str, SqlValue], others: Iterable[str] = ()) -> str:
    items = (
        f"{value[kind]} AS {name}" for label, value in values.items() for kind, name in named(value, label).items()
    )
    return ", ".join([*others, *items])


def _aggregate(field: SelectedField, source: RowInput, column: str | None, totalled: bool) -> SqlValue:
    """If `totalled`, a row of the input may stand for many, and has their count, sum, minimum and maximum."""

    def of(function: Function) -> SqlValue:
        return source.statistic(column or "T", function) if totalled else source.value(column or "T")

    def count(values: Callable[[SqlValue], SqlValue]) -> str:
        counts = (f"sum({sql})::BIGINT" if totalled else f"count({sql})" for sql in values(of("count")).values())
        return f"({' + '.join(counts)})"

    match field.function:
        case "COUNT":
            return {"int": count(without_nan)}
        case "COUNT_DISTINCT":
            return {"int": f"({' + '.join(f'count(DISTINCT {sql})' for sql in without_nan(of('count')).values())})"}
        case "MIN" | "MAX":
            return _extreme(field, of("min" if field.function == "MIN" else "max"))
    numeric = partial(numbers, purpose=repr(field.key))
    total = _sum(numeric(of("sum")))
    if totalled and "int" in total:
        total = {"int": f"({total['int']} + sum({of('carry')['int']}) * {2**64})"}
    return total if field.function == "SUM" else {"double": f"({as_double(total)} / nullif({count(numeric)}, 0))"}


def _sum(value: SqlValue) -> SqlValue:
    """A group's sum is exact unless a double is in it."""
    sums = {kind: f"sum({sql})" for kind, sql in value.items()}
    if len(sums) == 1:
        return sums
    (kind, exact), (_, real) = sums.items()
    return {kind: f"(CASE WHEN {real} IS NULL THEN {exact} END)", "double": f"({real} + coalesce({exact}, 0)::DOUBLE)"}


def _extreme(field: SelectedField, value: SqlValue) -> SqlValue:
    """Text is compared as text only in a group that has no number."""
    best = {kind: f"{field.function}({sql})" for kind, sql in numbers(value, repr(field.key)).items()}
    text = value.get("string")
    result = {"string": f"(CASE WHEN {as_double(best)} IS NULL THEN {field.function}({text}) END)"} if text else {}
    if len(best) > 1:
        (kind, exact), (_, real) = best.items()
        wins = f"coalesce({real} {'<' if field.function == 'MIN' else '>'} {exact}::DOUBLE, {exact} IS NULL)"
        best = {kind: f"(CASE WHEN NOT {wins} THEN {exact} END)", "double": f"(CASE WHEN {wins} THEN {real} END)"}
    return best | result


def class_of(values: Sequence[SqlValue]) -> SqlValue:
    """Hash the values in a way that no release of DuckDB changes, into the 53 bits that JavaScript keeps."""
    text = ", ".join(f"coalesce({as_json(value)}, 'null')" for value in values) or "''"
    return {"int": f"(md5_number_lower(concat_ws(',', {text})) >> 11)"}
