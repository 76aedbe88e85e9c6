"""The three views of a stored table: its rows, `rates()` and `latest()`. Each reads the other language's input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa

from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import ID_HIGH, ID_LOW, LATEST_TIME, SOURCE, Column
from pbtwist.query import aggregates
from pbtwist.query.aggregates import Grouping, Selected
from pbtwist.query.errors import QueryError
from pbtwist.query.fields import SelectedField
from pbtwist.query.inputs import Fields, LatestInput, RateInput, RowInput
from pbtwist.query.names import UUID, Columns
from pbtwist.query.request import Query
from pbtwist.query.session import Session
from pbtwist.query.sql.percentiles import percentiles
from pbtwist.query.sql.relations import Supplied
from pbtwist.query.sql.syntax import quoted
from pbtwist.query.values import NUMBERS, SqlValue, as_double, as_text, named, without_nan
from pbtwist.series.arrays import NEVER
from pbtwist.stores.contract import Scan

MESSAGE = "Message"
_MOST_WHOLES = 8
"""Each way of adding up one table's rates takes a pass over it."""
Span = Callable[[], tuple[int, int]]
"""It gives the first and the last time that a call asks about."""


class Wanted(NamedTuple):
    """This says which rows of a table can bear on the answer."""

    start: int = 0
    end: int = LATEST_TIME
    conditions: Sequence[Callable[[Fields], str]] = ()  # Each writes SQL about tags.
    hints: Sequence[dict[Column, object]] = ()  # These are for `Scan.tags`.


def _narrow(source: RowInput | RateInput, wanted: Wanted) -> None:
    for own in source.filters:
        for condition in wanted.conditions:
            own.require(condition)


class Stored(Supplied, ABC):
    source: RowInput | RateInput

    def __init__(self, gap: str, stored: Columns, columns: Sequence[str]) -> None:
        super().__init__(gap, columns, stored.table.stat_name)
        self.stored = stored

    def narrows_by(self, column: str) -> bool:
        """Say whether a condition on this column may be left to the store."""
        return column == "T" or (column in self.stored.by_name and self.stored.is_tag(column))

    @abstractmethod
    def open(self, wanted: Wanted, now: int) -> None:
        """Make the `source`."""

    @abstractmethod
    def sql(self) -> str:
        """Return the query that fills the table's gap."""

    def supply(self, session: Session) -> None:
        """Give the session what `sql` reads."""
        session.feed(self.stored.table, [self.source])

    def typed(self, column: str, value: SqlValue) -> str:
        """Return one expression of one type, whatever kinds the field has had."""
        if column == "T":
            return f"make_timestamptz({value['int']})"
        if len(value) > 1:
            return as_double(without_nan(value)) if value.keys() <= set(NUMBERS) else as_text(value)
        (sql,) = (value if column == "rate" else without_nan(value)).values()
        is_moment = column in self.stored.by_name and self.stored.is_timestamp(column)
        return f"make_timestamptz(epoch_us(TRY_CAST(left({sql}, 26) AS TIMESTAMP)))" if is_moment else sql

    def _query(self, start: int, end: int, now: int) -> Query:
        return Query(str(self.stored.table), (), min(max(start, 0), LATEST_TIME + 1), min(end, LATEST_TIME), now=now)

    def _select(self, sql_of: Callable[[str], str], rows: str, more: Sequence[str] = ()) -> str:
        items = [f"{sql_of(column)} AS {quoted(name)}" for name, column in self.named().items()]
        return f"SELECT {', '.join([*items, *more]) or f'NULL AS {self.gap}_none'} FROM {rows}"


class _HintedInput(RowInput):
    hints: Sequence[dict[Column, object]] = ()

    @property
    def scan(self) -> Scan:
        return replace(super().scan, tags=self.hints)

    def message(self) -> str:
        """A message's rows count up in the low bits of its id, so this is the UUID of its first row."""
        low = f"({self._field(ID_LOW)} >> {ROW_BITS})::UHUGEINT << {ROW_BITS}"
        return f"(({self._field(ID_HIGH)}::UHUGEINT << 64) | ({low}))::UUID"


class RowsTable(Stored):
    source: _HintedInput

    def __init__(self, gap: str, stored: Columns) -> None:
        super().__init__(gap, stored, [*(name for name in stored.by_name if name != UUID), MESSAGE, UUID])
        self.totals: dict[str, str] = {}  # These columns of ours are selected too. Each has its SQL.

    def open(self, wanted: Wanted, now: int) -> None:
        self.source = _HintedInput(f"{self.gap}_input", self.stored, self._query(wanted.start, wanted.end, now))
        self.source.hints = wanted.hints
        _narrow(self.source, wanted)

    def sql(self) -> str:
        def sql_of(column: str) -> str:
            return self.source.message() if column == MESSAGE else self.typed(column, self.source.value(column))

        return self._select(sql_of, self.source.name, [f"{sql} AS {name}" for name, sql in self.totals.items()])


class _OfSeries(Stored):
    """It has a row for each series, which `keys` tell apart. Any other tag that is mentioned splits it further."""

    def __init__(self, gap: str, stored: Columns, keys: Sequence[str], column: str) -> None:
        self.tags = [name for name in stored.by_name if (name in keys or stored.is_tag(name)) and name != column]
        self.keys = [name for name in self.tags if name in keys]
        super().__init__(gap, stored, self.tags)

    def grouped_by(self) -> list[str]:
        mentioned = set(self.named().values())
        return [name for name in self.tags if name in mentioned or name in self.keys]


class RatesTable(_OfSeries):
    source: RateInput
    RESULTS = ("rate", "increase")

    def __init__(
        self, gap: str, stored: Columns, keys: Sequence[str], counter: str, width: Callable[[], int] | None, span: Span
    ) -> None:
        super().__init__(gap, stored, keys, counter)
        self.columns = [*["T"] * bool(width), *self.tags, *self.RESULTS]
        self._counter, self._width, self._span = counter, width, span
        self.ranks: dict[str, Fraction] = {}
        """If there are any, it has a row for each group of the mentioned tags, with these percentiles of its rates."""
        self._wholes: dict[frozenset[str], RateInput] = {}  # Each gives the rates of the groups that some tags make.

    def narrows_by(self, column: str) -> bool:
        return column == "T" or column in self.tags

    def open(self, wanted: Wanted, now: int) -> None:
        """A row's time is the start of its bucket, so conditions on it choose whole buckets."""
        start, end = self._span()
        if width := self._width and self._width():
            start = max(start, -(-wanted.start // width) * width)
            end = min(end, wanted.end // width * width + width - 1)
        self._asked, self._wanted = self._query(start, end, now), wanted
        self.source = self._input("input")

    def rate_by(self, tags: frozenset[str]) -> str:
        """Return a column whose sum, over all the rows of a bucket that agree in these tags, is their group's rate."""
        if tags not in self._wholes:
            if len(self._wholes) == _MOST_WHOLES:
                raise QueryError(f"the sums of one rates() may be filtered by at most {_MOST_WHOLES} sets of tags")
            self._wholes[tags] = self._input(f"whole{len(self._wholes)}")
        return f"{self._wholes[tags].name}_rate"

    def sql(self) -> str:
        results = [name for name in self.RESULTS if name == "rate" or name in self.named().values()]
        rows, values = self._rates(self.source, self.grouped_by(), results)
        if self.ranks:
            return self._select(lambda name: self.typed(name, self.source.value(name)), self.source.name, [*self.ranks])
        rows, sums = f"({rows})", []
        for number, (tags, source) in enumerate(self._wholes.items()):
            # The first row of each group gets all of its rate, which keeps the sum exact.
            groups, own = self._rates(source, sorted(tags), ["rate"], f"w{number}")
            rate = own.pop("rate")["double"]
            pairs = [(sql, values[name][kind]) for name, value in own.items() for kind, sql in value.items()]
            rows += f" JOIN ({groups}) ON {' AND '.join(f'{a} IS NOT DISTINCT FROM {b}' for a, b in pairs) or 'true'}"
            place = f"row_number() OVER (PARTITION BY {', '.join(sql for sql, _ in pairs) or 'NULL'})"
            sums.append(f"CASE WHEN {place} = 1 THEN {rate} ELSE 0 END AS {self.rate_by(tags)}")
        return self._select(lambda name: self.typed(name, values[name]), rows, sums)

    def _input(self, name: str) -> RateInput:
        _narrow(source := RateInput(f"{self.gap}_{name}", self.stored, self._asked, self._counter), self._wanted)
        return source

    def _rates(
        self, source: RateInput, tags: Sequence[str], results: Sequence[str], prefix: str = ""
    ) -> tuple[str, dict[str, SqlValue]]:
        """Return a query with a row for each bucket and group, and its columns. Their names start with the prefix."""
        keys = {name: Selected(SelectedField(name, name), name, f"{prefix}k{n}") for n, name in enumerate(tags)}
        if self._width:
            keys = {"T": Selected(SelectedField("T", "T", bucket=self._width()), "T", f"{prefix}t"), **keys}
        title, counter = f"rates() of {self._counter}", self._counter
        own = {name: Selected(SelectedField(title, counter, name.upper()), counter, prefix + name) for name in results}
        made = aggregates.rates(source, Grouping([*keys.values()], keys.get("T")), [*own.values()])
        return made.sql, {name: made.values[each.label] for name, each in (keys | own).items()}

    def supply(self, session: Session) -> None:
        if not self.ranks:
            session.feed(self.stored.table, [self.source, *self._wholes.values()])
            return
        source, mentioned = self.source, self.named().values()
        keys = [(name, column.type) for column, name in source.fields.items() if column.name in mentioned]
        schema = pa.schema([*keys, *((name, pa.float64()) for name in self.ranks)])

        def read() -> Iterator[pa.RecordBatch]:
            rates = session.read(self.stored.table, source)
            return percentiles(session, rates, source.fields[SOURCE], schema, list(self.ranks.values()))

        session.db.register(source.name, schema, read)


class LatestTable(_OfSeries):
    source: LatestInput

    def __init__(self, gap: str, stored: Columns, keys: Sequence[str], column: str, span: Span) -> None:
        super().__init__(gap, stored, keys, column)
        self.columns = ["T", *self.tags, column]
        self._column, self._span = column, span

    def narrows_by(self, column: str) -> bool:
        """Any other condition is about the row that has been chosen as the latest."""
        return column in self.keys

    def open(self, wanted: Wanted, now: int) -> None:
        self.source = LatestInput(
            f"{self.gap}_input", self.stored, self._query(*self._span(), now), self._column, NEVER
        )
        _narrow(self.source, wanted)

    def sql(self) -> str:
        """Of values that are equally new it takes the greatest, as LAST does."""
        source = self.source
        values: Mapping[str, SqlValue] = {name: source.value(name) for name in self.grouped_by()}
        reading = named(source.reading(), "x")
        members = ", ".join(f"{name} := {source.reading()[kind]}" for kind, name in reading.items())
        newest = f"max(struct_pack({source.READ_AT}, {members}))"
        by = ", ".join(sql for value in values.values() for sql in value.values())
        values = {self._column: {kind: f"({newest}).{name}" for kind, name in reading.items()}, **values}
        values = {**values, "T": {"int": f"({newest}).{source.READ_AT}"}}
        return self._select(lambda name: self.typed(name, values[name]), f"{source.name} GROUP BY {by}")
