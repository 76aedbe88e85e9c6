"""The bulk of the rows: Parquet files of raw rows, and blocks. Neither changes once written.

A file counts only while the catalogue lists it. It is named after the transaction that wrote it.
"""

import json
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from pbtwist.core.errors import SetupError
from pbtwist.core.rows import TableName
from pbtwist.runtime.datadir import sync
from pbtwist.stores.contract import Bundle
from pbtwist.stores.embedded.catalogue import Entry
from pbtwist.stores.embedded.chunks import EXTENT_COLUMNS, TIME_FIELD, Extent, ScanFilter

COLUMNS = f"(table_id INTEGER, number BIGINT, {EXTENT_COLUMNS}, header BLOB, scattered BOOLEAN)"
RAW = "header = ''"

_ROW_GROUP = 1 << 17
_BATCH_BYTES = 16 << 20
_NUMBERS = (pa.int64(), pa.uint64(), pa.float64())


class Unreadable(Exception):
    """A file is damaged or missing. The text names it."""


class File(NamedTuple):
    table_id: int
    number: int
    extent: Extent
    header: bytes = b""  # Only a block has one.
    scattered: bool = False

    def path(self, folder: Path) -> Path:
        return folder / f"t{self.table_id}" / f"{self.number}.{'block' if self.header else 'parquet'}"

    @property
    def bundle(self) -> Bundle:
        first, last, _, _, rows, _ = self.extent
        return Bundle(f"t{self.table_id}/{self.number}", first, last, rows, self.header, scattered=self.scattered)


def listed(db: DuckDBPyConnection, where: str) -> list[File]:
    found = db.execute(f"FROM files WHERE {where}").fetchall()
    return [File(table_id, number, Extent(*rest[:-2]), *rest[-2:]) for table_id, number, *rest in found]


def write(folder: Path, number: int, name: TableName, entry: Entry, table: pa.Table) -> File:
    """Write a file, and return once it is synced."""
    file = File(entry.id, number, Extent.of(table))
    columns = dict(zip(table.column_names, map(_compact, table.columns), strict=True))
    fields = [pa.field(name, values.type, nullable=values.null_count > 0) for name, values in columns.items()]
    table = pa.table(columns, pa.schema(fields))
    # Neighbouring rows are of different series, so differences would be no smaller, and take longer to pack.
    numeric = {field.name: "BYTE_STREAM_SPLIT" for field in table.schema if field.type in _NUMBERS}
    path = file.path(folder)
    is_first = not path.parent.exists()
    path.parent.mkdir(exist_ok=True)
    with pq.ParquetWriter(
        path,
        table.schema,
        compression="zstd",
        column_encoding=numeric,
        use_dictionary=[name for name in table.column_names if name not in numeric],
        write_statistics=[TIME_FIELD],
        write_page_checksum=True,
        write_batch_size=8192,
        store_schema=False,
    ) as writer:
        writer.write_table(table, _ROW_GROUP)
        names = {f"c{position}": column.name for position, column in entry.columns.values()}
        writer.add_key_value_metadata({"pbtwist": json.dumps({"table": str(name), "columns": names})})
    for each in (path, path.parent, folder)[: 2 + is_first]:
        sync(each)
    return file


def read(folder: Path, file: File, selection: ScanFilter | None = None) -> Iterator[pa.Table]:
    """Give all of the file, or at least what the selection needs, in parts of bounded size."""
    rows = max(16, min(_ROW_GROUP, _BATCH_BYTES * file.extent.rows // file.extent.raw_size))
    path = file.path(folder)
    try:
        metadata = pq.read_metadata(path)
        names, groups, encoded = None, list(range(metadata.num_row_groups)), []
        if selection:
            present = metadata.schema.names
            names = selection.fields(file.extent)
            encoded = [name for name in selection.dictionaries if name in present]
            times = [metadata.row_group(group).column(present.index(TIME_FIELD)).statistics for group in groups]
            groups = [group for group in groups if selection.overlaps(times[group].min, times[group].max)]
        with pq.ParquetFile(
            path, metadata=metadata, read_dictionary=encoded, page_checksum_verification=True, pre_buffer=False
        ) as parquet:
            for batch in parquet.iter_batches(rows, groups, names, use_threads=False):
                yield pa.table(batch)
    except (OSError, pa.ArrowException) as error:
        raise Unreadable(f"{path} is damaged or missing: {str(error).splitlines()[0]}") from None


def strays(folder: Path, listed: set[tuple[int, int]], last: int) -> list[Path]:
    """After a crash, delete what the transaction after `last` wrote, and return the files that were replaced."""
    paths = [
        path
        for path in folder.glob("t*/*")
        if path.suffix in (".parquet", ".block") and (path.stem + path.parent.name[1:]).isdecimal()
    ]
    if any(int(path.stem) > last + 1 for path in paths):
        raise SetupError(f"{folder} is newer than the catalogue in {folder}.duckdb; restore the two together")
    found = []
    for path in paths:
        if int(path.stem) > last:
            path.unlink()  # It must go now, as its name is about to be used again.
        elif (int(path.parent.name[1:]), int(path.stem)) not in listed:
            found.append(path)
    return found


def _compact(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Parquet takes a dictionary as it is, and hashes nothing, if it is one for all chunks and has no nulls."""
    if not pa.types.is_dictionary(column.type):
        return column
    distinct = pa.chunked_array([chunk.dictionary for chunk in column.chunks]).combine_chunks().dictionary_encode()
    bounds = pairwise(accumulate((len(chunk.dictionary) for chunk in column.chunks), initial=0))
    chunks = [
        pc.take(distinct.indices[start:end], chunk.indices)
        for chunk, (start, end) in zip(column.chunks, bounds, strict=True)
    ]
    return pa.DictionaryArray.from_arrays(pa.concat_arrays(chunks), distinct.dictionary, safe=False)
