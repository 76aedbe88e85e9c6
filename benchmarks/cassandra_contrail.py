"""Contrail's two Cassandra layouts, to set ours beside. Each row is stored whole, as JSON."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cassandra.concurrent import execute_concurrent_with_args

from pbtwist.core.roles import is_marker
from pbtwist.core.rows import ID_HIGH, ID_LOW, SOURCE, SYSTEM_COLUMNS, TIME, TableName
from pbtwist.stores.contract import Scan
from testbed.stores import Driven

_LOW_BITS = 23


class Row(NamedTuple):
    table: TableName
    time: int
    id: uuid.UUID
    tags: dict[str, object]
    attributes: str


class Layout(NamedTuple):
    name: str
    columns: str
    values: Callable[[Row], Iterator[tuple[object, ...]]]

    def create(self, session: Any, keyspace: str, compression: dict[str, str]) -> None:
        replication = "{'class': 'SimpleStrategy', 'replication_factor': 1}"
        session.execute(f"CREATE KEYSPACE {keyspace} WITH replication = {replication}")
        session.execute(f"CREATE TABLE {keyspace}.stats ({self.columns}) WITH compression = %s", [compression])

    def write(self, session: Any, keyspace: str, rows: Iterable[Row]) -> None:
        names = [column.split()[0] for column in self.columns.partition(", PRIMARY")[0].split(",")]
        insert = f"INSERT INTO {keyspace}.stats ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
        values = (each for row in rows for each in self.values(row))
        # As a list, the results would take gigabytes, and Python would stall for long while it collected garbage.
        for _ in execute_concurrent_with_args(session, session.prepare(insert), values, results_generator=True):
            pass


def _once_for_each_tag(row: Row) -> Iterator[tuple[object, ...]]:
    high, low = divmod(row.time, 1 << _LOW_BITS)
    for name, value in row.tags.items():
        yield high, *row.table, name, str(value), low, row.id, row.attributes


def _once(row: Row) -> Iterator[tuple[object, ...]]:
    high, low = divmod(row.time, 1 << _LOW_BITS)
    yield high, *row.table, low, row.id, ";".join(f"{name}={value}" for name, value in row.tags.items()), row.attributes


R4 = Layout(
    "Contrail to R4.1",
    "high int, name text, attr text, tag text, value text, low int, id uuid, attributes text,"
    " PRIMARY KEY ((high, name, attr, tag), value, low, id)",
    _once_for_each_tag,
)
R5 = Layout(  # without its secondary indexes, which favours it
    "Contrail R5",
    "high int, name text, attr text, low int, id uuid, tags text, attributes text,"
    " PRIMARY KEY ((high, name, attr), low, id)",
    _once,
)


def read_rows(store: Driven) -> list[Row]:
    """All that a store holds, in order of arrival. Names are short, as Contrail has had them since R2.0."""
    rows = []
    for table in store.tables():
        own = [column for column in table.columns if column not in SYSTEM_COLUMNS and not is_marker(column)]
        names = {column: column.name.removeprefix(f"{table.name.stat_name}.") for column in [SOURCE, *own]}
        for batch in store.scan(Scan(table.name, [TIME, ID_HIGH, ID_LOW, *names])):
            for time, high, low, *values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                given = {column: value for column, value in zip(names, values, strict=True) if value is not None}
                tags = {names[column]: value for column, value in given.items() if column.tag}
                text = json.dumps({names[c]: value for c, value in given.items() if c != SOURCE}, separators=(",", ":"))
                rows.append(Row(table.name, time, uuid.UUID(int=high << 64 | low), tags, text))
    return sorted(rows, key=lambda row: row.id)
