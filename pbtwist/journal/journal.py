"""The journal, as sources, runners and operators see it.

A batch is appended for some sinks, by name. A sink sees it only once it is synced, and it stays until the last of
them has confirmed it, across restarts. An outage, a burst and a restart are all just a sink that is behind.

Every change joins one queue, and one task commits all that is queued in one transaction. A change never fails: after
any error it is tried again until the disk takes it, and the sources wait meanwhile. Only a stop gives up.
"""

import errno
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from twisted.internet.defer import CancelledError, Deferred

from pbtwist.config.settings import Config
from pbtwist.core.batches import Additions, Batch, Reject
from pbtwist.core.errors import SetupError
from pbtwist.core.ids import PLACE_BITS, RUN_BITS
from pbtwist.journal.database import Backlog, DamagedBatch, JournalDatabase
from pbtwist.journal.flow import FlowControl
from pbtwist.journal.rejects import Match, RejectGroup
from pbtwist.runtime.component import Apply, Component, Context, Problem, Severity
from pbtwist.runtime.datadir import RESERVE, Disk
from pbtwist.runtime.losses import LossKind
from pbtwist.runtime.tasks import Signal, back_off

MAX_UNSYNCED = 32 << 20
"""This many bytes may wait for a slow disk before the sources are paused."""

_DELAYS = (0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 15, 60, 600, 3600)
_ALL = ""
_NOTHING = Additions()
_DISK_FULL = "the disk is full"


@dataclass(eq=False)
class _Change:
    make: Callable[[], int | None]  # It is called in the journal's thread, within a transaction.
    urgent: bool  # It makes room, so on a full disk it goes first, and may use the reserve.
    messages: int
    sizes: Counter[str]  # These are its bytes for each sink, and under _ALL in all.
    done: Deferred[int] = field(default_factory=Deferred)


class Journal(Component):
    title = "the journal"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.flow = FlowControl()
        self.flow_watchers: list[Callable[[], None]] = []
        """Each is called when senders may have to pause, or may go on."""
        self.trouble: str | None = None
        """It says why the journal can take nothing more, if it can't."""
        self.max_size = context.config.journal.max_size
        self._open = partial(JournalDatabase, context.config.data_dir / "journal.sqlite", secrets.randbits(RUN_BITS))
        self._thread = context.worker(self.reactor, "journal")
        self._queue: dict[_Change, None] = {}
        self._unsynced: Counter[str] = Counter()
        self._changed = Signal()
        self._write_error: str | None = None
        self._given_up = False
        self._notes_changed = True
        self._flow_state: object = None

        metrics = context.metrics
        self._delivered = metrics.counter("pbtwist_sink_delivered", "Messages that a destination has confirmed", "sink")
        self._set_aside = metrics.counter("pbtwist_sink_rejected", "Messages that a sink has set aside", "sink")
        self.rejected = metrics.counter("pbtwist_messages_rejected", "Messages set aside", "reason")
        self._evicted = metrics.counter("pbtwist_rejects_evicted", "Rejects deleted to make room for newer ones")
        self._sync_time = metrics.histogram("pbtwist_journal_sync_seconds", "Time of each synced commit")
        self._delay = metrics.histogram(
            "pbtwist_delivery_delay_seconds", "From a batch's first arrival to its confirmation", _DELAYS, "sink"
        )
        metrics.reading("pbtwist_journal_bytes", "Size of the batches in the journal", lambda: self.size)
        metrics.reading("pbtwist_journal_pending_messages", "Accepted and not yet confirmed", self.pending, "sink")
        metrics.reading(
            "pbtwist_sink_accepted",
            "Messages synced to the journal for a sink",
            lambda: {sink: self.accepted(sink) for sink in self.backlogs},
            "sink",
            rising=True,
        )

    def prepare(self, config: Config) -> Apply:
        return partial(setattr, self, "max_size", config.journal.max_size)

    def claim(self) -> None:
        """Refuse a bad file at once, and migrate an older one. A connection would not survive the fork."""
        self._open().close()

    def start(self) -> None:
        self._db = self._open()
        self._totals, self._disk = self._db.totals.copy(), Disk.of(self.context.config.data_dir)
        self.regulate()
        self.every(0.01, self._write)  # It never returns, but this way it outlives even a fault of its own.
        self.every(1, self._tend)
        self.every(1, self._retry_due)

    def status(self) -> Iterator[Problem]:
        if self.trouble:
            yield Problem(self.trouble, Severity.NOT_READY)

    async def stop(self) -> None:
        await self._changed.until(lambda: not self._queue or self._given_up)

    async def close(self) -> None:
        if unsaved := sum(change.messages for change in self._queue):
            why = self._write_error or "the disk did not answer in time"
            self.log.error("Stopping with {count} messages unsaved, as {why}", count=unsaved, why=why)
        await self._thread(self._db.close)

    @property
    def size(self) -> int:
        return self._totals.size

    @property
    def backlogs(self) -> dict[str, Backlog]:
        """The backlog of each sink that has a runner, or has had messages since the start."""
        return {sink: self.backlog(sink) for sink in sorted({*self.flow.sinks, *self._totals.backlogs})}

    def backlog(self, sink: str) -> Backlog:
        return self._totals.backlogs[sink]

    def accepted(self, sink: str) -> int:
        """Count the messages that have been synced for the sink since the start."""
        return self._totals.accepted[sink]

    def pending(self) -> dict[str, int]:
        return {sink: backlog.messages for sink, backlog in self.backlogs.items()}

    def expects(self, sink: str) -> bool:
        """Say whether the sink has messages waiting, or may get some from what is about to be synced."""
        return self.backlog(sink).messages > 0 or (self._unsynced[_ALL] > 0 and not self._write_error)

    # These are for sources.

    def add(self, additions: Additions, urgent: bool = False) -> Deferred[int]:
        """The result fires once they are synced. They are never refused, so a source must heed `flow`."""
        return self._submit(lambda: self._db.add(additions), urgent, additions)

    # These are for runners.

    def notes(self, topic: str) -> Deferred[dict[str, bytes]]:
        return self._thread(self._db.notes, topic)

    async def read(self, sink: str, size: int, end: int = 0) -> list[Batch]:
        """Wait for the sink's next messages. `JournalDatabase.read` says how many they are."""
        while True:
            await self._changed.until(lambda: self.backlog(sink).messages)
            try:
                return await self._thread(self._db.read, sink, size, end)
            except DamagedBatch as damaged:
                count = await self._drop(sink, damaged.number + 1 << PLACE_BITS, "damaged")
                text = "Journal batch {number} is damaged: {count} messages are set aside in {kept}"
                self.log.error(text, number=damaged.number, count=count, kept=damaged.kept)

    async def confirm(self, sink: str, batches: Sequence[Batch], additions: Additions) -> None:
        """Each of these messages has been delivered, or is among the additions, which commit with that fact."""

        def make() -> int:
            self._db.add(additions)
            return self._db.confirm(sink, batches[-1].end)

        count = await self._submit(make, True, additions)
        self._notes_changed |= any(additions.notes.values())
        self._delivered.inc(sink, by=count - len(additions.rejects))
        self._set_aside.inc(sink, by=len(additions.rejects))
        now = self.context.now()
        self._delay.observe([max(0, now - batch.frames["arrived"][0].as_py() / 1e6) for batch in batches], sink)

    def regulate(self) -> None:
        """Work out again whether the journal has room, and tell the sources if that matters to them."""
        disk, size = self._disk, self.size
        on_disk = disk.free - disk.floor - min(size, disk.headroom) - self._unsynced[_ALL]
        room, limit = min(
            (on_disk, "the disk is nearly full"), (self.max_size - size, "the journal has reached `max_size`")
        )
        # Once full, it waits for a tenth of what can drain to be free, so that it doesn't flap.
        stuck = (self._totals.backlogs.keys() - self.flow.sinks) | self.flow.full
        margin = max(0, size - sum(self.backlog(sink).size for sink in stuck)) / 9 if self.trouble else 0
        trouble = self._write_error or (limit if room <= margin else None)
        if trouble and not self.trouble:
            self.throttled.warn("Pausing TCP senders and dropping UDP: {trouble}", trouble=trouble)
        elif self.trouble and not trouble:
            self.throttled.warn("The journal has room again")
        self.trouble = trouble
        was_full = self.flow.full
        # What is yet to be synced counts too, or a burst would pass every limit before it was noticed.
        room = min(on_disk, self.max_size - size - self._unsynced[_ALL])
        sizes = {sink: self.backlog(sink).size + self._unsynced[sink] for sink in self.flow.sinks}
        state = self.flow.update(bool(trouble) or room <= 0 or self._unsynced[_ALL] > MAX_UNSYNCED, sizes, room)
        for sink in self.flow.full ^ was_full:
            news = "has room again" if sink in was_full else "has filled its share of the journal: pausing its senders"
            self.throttled.warn("The sink {sink} {news}", sink=sink, news=news)
        if state != self._flow_state:
            self._flow_state = state
            for watcher in self.flow_watchers:
                watcher()

    # These are for operators.

    def rejects(
        self, match: Match, limit: int = 100, with_data: bool = True
    ) -> Deferred[list[tuple[int, int, Reject]]]:
        """Give the id, the size and the content of the newest rejects that match, newest first."""
        return self._thread(lambda: self._db.rejects.newest(match, limit, with_data))

    def reject_counts(self) -> Deferred[dict[tuple[str, str], int]]:
        return self._thread(lambda: self._db.rejects.counts())

    def reject_groups(self, match: Match, limit: int) -> Deferred[list[RejectGroup]]:
        return self._thread(lambda: self._db.rejects.groups(match, limit))

    async def retry(self, match: Match) -> tuple[int, int]:
        """Move the rejects that match now back to their sinks. Return how many moved, and how many never can."""
        newest = await self.rejects(match, 1, with_data=False)
        match = {**match, "up_to": newest[0][0] if newest else 0}  # One that fails again gets a higher id.
        retried, moved = 0, len(newest)
        while moved:
            if self.trouble:
                raise SetupError(f"stopped after {retried} messages, because {self.trouble}")
            retried += (moved := await self._submit(lambda: self._db.retry(match)))
        return retried, await self._thread(lambda: self._db.rejects.count({**match, "retryable": False}))

    async def expire_rejects(self, before: int) -> None:
        """Delete the rejects that arrived before then, a few at a time, so that no sync waits for long."""
        while await self._submit(lambda: len(self._db.rejects.take({"before": before})), urgent=True):
            pass

    async def discard(self, sink: str) -> int:
        """Delete a stranded backlog, and return the number of its messages."""
        count = 0
        while sink not in self.flow.sinks and self.backlog(sink).messages:
            count += await self._drop(sink, 1 << 62, "discarded")
        return count

    def hold(self) -> Deferred[list[Path]]:
        """Give files that have all that is synced now. They stay as they are until `release`, for a backup to copy."""
        return self._thread(self._db.hold)

    def release(self) -> Deferred[None]:
        return self._thread(self._db.release)

    # The rest is the journal's own.

    async def _drop(self, sink: str, end: int, reason: str) -> int:
        count = await self._submit(lambda: self._db.confirm(sink, end, most_batches=16), urgent=True)
        self._set_aside.inc(sink, by=count)
        self.rejected.inc(reason, by=count)
        self.context.losses.count(LossKind.REJECTED, reason, by=count)
        return count

    def _submit(
        self, make: Callable[[], int | None], urgent: bool = False, additions: Additions = _NOTHING
    ) -> Deferred[int]:
        sizes, messages = Counter[str](), 0
        if not urgent:  # What an urgent change adds is in the journal already, in another form.
            messages = sum(len(batch) for batch, _ in additions.batches) + len(additions.rejects)
            sizes[_ALL] = sum(len(reject.data) + 300 for reject in additions.rejects)
            for batch, sinks in additions.batches:
                sizes.update(dict.fromkeys([_ALL, *sinks], batch.frames.nbytes))
        self._queue[change := _Change(make, urgent, messages, sizes)] = None
        self._unsynced += sizes
        self._changed.notify()
        self.regulate()
        return change.done.addCallback(self._report, additions.rejects)

    def _report(self, result: int, rejects: Sequence[Reject]) -> int:
        causes = [(reject.reason, reject.sender) for reject in rejects]
        counts = Counter(causes)
        for about, reject in dict(zip(causes, rejects, strict=True)).items():
            reason, sender, detail = reject.reason, reject.sender, reject.detail
            self.rejected.inc(reason, by=counts[about])
            self.context.losses.count(LossKind.REJECTED, reason, by=counts[about], sender=sender, detail=detail)
            text = "Rejected a message from {sender} ({reason}): {detail}"
            self.throttled.warn(text, about, sender=sender, reason=reason, detail=detail)
        return result

    async def _write(self) -> None:
        delays = back_off()
        while True:
            await self._changed.until(lambda: self._queue)
            stopping = not self.running
            self._write_error = await self._commit(list(self._queue)) and await self._commit_singly()
            self._given_up = stopping and bool(self._write_error)
            self.regulate()
            self._changed.notify()
            if self._write_error:
                await self.sleep(next(delays))
            else:
                delays = back_off()

    async def _commit_singly(self) -> str | None:
        """After a failure, save as much as can be, and first what makes room."""
        for change in sorted(self._queue, key=lambda change: not change.urgent):
            if await self._commit([change]):
                await self._thread(self._db.make_room, change.urgent or not self.running)
                if error := await self._commit([change]):
                    return error
        return None

    async def _commit(self, changes: list[_Change]) -> str | None:
        """Commit these changes, or else leave them queued and return why."""
        spare_reserves = self.running and not all(change.urgent for change in changes)

        def commit() -> tuple[Disk, list[int | None]]:
            disk = Disk.of(self.context.config.data_dir)
            if spare_reserves and disk.free <= 2 * RESERVE:  # What is free may be a reserve that was just given up.
                raise OSError(errno.ENOSPC, _DISK_FULL)
            return disk, self._db.commit([change.make for change in changes])

        began = self.reactor.seconds()
        try:
            disk, results = await self._thread(commit)
        except CancelledError:
            raise
        except Exception as error:
            why = _DISK_FULL if getattr(error, "errno", None) == errno.ENOSPC else repr(error)
            return f"the journal can't be written: {why}"
        for change in changes:
            del self._queue[change]
            self._unsynced.subtract(change.sizes)
        before, self._totals = self.size, self._db.totals.copy()
        self._disk = disk._replace(free=disk.free - max(0, self.size - before))
        self._sync_time.observe([self.reactor.seconds() - began])
        for sender, count in self._db.evicted.items():
            self._evicted.inc(by=count)
            self.context.losses.count(LossKind.EVICTED, by=count, sender=sender)
        for (sender, reason), count in self._db.retried.items():
            self.context.losses.take_back(LossKind.REJECTED, reason, by=count, sender=sender)
        for change, result in zip(changes, results, strict=True):
            change.done.callback(result or 0)
        return None

    async def _tend(self) -> None:
        self._disk = await self._thread(self._db.tend)
        self.regulate()

    async def _retry_due(self) -> None:
        if self._notes_changed and not self.trouble:
            self._notes_changed = False
            try:
                await self.retry({"due": True})
            except BaseException:
                self._notes_changed = True
                raise
