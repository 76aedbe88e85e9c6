"""Describes the scans of a store that a query's SQL reads from."""

from dataclasses import dataclass
from operator import attrgetter

from pbtwist.core.rows import ID_HIGH, ID_LOW, TIME, Column
from pbtwist.query.conditions import condition, hints
from pbtwist.query.names import UUID, Columns
from pbtwist.query.request import Query
from pbtwist.query.times import SECOND
from pbtwist.query.values import SqlValue, merge
from pbtwist.stores.contract import Scan

LOOK_BACK = 15 * 60 * SECOND
"""An interval may start this long before the time range."""


@dataclass(frozen=True)
class CounterFields:
    """These fields of a scan make up a counter's series. A column has one field for each of its kinds."""

    time: str
    id_high: str
    id_low: str
    tags: list[list[str]]
    values: list[str]


class Input:
    """An Input is one pass over a table. It reads just the columns that its SQL has asked for.

    With a `counter`, the SQL sees only rows that have a value for it, and `intervals` adds fields to them.
    """

    def __init__(self, name: str, columns: Columns, query: Query, counter: str | None = None) -> None:
        self.name = name
        self._columns = columns
        self._query = query
        self._fields = {TIME: "c0"}
        self.counter = self._counter(counter) if counter else None
        self.rows = f"{name} WHERE " + " AND ".join(
            condition(terms, lambda spelled: self.value(columns.find(spelled))) for terms in (query.where, query.filter)
        )
        """This SQL follows FROM."""

    def value(self, name: str, prefix: str = "") -> SqlValue:
        if name == UUID:
            return {"uuid": f"({self._field(ID_HIGH)}::UHUGEINT << 64 | {self._field(ID_LOW)}::UHUGEINT)::UUID"}
        return merge({column.kind: prefix + self._field(column) for column in self._columns.by_name[name]})

    @property
    def scan(self) -> Scan:
        query = self._query
        # A series is read whole or not at all: a term is about the row at which an interval ends.
        usable = attrgetter("series" if self.counter else "tag")
        tags = hints(query.where, self._columns, usable) or hints(query.filter, self._columns, usable)
        start = max(0, query.start - LOOK_BACK) if self.counter else query.start
        return Scan(self._columns.table, list(self._fields), start, query.end, tags)

    def _field(self, column: Column) -> str:
        return self._fields.setdefault(column, f"c{len(self._fields)}")

    def _counter(self, name: str) -> CounterFields:
        tags = [
            [self._field(column) for column in kinds if not column.kind.endswith("[]")]
            for kinds in self._columns.by_name.values()
            if any(column.series for column in kinds)
        ]
        values = [self._field(column) for column in self._columns.by_name[name]]
        return CounterFields(
            self._field(TIME), self._field(ID_HIGH), self._field(ID_LOW), list(filter(None, tags)), values
        )
