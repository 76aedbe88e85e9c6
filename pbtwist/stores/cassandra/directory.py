"""Says which columns and partitions a table has, and which of its days have changed. Everything here blocks.

The directory is the CQL tables `columns`, `hours`, `partitions` and `changes`. The rows themselves are in `segments`.
"""

import hashlib
import secrets
import time
import zlib
from collections.abc import Container, Iterable, Iterator
from functools import reduce
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from cassandra.query import BoundStatement, PreparedStatement

from pbtwist.core.rows import LATEST_TIME, SYSTEM_COLUMNS, Column, TableName
from pbtwist.stores.cassandra.connection import ClusterConnection, CqlRow
from pbtwist.stores.cassandra.segments import DAY, HOUR, Partition, TableDay
from pbtwist.stores.contract import Table

VERSION_BYTES = 8
SCATTERED = -1
"""A row of `partitions` with this for its writer says that compaction has chosen to leave the partition raw."""

_SHELVES = 16
"""Tables share this many partitions of `changes`, so that a write to a thousand tables needs few more requests."""

_LOWEST = -(2**31)

_UNCOUNTED_ROWS = 100_000
"""Format 1 did not count a partition's rows. A full one has several times this many, and a trickle far fewer."""


def now() -> int:
    return time.time_ns() // 1000


class PartitionExtent(NamedTuple):
    """This is what the directory says of a partition."""

    first: int  # These two are the lowest and the highest `T`.
    last: int
    retention: int  # Its writer kept rows for this many microseconds, or for ever if this is 0.

    def join(self, other: "PartitionExtent") -> "PartitionExtent":
        retention = self.retention and other.retention and max(self.retention, other.retention)
        return PartitionExtent(min(self.first, other.first), max(self.last, other.last), retention)

    @property
    def expired_until(self) -> int:
        """Reads start after this arrival time, as Cassandra aborts one that walks over too many expired segments."""
        return self.retention and now() - self.retention


class PartitionState(NamedTuple):
    """This sums up all the rows that `partitions` has for one partition."""

    extent: PartitionExtent
    version: bytes  # No other partition has it, and it changes before a write or an erasure here is confirmed.
    rows: int  # A row that was replayed or erased is still counted.
    arrived: int  # This is when its first segment arrived, or 0 for format 1, which did not record that.
    shortest_retention: int  # It is 0 if every writer kept rows for ever.
    written: int
    ttl: int  # It stays listed for this many more seconds, or for ever if this is 0.
    scattered: bool

    def join(self, other: "PartitionState") -> "PartitionState":
        return self._replace(
            extent=self.extent.join(other.extent),
            rows=self.rows + other.rows,
            arrived=min(self.arrived, other.arrived),
            shortest_retention=min(filter(None, (self.shortest_retention, other.shortest_retention)), default=0),
            written=max(self.written, other.written),
            ttl=self.ttl and other.ttl and max(self.ttl, other.ttl),
        )


def tables(connection: ClusterConnection) -> list[Table]:
    found = []
    for name, rows in groupby(connection.rows(connection.cql.all_columns), itemgetter(0, 1)):
        # A column has a row for each retention, and for being a tag or not. The one written last wins.
        newest = {
            (column, kind): (position, Column(column, kind, tag, series, counter))
            for _, _, column, kind, tag, (position, series, counter), *_ in sorted(rows, key=itemgetter(6))
        }
        own = (column for _, column in sorted(newest.values()) if column not in SYSTEM_COLUMNS)
        found.append(Table(TableName(*name), (*SYSTEM_COLUMNS, *own)))
    return found


def _in_range(
    connection: ClusterConnection, query: PreparedStatement, key: CqlRow, low: int, high: int
) -> list[CqlRow]:
    """Read a range of hours or days, and first the negative ones, whose strays may be of any time."""
    ranges = [(_LOWEST, -1), (low, high)] if low > 0 else [(_LOWEST, high)]
    return [row for _, page in connection.pages((None, query.bind((*key, *each))) for each in ranges) for row in page]


def hours(connection: ClusterConnection, table: TableName, start: int = 0, end: int = LATEST_TIME) -> list[int]:
    rows = _in_range(connection, connection.cql.hours, table, start // HOUR, end // HOUR)
    return list(dict.fromkeys(hour for hour, _ in rows))


def partitions(
    connection: ClusterConnection, table: TableName, in_hours: Iterable[int]
) -> Iterator[dict[Partition, PartitionState]]:
    """Yield the partitions of each hour that has any."""
    queries = ((hour, connection.cql.partitions.bind((*table, [hour]))) for hour in in_hours)
    return filter(None, (_states(table, rows) for _, rows in connection.answers(queries)))


def partitions_by_day(
    connection: ClusterConnection, days: Iterable[TableDay]
) -> Iterator[dict[Partition, PartitionState]]:
    """Yield the partitions of each of these days, even if it has none."""
    cql = connection.cql
    listed = connection.answers(
        (day, cql.hours.bind((*day.table, day.number * 24, day.number * 24 + 23))) for day in days
    )
    queries = ((day, cql.partitions.bind((*day.table, sorted({hour for hour, _ in rows})))) for day, rows in listed)
    return (_states(day.table, rows) for day, rows in connection.answers(queries))


def _states(table: TableName, found: Iterable[CqlRow]) -> dict[Partition, PartitionState]:
    states = {}
    for (hour, stretch), group in groupby(found, itemgetter(0, 1)):
        rows = list(group)
        scattered = rows[0][2] == SCATTERED  # It sorts before every real writer.
        history = repr([(hour, stretch, writer, written) for _, _, writer, _, _, _, written, _ in rows[scattered:]])
        version = hashlib.blake2b(history.encode(), digest_size=VERSION_BYTES).digest()
        writers = [
            PartitionState(
                PartitionExtent(*extent),
                version,
                count or _UNCOUNTED_ROWS,
                arrived or 0,
                extent[2],
                written,
                ttl or 0,
                scattered,
            )
            for _, _, _, extent, count, arrived, written, ttl in rows
            if extent  # A mark has none.
        ]
        if writers:
            states[Partition(table, hour, stretch)] = reduce(PartitionState.join, writers)
    return states


def mark(connection: ClusterConnection, partition: Partition, state: PartitionState, writer: int) -> BoundStatement:
    """Return a statement that adds a row for a partition. It goes when the others go, also in a drop under way."""
    return connection.cql.mark_partition.bind((state.ttl, state.written, *partition.key, writer))


def span(connection: ClusterConnection, table: TableName) -> tuple[int, ...]:
    """Return the first and the last `T` of the rows that are not strays, if there are any."""
    listed = [hour for hour in hours(connection, table) if hour >= 0]
    earliest, latest = (next(partitions(connection, table, order), None) for order in (listed, reversed(listed)))
    if not earliest or not latest:
        return ()
    return min(each.extent.first for each in earliest.values()), max(each.extent.last for each in latest.values())


def shelf(table: TableName) -> int:
    return zlib.crc32(table.stat_attr.encode()) % _SHELVES


def changes(connection: ClusterConnection, table: TableName, start: int = 0, end: int = LATEST_TIME) -> list[CqlRow]:
    """Return the day, the writer and the stamp of each writer's last change to each day, in order of day."""
    return _in_range(connection, connection.cql.changes, (shelf(table), *table), start // DAY, end // DAY)


def changes_of(connection: ClusterConnection, day: TableDay) -> list[CqlRow]:
    return connection.rows(connection.cql.changes, shelf(day.table), *day.key, day.number)


def seal(of_one_day: Iterable[CqlRow]) -> list[tuple[int, int]]:
    """Return the changes to rows, and not to blocks. While these stay the same, so do the day's confirmed rows."""
    return [(writer, stamp) for _, writer, stamp in of_one_day if writer >= 0]


def announcement(connection: ClusterConnection, day: TableDay, writer: int, ttl: int) -> BoundStatement:
    """Return a statement that makes every collector list a day again. Call this only once the change is confirmed.

    Each writer has its own row, because in a shared one a clock that is ahead would hide the others' changes.
    """
    stamp = connection.timestamp()
    return connection.cql.put_change.bind((ttl, stamp, stamp, shelf(day.table), *day.key, writer))


def forget_changes(connection: ClusterConnection, table: TableName, old: Iterable[CqlRow]) -> None:
    """Each change is deleted at its own write time, which hides no later one from a clock that is behind."""
    delete = connection.cql.delete_change
    connection.run(delete.bind((stamp, shelf(table), *table, day, writer)) for day, writer, stamp in old)


def announce_all(connection: ClusterConnection, table: TableName, only: Container[int] | None = None) -> None:
    """Announce each day that has rows, or only some of those, for as long as it has them."""
    listed = _in_range(connection, connection.cql.hours, table, 0, LATEST_TIME // HOUR)
    listed = [row for row in listed if only is None or row[0] // 24 in only]
    writer = secrets.randbits(63)
    ttls = {day: [ttl or 0 for _, ttl in rows] for day, rows in groupby(listed, lambda row: row[0] // 24)}
    connection.run(
        announcement(connection, TableDay(table, day), writer, min(own) and max(own)) for day, own in ttls.items()
    )
