"""Who may add tables and columns. Each sender has a budget, so that one can't lock out the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from cachetools import TTLCache

from pbtwist.core.errors import Refusal
from pbtwist.core.roles import is_marker
from pbtwist.core.rows import Column, TableName
from pbtwist.decoding.limits import MAX_COLUMNS, MAX_NAME, MAX_TABLES, SENDER_COLUMNS, SENDER_TABLES


@dataclass
class _Spent:
    tables: int = 0
    columns: int = 0
    markers: int = 0


@dataclass
class _Names:
    """It has the keys of a table's columns, of which some are markers."""

    keys: set[tuple[str, str]] = field(default_factory=set)
    markers: list[Column] = field(default_factory=list)

    def add(self, columns: Iterable[Column]) -> Self:
        for column in columns:
            self.markers += [column] * is_marker(column)
            if is_marker(column) or "." in column.name:
                self.keys.add(column.key)
        return self


class Quota:
    """A name is charged for when it is first asked for, whether or not the message that asked is stored.

    Refused messages would otherwise be a free way to make the collector work. Markers are counted apart from
    columns, which users can see and count, and one that is longer than a column's name may be counts as several.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self._known: dict[TableName, _Names] = {}
        self._spent: TTLCache[str, _Spent] = TTLCache(100_000, 86400, now)
        self.stale = True
        """The store should be asked what it holds: tables may have expired or been dropped."""

    def reset(self, tables: Iterable[tuple[TableName, Iterable[Column]]]) -> None:
        self._known = {name: _Names().add(columns) for name, columns in tables}
        self.stale = False

    def missing(self, table: TableName, columns: Iterable[Column]) -> list[Column] | None:
        """Return the columns that are new, or None if neither they nor the table are."""
        known = self._known.get(table)
        if known is None:
            return list(columns)
        return [column for column in columns if column.key not in known.keys] or None

    def markers(self, table: TableName) -> list[Column]:
        return self._known[table].markers if table in self._known else []

    def bar_to_table(self, sender: str, table: TableName) -> Refusal | None:
        """Say why a sender can't add a table, if it can't."""
        if self._spent.get(sender, _Spent()).tables >= SENDER_TABLES:
            return Refusal("too_many_tables", f"this sender has added its {SENDER_TABLES} tables for the day: {table}")
        if len(self._known) >= MAX_TABLES:
            self.stale = True
            return Refusal("too_many_tables", f"there are {MAX_TABLES} tables already: {table}")
        return None

    def admit(self, sender: str, table: TableName, columns: list[Column]) -> None:
        """Charge for a table, if it is new, and for new columns in it, or raise Refusal."""
        spent = self._spent.setdefault(sender, _Spent())
        new_table = table not in self._known
        known = self._known.get(table, _Names())
        markers = [1 + len(column.name) // MAX_NAME for column in columns if is_marker(column)]
        plain = len(columns) - len(markers)
        if new_table and (refusal := self.bar_to_table(sender, table)):
            raise refusal
        if spent.columns + plain > SENDER_COLUMNS:
            raise Refusal(
                "too_many_columns", f"this sender has added its {SENDER_COLUMNS} columns for the day: {table}"
            )
        if spent.markers + sum(markers) > SENDER_COLUMNS:
            raise Refusal("too_many_columns", f"this sender has added too many versions of tables for the day: {table}")
        if len(known.keys) - len(known.markers) + plain > MAX_COLUMNS:
            self.stale = True
            raise Refusal("too_many_columns", f"{table} would have more than {MAX_COLUMNS} columns")
        if len(known.markers) + len(markers) > MAX_COLUMNS:
            self.stale = True
            raise Refusal("too_many_columns", f"{table} would have more than {MAX_COLUMNS} versions")
        spent.tables += new_table
        spent.columns += plain
        spent.markers += sum(markers)
        self._known[table] = known.add(columns)
