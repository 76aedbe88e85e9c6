"""The catalogue maps exact names to generated ones.

No sender's name reaches SQL or a path, where case may be ignored.
"""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection

from pbtwist.core.rows import SYSTEM_COLUMNS, Column, TableName
from pbtwist.stores.contract import Table

COLUMNS = """(table_id INTEGER, stat_name VARCHAR, stat_attr VARCHAR,
    position INTEGER, name VARCHAR, kind VARCHAR, tag BOOLEAN, series BOOLEAN, counter BOOLEAN)"""


class Entry(NamedTuple):
    """One table. An entry never changes, so readers need no lock."""

    id: int
    columns: dict[tuple[str, str], tuple[int, Column]]  # Each name and kind has a position, and its newest flags.

    def table(self, name: TableName) -> Table:
        return Table(name, tuple(column for _, column in self.columns.values()))

    def field(self, column: Column) -> str | None:
        """Return the column's generated name."""
        found = self.columns.get(column.key)
        return f"c{found[0]}" if found else None


Catalogue = dict[TableName, Entry]


def load(db: DuckDBPyConnection) -> Catalogue:
    catalogue: Catalogue = {}
    for id, stat_name, stat_attr, position, *fields in db.execute(
        "FROM catalogue ORDER BY table_id, position"
    ).fetchall():
        column = Column(*fields)
        catalogue.setdefault(TableName(stat_name, stat_attr), Entry(id, {})).columns[column.key] = position, column
    return catalogue


def extended(entry: Entry, columns: Iterable[Column]) -> Entry:
    """Return an entry with those columns too, which is the same one if it has them already."""
    known = dict(entry.columns)
    for column in columns if known else (*SYSTEM_COLUMNS, *columns):
        known[column.key] = known[column.key][0] if column.key in known else len(known), column
    return entry if known == entry.columns else Entry(entry.id, known)


def save(db: DuckDBPyConnection, entries: Catalogue) -> None:
    records = [
        (entry.id, *name, position, *column)
        for name, entry in entries.items()
        for position, column in entry.columns.values()
    ]
    if records:
        db.execute(
            f"DELETE FROM catalogue WHERE table_id IN ({', '.join(str(entry.id) for entry in entries.values())})"
        )
        insert(db, "catalogue", records)


def insert(db: DuckDBPyConnection, table: str, records: Iterable[tuple[object, ...]]) -> None:
    """Insert them through Arrow, as `executemany` takes a millisecond for each."""
    if fields := list(zip(*records, strict=True)):
        db.from_arrow(pa.table(fields, [str(place) for place in range(len(fields))])).insert_into(table)
