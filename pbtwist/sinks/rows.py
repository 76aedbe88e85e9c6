"""The sink that makes rows: from the journal, through the decoder, to a store.

Decoding runs on the reactor, in short slices. In a thread it would take the GIL each time that a datagram is read.
"""

import time
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow.compute as pc
from prometheus_client import CollectorRegistry, Counter, Gauge
from twisted.application.service import Service
from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger

from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Rows
from pbtwist.decoding import crashes, memory
from pbtwist.decoding.dialects.protobuf import Schemas
from pbtwist.decoding.groups import Round, RoundFull
from pbtwist.decoding.messages import Messages, open_batches
from pbtwist.decoding.quota import Quota
from pbtwist.decoding.unknown import UnknownFields
from pbtwist.journal.journal import STORE, Batch, Journal
from pbtwist.logs import ThrottledLog
from pbtwist.runtime.tasks import Reactor, Worker, background, sleep
from pbtwist.stores.contract import RowsRefused, Store, StoreAway

T = TypeVar("T")

ROUND_BYTES = 16 << 20
TABLE_BYTES = 128 << 10
MAX_ROUND_BYTES = 64 << 20
"""Frames decoded and committed together. Each table has a fixed cost in a round, so many tables make it larger."""

ROUND_PERIOD = 0.6
"""A commit has a fixed cost for each table, so a sink that has caught up lets this much time gather."""

SLICE = 0.005
RETRY_DELAYS = (0.25, 0.5, 1, 2)

log = Logger()


class StoreSink(Service):
    def __init__(
        self, reactor: Reactor, journal: Journal, store: Store, folder: Path, drain: float, registry: CollectorRegistry
    ) -> None:
        self.watchers: list[Callable[[Sequence[Rows]], None]] = []
        """Each is called with rows that the store has confirmed."""
        self.trouble: str | None = None
        self._reactor = reactor
        self._journal = journal
        self._store = store
        self._folder = folder
        self._drain = drain
        self._log = ThrottledLog(__name__, reactor)
        self._thread = Worker(reactor, "catalogue")
        self.schemas = Schemas(reactor.seconds, self._log)
        self._quota = Quota(reactor.seconds)
        self._quota_read = 0.0
        self._tables = 0  # in the last write
        self._unknown = UnknownFields(registry, self._log)
        self._rows = Counter("pbtwist_rows_written", "Rows that the store has confirmed", registry=registry)
        self._seconds = Counter(
            "pbtwist_stage_seconds", "Time spent making and writing rows", ["stage"], registry=registry
        )
        self._up = Gauge("pbtwist_store_up", "Whether the last call to the store worked", registry=registry)
        journal.backlogs[STORE]  # so that its metrics show from the start

    def startService(self) -> None:
        super().startService()
        self._task = background(self._run(), "The store's sink")

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    @property
    def alive(self) -> bool:
        return not self._task.called

    async def _stop(self) -> None:
        await self._journal.sync()
        backlog, deadline = self._journal.backlogs[STORE], self._reactor.seconds() + self._drain
        while backlog.messages and self.alive and not self.trouble and self._reactor.seconds() < deadline:
            await sleep(self._reactor, 0.02)
        self._task.cancel()
        await self._task
        if backlog.messages:
            log.info("{count} messages stay in the journal, to be stored after the next start", count=backlog.messages)
        await self._store.close()

    async def _run(self) -> None:
        await self._persist(self._store.open)
        self._crashes = crashes.Crashes(self._folder / "decoding", await self._journal.notes(crashes.TOPIC))
        self._journal.note(self._crashes.changes)
        await self._recall()
        while True:
            batches = await self._journal.read(
                STORE, size=min(MAX_ROUND_BYTES, ROUND_BYTES + TABLE_BYTES * self._tables)
            )
            began = self._reactor.seconds()
            caught_up = sum(map(len, batches)) >= self._journal.backlogs[STORE].messages
            if self._quota.stale and began > self._quota_read + 10:
                self._quota_read = began
                tables = await self._persist(lambda: self._thread(self._store.tables))
                self._quota.reset((table.name, table.columns) for table in tables)
            await self._round(batches[:1] if self._crashes.count(batches[0]) else batches)
            del batches
            if caught_up and self.running:
                await sleep(self._reactor, min(ROUND_PERIOD, max(0, began + ROUND_PERIOD - self._reactor.seconds())))

    async def _recall(self) -> None:
        self.schemas.memory = memory.Memory(
            await self._journal.notes(memory.SETS), await self._journal.notes(memory.USES)
        )

    async def _round(self, batches: Sequence[Batch]) -> None:
        self._unknown.next_round()
        refusals: dict[int, Refusal] = {}
        messages = None
        if self._crashes.count(batches[0]) < 2:
            with suppress(_Bug):
                messages = await self._open(batches)
        if messages is None:
            await self._recall()
            batches = batches[:1]
            refusals = await self._try_each(batches[0])
            messages = await self._open(batches, refusals)
        await self._deliver(batches, messages, 0, len(messages), refusals)
        rejects = await self._decode(batches, messages.rejects(refusals))
        notes = {**self.schemas.memory.take_changes(), **self._crashes.passed(batches[-1])}
        await self._journal.confirm(STORE, batches, rejects, notes)

    async def _open(
        self, batches: Sequence[Batch], skip: Mapping[int, Refusal] | None = None, message: int = -1
    ) -> Messages:
        safe = [_blanked(batches[0], list(skip))] if skip else batches
        return Messages(batches, await self._decode(batches, open_batches(safe, self.schemas.formats()), message))

    async def _try_each(self, batch: Batch) -> dict[int, Refusal]:
        """Decode each message alone and keep nothing, to learn which are at fault."""
        log.warn("Decoding batch {number} failed before; trying its messages one by one", number=batch.number)
        refusals = {}
        for place in range(len(batch)):
            alone = [replace(batch, frames=batch.frames.slice(place, 1))]
            try:
                if self._crashes.count(batch, place) >= 2:
                    raise _Bug("the collector died twice while decoding this message")
                messages = await self._open(alone, message=place)
                await self._decode(alone, messages.decode(0, 1, Round(self._quota, self._unknown), {}), place)
            except _Bug as error:
                refusals[place] = Refusal("crash", str(error))
            await sleep(self._reactor, 0)
        await self._recall()
        return refusals

    async def _deliver(
        self, batches: Sequence[Batch], messages: Messages, first: int, end: int, refusals: dict[int, Refusal]
    ) -> None:
        """Store a range of messages, or its halves if it is too much or one of them is at fault."""
        try:
            work = messages.decode(first, end, Round(self._quota, self._unknown), refusals)
            rows, refused = await self._decode(batches, work)
            if rows:
                began = time.monotonic()
                await self._persist(lambda: self._store.write(rows))
                self._seconds.labels("write").inc(time.monotonic() - began)
        except (RoundFull, RowsRefused, _Bug) as error:
            refusal = Refusal("store" if isinstance(error, RowsRefused) else "crash", str(error))
        else:
            refusals |= refused
            self._tables = len({part.table for part in rows})
            self._rows.inc(sum(part.size for part in rows))
            for watcher in self.watchers:
                watcher(rows)
            return
        rows = []
        if end - first == 1:
            refusals[first] = refusal
            return
        middle = messages.middle(first, end)
        await self._deliver(batches, messages, first, middle, refusals)
        await self._deliver(batches, messages, middle, end, refusals)

    async def _decode(self, batches: Sequence[Batch], work: Generator[None, None, T], message: int = -1) -> T:
        while True:
            began = time.monotonic()
            try:
                with self._crashes.decoding(batches, message):
                    while time.monotonic() < began + SLICE:
                        next(work)
            except StopIteration as done:
                return done.value
            except (RoundFull, KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # a panic in ptars is no Exception
                self._log.warn("Decoding failed, which is a fault in pbtwist: {error}", error=repr(error))
                raise _Bug(f"decoding failed: {error!r}") from None
            finally:
                self._seconds.labels("decode").inc(time.monotonic() - began)
            await sleep(self._reactor, 0)

    async def _persist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Call the store until it answers. Each outage is logged once for each cause."""
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                result = await call()
            except (RowsRefused, CancelledError):
                raise
            except Exception as error:
                trouble = str(error) if isinstance(error, StoreAway) else repr(error)
                if trouble != self.trouble:
                    self._log.warn(
                        "The store is away, so messages wait in the journal: {why}", about=trouble, why=trouble
                    )
                self.trouble = trouble
                self._up.set(0)
                await sleep(self._reactor, next(delays, RETRY_DELAYS[-1]))
            else:
                if self.trouble:
                    log.info("The store is back")
                self.trouble = None
                self._up.set(1)
                return result


class _Bug(Exception):
    """The decoder failed, where it should have refused a message or read it."""


def _blanked(batch: Batch, places: list[int]) -> Batch:
    data = pc.if_else(np.isin(np.arange(len(batch)), places), b"", batch.frames["data"])
    return replace(batch, frames=batch.frames.set_column(0, "data", data))
