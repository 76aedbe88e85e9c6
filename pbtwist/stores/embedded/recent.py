"""Rows that are still too few for a file of their own.

A small write becomes a piece: one compressed Arrow stream, in the DuckDB table `recent`. One insert takes the pieces
of all tables, so a write costs little more for a thousand tables than for one.
"""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection

from pbtwist.stores.embedded.catalogue import insert
from pbtwist.stores.embedded.chunks import EXTENT_COLUMNS, Extent, plain, raw_size

FILE_ROWS = 100_000
BULK_ROWS = 30_000  # A piece of this many rows would cost as much as a file.
MAX_PIECES = 512
MAX_TABLE_BYTES = 16 << 20
"""A table's pieces move to a file at any of these, which bound what a query must unpack."""

MAX_BYTES = 16 << 20
"""When all pieces take more than this, those of the largest tables move early.

Each checkpoint rewrites them all, and DuckDB then holds several times their size in memory.
"""

_MAX_NEW_BYTES = 48 << 20
"""This bounds one insert, which must fit in DuckDB's memory."""

_MOVES = 32
"""One write moves at most this many tables without need, so that tables which fill together don't stall it."""

_ZSTD = pa.Codec("zstd", 1)  # LZ4 can't shrink the offsets of strings, and leaves pieces 60% larger.
_LZ4_MAGIC = b"\x04\x22\x4d\x18"  # Pieces that earlier releases wrote start with this.

_COLUMNS = f"(table_id INTEGER, {EXTENT_COLUMNS}, size BIGINT, data BLOB USING COMPRESSION uncompressed)"
_INDEX = "CREATE INDEX recent_by_table ON recent (table_id)"  # Without it, DuckDB reads every piece to find one.
SCHEMA = f"CREATE TABLE recent {_COLUMNS}; {_INDEX}"


class Waiting(NamedTuple):
    """The totals of one table's pieces."""

    pieces: int = 0
    rows: int = 0
    raw_size: int = 0
    size: int = 0
    oldest: int = 1 << 62

    def fullness(self, rows: int, size: int) -> float:
        shares = (self.rows + rows) / FILE_ROWS, (self.raw_size + size) / MAX_TABLE_BYTES, self.pieces / MAX_PIECES
        return max(rows / BULK_ROWS, *shares)


class Recent:
    """The writer's view. Each change belongs to the caller's transaction, so a failed one must discard this too."""

    def __init__(self, db: DuckDBPyConnection) -> None:
        self._db = db
        totals = "SELECT table_id, count(*), sum(rows), sum(raw_size), sum(size), min(oldest) FROM recent GROUP BY 1"
        self.waiting = {id: Waiting(*rest) for id, *rest in db.execute(totals).fetchall()}
        self._dead = 0  # DuckDB keeps the space of deleted pieces.
        self._dead_before = MAX_BYTES  # What earlier runs have left is unknown, and counts from the first deletion.

    def due(self, new: dict[int, pa.Table], free: int) -> set[int]:
        """Return the tables whose pieces and new rows should move now.

        DuckDB takes several times a piece's size on disk, so with few bytes `free`, few stay in pieces.
        """
        sizes = {id: raw_size(table) for id, table in new.items()}
        fullness = {id: self.waiting.get(id, Waiting()).fullness(len(table), sizes[id]) for id, table in new.items()}
        full = sorted((id for id in new if fullness[id] >= 1), key=fullness.__getitem__, reverse=True)
        due = {id for place, id in enumerate(full) if place < _MOVES or fullness[id] >= 2}
        due |= _largest(
            {id: each.size for id, each in self.waiting.items() if id not in due}, min(MAX_BYTES, free // 16)
        )
        return due | _largest(
            {id: size for id, size in sizes.items() if id not in due}, min(_MAX_NEW_BYTES, free // 16)
        )

    def add(self, tables: dict[int, pa.Table]) -> None:
        pieces = []
        for id, table in tables.items():
            table = plain(table)
            extent, data, old = Extent.of(table), _pack(table), self.waiting.get(id, Waiting())
            sizes = old.rows + extent.rows, old.raw_size + extent.raw_size, old.size + len(data)
            self.waiting[id] = Waiting(old.pieces + 1, *sizes, min(old.oldest, extent.oldest))
            pieces.append((id, *extent, len(data), data))
        insert(self._db, "recent", pieces)

    def remove(self, ids: Iterable[int]) -> None:
        if ids := [id for id in ids if id in self.waiting]:
            self._dead += self._dead_before + sum(self.waiting.pop(id).size for id in ids)
            self._dead_before = 0
            self._db.execute(f"DELETE FROM recent WHERE table_id IN ({', '.join(map(str, ids))})")

    def repack(self) -> None:
        """Write the table afresh if it is mostly dead. This needs room on the disk, and waits for any reader."""
        live = sum(each.size for each in self.waiting.values())
        if live <= MAX_BYTES and self._dead > max(MAX_BYTES // 8, live):
            self._db.execute(
                f"""FORCE CHECKPOINT; BEGIN; CREATE TABLE live {_COLUMNS}; INSERT INTO live FROM recent;
                DROP TABLE recent; ALTER TABLE live RENAME TO recent; {_INDEX}; COMMIT"""
            )
            self._dead = 0


def pieces(db: DuckDBPyConnection, id: int) -> list[tuple[Extent, bytes]]:
    """Return a table's pieces in the order of writing. DuckDB uses an index only where it is the sole condition."""
    found = db.execute(f"SELECT rowid, * EXCLUDE (table_id, size) FROM recent WHERE table_id = {id}").fetchall()
    return [(Extent(*extent), data) for _, *extent, data in sorted(found)]


def unpack(data: bytes) -> pa.Table:
    stream = pa.CompressedInputStream(pa.BufferReader(data), "lz4" if data.startswith(_LZ4_MAGIC) else "zstd")
    return pa.ipc.open_stream(stream.read_buffer()).read_all()


def _largest(sizes: dict[int, int], limit: int) -> set[int]:
    """Return those to take away, so that the rest are within the limit."""
    excess, taken = sum(sizes.values()) - limit, set()
    for id in sorted(sizes, key=sizes.__getitem__, reverse=True) if excess > 0 else ():
        taken.add(id)
        if (excess := excess - sizes[id]) <= 0:
            break
    return taken


def _pack(table: pa.Table) -> bytes:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return _ZSTD.compress(stream.getvalue(), asbytes=True)
