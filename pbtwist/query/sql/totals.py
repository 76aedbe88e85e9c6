"""Lets a SELECT that only aggregates a table take many of its rows as one.

The first table of its FROM then gives totals, from the summaries of hours where there are any, or for `rates()`, the
rate of each whole group. That is right if every aggregate is one that can be made from totals, or one that doesn't mind
how often it sees a value, such as `max(name)` or `count(DISTINCT name)`. `rates()` can also give each
group's percentiles.
"""

import math
import re
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import NamedTuple

from pbtwist.query.sql.narrowing import leading
from pbtwist.query.sql.scopes import Scope
from pbtwist.query.sql.stored import RatesTable, RowsTable, Stored
from pbtwist.query.sql.sums import summed
from pbtwist.query.sql.syntax import (
    LENGTH,
    RANDOM,
    Node,
    Writer,
    arguments,
    called,
    folded,
    is_constant,
    is_query,
    is_steady,
    literal_of,
    quoted,
    references,
    walk,
)
from pbtwist.series.arrays import DAY, HOUR, NEVER, SECOND
from pbtwist.series.totals import Function

_FROM_TOTALS = ("count", "sum", "avg", "mean", "min", "max")
_INSENSITIVE = ("min", "max", "bool_and", "bool_or", "any_value", "approx_count_distinct")
_PLAIN_KINDS = (["string"], ["int"], ["uint"])
_DIGITS = re.compile(r"[0-9]{0,9}\.?[0-9]{1,9}")
_UNITS = {"second": SECOND, "minute": 60 * SECOND, "hour": HOUR, "day": DAY}
_PARTS = _UNITS | dict.fromkeys(
    ("week", "month", "quarter", "year", "dayofweek", "isodow", "dayname", "monthname"), DAY
)


class _Total(NamedTuple):
    call: Node
    column: str | None  # It is None where rows are counted.
    only: Callable[[], str] | None  # This gives the SQL of its FILTER.


class _Bucket(NamedTuple):
    """The call has one value in each such length of time, counted from 1970."""

    call: Node
    time: Node
    width: Callable[[], int | None]
    floors: bool = False  # Its value is the start of that length of time, if that divides a day.


class TotalsRewriter:
    """Making it looks at the SELECT. `use` changes it, once the tables are open."""

    def __init__(self, scope: Scope, writer: Writer, aggregates: Collection[str]) -> None:
        self._scope, self._writer, self._table = scope, writer, leading(scope.source)
        self._totals: list[_Total] = []
        self._buckets: list[_Bucket] = []
        self._ranked: list[tuple[Node, Fraction, str]] = []
        self._keys: set[str | None] = set()
        self._of_groups: set[int] = set()  # These names stand for a key or an alias, as in HAVING rate > 0.
        self._possible = False
        if not isinstance(table := self._table, RowsTable | RatesTable) or scope.node["sample"]:
            return
        nodes = [node for clause in scope.clauses() for node in walk(clause, into_queries=False)]
        calls = [node for node in nodes if called(node) in aggregates]
        grouped = calls or scope.node["group_expressions"] or scope.node["aggregate_handling"] == "FORCE_AGGREGATES"
        kinds = {node.get("class") or node.get("type") for node in nodes}
        if not (grouped or ("DISTINCT_MODIFIER" in kinds and "WINDOW" not in kinds)):
            return
        if any(called(node) in RANDOM for node in walk(scope.node)):
            return
        # An aggregate in a subquery belongs to this SELECT if it is about this SELECT's columns.
        inner = (each for node in nodes if is_query(node) for each in walk(node) if called(each) in aggregates)
        if {id(part) for call in inner for part in walk(call)} & {id(each.node) for each in table.mentions}:
            return
        self._possible = all(self._take(call) for call in calls)
        if having := scope.node["having"]:
            self._of_groups = set(map(id, references(having))) - {id(node) for call in calls for node in walk(call)}
        if isinstance(table, RowsTable):
            self._buckets = list(filter(None, map(self._bucket, nodes)))
        elif scope.source is table and len(ranked := list(filter(None, map(self._percentile, calls)))) == len(calls):
            self._ranked, self._keys = ranked, set(map(self._own, self._grouping(aggregates)))

    def use(self) -> None:
        for call, time, width, floors in self._buckets:
            if floors and (length := width() or 0) > 0 and DAY % length == 0:
                # DuckDB would ask a calendar about each row, which takes up to thirty times as long.
                moment = ".".join(map(quoted, time["column_names"]))
                self._writer.replace(call, f"make_timestamptz(epoch_us({moment}) // {length} * {length})")
        table = self._table
        if self._ranked and isinstance(table, RatesTable):
            self._use_percentiles(table)
        if not (self._possible and isinstance(table, Stored)) or table.whole:
            return
        totalled = {id(node) for each in self._totals for part in arguments(each.call) for node in references(part)}
        rest = [each for each in table.mentions if id(each.node) not in totalled]
        if isinstance(table, RatesTable):
            if not any(each.column in RatesTable.RESULTS and id(each.node) not in self._of_groups for each in rest):
                table.keys = []
            return
        assert isinstance(table, RowsTable)
        widths = {id(each.time): math.gcd(each.width() or 1, DAY) for each in self._buckets}
        times = [widths.get(id(each.node), 1) for each in rest if each.column == "T"]
        columns = [each.column for each in self._totals if each.column]
        by_tags = all(table.narrows_by(each.column) for each in rest)
        if by_tags and table.source.group(math.gcd(*times) or NEVER, columns):
            for total in self._totals:
                table.forget(node for part in arguments(total.call) for node in references(part))
                self._writer.replace(total.call, self._from_totals(table, total))

    def _use_percentiles(self, table: RatesTable) -> None:
        """Percentiles can't be combined, so the groups must be exactly those of the table's tags that are mentioned."""
        taken = [node for call, _, _ in self._ranked for node in references(call)]
        rest = {each.column for each in table.mentions if id(each.node) not in set(map(id, taken))}
        if table.whole or rest != self._keys or not rest <= set(table.tags):
            return
        if all([each.kind for each in table.stored.by_name[name]] in _PLAIN_KINDS for name in rest):
            table.forget(taken)
            for call, rank, factor in self._ranked:
                table.ranks[name := self._writer.name()] = rank
                self._writer.replace(call, f"(max({name}) * {factor})")

    def _percentile(self, call: Node) -> tuple[Node, Fraction, str] | None:
        """Return the rank and the factor, if the call is like `quantile_disc(rate * 8, 0.95)`."""
        if called(call) not in ("quantile_disc", "quantile") or len(given := arguments(call)) != 2:
            return None
        value, *factors = arguments(given[0]) if called(given[0]) == "*" else given[:1]
        rank, factor, *_ = (*(literal_of(each, "NUMERIC", "INTEGER") or "" for each in (given[1], *factors)), "1")
        is_plain = not (call["distinct"] or call["export_state"] or call["filter"] or call["order_bys"]["orders"])
        if is_plain and self._own(value) == "rate" and _DIGITS.fullmatch(rank) and _DIGITS.fullmatch(factor):
            return (call, Fraction(rank), factor) if Fraction(rank) <= 1 else None
        return None

    def _grouping(self, aggregates: Collection[str]) -> list[Node]:
        """Return what the SELECT groups by. If it has several grouping sets, that is the SELECT itself."""
        node, items = self._scope.node, self._scope.node["select_list"]
        if node["aggregate_handling"] == "FORCE_AGGREGATES":
            return [item for item in items if not any(called(each) in aggregates for each in walk(item))]
        places = {str(place): item for place, item in enumerate(items, 1)}
        keys = [places.get(literal_of(each, "INTEGER") or "", each) for each in node["group_expressions"]]
        return keys if len(node["group_sets"]) <= 1 else [node]

    def _own(self, node: Node) -> str | None:
        """Return the column, if the node is just one of the first table's."""
        return next((column for table, column in self._scope.bound(node) if table is self._table), None)

    def _take(self, call: Node) -> bool:
        """Say whether the aggregate allows rows to be taken as one."""
        name, given, table = called(call), arguments(call), self._table
        column = self._own(given[0]) if len(given) == 1 else None
        plain = not (call["distinct"] or call["export_state"] or call["order_bys"]["orders"])
        if isinstance(table, RatesTable):
            if summed(self._scope, table, call):
                self._totals.append(_Total(call, None, None))
                return True
        elif isinstance(table, RowsTable) and plain and (not call["filter"] or is_steady(call["filter"])):
            is_field = column and "." in column and not table.narrows_by(column)
            if name == "count_star" or (is_field and name in _FROM_TOTALS):
                self._totals.append(_Total(call, column, call["filter"] and self._writer.text(call["filter"])))
                return True
        return call["distinct"] or (name in _INSENSITIVE and len(given) == 1)

    def _bucket(self, node: Node) -> _Bucket | None:
        if node.get("class") == "CAST":
            is_date = folded(node.get("type_expr", {}).get("type_name", "")) == "date"
            return _Bucket(node, node["child"], lambda: DAY) if is_date and self._own(node["child"]) == "T" else None
        name = called(node)
        *before, time = arguments(node) if name and node["arguments"] else [node]
        if not name or self._own(time) != "T":
            return None
        if name == "time_bucket" and len(before) == 1 and is_constant(before[0]):
            return _Bucket(node, time, self._writer.number(before[0], LENGTH), floors=True)
        floors = name == "date_trunc"
        if name in ("date_trunc", "date_part") and len(before) == 1:
            name, before = folded(literal_of(before[0], "STRING") or ""), []
        if name not in _PARTS or before:
            return None
        return _Bucket(node, time, lambda: _PARTS[name], floors and name in _UNITS)

    def _from_totals(self, table: RowsTable, total: _Total) -> str:
        only, column = f" FILTER ({total.only()})" if total.only else "", total.column or "T"

        def joined(join: str, function: Function) -> str:
            value = table.source.statistic(column, function)
            table.totals[name := f"{table.gap}_{next(iter(value.values()))}"] = table.typed("", value)
            return f"{join}({name}){only}"

        if (function := called(total.call)) in ("min", "max"):
            return joined(function, "min" if function == "min" else "max")
        count = f"coalesce({joined('sum', 'count')}, 0)::BIGINT"
        if function in ("count", "count_star"):
            return f"({count})"
        added = joined("sum", "sum")
        if table.stored.by_name[column][0].kind != "double":
            added = f"({added} + {joined('sum', 'carry')} * {2**64}::HUGEINT)"
        return added if function == "sum" else f"({added}::DOUBLE / nullif({count}, 0))"
