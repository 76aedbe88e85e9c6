"""Describes what a query's SQL reads from: passes over a table's rows, its series' latest rows, and rates."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from pbtwist.core.rows import ID_HIGH, ID_LOW, TIME, Column
from pbtwist.query.conditions import condition, hints
from pbtwist.query.names import UUID, Columns
from pbtwist.query.request import AnyOf, Query
from pbtwist.query.values import SqlValue, merge
from pbtwist.series.arrays import NEVER
from pbtwist.series.counters import RESULTS
from pbtwist.series.frames import NUMBER_KINDS
from pbtwist.series.scanning import Grouped
from pbtwist.series.succession import CONTEXT
from pbtwist.series.totals import TOTALLED_KINDS, Function, Statistic
from pbtwist.stores.contract import Scan


class Fields:
    """These are the columns that some SQL has asked for. It knows them by position, so no sender's name reaches it."""

    def __init__(self, columns: Columns, *first: Column) -> None:
        self._columns = columns
        self.fields = {column: f"c{place}" for place, column in enumerate(first)}

    def value(self, name: str) -> SqlValue:
        if name == UUID:
            return {"uuid": f"({self._field(ID_HIGH)}::UHUGEINT << 64 | {self._field(ID_LOW)}::UHUGEINT)::UUID"}
        return merge({column.kind: self._field(column) for column in self._columns.by_name[name]})

    def _test(self, clauses: Sequence[AnyOf]) -> str:
        return " AND ".join(condition(each, self._compared) for each in clauses)

    def _compared(self, spelled: str) -> SqlValue:
        name = self._columns.find(spelled)
        return {"time": self._field(TIME)} if name == TIME.name else self.value(name)

    def _field(self, column: Column) -> str:
        return self.fields.setdefault(column, f"c{len(self.fields)}")


class Filter(Fields):
    """This is a condition that is tested apart from the query, on a directory of series."""

    def __init__(self, columns: Columns, clauses: Sequence[AnyOf]) -> None:
        super().__init__(columns)
        self._tests = [self._test(clauses) or "true"]

    def require(self, test: Callable[[Fields], str]) -> None:
        self._tests.append(test(self))

    @property
    def sql(self) -> str:
        """A test sees only what has met those before it, so that one of them can guard a cast."""
        return f"CASE {' '.join(f'WHEN ({each}) IS NOT TRUE THEN false' for each in self._tests)} ELSE true END"


class Input(Fields):
    def __init__(self, name: str, columns: Columns, query: Query) -> None:
        super().__init__(columns, TIME)
        self.name, self.query = name, query
        self._clauses = query.where, query.filter
        on_tags = (
            [[t for t in terms if columns.is_tag(columns.find(t.name))] for terms in each] for each in self._clauses
        )
        self.narrowing = Filter(columns, [clause for clause in on_tags if clause and all(clause)])
        """It has the terms on tags, where a matching row must meet some of those."""
        self.filters = [self.narrowing]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema((name, column.type) for column, name in self.fields.items())


class RowInput(Input):
    """It is one pass over a table, which reads just the columns that its SQL has asked for."""

    def __init__(self, name: str, columns: Columns, query: Query) -> None:
        super().__init__(name, columns, query)
        self.rows = f"{name} WHERE {self._test(self._clauses)}"
        """This SQL follows FROM."""
        self._statistics: dict[Statistic, str] = {}
        self._width: int | None = None

    def group(self, width: int, totalled: Sequence[str]) -> bool:
        """Offer to take many rows as one, in buckets of this width. Return whether that may be done.

        If so, the SQL must use `statistic` for these columns.
        """
        terms = (term for clause in self._clauses for terms in clause for term in terms)
        kinds = [self._columns.by_name[name] for name in totalled]
        possible = width > 1 and all(self._columns.find(term.name) != "T" for term in terms)
        if possible and all(len(each) == 1 and each[0] != TIME and each[0].kind in TOTALLED_KINDS for each in kinds):
            self._width = width
        return self._width is not None

    def statistic(self, name: str, function: Function) -> SqlValue:
        statistic = Statistic(self._columns.by_name[name][0], function)
        sql = self._statistics.setdefault(statistic, f"s{len(self._statistics)}")
        return merge({"int" if function in ("count", "carry") else statistic.column.kind: sql})

    @property
    def grouped(self) -> Grouped | None:
        return Grouped(list(self._statistics), self._width) if self._width else None

    @property
    def scan(self) -> Scan:
        query = self.query
        tags = hints(query.where, self._columns) or hints(query.filter, self._columns)
        return Scan(self._columns.table, list(self.fields), query.start, query.end, tags)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*super().schema, *((name, each.type) for each, name in self._statistics.items())])


class LatestInput(RowInput):
    """It has each series' latest row with a value in one column, for each bucket. Conditions are tested on that row."""

    READ_AT = "read_at"
    """This field has the row's own time. `T` differs from it where a value from before a bucket still holds."""

    def __init__(self, name: str, columns: Columns, query: Query, column: str, width: int) -> None:
        super().__init__(name, columns, query)
        self.kinds, self.width = columns.by_name[column], width
        self.earliest = 0 if columns.reports_changes else max(0, query.start - CONTEXT)
        """No row before this time is needed."""

    def reading(self) -> SqlValue:
        """Return the column's value. It has fields of its own, as `fields` are those that decide about a row."""
        return merge({column.kind: f"v{place}" for place, column in enumerate(self.kinds)})

    @property
    def schema(self) -> pa.Schema:
        readings = ((f"v{place}", column.type) for place, column in enumerate(self.kinds))
        return pa.schema([*super().schema, (self.READ_AT, TIME.type), *readings])


class RateInput(Input):
    """It has a row for each group and bucket, with the keys that its SQL has asked for, and the counter's RESULTS."""

    def __init__(self, name: str, columns: Columns, query: Query, counter: str) -> None:
        super().__init__(name, columns, query)
        self.kinds = columns.by_name[counter]
        self.counter = [column for column in self.kinds if column.kind in (*NUMBER_KINDS, "string")]
        self.condition = Filter(columns, self._clauses)
        self.filters.append(self.condition)
        self.width, self.increases = NEVER, False

    @property
    def schema(self) -> pa.Schema:
        text = pa.dictionary(pa.int32(), pa.string())
        keys = (each.with_type(text) if each.type == pa.string() else each for each in super().schema)
        return pa.schema([*keys, *RESULTS.items()])
