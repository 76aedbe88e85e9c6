"""Finds the table that a name in FROM means, and reads the arguments of `rates()` and `latest()`."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

from pbtwist.core.rows import LATEST_TIME
from pbtwist.query.errors import BadField, Gone, QueryError
from pbtwist.query.names import Columns, find_table, nearest
from pbtwist.query.sql.lookups import Lookup
from pbtwist.query.sql.relations import LookupTable, Supplied
from pbtwist.query.sql.stored import LatestTable, RatesTable, RowsTable, Span, Stored
from pbtwist.query.sql.syntax import LENGTH, MOMENT, Node, Writer, called, folded, is_constant, literal_of, quoted
from pbtwist.query.times import parse_duration, parse_time
from pbtwist.series.identity import Identity
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import Table

MAX_PASSES = 16
MAX_TABLES = 64
_USAGE = {
    "rates": "write rates('TABLE', 'COUNTER', '5m'), or rates('TABLE', 'COUNTER', since := 'now-1h', until := 'now')",
    "latest": "write latest('TABLE', 'COLUMN'), and perhaps add since := 'now-1h' or until := 'now'",
}


class Catalogue:
    """It serves one statement. `supplied` has a table for each time that the statement names one."""

    def __init__(self, series: SeriesStore, lookups: Mapping[str, Lookup], writer: Writer, now: int) -> None:
        self.supplied: list[Supplied] = []
        self._series, self._lookups, self._writer, self._now = series, lookups, writer, now

    def table(self, name: str) -> Supplied:
        """A lookup comes first, so that no sender can take its name."""
        if lookup := self._lookups.get(folded(name)):
            return self._noted(LookupTable(self._writer.name(), lookup))
        return self._noted(RowsTable(self._writer.name(), Columns(self._stored(name))))

    def function(self, call: Node) -> Supplied:
        usage = QueryError(_USAGE[name := called(call)])
        given = [each["expression"] for each in call["arguments"] if not each.get("name")]
        named = {folded(each["name"]): each["expression"] for each in call["arguments"] if each.get("name")}
        texts = [literal_of(each, "STRING") for each in given[:2]]
        if not 2 <= len(given) <= 2 + (name == "rates") or not all(texts) or named.keys() - {"since", "until"}:
            raise usage
        if not all(map(is_constant, [*given, *named.values()])):
            raise usage
        table = self._stored(texts[0] or "")
        stored, gap = Columns(table), self._writer.name()
        if "." not in (column := RowsTable(gap, stored).find(texts[1] or "") or stored.find(texts[1] or "")):
            raise BadField(f"{name}() needs a field, and {column} is none")
        span = self._span(name, named)
        schemas = Identity(table, self._series.keys(table.name)).described()
        keys = [key for each in schemas for key in (*each["keys"], *each["tags"])]
        if name == "latest":
            return self._noted(LatestTable(gap, stored, keys, column, span))
        return self._noted(RatesTable(gap, stored, keys, column, self._width(given[2]) if given[2:] else None, span))

    @cached_property
    def _tables(self) -> list[Table]:
        return self._series.store.tables()

    def _noted(self, table: Supplied) -> Supplied:
        self.supplied.append(table)
        if sum(isinstance(each, Stored) for each in self.supplied) > MAX_PASSES:
            raise QueryError(f"a statement may read stored tables at most {MAX_PASSES} times; share one with WITH")
        if len(self.supplied) > MAX_TABLES:
            raise QueryError(f"a statement may name tables and lookups at most {MAX_TABLES} times; share one with WITH")
        return table

    def _stored(self, spelled: str) -> Table:
        try:
            return find_table(self._tables, spelled)
        except Gone as error:
            alike = [each for each in self._tables if folded(f".{each.name}").endswith(folded(f".{spelled}"))]
            if len(alike) == 1:
                return alike[0]
            lookups = "".join(f"\n  {quoted(name)}" for name in nearest(spelled, self._lookups))
            raise Gone(f"{error}" + f"\nand of [lookups]:{lookups}" * bool(lookups and not alike)) from None

    # The arguments are worked out only when the table is opened, together with the statement's other constants.

    def _span(self, function: str, named: Mapping[str, Node]) -> Span:
        ends = self._time(named.get("since"), end=False), self._time(named.get("until"), end=True)

        def span() -> tuple[int, int]:
            start, end = (each() for each in ends)
            if start is None or end is None:
                raise QueryError("`since` and `until` need a time, such as 'now-1h' or now() - INTERVAL 1 HOUR")
            if start > end:
                raise QueryError(f"in {function}(), `since` is after `until`")
            return start, end

        return span

    def _time(self, node: Node | None, end: bool) -> Callable[[], int | None]:
        if node is None:
            return lambda: LATEST_TIME if end else 0
        if (text := literal_of(node, "STRING")) is not None:
            return partial(parse_time, text, self._now, unit=None, end=end)
        return self._writer.number(node, MOMENT)

    def _width(self, node: Node) -> Callable[[], int]:
        text = literal_of(node, "STRING")
        length = self._writer.number(node, LENGTH) if text is None else partial(parse_duration, text)

        def width() -> int:
            if not 0 < (found := length() or 0) < LATEST_TIME:
                raise QueryError("the bucket of rates() must be a length of time above 0, such as '5m'")
            return found

        return width
