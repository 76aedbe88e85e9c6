"""Turns a query and a table's columns into one SQL statement, and the scans that it reads. Nothing here does I/O."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from pbtwist.query import aggregates
from pbtwist.query.aggregates import Grouping, Selected, Subquery
from pbtwist.query.conditions import condition
from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.fields import BUCKET, SelectedField, parse_field
from pbtwist.query.inputs import RateInput, RowInput
from pbtwist.query.names import UUID, Columns
from pbtwist.query.request import Query
from pbtwist.query.values import SqlValue, scaled, sort_keys, without_nan
from pbtwist.stores.contract import Table

MAX_PASSES = 16
_RATES = ("RATE", "INCREASE")


class Plan:
    """Making a Plan raises QueryError for whatever can be known to be wrong before a row is read."""

    def __init__(self, query: Query, table: Table) -> None:
        self.query = query
        self.table = table.name
        self._columns = Columns(table)
        fields = list(dict.fromkeys(query.fields))
        self._selected = [Selected(field, self._column(field), f"f{n}") for n, field in enumerate(fields)]
        self._check()

        self._aggregates = [each for each in self._selected if each.field.is_aggregate]
        self._keys = [each for each in self._selected if not each.field.function]
        self._time = next((each for each in self._keys if each.column == "T"), None)
        self._uuid = next((each for each in self._keys if each.column == UUID), None)
        if self._uuid and not self._time:  # The default order needs the time, which splits no group here.
            self._time = Selected(SelectedField("T", "T"), "T", "time")
            self._keys.append(self._time)
        self._ranked_by = self._ranking() if query.top else None

        # A filter that names an aggregate is about the answer's rows. Any other is about the table's.
        late = any(self._is_result(term.name) for all_of in query.filter for term in all_of)
        self._early = replace(query, filter=()) if late else query
        self.inputs: list[RowInput | RateInput] = []
        self._groups = self._group(Grouping(self._keys, self._time), self.inputs)
        self._values = self._groups.values | self._classes()
        self._having = condition(query.filter if late else (), self._filtered)
        self._order = self._sorting()
        self.ranking: tuple[str, list[RowInput | RateInput]] | None = None
        """A `top` with buckets first finds its groups, as the table `best`. This has that SQL and its inputs."""
        if self._ranked_by and self._time:
            self._rank_first()

    @property
    def outputs(self) -> list[tuple[SelectedField, str | None, SqlValue]]:
        """This lists each field, the exact name of its column, and its value for `sql` to select."""
        return [(field, column, self._values[label]) for field, column, label in self._selected]

    def sql(self, selection: Iterable[str], most: int | None) -> str:
        """Return the statement that selects these expressions.

        It stops at `most` + 1 rows, which shows the caller that there are too many, unless the query's own limit is
        lower. If `most` is None, the rows come in any order.
        """
        rows = f"FROM ({self._groups.sql}) WHERE {self._having}" if self._ranked_by is None else self._top()
        limit = self.query.limit
        if most is None:
            return f"SELECT {', '.join(selection)} FROM ({rows}) {f'LIMIT {limit}' if limit else ''}"
        order = f"ORDER BY {', '.join(self._order)}" if self._order else ""
        if limit and limit <= most:
            return f"SELECT {', '.join(selection)} FROM ({rows} {order} LIMIT {limit}) {order}"
        return f"SELECT {', '.join(selection)} FROM ({rows} LIMIT {most + 1}) {order}"

    def _column(self, field: SelectedField) -> str | None:
        if field.function == "CLASS" and field.name.startswith(BUCKET):
            return "T"
        if field.function != "COUNT":
            return self._columns.find(field.name)
        found = None if field.name == "*" else self._columns.find(field.name, or_table=True)
        return found if found in self._columns.by_name else None

    def _check(self) -> None:
        fields = [each.field for each in self._selected]
        if repeated := [key for key, count in Counter(field.key for field in fields).items() if count > 1]:
            raise QueryError(f"two select fields are called {repeated[0]!r}; drop one, or rename it with AS")
        if sum(field.name == "T" and not field.function for field in fields) > 1:
            raise QueryError("select the time once: either T or T=")
        if all(field.function == "CLASS" for field in fields):
            raise QueryError("CLASS needs other select fields, of which it is a hash")
        for field, column, _ in self._selected:
            if field.function in _RATES and column == UUID:
                raise QueryError(f"{field.key!r} needs numbers, and this column holds uuid")

    def _group(self, grouping: Grouping, inputs: list[RowInput | RateInput]) -> Subquery:
        """Return the SQL that makes a row of each group, and add what it reads to `inputs`."""
        counters: dict[str | None, list[Selected]] = {}
        for each in self._aggregates:
            if each.field.function in _RATES:
                counters.setdefault(each.column, []).append(each)
        spreads = [each for each in self._aggregates if each.field.function == "PERCENTILES"]
        others = [each for each in self._aggregates if each.field.function not in (*_RATES, "PERCENTILES")]
        if len(counters) + len(spreads) > MAX_PASSES:
            raise QueryError(f"a query may have rates or percentiles of at most {MAX_PASSES} columns")

        def rows() -> RowInput:
            inputs.append(source := RowInput(f"input{len(inputs)}", self._columns, self._early))
            return source

        passes = [aggregates.percentiles(rows(), grouping, each) for each in spreads]
        for column, of in counters.items():
            inputs.append(source := RateInput(f"input{len(inputs)}", self._columns, self._early, column or ""))
            passes.append(aggregates.rates(source, grouping, of))
        if others or not passes:
            passes.append(aggregates.plain(rows(), grouping, others, self.query.merge and not self._uuid))
        return aggregates.together(passes, grouping)

    def _classes(self) -> dict[str, SqlValue]:
        classes = {}
        for field, column, label in self._selected:
            if field.function == "CLASS":
                others = [self._groups.values[key.label] for key in self._keys if key.column not in (column, "T", UUID)]
                classes[label] = scaled(aggregates.class_of(others), field.factor, field.key)
        return classes

    def _find(self, spelled: str, purpose: str) -> Selected:
        """Find a selected field, by its key in the answer or by any other spelling."""
        if found := next((each for each in self._selected if each.field.key == spelled), None):
            return found
        field = parse_field(spelled)
        column = self._column(field)
        alike = [each for each in self._selected if (each.field.function, each.column) == (field.function, column)]
        if not alike:
            keys = ", ".join(each.field.key for each in self._selected)
            raise BadField(f"{purpose} {spelled!r}, which is not among the select fields: {keys}")
        return next((each for each in alike if each.field.factor == field.factor), alike[0])

    def _is_result(self, spelled: str) -> bool:
        made = (field.key for field, column, _ in self._selected if field.key != field.name)
        return "(" in spelled or spelled in made

    def _filtered(self, spelled: str) -> SqlValue:
        return self._comparable(self._find(spelled, "a filter on aggregates also names"), "filter by")

    def _comparable(self, selected: Selected, purpose: str) -> SqlValue:
        if selected.field.function == "PERCENTILES":
            raise QueryError(f"can't {purpose} {selected.field.key!r}, which is several numbers")
        return self._values[selected.label]

    def _ranking(self) -> Selected:
        """Return what `top` ranks by: the first aggregate that the answer is sorted by, or else the first selected."""
        for each in [*(self._find(name, "the sort is by") for name in self.query.sort_fields), *self._selected]:
            if each.field.is_aggregate and each.field.function != "PERCENTILES":
                return each
        raise QueryError("`top` needs an aggregate to rank by, such as SUM(name) or RATE(name)")

    def _best(self, groups: Subquery) -> str:
        """Return SQL for the rows of the groups that rank highest, each with its `place`."""
        assert self._ranked_by
        order = sort_keys(without_nan(self._values[self._ranked_by.label]), descending=True)
        order += [each for key in self._keys if key is not self._time for each in sort_keys(self._values[key.label])]
        best = f"FROM ({groups.sql}) WHERE {self._having} ORDER BY {', '.join(order)} LIMIT {self.query.top}"
        return f"SELECT *, row_number() OVER (ORDER BY {', '.join(order)}) AS place FROM ({best})"

    def _rank_first(self) -> None:
        """Ranking over the whole range can use summaries, and then only the best groups are read in detail."""
        inputs: list[RowInput | RateInput] = []
        self.ranking = self._best(self._group(Grouping(self._keys, self._time, timeless=True), inputs)), inputs
        if tags := [key for key in self._keys if self._columns.is_tag(key.column or "")]:
            for source in self.inputs:
                for each in source.filters:
                    each.require(partial(aggregates.among_best, Grouping(tags, None)))

    def _top(self) -> str:
        if not self.ranking:
            return self._best(self._groups)
        names = aggregates.names({key.label: self._values[key.label] for key in self._keys if key is not self._time})
        same = " AND ".join(f"groups.{name} IS NOT DISTINCT FROM best.{name}" for name in names) or "true"
        placed = f"SELECT groups.*, place FROM ({self._groups.sql}) AS groups JOIN best ON {same}"
        return f"FROM ({placed}) WHERE {self._having}"

    def _sorting(self) -> list[str]:
        """Every tie is broken, so that an answer doesn't depend on the order in which a store gave its rows."""
        query = self.query
        asked = [self._comparable(self._find(name, "the sort is by"), "sort by") for name in query.sort_fields]
        order = [key for value in asked for key in sort_keys(without_nan(value), query.descending)]
        descending = query.descending and not asked
        rest = [self._uuid] if self._uuid else [key for key in self._keys if key is not self._time]
        if self._time:
            order += sort_keys(self._values[self._time.label], descending)
        if query.top:
            order.append("place")
        return order + [key for each in rest for key in sort_keys(self._values[each.label], descending)]
