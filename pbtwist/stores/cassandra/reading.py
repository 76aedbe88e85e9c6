"""Reads the rows of some partitions of `segments`. Everything here blocks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import pyarrow as pa
from cassandra.query import BoundStatement

from pbtwist.core.rows import TIME
from pbtwist.stores.cassandra.connection import ClusterConnection, CqlRow
from pbtwist.stores.cassandra.directory import PartitionExtent
from pbtwist.stores.cassandra.schema import MOST_TERMS
from pbtwist.stores.cassandra.segments import RANGE_WIDTHS, Partition, in_chunks
from pbtwist.stores.cassandra.text import INDEXED_KINDS, Decoder, term
from pbtwist.stores.contract import Scan

Partitions = Iterable[tuple[Partition, PartitionExtent]]

_MOST_ALTERNATIVES = 32
"""Each alternative is a query of its own in every partition. With more than this, reading everything is quicker."""

_PAGE, _PAGE_OF_SMALL_SEGMENTS = 64, 1024
_BATCH_ROWS, _BATCH_TEXT = 32_768, 4 << 20
"""This much is decoded at once. The GIL is held for one column of it at a time."""


def scan(
    connection: ClusterConnection, partitions: Partitions, wanted: Scan, expired_until: int
) -> Iterator[pa.RecordBatch]:
    schema = wanted.schema
    whole = Decoder(wanted.table, wanted.columns)
    timed = Decoder(wanted.table, [*wanted.columns, TIME])
    for inside, segments in groupby(_segments(connection, partitions, wanted, expired_until), itemgetter(0)):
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


def _segments(
    connection: ClusterConnection, partitions: Partitions, wanted: Scan, expired_until: int
) -> Iterator[tuple[bool, str, int]]:
    """Yield, for each segment, whether it is sure to lie inside the time range, its text, and its number of rows."""
    alternatives = _alternatives(connection, wanted)

    def queries() -> Iterator[tuple[tuple[Partition, bool], BoundStatement]]:
        for partition, extent in partitions:
            if extent.last < wanted.start or extent.first > wanted.end:
                continue
            # This goes by the hour and not by the extent, which rows that are being written may have outgrown.
            first, last = partition.times
            inside = wanted.start <= first and last <= wanted.end
            small = partition.batches.last - partition.batches.first + 1 == RANGE_WIDTHS[0]
            after = max(extent.expired_until, expired_until)
            for terms in alternatives:
                query = connection.cql.segments_by(len(terms)).bind((*partition.key, after, *terms))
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
