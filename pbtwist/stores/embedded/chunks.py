"""Some rows of one table as an Arrow table, whose fields have their columns' generated names."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import ARRIVED, SYSTEM_COLUMNS, TIME, Rows, byte_offsets
from pbtwist.stores.contract import Scan
from pbtwist.stores.embedded.catalogue import Entry

TIME_FIELD, ARRIVED_FIELD = (f"c{SYSTEM_COLUMNS.index(column)}" for column in (TIME, ARRIVED))

EXTENT_COLUMNS = "first_time BIGINT, last_time BIGINT, oldest BIGINT, newest BIGINT, rows BIGINT, raw_size BIGINT"


class Extent(NamedTuple):
    """What can be known of some rows without reading them."""

    first_time: int
    last_time: int
    oldest: int  # This and the next are times of arrival.
    newest: int
    rows: int
    raw_size: int  # It counts bytes, with each inherited tag written out.

    @classmethod
    def of(cls, table: pa.Table) -> "Extent":
        times, arrivals = table[TIME_FIELD].to_numpy(), table[ARRIVED_FIELD].to_numpy()
        ends = (int(end) for values in (times, arrivals) for end in (values.min(), values.max()))
        return cls(*ends, len(table), raw_size(table))  # type: ignore[call-arg]


def raw_size(table: pa.Table) -> int:
    """Return about how many bytes the rows would take without dictionaries.

    Short values are taken to be used equally often. Long ones are counted, as one may stand in nearly every row.
    """
    size = table.get_total_buffer_size()
    for place in _dictionaries(table):
        for chunk in table.column(place).chunks:
            values = chunk.dictionary
            if values.type in (pa.string(), pa.binary()) and (lengths := np.diff(byte_offsets(values))).max() > 256:
                size += pc.sum(pc.take(lengths.astype(np.int64), chunk.indices), min_count=0).as_py()
            else:
                size += len(chunk) * values.get_total_buffer_size() // len(values)
    return size


def from_rows(entry: Entry, parts: Sequence[Rows]) -> pa.Table:
    return joined([pa.table(list(part.columns.values()), list(map(entry.field, part.columns))) for part in parts])


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Dictionaries stay unless the tables differ."""
    if len(tables) == 1:
        return tables[0]
    if all(table.schema == tables[0].schema for table in tables[1:]):
        return pa.concat_tables(tables)
    return pa.concat_tables(map(plain, tables), promote_options="permissive")


def plain(table: pa.Table) -> pa.Table:
    """Return the table without dictionaries, which may be far larger than the rows that use them."""
    columns = table.columns
    for place in _dictionaries(table):
        columns[place] = pa.chunked_array([chunk.dictionary_decode() for chunk in columns[place].chunks])
    return pa.table(columns, table.schema.names)


def _dictionaries(table: pa.Table) -> list[int]:
    """Return the places of the columns that are dictionary arrays."""
    return [place for place, kind in enumerate(table.schema.types) if isinstance(kind, pa.DictionaryType)]


class ScanFilter:
    """What a scan wants of a chunk."""

    def __init__(self, entry: Entry, scan: Scan, expired_until: int) -> None:
        self._scan, self._expired_until = scan, expired_until
        self._schema = scan.schema
        self._wanted = [entry.field(column) for column in scan.columns]
        usable = len(scan.tags) <= 16 and all(scan.tags)
        self._tags = [
            {entry.field(column): pa.scalar(value, column.type) for column, value in tags.items()}
            for tags in (scan.tags if usable else ())
        ]
        self._fields = {TIME_FIELD, *self._wanted, *(name for tags in self._tags for name in tags)}
        compared = {name for tags in self._tags for name, value in tags.items() if name and value.type == pa.string()}
        self._encoded = {entry.field(column) for column in scan.columns if scan.encoded and column.is_text_tag}
        self.dictionaries = sorted(filter(None, compared | self._encoded))
        """These strings are best read as dictionaries, as they are wanted so, or most of their rows are dropped."""

    def overlaps(self, first_time: int, last_time: int) -> bool:
        return last_time >= self._scan.start and first_time <= self._scan.end

    def fields(self, extent: Extent) -> list[str]:
        """Return the fields to read of these rows. Their times of arrival matter only if some have expired."""
        return sorted(filter(None, {*self._fields, *[ARRIVED_FIELD] * (extent.oldest < self._expired_until)}))

    def needed(self, table: pa.Table, extent: Extent) -> pa.Table:
        return table.select(sorted(set(self.fields(extent)).intersection(table.column_names)))

    def apply(self, tables: Iterable[pa.Table], extent: Extent) -> Iterator[pa.RecordBatch]:
        start, end = self._scan.start, self._scan.end
        for table in tables:
            if self._tags:
                table = self._tagged(table)
            if extent.oldest < self._expired_until:
                table = table.filter(pc.greater_equal(table[ARRIVED_FIELD], self._expired_until))
            if extent.first_time < start or extent.last_time > end:
                table = table.filter(
                    pc.and_(pc.greater_equal(table[TIME_FIELD], start), pc.less_equal(table[TIME_FIELD], end))
                )
            if len(table):
                present = dict(zip(table.column_names, table.columns, strict=True))
                columns = [
                    _whole(present[name]) if name in present else pa.nulls(len(table), field.type)
                    for name, field in zip(self._wanted, self._schema, strict=True)
                ]
                typed = zip(self._wanted, columns, self._schema.types, strict=True)
                columns = [values if name in self._encoded else values.cast(type) for name, values, type in typed]
                yield (
                    pa.record_batch(columns, self._schema.names)
                    if columns
                    else table.combine_chunks().to_batches()[0].select([])
                )

    def _tagged(self, table: pa.Table) -> pa.Table:
        choices = [
            reduce(pc.and_kleene, (_equal(table[name], value) for name, value in tags.items()))
            for tags in self._tags
            if tags.keys() <= set(table.column_names)
        ]
        return table.take(pc.indices_nonzero(reduce(pc.or_kleene, choices))) if choices else table[:0]


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _equal(column: pa.ChunkedArray, value: pa.Scalar) -> pa.ChunkedArray:
    """Arrow would decode a dictionary before comparing. One that Parquet's reader made has each value once."""
    if not pa.types.is_dictionary(column.type):
        return pc.equal(column, value)
    matches = [pc.equal(each.indices, each.dictionary.index(value).cast(each.indices.type)) for each in column.chunks]
    return pa.chunked_array(matches, pa.bool_())
