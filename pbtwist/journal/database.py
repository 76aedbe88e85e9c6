"""The journal's SQLite file, and the large batches beside it. Calls block; one thread at a time makes them."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pbtwist.core.errors import SetupError
from pbtwist.journal.files import LARGE, Files
from pbtwist.journal.packing import Batch, Reject, pack

FORMAT = 1
MAX_REJECTS = 100_000
MAX_REJECT_BYTES = 128 << 20
_SPARE_PAGES = 4096  # 256 MB of free pages stay for reuse; more than that goes back to the file system

_SCHEMA = f"""
BEGIN;
CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER, kind TEXT, messages INTEGER, raw_size INTEGER,
    size INTEGER, frames BLOB);  -- `frames` is null where they are in a file
CREATE TABLE pending (sink TEXT, number INTEGER, PRIMARY KEY (sink, number)) WITHOUT ROWID;
CREATE INDEX pending_by_number ON pending (number);
CREATE TABLE rejects (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    reason TEXT, detail TEXT, sender TEXT, arrived INTEGER, kind TEXT, sink TEXT, data BLOB);
CREATE TABLE notes (topic TEXT, key TEXT, value BLOB, UNIQUE (topic, key));
PRAGMA user_version = {FORMAT};
COMMIT;
"""

Notes = Mapping[tuple[str, str], bytes | None]
"""State that must agree with a cursor, by topic and key. None deletes a note."""


@dataclass
class Backlog:
    """What a sink has yet to confirm."""

    messages: int = 0
    size: int = 0  # bytes on disk


class Stored(NamedTuple):
    number: int
    run: int
    kind: str
    messages: int
    frames: bytes | memoryview


@dataclass
class Changes:
    """What one transaction writes."""

    batches: list[tuple[Batch, Sequence[str]]] = field(default_factory=list)
    confirmed: list[tuple[str, int]] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    retried: list[int] = field(default_factory=list)
    notes: dict[tuple[str, str], bytes | None] = field(default_factory=dict)

    def __add__(self, later: "Changes") -> "Changes":
        earlier_notes = {key: value for key, value in self.notes.items() if key not in later.notes}
        return Changes(
            self.batches + later.batches,
            self.confirmed + later.confirmed,
            self.rejects + later.rejects,
            self.retried + later.retried,
            earlier_notes | later.notes,
        )


@dataclass
class Growth:
    """How a transaction changed the backlogs and the whole."""

    sinks: list[tuple[str, int, int]] = field(default_factory=list)  # sink, messages, bytes
    size: int = 0


class JournalDatabase:
    def __init__(self, path: Path) -> None:
        self._files = Files(path)
        try:
            if self._files.exist() and not (path.exists() and path.stat().st_size):
                raise SetupError(
                    f"{self._files.folder} belongs to {path}, which is gone; restore that, or move both away"
                )
            self._db = db = sqlite3.connect(path, check_same_thread=False)
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                db.close()
                raise SetupError(f"{path} has format {version}, from a newer pbtwist; this one reads up to {FORMAT}")
            if not version:
                db.executescript("PRAGMA page_size = 65536; PRAGMA auto_vacuum = INCREMENTAL;" + _SCHEMA)
            db.executescript(
                """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;
                PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 33554432;"""
            )
            self._rejects = db.execute("SELECT count(*), total(length(data)) FROM rejects").fetchone()
            self.backlogs = {
                sink: Backlog(messages, size)
                for sink, messages, size in db.execute(
                    """SELECT sink, sum(messages), sum(size)
                    FROM pending JOIN batches USING (number) GROUP BY sink"""
                )
            }
            self.size = int(db.execute("SELECT total(size) FROM batches").fetchone()[0])
            self._files.keep_only({number for (number,) in db.execute("SELECT number FROM batches")})
        except (sqlite3.OperationalError, OSError) as error:
            raise SetupError(f"can't open the journal {path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"the journal {path} is damaged ({error}); restore it, or move {path.name}* away to start anew"
            ) from None

    def close(self) -> None:
        self._db.close()

    def commit(self, run: int, changes: Changes) -> Growth:
        """Raises sqlite3.Error or OSError, having changed nothing."""
        growth = Growth()
        large: dict[int, list[bytes]] = {}
        with self._db:
            finished = [number for sink, number in changes.confirmed if self._confirm(sink, number, growth)]
            for batch, sinks in changes.batches:
                self._append(run, batch, sinks, growth, large)
            self._note(changes.notes)
            rejects = self._set_aside(changes.rejects, changes.retried)
            if changes.confirmed and self._db.execute("PRAGMA freelist_count").fetchone()[0] > _SPARE_PAGES:
                for _ in range(256):  # Python steps a pragma once, and each step frees one page
                    self._db.execute("PRAGMA incremental_vacuum(1)")
            try:
                self._files.write(large)
            except OSError:
                self._files.remove(large)
                raise
        self._rejects = rejects
        self._files.remove(finished)
        return growth

    def make_room(self) -> None:
        """After a write found the disk full: let the next one reuse the write-ahead log's space."""
        self._db.execute("PRAGMA wal_checkpoint(RESTART)")

    def _append(
        self, run: int, batch: Batch, sinks: Sequence[str], growth: Growth, large: dict[int, list[bytes]]
    ) -> None:
        packed = pack(batch.frames)
        size = sum(map(len, packed))
        inline = b"".join(packed) if size < LARGE else None
        number = self._db.execute(
            "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (run, batch.kind, len(batch), batch.frames.nbytes, size, inline),
        ).lastrowid
        if number and inline is None:
            large[number] = packed
        self._db.executemany("INSERT INTO pending VALUES (?, ?)", [(sink, number) for sink in sinks])
        growth.sinks += [(sink, len(batch), size) for sink in sinks]
        growth.size += size

    def _confirm(self, sink: str, number: int, growth: Growth) -> bool:
        """Whether that leaves the batch's file unwanted."""
        if not self._db.execute("DELETE FROM pending WHERE sink = ? AND number = ?", (sink, number)).rowcount:
            return False
        messages, size = self._db.execute("SELECT messages, size FROM batches WHERE number = ?", (number,)).fetchone()
        growth.sinks.append((sink, -messages, -size))
        if self._db.execute("SELECT 1 FROM pending WHERE number = ?", (number,)).fetchone():
            return False
        self._db.execute("DELETE FROM batches WHERE number = ?", (number,))
        growth.size -= size
        return size >= LARGE

    def _note(self, notes: Notes) -> None:
        gone = [key for key, value in notes.items() if value is None]
        kept = [(*key, value) for key, value in notes.items() if value is not None]
        self._db.executemany("DELETE FROM notes WHERE topic = ? AND key = ?", gone)
        self._db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", kept)

    def _set_aside(self, rejects: Sequence[Reject], retried: Iterable[int]) -> tuple[int, int]:
        """Add and remove rejects, drop the oldest past the limits, and return their new count and size."""
        self._db.executemany(
            "INSERT INTO rejects (reason, detail, sender, arrived, kind, data, sink) VALUES (?, ?, ?, ?, ?, ?, ?)",
            rejects,
        )
        count = self._rejects[0] + len(rejects)
        size = self._rejects[1] + sum(len(reject.data) for reject in rejects)
        for id in retried:
            for (length,) in self._db.execute("DELETE FROM rejects WHERE id = ? RETURNING length(data)", (id,)):
                count, size = count - 1, size - length
        oldest = self._db.execute("SELECT id, length(data) FROM rejects ORDER BY id")
        last = 0
        while count > MAX_REJECTS or size > MAX_REJECT_BYTES:
            last, length = next(oldest)
            count, size = count - 1, size - length
        oldest.close()
        self._db.execute("DELETE FROM rejects WHERE id <= ?", (last,))
        return count, size

    def read(self, sink: str, after: int, raw_size: int) -> list[Stored]:
        """The sink's next batches: at least one, if it has any, and no more than unpack to `raw_size` bytes."""
        found: list[Stored] = []
        waiting = self._db.execute(
            """SELECT number, run, kind, messages, raw_size, size FROM pending JOIN batches USING (number)
            WHERE sink = ? AND number > ? ORDER BY pending.number""",
            (sink, after),
        )
        for number, run, kind, messages, unpacked, size in waiting:
            raw_size -= unpacked
            if found and raw_size < 0:
                break
            frames = self._files.read(number) if size >= LARGE else self._blob(number)
            found.append(Stored(number, run, kind, messages, frames))
        waiting.close()
        return found

    def _blob(self, number: int) -> bytes:
        with self._db.blobopen("batches", "frames", number, readonly=True) as blob:
            return blob.read()

    def notes(self, topic: str) -> dict[str, bytes]:
        """Oldest first."""
        return dict(self._db.execute("SELECT key, value FROM notes WHERE topic = ? ORDER BY rowid", (topic,)))

    def rejects(
        self, match: Mapping[str, object], before: int | None, limit: int, head: int
    ) -> list[tuple[int, int, Reject]]:
        terms = "".join(f" AND {name} = :{name}" for name in ("id", "reason", "sender") if name in match)
        found = self._db.execute(
            f"""SELECT id, length(data), reason, detail, sender, arrived, kind, substr(data, 1, :head), sink
            FROM rejects WHERE id < :before {terms} ORDER BY id DESC LIMIT :limit""",
            {**match, "before": before or 1 << 62, "limit": limit, "head": head},
        )
        return [(id, size, Reject(*rest[:5], rest[5] or b"", rest[6])) for id, size, *rest in found]  # type: ignore[call-arg]
