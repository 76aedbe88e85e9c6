"""The store as its one writer sees it. Every call blocks, and the caller makes one at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.errors import SetupError
from pbtwist.core.rows import Rows, TableName
from pbtwist.runtime.datadir import Disk, sync
from pbtwist.stores.contract import Bundle, NewBlock
from pbtwist.stores.embedded import catalogue, chunks, files, recent
from pbtwist.stores.embedded.catalogue import Catalogue, Entry
from pbtwist.stores.embedded.chunks import Extent
from pbtwist.stores.embedded.files import File, Unreadable
from pbtwist.stores.embedded.migrations import FORMAT, migrate

_SCHEMA = f"""BEGIN;
CREATE TABLE format AS SELECT {FORMAT} AS version;
CREATE TABLE counters AS SELECT 0::BIGINT AS last_file, 0 AS last_table;
CREATE TABLE cursors (run UBIGINT, message UBIGINT);
CREATE TABLE catalogue {catalogue.COLUMNS};
CREATE TABLE files {files.COLUMNS};
{recent.SCHEMA};
COMMIT"""

_SETTINGS: dict[str, Any] = {
    "threads": 1,  # Each caller's own thread does its work.
    "memory_limit": "96MB",  # Most of it is a cache, which grows to this.
    "checkpoint_threshold": "8MiB",  # New pieces stay in memory until a checkpoint.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}

_HEADER_BYTES = 3 * 4096
"""A DuckDB file starts with this much, and any rows follow."""

_SMALL_ROWS, _SMALL_BYTES = 4096, 1 << 20
"""A table's last file is written again with a trickle's next rows if it is this small, so that files stay few."""


class EmbeddedDatabase:
    """After any error, close it and make a new one."""

    def __init__(self, path: Path) -> None:
        self.folder = path.with_suffix("")
        if not path.exists() and any(self.folder.glob("*/*")):
            raise SetupError(f"{path} is missing; restore it, or move {self.folder} away to start an empty store")
        if path.exists() and path.stat().st_size < _HEADER_BYTES and not self.folder.exists():
            path.unlink()  # A kill or a full disk has cut its making short. The folder is made once it has opened.
        try:
            self.db = db = duckdb.connect(path, config=_SETTINGS)
            if not db.execute("SELECT 1 FROM duckdb_tables() LIMIT 1").fetchall():
                db.execute(_SCHEMA)
            migrate(db, path)
            self.catalogue = catalogue.load(db)
            self.recent = recent.Recent(db)
            self._cursors: dict[int, int] = dict(db.execute("FROM cursors").fetchall())
            ((self._last_file, self._last_table),) = db.execute("FROM counters").fetchall()
            listed = set(db.execute("SELECT table_id, number FROM files").fetchall())
        except duckdb.Error as error:
            raise SetupError(f"can't open the store {path}, which is left as it is: {first_line(error)}") from None
        self.unlisted = files.strays(self.folder, listed, self._last_file)
        """These files are to be deleted, once no scan may be about to open them."""
        self._replaced: list[File] = []
        self.folder.mkdir(exist_ok=True)

    def close(self) -> None:
        self.db.close()

    def write(self, rows: Sequence[Rows]) -> None:
        """The position of each run's last message commits with the rows, so that a replay can skip all up to it."""
        by_table = defaultdict(list)
        cursors: dict[int, int] = {}
        for part in rows:
            part = self._unwritten(part, cursors)
            if part.size:
                by_table[part.table].append(part)
        if not by_table:
            return
        with self._transaction() as entries:
            changed, new = {}, {}
            for name, parts in by_table.items():
                old = entries.get(name) or self._new_entry()
                entries[name] = entry = catalogue.extended(old, (column for part in parts for column in part.columns))
                if entry is not old:
                    changed[name] = entry
                new[entry.id] = chunks.from_rows(entry, parts)
            catalogue.save(self.db, changed)
            if due := self.recent.due(new, Disk.of(self.folder).free):
                self._move({name: entry for name, entry in entries.items() if entry.id in due}, new)
            self.recent.add({id: table for id, table in new.items() if id not in due})
            for run, message in cursors.items():
                if run in self._cursors:
                    self.db.execute(f"UPDATE cursors SET message = {message} WHERE run = {run}")
                else:
                    self.db.execute(f"INSERT INTO cursors VALUES ({run}, {message})")
        self._cursors |= cursors

    def has(self, runs: Sequence[int], position: int) -> bool:
        """Say whether the message at this position, of one of these runs, has been written."""
        return any(self._cursors.get(run, -1) >= position for run in runs)

    def rewind(self, runs: Iterable[int], position: int) -> None:
        """Let messages of these runs be written again, from this position on."""
        for run in self._cursors.keys() & runs:
            self._cursors[run] = min(self._cursors[run], position - 1)
            self.db.execute(f"UPDATE cursors SET message = {self._cursors[run]} WHERE run = {run}")

    def try_writing(self) -> None:
        with self._transaction():
            self._last_table += 1

    def drop(self, name: TableName) -> None:
        with self._transaction() as entries:
            if entry := entries.pop(name, None):
                self.db.execute(f"DELETE FROM catalogue WHERE table_id = {entry.id}")
                self._unlist(files.listed(self.db, f"table_id = {entry.id}"))
                self.recent.remove([entry.id])

    def flush(self, name: TableName) -> None:
        """Move a table's pieces to a file."""
        if (entry := self.catalogue.get(name)) and entry.id in self.recent.waiting:
            with self._transaction():
                self._move({name: entry}, {})

    def replace(self, name: TableName, old: Sequence[Bundle], new: Sequence[NewBlock]) -> bool:
        """The blocks' numbers are committed first, so that after a crash their files count as replaced."""
        if len(found := self._files_of(name, old)) < len(old):
            return False
        with self._transaction():
            self._last_file += len(new)
        written = []
        for number, block in enumerate(new, self._last_file - len(new) + 1):
            extent = Extent(*block.times, *block.arrivals, block.rows, 0)
            written.append(file := File(found[0].table_id, number, extent, block.header))
            sync(block.path.rename(file.path(self.folder)).parent)
        with self._transaction():
            self._unlist(found)
            self._list(written)
        return True

    def leave(self, name: TableName, raw: Sequence[Bundle]) -> None:
        if found := self._files_of(name, raw):
            numbers = ", ".join(str(file.number) for file in found)
            self.db.execute(
                f"UPDATE files SET scattered = true WHERE table_id = {found[0].table_id} AND number IN ({numbers})"
            )

    def discard_expired(self, before: Callable[[TableName], int]) -> dict[TableName, int]:
        """Unlist the files whose rows all arrived before their table's time, which needs next to no room on the disk.

        Return the tables that need `trim`, or may now be empty, each with its time.
        """
        limits = {entry.id: before(name) for name, entry in self.catalogue.items()}
        by_limit = defaultdict(list)
        for id, limit in limits.items():
            by_limit[limit].append(id)
        expired = " OR ".join(f"oldest < {limit} AND table_id IN {ids}" for limit, ids in by_limit.items())
        with self._transaction():
            old = files.listed(self.db, expired or "false")
            self._unlist([file for file in old if file.extent.newest < limits[file.table_id]])
        touched = {file.table_id for file in old}
        touched |= {id for id, waiting in self.recent.waiting.items() if waiting.oldest < limits[id]}
        # A kill may have come between a table's last file and its `trim`.
        with_files = {id for (id,) in self.db.execute("SELECT DISTINCT table_id FROM files").fetchall()}
        touched |= limits.keys() - with_files - self.recent.waiting.keys()
        return {name: limits[entry.id] for name, entry in self.catalogue.items() if entry.id in touched}

    def trim(self, name: TableName, before: int) -> None:
        """Write a table's oldest raw rows again without those that have expired, and drop it if none are left."""
        if (entry := self.catalogue.get(name)) is None:
            return
        if self.recent.waiting.get(entry.id, recent.Waiting()).oldest < before:
            self.flush(name)
        for file in files.listed(self.db, f"table_id = {entry.id} AND oldest < {before} AND {files.RAW}"):
            with suppress(Unreadable):  # It goes when all of it has expired.
                table = pa.concat_tables(files.read(self.folder, file))
                table = table.filter(pc.greater_equal(table[chunks.ARRIVED_FIELD], before))
                with self._transaction():
                    self._unlist([file])
                    self._list(
                        [files.write(self.folder, self._last_file + 1, name, entry, table)] if len(table) else []
                    )
        if entry.id not in self.recent.waiting and not files.listed(self.db, f"table_id = {entry.id} LIMIT 1"):
            self.drop(name)

    def _files_of(self, name: TableName, bundles: Sequence[Bundle]) -> list[File]:
        ids, entry = {bundle.id for bundle in bundles}, self.catalogue.get(name)
        return (
            [file for file in files.listed(self.db, f"table_id = {entry.id}") if file.bundle.id in ids] if entry else []
        )

    def _new_entry(self) -> Entry:
        self._last_table += 1
        return Entry(self._last_table, {})

    def _move(self, entries: Catalogue, new: dict[int, pa.Table]) -> None:
        """Put each table's waiting rows, and any new ones, in a file."""
        slow = [str(entry.id) for entry in entries.values() if len(new.get(entry.id, ())) < recent.BULK_ROWS]
        small = f"table_id IN ({', '.join(slow)}) AND rows < {_SMALL_ROWS} AND raw_size < {_SMALL_BYTES}"
        found = files.listed(self.db, f"{small} AND {files.RAW} ORDER BY newest") if slow else []
        last_small = {file.table_id: file for file in found}
        written, absorbed = [], []
        for name, entry in entries.items():
            parts = []
            if file := last_small.get(entry.id):
                with suppress(Unreadable):  # It stays as it is.
                    parts += list(files.read(self.folder, file))
                    absorbed.append(file)
            if entry.id in self.recent.waiting:
                parts += [recent.unpack(data) for _, data in recent.pieces(self.db, entry.id)]
            parts += [new[entry.id]] if entry.id in new else []
            written.append(files.write(self.folder, self._last_file + 1, name, entry, chunks.joined(parts)))
        self._unlist(absorbed)
        self._list(written)
        self.recent.remove(entry.id for entry in entries.values())

    def _list(self, written: Sequence[File]) -> None:
        self._last_file += 1
        catalogue.insert(self.db, "files", [(*file[:2], *file.extent, *file[3:]) for file in written])

    def _unlist(self, old: Sequence[File]) -> None:
        if old:
            self._replaced += old
            self.db.register("old", pa.table({"id": [f.table_id for f in old], "n": [f.number for f in old]}))
            self.db.execute("DELETE FROM files USING old WHERE table_id = id AND number = n")
            self.db.unregister("old")

    def _unwritten(self, rows: Rows, cursors: dict[int, int]) -> Rows:
        """Leave out rows that are here already, and advance `cursors` past the others."""
        runs, messages = rows.positions["run"], rows.positions["message"]
        new = np.ones(rows.size, bool)
        for first, end in pairwise([0, *(np.flatnonzero(runs[1:] != runs[:-1]) + 1).tolist(), rows.size]):
            written = self._cursors.get(run := int(runs[first]), -1)
            new[first:end] = messages[first:end] > written
            cursors[run] = max(int(messages[end - 1]), written, cursors.get(run, -1))
        return rows if new.all() else rows.filter(new)

    @contextmanager
    def _transaction(self) -> Iterator[Catalogue]:
        """Give a copy of the catalogue, which readers see just before its rows. Closing rolls a failed one back."""
        entries, counters = dict(self.catalogue), (self._last_file, self._last_table)
        self.db.begin()
        yield entries
        if counters != (self._last_file, self._last_table):
            self.db.execute(f"UPDATE counters SET last_file = {self._last_file}, last_table = {self._last_table}")
        self.catalogue = entries
        self.db.commit()
        self.unlisted += [file.path(self.folder) for file in self._replaced]
        self._replaced = []


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
