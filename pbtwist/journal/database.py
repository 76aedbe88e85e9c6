"""The journal's SQLite file, and the large batches beside it. Calls block, and one thread at a time makes them."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pbtwist.core.batches import Additions, Batch, Reject
from pbtwist.core.errors import SetupError
from pbtwist.core.ids import PLACE_BITS
from pbtwist.journal.files import LARGE, BatchFiles
from pbtwist.journal.formats import migrate
from pbtwist.journal.packing import pack, unpack
from pbtwist.journal.rejects import Match, RejectTable, insert_many
from pbtwist.runtime.datadir import RESERVE, Disk, keep_reserve

_SPARE_PAGES = 4096
"""While the disk has room, 256 MB of free pages stay for reuse. The rest go back to the file system."""


class Backlog(NamedTuple):
    """What a sink has yet to confirm. Its size is in bytes on disk."""

    messages: int = 0
    size: int = 0


@dataclass
class JournalTotals:
    size: int
    backlogs: defaultdict[str, Backlog]
    accepted: Counter[str] = field(default_factory=Counter)  # It counts each sink's messages since the start.

    def copy(self) -> "JournalTotals":
        return JournalTotals(self.size, self.backlogs.copy(), self.accepted.copy())

    def grow(self, sink: str, messages: int, size: int) -> None:
        self.backlogs[sink] = Backlog(self.backlogs[sink].messages + messages, self.backlogs[sink].size + size)


class DamagedBatch(Exception):
    """A batch has failed its checksum. Its bytes have been copied to the file `kept`."""

    def __init__(self, number: int, kept: Path) -> None:
        self.number, self.kept = number, kept


class JournalDatabase:
    def __init__(self, path: Path, run: int) -> None:
        self._path, self._run = path, run
        self._reserve = path.with_name("journal.reserve")
        self._files = BatchFiles(path)
        self._holder: sqlite3.Connection | None = None
        full = (disk := Disk.of(path.parent)).free < RESERVE
        self._disk_size = disk.total
        try:
            if full:  # Opening it takes a little room.
                self._reserve.unlink(missing_ok=True)
            if self._files.exist() and not (path.exists() and path.stat().st_size):
                raise SetupError(
                    f"{self._files.folder} belongs to {path}, which is gone; restore that, or move both away"
                )
            # Without a timeout of 0, a checkpoint would wait for a backup, and every sender with it.
            self._db = db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            db.execute("PRAGMA temp_store = MEMORY")  # Otherwise a statement may need room in /var/tmp too.
            migrate(db, path)
            db.executescript(
                """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;
                PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 33554432;"""
            )
            sizes = dict(db.execute("SELECT number, size FROM batches"))
            waiting = "SELECT sink, sum(messages - done), sum(size) FROM pending JOIN batches USING (number) GROUP BY 1"
            backlogs = {sink: Backlog(*sums) for sink, *sums in db.execute(waiting)}
            self._files.keep_only(sizes)
        except (sqlite3.OperationalError, OSError) as error:
            raise SetupError(f"can't open the journal {path}: {'the disk is full' if full else error}") from None
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"the journal {path} is damaged ({error}); restore it, or move {path.name}* away to start anew"
            ) from None
        self.totals = JournalTotals(sum(sizes.values()), defaultdict(Backlog, backlogs))
        self.rejects = RejectTable(db, disk.total)
        keep_reserve(self._reserve)

    def close(self) -> None:
        self.release()
        self._db.close()

    def commit(self, changes: Sequence[Callable[[], int | None]]) -> list[int | None]:
        """Make changes, which call the methods below, in one transaction. If it raises, nothing has changed."""
        before, self.totals = self.totals, self.totals.copy()
        self._new_files: dict[int, list[bytes]] = {}
        self._old_files: list[int] = []
        self._new_rejects: list[Reject] = []
        self.evicted = Counter[str]()  # The last commit pushed out this many rejects of each sender.
        self.retried = Counter[tuple[str, str]]()  # And it fed in this many again, by sender and reason.
        try:
            with self._db:
                results = [change() for change in changes]
                if self._new_rejects:  # Making room for them has a fixed cost, so it is done once for all changes.
                    self.evicted = self.rejects.add(self._new_rejects)
                self._files.write(self._new_files)
        except BaseException:
            self.totals, self.rejects = before, RejectTable(self._db, self._disk_size)
            self._files.remove(self._new_files)
            raise
        with suppress(Exception):  # The transaction stands, and the next start removes any file that is left.
            self._new_files, self._new_rejects = {}, []
            self._files.remove(self._old_files)
        return results

    # These are for changes to call.

    def add(self, additions: Additions) -> None:
        for batch, sinks in additions.batches:
            self._append(batch, sinks)
        self._new_rejects += additions.rejects
        gone = [key for key, value in additions.notes.items() if value is None]
        kept = [(*key, value) for key, value in additions.notes.items() if value is not None]
        self._db.executemany("DELETE FROM notes WHERE topic = ? AND key = ?", gone)
        insert_many(self._db, "REPLACE INTO notes", kept)

    def confirm(self, sink: str, end: int, most_batches: int = -1) -> int:
        """Take the messages before the position `end` off the sink's backlog, and return how many they were."""
        before = self.totals.backlogs[sink].messages
        for number, done, messages, size in self._db.execute(
            """SELECT number, done, messages, size FROM pending JOIN batches USING (number)
            WHERE sink = ? AND number <= ? ORDER BY pending.number LIMIT ?""",
            (sink, end - 1 >> PLACE_BITS, most_batches),
        ).fetchall():
            reached = min(messages, end - (number << PLACE_BITS))
            self.totals.grow(sink, done - reached, -size * (reached == messages))
            if reached < messages:
                self._db.execute("UPDATE pending SET done = ? WHERE sink = ? AND number = ?", (reached, sink, number))
                continue
            self._db.execute("DELETE FROM pending WHERE sink = ? AND number = ?", (sink, number))
            unwanted = "DELETE FROM batches WHERE number = :n AND NOT EXISTS (SELECT 1 FROM pending WHERE number = :n)"
            if self._db.execute(unwanted, {"n": number}).rowcount:
                self.totals.size -= size
                self._old_files += [number] * (size >= LARGE)
        return before - self.totals.backlogs[sink].messages

    def retry(self, match: Match) -> int:
        """Move some of the rejects that match back to their sinks, and return how many."""
        groups = defaultdict(list)
        for reject in self.rejects.take({**match, "retryable": True}):
            groups[reject.kind, reject.sink].append(reject)
            self.retried[reject.sender, reject.reason] += 1
        for (_, sink), rejects in groups.items():
            self._append(Batch.retrying(rejects), [sink])
        return sum(map(len, groups.values()))

    def _append(self, batch: Batch, sinks: Sequence[str]) -> None:
        packed = pack(batch.frames)
        size = sum(map(len, packed))
        inline = b"".join(packed) if size < LARGE else None
        number = self._db.execute(
            "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (self._run, batch.kind, len(batch), batch.frames.nbytes, size, inline, batch.retried),
        ).lastrowid
        if number and inline is None:
            self._new_files[number] = packed
        self.totals.size += size
        for sink in sinks:
            self._db.execute("INSERT INTO pending VALUES (?, ?, 0)", (sink, number))
            self.totals.grow(sink, len(batch), size)
            self.totals.accepted[sink] += len(batch)

    # These are called between transactions.

    def read(self, sink: str, raw_size: int, end: int = 0) -> list[Batch]:
        """Return the sink's next messages: at least one batch, and no more than unpack to `raw_size` bytes.

        They stop before the position `end`, if any message comes before that. They also stop before a damaged batch,
        and if that is the first, DamagedBatch is raised.
        """
        found: list[Batch] = []
        for number, done, run, kind, retried, unpacked, size in self._db.execute(
            """SELECT number, done, run, kind, retried, raw_size, size FROM pending JOIN batches USING (number)
            WHERE sink = ? ORDER BY pending.number""",
            (sink,),
        ):
            start = number << PLACE_BITS | done
            raw_size -= unpacked
            if found and (raw_size < 0 or found[0].start < end <= start):
                break
            packed = self._files.read(number) if size >= LARGE else self._blob(number)
            try:
                frames = unpack(packed).slice(done, end - start if start < end else None)
            except RuntimeError:
                if found:
                    break
                (kept := self._path.with_name(f"damaged-batch-{number}")).write_bytes(packed)
                raise DamagedBatch(number, kept) from None
            found.append(Batch(kind, frames, bool(retried), run, start))
        return found

    def _blob(self, number: int) -> bytes:
        with self._db.blobopen("batches", "frames", number, readonly=True) as blob:
            return blob.read()

    def notes(self, topic: str) -> dict[str, bytes]:
        """Return a topic's notes by key, in the order in which they were written."""
        return dict(self._db.execute("SELECT key, value FROM notes WHERE topic = ? ORDER BY rowid", (topic,)))

    def hold(self) -> list[Path]:
        """Return files that are the whole journal as it is now, and that stay as they are until `release`.

        Changes go on, in the write-ahead log. While there is a reader that began when the main file had all of that
        log, SQLite copies nothing from the log to the main file.
        """
        _, logged, copied = self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        if copied != logged:
            raise SetupError(f"another program is reading {self._path}")
        self._holder = sqlite3.connect(self._path, check_same_thread=False)
        self._holder.execute("BEGIN").execute("SELECT 1 FROM notes LIMIT 1").fetchall()
        return [self._path, *self._files.hold()]

    def release(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            holder.close()
            self._files.release()

    def make_room(self, use_reserve: bool) -> None:
        """After a write has failed, let the next reuse the write-ahead log's space, and perhaps the reserve's."""
        with suppress(sqlite3.Error, OSError):
            if use_reserve:
                self._reserve.unlink(missing_ok=True)
            self._db.execute("PRAGMA wal_checkpoint(RESTART)")

    def tend(self) -> Disk:
        """Give some free pages back to the file system, keep the reserve, and say how full the disk is."""
        disk = Disk.of(self._path.parent)
        tight = disk.free < 2 * (disk.floor + disk.headroom)
        with suppress(sqlite3.Error):  # Moving pages takes room too.
            for _ in range(8):
                if tight and disk.free > disk.floor // 4:
                    self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                if self._db.execute("PRAGMA freelist_count").fetchone()[0] <= (0 if tight else _SPARE_PAGES):
                    break
                self._db.executescript("PRAGMA incremental_vacuum(32)")
        keep_reserve(self._reserve)
        return Disk.of(self._path.parent)
