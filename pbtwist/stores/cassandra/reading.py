"""Finds a table's partitions in the directory, and reads or drops them. Everything here blocks.

The directory is the CQL tables `columns`, `hours` and `partitions`. The rows themselves are in `segments`.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa
from cassandra.query import BoundStatement

from pbtwist.core.rows import LATEST_TIME, SYSTEM_COLUMNS, TIME, Column, TableName
from pbtwist.stores.cassandra.connection import ClusterConnection, CqlRow
from pbtwist.stores.cassandra.schema import MOST_TERMS
from pbtwist.stores.cassandra.segments import HOUR, RANGE_WIDTHS, BatchRange, Partition, in_chunks
from pbtwist.stores.cassandra.text import INDEXED_KINDS, Decoder, term
from pbtwist.stores.contract import Scan, Table

_MOST_ALTERNATIVES = 32
"""Each alternative is a query of its own in every partition. With more than this, reading everything is quicker."""

_PAGE, _PAGE_OF_SMALL_SEGMENTS = 64, 1024
_BATCH_ROWS, _BATCH_TEXT = 32_768, 4 << 20
"""This much is decoded at once. The GIL is held for one column of it at a time."""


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
        return self.retention and time.time_ns() // 1000 - self.retention


def tables(connection: ClusterConnection) -> list[Table]:
    found = []
    for name, rows in groupby(connection.rows(connection.cql.all_columns), itemgetter(0, 1)):
        # A column has a row for each retention, and for being a tag or not. The one written last wins.
        newest = {
            (column, kind): (position, Column(column, kind, tag, series, counter))
            for _, _, column, kind, tag, (position, series, counter), _ in sorted(rows, key=itemgetter(6))
        }
        own = (column for _, column in sorted(newest.values()) if column not in SYSTEM_COLUMNS)
        found.append(Table(TableName(*name), (*SYSTEM_COLUMNS, *own)))
    return found


def hours(connection: ClusterConnection, table: TableName, start: int = 0, end: int = LATEST_TIME) -> list[int]:
    start, end = max(start, 0), min(end, LATEST_TIME)
    rows = connection.rows(connection.cql.hours, *table, start // HOUR, end // HOUR) if start <= end else []
    return list(dict.fromkeys(hour for (hour,) in rows))


def partitions(
    connection: ClusterConnection, table: TableName, in_hours: Iterable[int]
) -> Iterator[dict[Partition, PartitionExtent]]:
    """Yield the partitions of each hour that has any."""
    queries = ((hour, connection.cql.partitions.bind((*table, hour))) for hour in in_hours)
    for hour, pages in groupby(connection.pages(queries), itemgetter(0)):
        found: dict[Partition, PartitionExtent] = {}
        for batches, extent in (row for _, page in pages for row in page):
            partition, extent = Partition(table, hour, BatchRange.parse(batches)), PartitionExtent(*extent)
            found[partition] = extent.join(found.get(partition, extent))
        if found:
            yield found


def span(connection: ClusterConnection, table: TableName) -> tuple[int, int] | None:
    listed = hours(connection, table)
    earliest, latest = (next(partitions(connection, table, order), None) for order in (listed, reversed(listed)))
    if not earliest or not latest:
        return None
    return min(extent.first for extent in earliest.values()), max(extent.last for extent in latest.values())


def drop(connection: ClusterConnection, table: TableName) -> None:
    """Delete a table. It stays listed until the end, so that a drop that fails can be repeated."""
    cql, now = connection.cql, connection.timestamp()
    connection.run([cql.put_last_drop.bind((now, now))])
    listed = hours(connection, table)
    connection.run(
        cql.drop_segments.bind((now, *each.key)) for found in partitions(connection, table, listed) for each in found
    )
    connection.run(cql.drop_partitions.bind((now, *table, hour)) for hour in listed)
    connection.run(statement.bind((now, *table)) for statement in (cql.drop_hours, cql.drop_columns))


def scan(connection: ClusterConnection, wanted: Scan) -> Iterator[pa.RecordBatch]:
    schema = wanted.schema
    whole = Decoder(wanted.table, wanted.columns)
    timed = Decoder(wanted.table, [*wanted.columns, TIME])
    for inside, segments in groupby(_segments(connection, wanted), itemgetter(0)):
        for chunk in in_chunks(segments, _share_of_batch, 1):
            _, texts, counts = zip(*chunk, strict=True)
            if inside and wanted.columns:
                yield pa.record_batch(whole.decode(texts, counts), schema)
                continue
            batch = pa.record_batch(timed.decode(texts, counts), [*schema.names, "time"])
            times = batch["time"].to_numpy()
            batch = batch.filter((times >= wanted.start) & (times <= wanted.end))
            if len(batch):
                yield batch.drop_columns("time")


def _share_of_batch(segment: tuple[bool, str, int]) -> float:
    _, text, rows = segment
    return max(rows / _BATCH_ROWS, len(text) / _BATCH_TEXT)


def _segments(connection: ClusterConnection, wanted: Scan) -> Iterator[tuple[bool, str, int]]:
    """Yield, for each segment, whether it is sure to lie inside the time range, its text, and its number of rows."""
    alternatives = _alternatives(connection, wanted)

    def queries() -> Iterator[tuple[tuple[Partition, bool], BoundStatement]]:
        for found in partitions(connection, wanted.table, hours(connection, wanted.table, wanted.start, wanted.end)):
            for partition, extent in found.items():
                if extent.last < wanted.start or extent.first > wanted.end:
                    continue
                # This goes by the hour and not by the extent, which rows that are being written may have outgrown.
                inside = wanted.start <= partition.hour * HOUR and (partition.hour + 1) * HOUR - 1 <= wanted.end
                small = partition.batches.last - partition.batches.first + 1 == RANGE_WIDTHS[0]
                for terms in alternatives:
                    query = connection.cql.segments_by(len(terms)).bind((*partition.key, extent.expired_until, *terms))
                    query.fetch_size = _PAGE_OF_SMALL_SEGMENTS if small else _PAGE
                    yield (partition, inside), query

    for (_, inside), pages in groupby(connection.pages(queries()), itemgetter(0)):
        for text, rows in _joined(row for _, page in pages for row in page):
            yield inside, text, rows


def _joined(stored: Iterable[CqlRow]) -> Iterator[tuple[str, int]]:
    """Yield the whole segments among the CQL rows of one partition, once each however many queries found them.

    A segment that lacks a part is still being written, or is expiring, and is left out.
    """
    seen = set()
    unfinished: defaultdict[tuple[int, int], dict[int, str]] = defaultdict(dict)
    for batch, place, part, parts, rows, text in stored:
        key = batch, place
        if key in seen or text is None:
            continue
        if parts > 1:
            pieces = unfinished[key]
            pieces[part] = text
            if not all(number in pieces for number in reversed(range(parts))):
                continue
            text = "".join(pieces[number] for number in range(parts))
            del unfinished[key]
        seen.add(key)
        yield text, rows


def _alternatives(connection: ClusterConnection, wanted: Scan) -> list[Sequence[str]]:
    """Return lists of index terms. A segment is wanted if it has all the terms of any one list."""
    if not 0 < len(wanted.tags) <= _MOST_ALTERNATIVES:
        return [()]
    # Rows from before a field was made a key are not in the index.
    plain = {
        (name, kind) for _, _, name, kind, tag, *_ in connection.rows(connection.cql.columns, *wanted.table) if not tag
    }
    alternatives: list[Sequence[str]] = [
        [term(c, value) for c, value in tags.items() if c.kind in INDEXED_KINDS and c.key not in plain][:MOST_TERMS]
        for tags in wanted.tags
    ]
    return alternatives if all(alternatives) else [()]
