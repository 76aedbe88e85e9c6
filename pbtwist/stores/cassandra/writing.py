"""From rows to the statements that store them. Everything here blocks."""

import math
import secrets
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from cachetools import LRUCache, TTLCache
from cassandra.query import BatchStatement, BatchType, BoundStatement

from pbtwist.core.ids import PLACE_BITS, ROW_BITS
from pbtwist.core.rows import SYSTEM_COLUMNS, TIME, Rows, TableName
from pbtwist.stores.cassandra import directory
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.directory import PartitionExtent, now
from pbtwist.stores.cassandra.segments import Partition, Segment, cut, in_chunks
from pbtwist.stores.cassandra.ttls import ttl_for
from pbtwist.stores.contract import WriteSummary
from pbtwist.stores.retention import Retention

_STEP_BYTES = 4 << 20
"""This much text is encoded before any of it is sent."""

_REQUEST_BYTES = 256 << 10
_TERM_BYTES = 200
"""Indexing one value counts for this much, as a request must be done well within Cassandra's timeout of 2 s."""
_STATEMENT_BYTES = 500
"""A statement counts for this much beside its values, which keeps a batch far below its limit of 65,535."""

LONGEST_RELIST = 600
"""Hours and columns are listed again at least this often while they get rows, each time for that much longer."""


class _Update(NamedTuple):
    partition: Hashable  # It is equal for statements that go to one partition of one table.
    statement: BoundStatement
    terms: int = 0


class _Entry(NamedTuple):
    """Each writer keeps its own row for a partition, since Cassandra can't merge extents."""

    writer: int
    extent: PartitionExtent
    rows: int
    arrivals: tuple[int, int]

    def join(self, other: "_Entry") -> "_Entry":
        arrivals = min(self.arrivals[0], other.arrivals[0]), max(self.arrivals[1], other.arrivals[1])
        return _Entry(self.writer, self.extent.join(other.extent), self.rows + other.rows, arrivals)


class SegmentWriter:
    """After a request has failed, make a new one: this one remembers as listed what may not be.

    Another retention needs a new one too, since each of its entries in the directory has one TTL.
    """

    def __init__(self, connection: ClusterConnection, retention: Retention) -> None:
        self._connection = connection
        self._cql = connection.cql
        self._kept = lru_cache(50_000)(retention.microseconds)
        self._last_drop = 0
        self._relist = min((retention.shortest or math.inf) / 20, LONGEST_RELIST)
        self._listed: TTLCache[Hashable, object] = TTLCache(200_000, self._relist)
        self._entries: LRUCache[Partition, _Entry] = LRUCache(50_000)
        self._id = secrets.randbits(63)

    def steps(self, rows: Sequence[Rows]) -> Iterator[list[BatchStatement]]:
        """Give lists of requests. Those of a list may be in flight together, once all before them are confirmed."""
        self._notice_drops()
        tables = defaultdict(list)
        for part in rows:
            if part.size:
                tables[part.table].append(part)
        live = (segment for parts in tables.values() for segment in cut(parts) if not self._expired(segment))
        unlisted = dict(tables)
        written: dict[Partition, _Entry] = {}
        for segments in in_chunks(live, lambda segment: len(segment.text) + _STATEMENT_BYTES, _STEP_BYTES):
            named = dict.fromkeys(segment.partition.table for segment in segments)
            # The directory goes first, so that no segment is ever out of reach of a drop or a replay.
            columns = (each for table in named for each in self._list_columns(table, unlisted.pop(table, ())))
            entries = self._enter(segments)
            yield [*_batched(columns), *_batched(self._list_partitions(entries))]
            yield list(_batched(self._put(segments)))
            written |= entries
        # Listing them again changes their versions, which voids any block that was made while the segments were sent.
        yield list(_batched(self._list_partitions(written)))
        yield list(_batched(self._announce(written)))

    def try_writing(self) -> None:
        """Write a segment that no table lists, as a real one would be written."""
        key = *Partition(TableName("", ""), 0, "probe").key, 0, 0, 0, 0
        self._connection.run([self._cql.put_segment.bind((ttl_for(60), 1, 0, "{}", {"probe"}, *key))])

    def erase(self, write: WriteSummary) -> None:
        """Delete whatever a write has stored."""
        connection, cql, (first, last) = self._connection, self._cql, write.positions
        affected = {
            partition: state
            for table in write.tables
            for found in directory.partitions(connection, table, directory.hours(connection, table, *write.times))
            for partition, state in found.items()
            if partition.batches.run in write.runs
            and partition.batches.first <= last >> PLACE_BITS
            and partition.batches.last >= first >> PLACE_BITS
        }
        queries = ((each, cql.keys.bind((*each.key, state.extent.expired_until))) for each, state in affected.items())
        deletions = (
            _Update(partition, cql.delete_segment.bind((*partition.key, arrived, batch, place, part)))
            for partition, page in connection.pages(queries)
            for arrived, batch, place, part in page
            if first <= (batch << PLACE_BITS | place >> ROW_BITS) <= last
        )
        connection.run(_batched(deletions))
        # Blocks are voided even if nothing was left to delete, since an earlier try may have been killed just here.
        connection.run(directory.mark(connection, *each, secrets.randbits(63)) for each in affected.items())
        for table in write.tables:
            directory.announce_all(connection, table, {each.day.number for each in affected if each.table == table})
        stamp = connection.timestamp()  # Whatever a clock says after a restart, the rows' next write comes later.
        connection.run([cql.put_last_drop.bind((stamp, stamp))])

    def _notice_drops(self) -> None:
        """Any collector may have dropped a table, and with it what this one remembers having listed."""
        last_drop = max((latest for (latest,) in self._connection.rows(self._cql.last_drop)), default=0)
        if last_drop != self._last_drop:
            self._last_drop = last_drop
            self._listed.clear()
            self._entries.clear()
            self._connection.timestamp(after=last_drop)

    def _expired(self, segment: Segment) -> bool:
        return 0 < self._kept(segment.partition.table) <= now() - segment.arrived

    def _ttl(self, table: TableName, arrived: int, longer: float = 0) -> int:
        """A TTL of 0 is for ever. Cassandra counts whole seconds from the start of this one, hence the extra second."""
        return (kept := self._kept(table)) and ttl_for((arrived + kept - now()) / 1e6 + longer + 1)

    def _name_ttl(self, table: TableName) -> int:
        """It counts from now, so that a collector with a backlog never shortens what another has listed."""
        return self._ttl(table, now(), self._relist)

    def _is_news(self, key: Hashable, value: object = True) -> bool:
        if news := self._listed.get(key) != value:
            self._listed[key] = value
        return news

    def _list_columns(self, table: TableName, parts: Sequence[Rows]) -> Iterator[_Update]:
        positions = {column: position for part in parts for position, column in enumerate(part.columns)}
        newest_last = list(dict.fromkeys(column for part in reversed(parts) for column in part.columns))[::-1]
        for column in newest_last:
            implied = column in SYSTEM_COLUMNS and column != TIME  # `T` stands for a table with no other column.
            if not implied and self._is_news((table, column.key), column):
                traits = positions[column], column.series, column.counter
                key = *table, *column.key, column.tag, self._kept(table)
                values = self._name_ttl(table), self._connection.timestamp(), traits, *key
                yield _Update(None, self._cql.put_column.bind(values))

    def _enter(self, segments: Iterable[Segment]) -> dict[Partition, _Entry]:
        """Add the segments to this writer's entries, and return those that have changed."""
        entries: dict[Partition, _Entry] = {}
        for segment in segments:
            known = entries.get(segment.partition) or self._entries.get(segment.partition)
            extent = PartitionExtent(*segment.times, self._kept(segment.partition.table))
            arrivals = segment.arrived, segment.arrived
            entry = _Entry(known.writer if known else secrets.randbits(63), extent, segment.rows, arrivals)
            entries[segment.partition] = known.join(entry) if known else entry
        self._entries.update(entries)
        return entries

    def _list_partitions(self, entries: dict[Partition, _Entry]) -> Iterator[_Update]:
        for partition, (writer, extent, rows, (earliest, latest)) in entries.items():
            table, hour, _ = partition
            if self._is_news((table, hour)):
                yield _Update(table, self._cql.put_hour.bind((self._name_ttl(table), *table, hour, extent.retention)))
            values = self._ttl(table, latest), extent, rows, earliest, *partition.key, writer
            yield _Update(hour, self._cql.put_partition.bind(values))

    def _announce(self, partitions: Iterable[Partition]) -> Iterator[_Update]:
        for day in {partition.day for partition in partitions}:
            statement = directory.announcement(self._connection, day, self._id, self._name_ttl(day.table))
            yield _Update(directory.shelf(day.table), statement)

    def _put(self, segments: Iterable[Segment]) -> Iterator[_Update]:
        for segment in segments:
            parts, ttl = segment.parts, self._ttl(segment.partition.table, segment.arrived)
            key = *segment.partition.key, segment.arrived, segment.batch, segment.places[0]
            for number, text in enumerate(parts):
                values = ttl, len(parts), segment.rows, text, segment.terms, *key, number
                yield _Update(segment.partition, self._cql.put_segment.bind(values), len(segment.terms))


def _batched(writes: Iterable[_Update]) -> Iterator[BatchStatement]:
    """A batch is for one partition, which makes it a single write to one set of replicas."""
    filling: dict[Hashable, tuple[BatchStatement, int]] = {}
    for partition, statement, terms in writes:
        size = _STATEMENT_BYTES + terms * _TERM_BYTES + sum(map(len, statement.values))
        batch, filled = filling.get(partition, (None, 0))
        if batch is None or filled + size > _REQUEST_BYTES:
            if batch is not None:
                yield batch
            batch, filled = BatchStatement(BatchType.UNLOGGED), 0
            batch.is_idempotent = True
        filling[partition] = batch.add(statement), filled + size
    yield from (batch for batch, _ in filling.values())
