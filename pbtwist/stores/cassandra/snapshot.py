"""Reads the bundles of one listing. Everything here blocks."""

import io
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import cast

import pyarrow as pa
from cachetools import LRUCache

from pbtwist.stores.cassandra import blocks, reading
from pbtwist.stores.cassandra.blocks import CHUNK_BYTES, StoredBlock
from pbtwist.stores.cassandra.bundles import BlockBundle, RawBundle
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.contract import Bundle, Scan, Snapshot, StoreAway

InUse = Callable[[], AbstractContextManager[ClusterConnection]]

_KEPT_CHUNKS = 16
"""An open block keeps this many chunks, since small reads that are near each other often follow each other."""


class CassandraSnapshot(Snapshot):
    def __init__(self, bundles: Sequence[Bundle], in_use: InUse, expired_until: int) -> None:
        self.bundles, self.expired_until = bundles, expired_until
        self._in_use = in_use

    def scan(self, raw: Sequence[Bundle], scan: Scan) -> Generator[pa.RecordBatch, None, None]:
        partitions = (each for bundle in raw for each in cast(RawBundle, bundle).partitions(scan.table))
        with self._in_use() as connection:
            yield from reading.scan(connection, partitions, scan, self.expired_until)

    def open(self, block: Bundle) -> pa.NativeFile:
        return pa.PythonFile(_BlockFile(cast(BlockBundle, block).stored, self._in_use), mode="r")


class _BlockFile(io.RawIOBase):
    def __init__(self, block: StoredBlock, in_use: InUse) -> None:
        self._block, self._in_use = block, in_use
        self._position = 0
        self._kept: LRUCache[int, bytes] = LRUCache(_KEPT_CHUNKS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._block.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._block.size if size < 0 else min(start + size, self._block.size)
        if end <= start:
            return b""
        numbers = range(start // CHUNK_BYTES, (end - 1) // CHUNK_BYTES + 1)
        chunks = {number: self._kept[number] for number in numbers if number in self._kept}
        if missing := [number for number in numbers if number not in chunks]:
            chunks |= self._fetch(missing[0], missing[-1])
        self._position = end
        views = [memoryview(chunks[number]) for number in numbers]
        views[-1] = views[-1][: end - numbers[-1] * CHUNK_BYTES]
        views[0] = views[0][start % CHUNK_BYTES :]
        return b"".join(views)

    def _fetch(self, first: int, last: int) -> dict[int, bytes]:
        with self._in_use() as connection:
            chunks = blocks.read(connection, self._block, first, last)
            if len(chunks) <= last - first:
                # If it is still listed, as after a node has lost some writes, this makes the next query read raw rows.
                blocks.delete(connection, [self._block])
                raise StoreAway("some compacted rows were removed from Cassandra while they were being read: try again")
        self._kept.update(chunks)
        return chunks
