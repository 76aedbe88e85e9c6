"""From rows to the statements that store them. Everything here blocks."""

import math
import secrets
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cachetools import LRUCache, TTLCache
from cassandra.query import BatchStatement, BatchType, BoundStatement

from pbtwist.core.errors import SetupError
from pbtwist.core.ids import PLACE_BITS, ROW_BITS
from pbtwist.core.rows import SYSTEM_COLUMNS, TIME, Rows, TableName
from pbtwist.stores.cassandra import reading
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.reading import PartitionExtent
from pbtwist.stores.cassandra.segments import BatchRange, Partition, Segment, cut, in_chunks
from pbtwist.stores.contract import WriteSummary

_STEP_BYTES = 4 << 20
"""This much text is encoded before any of it is sent."""

_REQUEST_BYTES = 256 << 10
_TERM_BYTES = 200
"""Indexing one value counts for this much, as a request must be done well within Cassandra's timeout of 2 s."""
_STATEMENT_BYTES = 500
"""A statement counts for this much beside its values, which keeps a batch far below its limit of 65,535."""

_LAST_EXPIRY = 2**31 - 2
"""Nothing can expire after 19 January 2038, unless a cluster has left its first `storage_compatibility_mode`."""
_LONGEST_RELIST = 600


def check_retention(retention: float | None) -> None:
    longest = _LAST_EXPIRY - time.time() - 2 * _LONGEST_RELIST
    if retention and retention > longest:
        raise SetupError(
            f"`retention` can be at most {longest // 86400:.0f}d, as Cassandra can't expire data after January 2038;"
            " without `retention`, rows stay for ever"
        )


class _Write(NamedTuple):
    partition: Hashable  # It is equal for statements that go to one partition of one table.
    statement: BoundStatement
    terms: int = 0


class Writer:
    """After a request has failed, make a new one: this one remembers as listed what may not be."""

    def __init__(self, connection: ClusterConnection, retention: float | None) -> None:
        self._connection = connection
        self._cql = connection.cql
        self._retention = round((retention or 0) * 1e6)
        self._last_drop = 0
        # Hours and columns are listed again this often, and each time for this much longer than their rows.
        self._relist = min((retention or math.inf) / 20, _LONGEST_RELIST)
        self._listed: TTLCache[Hashable, object] = TTLCache(200_000, self._relist)
        self._extents: LRUCache[Partition, tuple[int, PartitionExtent, int]] = LRUCache(50_000)

    def steps(self, rows: Sequence[Rows]) -> Iterator[list[BatchStatement]]:
        """Give lists of requests. Those of a list may be in flight together, once all before them are confirmed."""
        self._notice_drops()
        tables = defaultdict(list)
        for part in rows:
            if part.size:
                tables[part.table].append(part)
        live = (segment for parts in tables.values() for segment in cut(parts) if not self._expired(segment.arrived))
        unlisted = dict(tables)
        for segments in in_chunks(live, lambda segment: len(segment.text) + _STATEMENT_BYTES, _STEP_BYTES):
            named = dict.fromkeys(segment.partition.table for segment in segments)
            # The directory goes first, so that no segment is ever out of reach of a drop or a replay.
            columns = (each for table in named for each in self._list_columns(table, unlisted.pop(table, ())))
            yield [*_batched(columns), *_batched(self._list_partitions(segments))]
            yield list(_batched(self._put(segments)))

    def try_writing(self) -> None:
        """Write a segment that no table lists, as a real one would be written."""
        key = *Partition(TableName("", ""), 0, BatchRange(0, 0, 0)).key, 0, 0, 0, 0
        self._connection.run([self._cql.put_segment.bind((self._ttl(_now()), 1, 0, "{}", {"probe"}, *key))])

    def erase(self, write: WriteSummary) -> None:
        """Delete whatever a write has stored."""
        connection, cql, (first, last) = self._connection, self._cql, write.positions
        queries = (
            (partition, cql.keys.bind((*partition.key, extent.expired_until)))
            for table in write.tables
            for found in reading.partitions(connection, table, reading.hours(connection, table, *write.times))
            for partition, extent in found.items()
            if partition.batches.run in write.runs
            and partition.batches.first <= last >> PLACE_BITS
            and partition.batches.last >= first >> PLACE_BITS
        )
        deletions = (
            _Write(partition, cql.delete_segment.bind((*partition.key, arrived, batch, place, part)))
            for partition, page in connection.pages(queries)
            for arrived, batch, place, part in page
            if first <= (batch << PLACE_BITS | place >> ROW_BITS) <= last
        )
        connection.run(_batched(deletions))
        now = connection.timestamp()  # Whatever a clock says after a restart, the rows' next write comes later.
        connection.run([cql.put_last_drop.bind((now, now))])

    def _notice_drops(self) -> None:
        """Any collector may have dropped a table, and with it what this one remembers having listed."""
        last_drop = max((latest for (latest,) in self._connection.rows(self._cql.last_drop)), default=0)
        if last_drop != self._last_drop:
            self._last_drop = last_drop
            self._listed.clear()
            self._extents.clear()
            self._connection.timestamp(after=last_drop)

    def _expired(self, arrived: int) -> bool:
        return 0 < self._retention <= _now() - arrived

    def _ttl(self, arrived: int, longer: float = 0) -> int:
        """A TTL of 0 is for ever. Cassandra counts whole seconds from the start of this one, hence the extra second."""
        return self._retention and max(1, math.ceil((arrived + self._retention - _now()) / 1e6 + longer) + 1)

    def _name_ttl(self) -> int:
        """It counts from now, so that a collector with a backlog never shortens what another has listed."""
        return self._ttl(_now(), self._relist)

    def _is_news(self, key: Hashable, value: object = True) -> bool:
        if news := self._listed.get(key) != value:
            self._listed[key] = value
        return news

    def _list_columns(self, table: TableName, parts: Sequence[Rows]) -> Iterator[_Write]:
        positions = {column: position for part in parts for position, column in enumerate(part.columns)}
        newest_last = list(dict.fromkeys(column for part in reversed(parts) for column in part.columns))[::-1]
        for column in newest_last:
            implied = column in SYSTEM_COLUMNS and column != TIME  # `T` stands for a table with no other column.
            if not implied and self._is_news((table, column.key), column):
                traits = positions[column], column.series, column.counter
                key = *table, *column.key, column.tag, self._retention
                yield _Write(
                    None, self._cql.put_column.bind((self._name_ttl(), self._connection.timestamp(), traits, *key))
                )

    def _list_partitions(self, segments: Iterable[Segment]) -> Iterator[_Write]:
        """Each writer keeps its own row for a partition, since Cassandra can't merge extents."""
        touched: dict[Partition, tuple[int, PartitionExtent, int]] = {}
        for segment in segments:
            extent = PartitionExtent(*segment.times, self._retention)
            known = touched.get(segment.partition) or self._extents.get(segment.partition)
            writer, before, arrived = known or (secrets.randbits(63), extent, 0)
            touched[segment.partition] = writer, extent.join(before), max(arrived, segment.arrived)
        self._extents.update(touched)
        for partition, (writer, extent, arrived) in touched.items():
            table, hour, _ = partition
            if self._is_news((table, hour)):
                yield _Write(table, self._cql.put_hour.bind((self._name_ttl(), *table, hour, self._retention)))
            yield _Write(hour, self._cql.put_partition.bind((self._ttl(arrived), extent, *partition.key, writer)))

    def _put(self, segments: Iterable[Segment]) -> Iterator[_Write]:
        for segment in segments:
            parts, ttl = segment.parts, self._ttl(segment.arrived)
            key = *segment.partition.key, segment.arrived, segment.batch, segment.places[0]
            for number, text in enumerate(parts):
                values = ttl, len(parts), segment.rows, text, segment.terms, *key, number
                yield _Write(segment.partition, self._cql.put_segment.bind(values), len(segment.terms))


def _now() -> int:
    return time.time_ns() // 1000


def _batched(writes: Iterable[_Write]) -> Iterator[BatchStatement]:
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
