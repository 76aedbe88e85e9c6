"""The journal: accepted frames on disk, until each sink that wants them has confirmed them.

A batch is appended for some sinks, by name. A sink sees it only once it is synced, and it stays until the last of
them confirms it, across restarts. An outage, a burst and a restart are all just a sink that is behind.
"""

import errno
import secrets
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry
from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from pbtwist.core.ids import RUN_BITS
from pbtwist.journal.database import MAX_REJECT_BYTES, Backlog, Changes, Growth, JournalDatabase, Notes
from pbtwist.journal.ledger import Ledger
from pbtwist.journal.packing import STORE, Batch, Reject, unpack
from pbtwist.journal.valve import Valve
from pbtwist.logs import ThrottledLog
from pbtwist.runtime.tasks import Reactor, Worker, background, sleep

__all__ = ["STORE", "Backlog", "Batch", "Journal", "Reject"]

MAX_UNSYNCED = 32 << 20
"""Bytes that may wait for a slow disk before the sources are held."""

log = Logger()


class Journal(Service):
    def __init__(self, reactor: Reactor, folder: Path, max_size: int, registry: CollectorRegistry) -> None:
        self._reactor = reactor
        self._path = folder / "journal.sqlite"
        self.max_size = max_size
        self.run = secrets.randbits(RUN_BITS)
        self.valve = Valve()
        self.trouble: str | None = None
        """Why the journal can take nothing more, if it can't."""

        # Opened here to refuse a bad file at once, and again on starting, as a connection doesn't survive a fork.
        self._db = JournalDatabase(self._path)
        self._db.close()
        self.size = self._db.size
        self.backlogs: defaultdict[str, Backlog] = defaultdict(Backlog, self._db.backlogs)
        self.ledger = Ledger(registry, self.backlogs, lambda: self.size)

        self._thread = Worker(reactor, "journal")
        self._log = ThrottledLog(__name__, reactor)
        self._next = Changes()
        self._unsynced = 0
        self._on_next_commit: list[Deferred[None]] = []
        self._confirmations = Changes()  # apart, since on a full disk they are what makes room
        self._on_confirmed: list[Deferred[None]] = []
        self._on_append: defaultdict[str, list[Deferred[None]]] = defaultdict(list)
        self._appends: Counter[str] = Counter()
        self._writing = False
        self._write_error: str | None = None

    def startService(self) -> None:
        super().startService()
        self._db = JournalDatabase(self._path)
        self._regulate()

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return self._commit().addCallback(lambda _: self._thread(self._db.close))

    # For sources.

    def append(self, batch: Batch, sinks: Sequence[str]) -> None:
        """Never refuses: sources watch `valve`."""
        self._next.batches.append((batch, sinks))
        self._unsynced += batch.frames.nbytes
        self._regulate()
        self._commit()

    def reject(self, rejects: Sequence[Reject]) -> None:
        """Count, log and keep messages that never reached a sink."""
        self._report(rejects)
        if self._unsynced < MAX_UNSYNCED:  # with the disk full, counting is all that can be done
            self._next.rejects += rejects
            self._unsynced += _weight(rejects)
            self._commit()

    def sync(self) -> Deferred[None]:
        """Fires when all that was appended so far is on disk and counted in `backlogs`."""
        return self._commit()

    # For sinks.

    async def read(self, sink: str, after: int = 0, size: int = 1 << 20) -> list[Batch]:
        """Wait for the sink's unconfirmed batches numbered above `after`: at least one, and about `size` bytes."""
        while True:
            appends = self._appends[sink]
            try:
                batches, damaged = await self._thread(self._read, sink, after, size)
            except (sqlite3.Error, OSError) as error:
                self._log.warn(
                    "The journal {path} can't be read: {why}", about=sink, path=str(self._path), why=str(error)
                )
                await sleep(self._reactor, 2)
                continue
            for number, messages, kept in damaged:
                log.error(
                    "Journal batch {n} is damaged: {count} messages are set aside in {kept}",
                    n=number,
                    count=messages,
                    kept=kept,
                )
                self.ledger.lost(sink, messages)
                self._next.confirmed.append((sink, number))
                await self._commit()
            if batches:
                return batches
            if not damaged and appends == self._appends[sink]:
                self._on_append[sink].append(appended := Deferred[None]())
                await appended

    async def confirm(
        self, sink: str, batches: Sequence[Batch], rejects: Sequence[Reject] = (), notes: Notes | None = None
    ) -> None:
        """Each message of `batches` is delivered, or among `rejects`. All three are written in one transaction."""
        self._confirmations.confirmed += [(sink, batch.number) for batch in batches]
        self._confirmations.rejects += rejects
        self._confirmations.notes.update(notes or {})
        await self._commit(self._on_confirmed)
        self._report(rejects)
        self.ledger.confirmed(sink, batches, len(rejects), self._reactor.seconds())

    def note(self, notes: Notes) -> None:
        self._next.notes.update(notes)
        self._commit()

    def notes(self, topic: str) -> Deferred[dict[str, bytes]]:
        return self._thread(self._db.notes, topic)

    # For operators.

    def resize(self, max_size: int) -> None:
        self.max_size = max_size
        self._regulate()

    def rejects(
        self, match: Mapping[str, object], before: int | None = None, limit: int = 100, head: int = MAX_REJECT_BYTES
    ) -> Deferred[list[tuple[int, int, Reject]]]:
        """The id, size and content of the newest rejects with an id below `before`, cut to `head` bytes.

        `match` may hold an `id`, a `reason` and a `sender`.
        """
        return self._thread(self._db.rejects, match, before, limit, head)

    def retry(self, rejects: Mapping[int, Reject]) -> Deferred[None]:
        """Move rejects, by id, back to their sinks."""
        groups = defaultdict(list)
        for _, reject in sorted(rejects.items()):
            groups[reject.kind, reject.sink].append(reject)
        self._next.retried += rejects
        for (kind, sink), group in groups.items():
            self._next.batches.append((batch := Batch.of(kind, group), [sink]))
            self._unsynced += batch.frames.nbytes
        return self._commit()

    def _report(self, rejects: Sequence[Reject]) -> None:
        for reason, count in Counter(reject.reason for reject in rejects).items():
            self.ledger.rejected.labels(reason).inc(count)
        for about, reject in {(reject.reason, reject.sender): reject for reject in rejects}.items():
            self._log.warn(
                "Rejected a message from {sender} ({reason}): {detail}",
                about=about,
                sender=reject.sender,
                reason=reject.reason,
                detail=reject.detail,
            )

    def _read(self, sink: str, after: int, size: int) -> tuple[list[Batch], list[tuple[int, int, Path]]]:
        batches, damaged = [], []
        for stored in self._db.read(sink, after, size):
            try:
                batches.append(Batch(stored.kind, unpack(stored.frames), stored.run, stored.number))
            except RuntimeError:
                kept = self._path.with_name(f"damaged-batch-{stored.number}")
                kept.write_bytes(stored.frames)
                damaged.append((stored.number, stored.messages, kept))
        return batches, damaged

    def _commit(self, waiting: list[Deferred[None]] | None = None) -> Deferred[None]:
        """Fires when all changes so far are synced. Those made during a commit share the next one."""
        (self._on_next_commit if waiting is None else waiting).append(done := Deferred[None]())
        if not self._writing:
            self._writing = True
            background(self._write(), "The journal")
        return done

    async def _write(self) -> None:
        """Try until the disk takes it; only a collector that is stopping gives up."""
        while self._on_next_commit or self._on_confirmed or (self._write_error and self.running):
            self._write_error = await self._persist(everything=True)
            self._regulate()
            if self._write_error is None:
                continue
            with suppress(sqlite3.Error):
                await self._thread(self._db.make_room)
            if self._on_confirmed and await self._persist(everything=False) is None:
                continue
            if self.running:
                await sleep(self._reactor, 0.5)
                continue
            lost = sum(len(batch) for batch, _ in self._next.batches)
            log.error("Stopping with {lost} messages unsaved, as {why}", lost=lost, why=self._write_error)
            waiting = self._on_confirmed + self._on_next_commit
            self._next, self._confirmations, self._on_confirmed, self._on_next_commit = Changes(), Changes(), [], []
            for done in waiting:
                done.callback(None)
        self._writing = False

    async def _persist(self, everything: bool) -> str | None:
        """Commit the confirmations, and perhaps all else. On failure they wait as before, and it returns why."""
        confirmations, self._confirmations = self._confirmations, Changes()
        on_confirmed, self._on_confirmed = self._on_confirmed, []
        others, on_commit, size = Changes(), list[Deferred[None]](), 0
        if everything:
            others, self._next = self._next, others
            on_commit, self._on_next_commit = self._on_next_commit, on_commit
            size = self._unsynced
        began = time.monotonic()
        try:
            growth = await self._thread(self._db.commit, self.run, confirmations + others)
        except (sqlite3.Error, OSError) as error:
            self._confirmations, self._next = confirmations + self._confirmations, others + self._next
            self._on_confirmed[:0], self._on_next_commit[:0] = on_confirmed, on_commit
            why = "the disk is full" if getattr(error, "errno", None) == errno.ENOSPC else error
            return f"the journal can't be written: {why}"
        self.ledger.sync_time.observe(time.monotonic() - began)
        self._unsynced -= size
        self._apply(growth)
        for done in on_confirmed + on_commit:
            done.callback(None)
        return None

    def _apply(self, growth: Growth) -> None:
        self.size += growth.size
        for sink, messages, size in growth.sinks:
            self.backlogs[sink].messages += messages
            self.backlogs[sink].size += size
            if messages > 0:
                self.ledger.accepted.labels(sink).inc(messages)
                self._appends[sink] += 1
                for appended in self._on_append.pop(sink, ()):
                    appended.callback(None)
        self._regulate()

    def _regulate(self) -> None:
        limit = self.max_size * (0.9 if self.trouble else 1)  # two watermarks, so that it doesn't flap
        trouble = self._write_error or ("the journal has reached `max_size`" if self.size >= limit else None)
        if trouble and not self.trouble:
            self._log.warn("Pausing TCP senders and dropping UDP: {trouble}", trouble=trouble)
        elif self.trouble and not trouble:
            self._log.warn("The journal has room again")
        self.trouble = trouble
        self.valve.hold("full", bool(trouble))
        self.valve.hold("slow disk", self._unsynced > MAX_UNSYNCED)


def _weight(rejects: Sequence[Reject]) -> int:
    return sum(len(reject.data) + 300 for reject in rejects)
