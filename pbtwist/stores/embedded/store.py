"""The default store, in the data folder.

rows.duckdb holds all that changes, in one transaction: the catalogue, the cursors, the newest rows of each table,
and the list of the Parquet files in rows/, which hold the rest.
"""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import duckdb
import pyarrow as pa

from pbtwist.core.batches import Batch
from pbtwist.core.errors import SetupError, TooMuch
from pbtwist.core.rows import Rows, TableName
from pbtwist.runtime.component import Context
from pbtwist.runtime.datadir import EMBEDDED_STORE, RESERVE, Disk, keep_reserve
from pbtwist.stores.contract import Scan, Store, StoreAway, Table, WriteSummary
from pbtwist.stores.embedded import chunks, files, migrations, recent
from pbtwist.stores.embedded.writing import EmbeddedDatabase, first_line

T = TypeVar("T")

_LARGEST_WRITE = 512 << 20
_CAUSED_BY_ROWS = (duckdb.OutOfMemoryException, duckdb.InvalidInputException, duckdb.DataError)
"""Any other error of DuckDB's is about its file, which may be damaged or have no room to grow."""


class EmbeddedStore(Store):
    """DuckDB takes 35 MB of memory, so it is opened only when it is first needed."""

    title = "the embedded store"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._path = context.config.data_dir / EMBEDDED_STORE
        self._reserve = self._path.with_suffix(".reserve")
        self._thread = context.worker(self.reactor, "store")
        self._writing = threading.Lock()
        self._database: EmbeddedDatabase | None = None
        self._scans: set[object] = set()
        self._doomed: list[tuple[list[Path], set[object]]] = []  # Each has files, and the scans that may yet open them.

    def claim(self) -> None:
        """Refuse a bad file at once. A connection would not survive the fork."""
        if self._path.exists() or self._path.with_suffix("").exists():
            EmbeddedDatabase(self._path).close()
        keep_reserve(self._reserve)

    def start(self) -> None:
        if retention := self.context.config.retention:
            self.every(min(300, retention / 10), partial(self._expire, retention))

    async def close(self) -> None:
        await self._thread(self._close_when_idle)

    async def write(self, rows: Sequence[Rows]) -> None:
        await self._thread(self._write, rows)

    async def retract(self, write: WriteSummary) -> bool:
        """A write is one transaction, so there is nothing to undo."""
        return await self._thread(self._change, lambda database: database.has(write.runs, write.positions[1]))

    async def adopt(self, batches: Sequence[Batch], rows: Sequence[Rows]) -> list[int]:
        return await self._thread(self._change, lambda database: migrations.adopt(database, batches))

    def tables(self) -> list[Table]:
        entries = self._opened().catalogue.items()
        return [Table(name, tuple(column for _, column in entry.columns.values())) for name, entry in entries]

    def scan(self, scan: Scan) -> Generator[pa.RecordBatch, None, None]:
        database = self._opened()
        if (entry := database.catalogue.get(scan.table)) is None:
            return
        selection = chunks.ScanFilter(entry, scan)
        self._scans.add(selection)
        try:
            with self._snapshot() as db:
                within = f"table_id = {entry.id} AND last_time >= {scan.start:d} AND first_time <= {scan.end:d}"
                listed, pieces = files.listed(db, f"{within} ORDER BY oldest, number"), recent.pieces(db, entry.id)
            for file in listed:
                yield from selection.apply(files.read(database.folder, file, selection), file.extent)
            for extent, data in pieces:
                if selection.overlaps(extent.first_time, extent.last_time):
                    yield from selection.apply([recent.unpack(data)], extent)
        except files.Unreadable as error:
            raise StoreAway(str(error)) from None
        finally:
            self._scans.discard(selection)

    def span(self, table: TableName) -> tuple[int, int] | None:
        if (entry := self._opened().catalogue.get(table)) is None:
            return None
        own = f"SELECT first_time, last_time FROM {{}} WHERE table_id = {entry.id}".format
        with self._snapshot() as db:
            both = f"{own('files')} UNION ALL {own('recent')}"
            ((first, last),) = db.execute(f"SELECT min(first_time), max(last_time) FROM ({both})").fetchall()
        return None if first is None else (first, last)

    def drop(self, table: TableName) -> None:
        self._free(lambda database: database.drop(table))

    def _opened(self) -> EmbeddedDatabase:
        return self._database or self._change(lambda database: database)

    @contextmanager
    def _snapshot(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Give a connection on which rows don't move between one statement and the next."""
        try:
            with self._opened().db.cursor() as db:
                yield db.begin()
        except duckdb.Error as error:
            raise StoreAway(f"the embedded store can't be read: {first_line(error)}") from None

    def _write(self, rows: Sequence[Rows]) -> None:
        self._opened()  # This deletes any file that a crash has left, which may be what fills the disk.
        self._require_room()
        try:
            self._change(lambda database: database.write(rows))
        except StoreAway as away:
            # Opening it again deletes what the write has left. If it then takes another, these rows are the cause.
            self._change(EmbeddedDatabase.try_writing)
            self._require_room()
            cause = away.__cause__
            of_the_files = getattr(cause, "errno", None) or isinstance(cause, duckdb.Error)
            if cause and (isinstance(cause, _CAUSED_BY_ROWS) or not of_the_files):
                raise cause from None
            several = len({int(part.positions["message"][at]) for part in rows for at in (0, -1)}) > 1
            if several and Disk.of(self._path.parent).free < _LARGEST_WRITE:
                raise TooMuch from None  # Fewer may fit, and the journal then gives up their room.
            raise
        with suppress(StoreAway):  # The rows are safe, whatever becomes of this.
            self._change(lambda database: database.recent.repack())
        keep_reserve(self._reserve)

    def _require_room(self) -> None:
        disk = Disk.of(self._path.parent)
        if disk.free < disk.floor:
            raise StoreAway(f"the disk that holds {self._path} is nearly full")

    def _free(self, change: Callable[[EmbeddedDatabase], T]) -> T:
        """Make a change that frees room on the disk, but needs a little first."""

        def with_room(database: EmbeddedDatabase) -> T:
            if Disk.of(self._path.parent).free < RESERVE:
                self._reserve.unlink(missing_ok=True)
            return change(database)

        result = self._change(with_room)
        keep_reserve(self._reserve)
        return result

    def _change(self, change: Callable[[EmbeddedDatabase], T]) -> T:
        with self._writing:
            try:
                self._database = database = self._database or EmbeddedDatabase(self._path)
                result = change(database)
                self._delete(database)
            except SetupError as error:
                raise StoreAway(str(error)) from None
            except Exception as error:
                self._close()
                raise StoreAway(f"the embedded store failed: {first_line(error)}") from error
            return result

    def _delete(self, database: EmbeddedDatabase) -> None:
        if database.unlisted:
            self._doomed.append((database.unlisted, self._scans.copy()))
            database.unlisted = []
        while self._doomed and self._doomed[0][1].isdisjoint(self._scans.copy()):
            for path in self._doomed.pop(0)[0]:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # The folder goes with the table's last file.
                    path.parent.rmdir()

    def _close(self) -> None:
        database, self._database = self._database, None
        if database:
            with suppress(duckdb.Error):  # Its write-ahead log has all that was committed.
                database.close()

    def _close_when_idle(self) -> None:
        with self._writing:
            self._close()

    async def _expire(self, retention: float) -> None:
        before = int((self.context.now() - retention) * 1e6)
        with suppress(StoreAway):  # The next write reports it.
            for name in await self._thread(self._free, partial(EmbeddedDatabase.discard_expired, before=before)):
                await self._thread(self._change, partial(EmbeddedDatabase.trim, name=name, before=before))
