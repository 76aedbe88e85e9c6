"""The default store, in the data folder.

rows.duckdb holds all that changes, in one transaction: the catalogue, the cursors, the newest rows of each table,
and the list of the Parquet files in rows/, which hold the rest.
"""

import shutil
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
from twisted.internet.defer import Deferred, succeed

from pbtwist.core.errors import SetupError
from pbtwist.core.rows import Rows, TableName
from pbtwist.runtime.tasks import Reactor, Worker, background, sleep
from pbtwist.stores.contract import RowsRefused, Scan, StoreAway, Table
from pbtwist.stores.embedded import chunks, files, recent
from pbtwist.stores.embedded.writing import EmbeddedDatabase, first_line

T = TypeVar("T")

MAX_FLOOR = 1 << 30
"""The store leaves this much of the disk to the journal, or a tenth of a small disk."""


class EmbeddedStore:
    def __init__(self, reactor: Reactor, folder: Path, retention: float | None) -> None:
        self._reactor = reactor
        self._path = folder / "rows.duckdb"
        self._retention = retention
        self._thread = Worker(reactor, "store")
        self._writing = threading.Lock()
        self._database: EmbeddedDatabase | None = None
        self._expiry: Deferred[None] | None = None
        self._scans: set[object] = set()
        self._doomed: list[tuple[list[Path], set[object]]] = []  # files, and the scans that may yet open them
        if self._path.exists() or (folder / "rows").exists():
            EmbeddedDatabase(self._path).close()  # to refuse a bad file at once; a connection doesn't survive a fork

    def open(self) -> Deferred[None]:
        if self._retention and not self._expiry:
            self._expiry = background(self._expire(self._retention), "Retention")
        return succeed(None)  # DuckDB takes 35 MB, so it is opened when it is first needed

    def write(self, rows: Sequence[Rows]) -> Deferred[None]:
        return self._thread(self._write, rows)

    def close(self) -> Deferred[None]:
        if self._expiry:
            self._expiry.cancel()
        return self._thread(self._change, lambda _: self._close()) if self._database else succeed(None)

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
            first, last = db.execute(f"SELECT min(first_time), max(last_time) FROM ({both})").fetchone()
        return None if first is None else (first, last)

    def drop(self, table: TableName) -> None:
        self._change(lambda database: database.drop(table))

    def _opened(self) -> EmbeddedDatabase:
        return self._database or self._change(lambda database: database)

    @contextmanager
    def _snapshot(self) -> Iterator[Any]:
        """A connection on which rows don't move between one statement and the next."""
        try:
            with self._opened().db.cursor() as db:
                yield db.begin()
        except duckdb.Error as error:
            raise StoreAway(f"the embedded store can't be read: {first_line(error)}") from None

    def _write(self, rows: Sequence[Rows]) -> None:
        disk = shutil.disk_usage(self._path.parent)
        if disk.free < min(MAX_FLOOR, disk.total // 10):
            raise StoreAway(f"the disk that holds {self._path} is nearly full")
        self._change(lambda database: database.write(rows))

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
                if isinstance(error, pa.ArrowInvalid | pa.ArrowNotImplementedError):
                    raise RowsRefused(first_line(error)) from None
                raise StoreAway(f"the embedded store failed: {first_line(error)}") from None
            return result

    def _delete(self, database: EmbeddedDatabase) -> None:
        if database.unlisted:
            self._doomed.append((database.unlisted, self._scans.copy()))
            database.unlisted = []
        while self._doomed and self._doomed[0][1].isdisjoint(self._scans.copy()):
            for path in self._doomed.pop(0)[0]:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # unless it was the table's last
                    path.parent.rmdir()

    def _close(self) -> None:
        database, self._database = self._database, None
        if database:
            with suppress(duckdb.Error):  # its write-ahead log has all that was committed
                database.close()

    async def _expire(self, retention: float) -> None:
        while True:
            await sleep(self._reactor, min(300, retention / 10))
            before = int((self._reactor.seconds() - retention) * 1e6)
            with suppress(StoreAway):  # which the next write reports
                for name in await self._thread(self._change, partial(EmbeddedDatabase.discard_expired, before=before)):
                    await self._thread(self._change, partial(EmbeddedDatabase.trim, name=name, before=before))
