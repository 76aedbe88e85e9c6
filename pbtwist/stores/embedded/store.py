"""The default store, in the data folder.

rows.duckdb holds all that changes, in one transaction: the catalogue, the cursors, the newest rows of each table,
and the list of the files in rows/, which hold the rest.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import duckdb

from pbtwist.core.batches import Batch
from pbtwist.core.errors import SetupError, TooMuch
from pbtwist.core.rows import LATEST_TIME, Rows, TableName
from pbtwist.runtime.component import Context
from pbtwist.runtime.datadir import EMBEDDED_STORE, RESERVE, Disk, keep_reserve, sync
from pbtwist.stores.contract import Bundle, NewBlock, Snapshot, Store, StoreAway, Table, WriteSummary
from pbtwist.stores.embedded import files, migrations, recent
from pbtwist.stores.embedded.catalogue import Entry
from pbtwist.stores.embedded.snapshot import EmbeddedSnapshot
from pbtwist.stores.embedded.writing import EmbeddedDatabase, first_line
from pbtwist.stores.expiry_clock import TICK, ExpiryClock

T = TypeVar("T")

_LARGEST_WRITE = 512 << 20
_EXPIRE_EVERY = 300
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
        self._clock = ExpiryClock(context)
        self._writing = threading.Lock()
        self._database: EmbeddedDatabase | None = None
        self._readers: set[object] = set()
        self._doomed: list[tuple[list[Path], set[object]]] = []  # Each has files, and the readers that may open them.

    def claim(self) -> None:
        """Refuse a bad file at once. A connection would not survive the fork."""
        if self._path.exists() or self._path.with_suffix("").exists():
            EmbeddedDatabase(self._path).close()
        keep_reserve(self._reserve)

    def start(self) -> None:
        self._expired_at = self.reactor.seconds()
        self.every(0.5, self._expire_if_due)
        self.every(TICK, lambda: self._thread(self._clock.tick))

    async def close(self) -> None:
        await self._thread(self._close_when_idle)

    async def write(self, rows: Sequence[Rows]) -> None:
        await self._thread(self._write, rows)

    async def retract(self, write: WriteSummary) -> bool:
        """A write is one transaction, so there is nothing to undo."""
        return await self._thread(self._change, lambda database: database.has(write.runs, write.positions[1]))

    async def adopt(self, batches: Sequence[Batch], rows: Sequence[Rows]) -> list[int]:
        def adopt(database: EmbeddedDatabase) -> list[int]:
            stored = migrations.stored_by_format_1(database.db, database.folder, batches)
            database.rewind({batch.run for batch in batches}, batches[0].start)
            return stored

        return await self._thread(self._change, adopt)

    def tables(self) -> list[Table]:
        exists = self._database or self._path.exists()
        return [entry.table(name) for name, entry in self._opened().catalogue.items()] if exists else []

    @contextmanager
    def snapshot(self, table: TableName, variant: str, start: int = 0, end: int = LATEST_TIME) -> Iterator[Snapshot]:
        with self.keeping_files():
            database, listed, pieces = self._opened(), [], []
            if entry := database.catalogue.get(table):
                with self._transaction() as db:
                    within = f"table_id = {entry.id} AND last_time >= {start:d} AND first_time <= {end:d}"
                    listed, pieces = files.listed(db, within), recent.pieces(db, entry.id)
                listed.sort(key=lambda file: (file.extent.oldest, file.number))
                latest = self._opened().catalogue.get(table)  # A write may have added columns meanwhile.
                entry = latest if latest and latest.id == entry.id else entry
            expired_until = self.retention.expired_until(table, self.context.now())
            yield EmbeddedSnapshot(database.folder, entry or Entry(0, {}), listed, pieces, expired_until)

    @contextmanager
    def keeping_files(self) -> Iterator[None]:
        """No file that is listed from now on is deleted before this ends."""
        self._readers.add(reader := object())
        try:
            yield
        finally:
            self._readers.discard(reader)
            if self._doomed and self._writing.acquire(blocking=False):
                try:
                    self._delete()
                finally:
                    self._writing.release()

    @contextmanager
    def paused(self) -> Iterator[list[Path]]:
        """Hold up every change, so that DuckDB's files can be copied, and give the files of rows that they list."""
        database = self._opened()
        with self._writing:
            with database.db.cursor() as db:
                listed = files.listed(db, "true")
            yield [file.path(database.folder) for file in listed]

    def deletable_until(self, table: TableName) -> int:
        retention = self.retention
        return (
            0
            if retention.spares(table, self._opened().catalogue)
            else retention.expired_until(table, self._clock.now())
        )

    def flush(self, table: TableName) -> None:
        self._require_room()
        self._change(lambda database: database.flush(table))

    def replace(self, table: TableName, old: Sequence[Bundle], new: Sequence[NewBlock]) -> bool:
        for block in new:
            sync(block.path)
        return self._change(lambda database: database.replace(table, old, new))

    def leave(self, table: TableName, raw: Sequence[Bundle]) -> None:
        self._change(lambda database: database.leave(table, raw))

    def span(self, table: TableName) -> tuple[int, int] | None:
        if (entry := self._opened().catalogue.get(table)) is None:
            return None
        own = f"SELECT first_time, last_time FROM {{}} WHERE table_id = {entry.id}".format
        with self._transaction() as db:
            both = f"{own('files')} UNION ALL {own('recent')}"
            ((first, last),) = db.execute(f"SELECT min(first_time), max(last_time) FROM ({both})").fetchall()
        return None if first is None else (first, last)

    def drop(self, table: TableName) -> None:
        self._free(lambda database: database.drop(table))

    def _opened(self) -> EmbeddedDatabase:
        return self._database or self._change(lambda database: database)

    @contextmanager
    def _transaction(self) -> Iterator[duckdb.DuckDBPyConnection]:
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
                if database.unlisted:
                    self._doomed.append((database.unlisted, self._readers.copy()))
                    database.unlisted = []
                self._delete()
            except SetupError as error:
                raise StoreAway(str(error)) from None
            except Exception as error:
                self._close()
                raise StoreAway(f"the embedded store failed: {first_line(error)}") from error
            return result

    def _delete(self) -> None:
        while self._doomed and self._doomed[0][1].isdisjoint(self._readers.copy()):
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

    async def _expire_if_due(self) -> None:
        retention, now = self.retention, self.reactor.seconds()
        if not retention.shortest or now < self._expired_at + min(_EXPIRE_EVERY, retention.shortest / 10):
            return
        self._expired_at, believed = now, self._clock.now()

        def discard(database: EmbeddedDatabase) -> dict[TableName, int]:
            return database.discard_expired(partial(retention.doubting(database.catalogue).expired_until, now=believed))

        with suppress(StoreAway):  # The next write reports it.
            found = await self._thread(self._free, discard)
            for name, limit in found.items():
                await self._thread(self._change, partial(EmbeddedDatabase.trim, name=name, before=limit))
