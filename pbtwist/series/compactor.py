"""Compaction as a part of the collector: when it runs, and what it reports."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from twisted.internet.defer import CancelledError, DeferredLock

from pbtwist.core.batches import STORE
from pbtwist.core.rows import Rows, TableName
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Component, Problem
from pbtwist.series.schedule import RAW_ROWS
from pbtwist.series.upkeep import Interrupted, NoRoom, Upkeep
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import StoreAway

DELAY = 60
"""A table's new rows gather for this many seconds, so that a flood of them is rewritten in few large tasks."""
SWEEP = 300
"""Every table is looked at this often, unless there are so many that it would take over a hundredth of the time."""

_BEHIND = 8 << 20
"""With this many bytes in its backlog, the store needs the processor."""
_PATIENCE = 10
"""A task that has waited this many seconds is given up, as it keeps files that a full disk may need gone."""
_SYNC = 0.1
"""A message is in the journal this many seconds after it arrives."""
_NO_ROOM = "compaction is stopped, as the disk is nearly full"


class Compactor(Component):
    """It waits while the store has much to catch up on, unless it was asked for.

    It always waits while `is_adopting`, as the store may then have to find rows of 0.1.0's among its raw ones.
    """

    title = "compaction"

    def __init__(self, series: SeriesStore, journal: Journal, is_adopting: Callable[[], bool]) -> None:
        super().__init__(context := series.store.context)
        self._store, self._journal, self._is_adopting = series.store, journal, is_adopting
        self._upkeep = Upkeep(series, context.config.data_dir / "compaction", context.config.retention, context.now)
        self._thread = context.worker(self.reactor, "compaction")
        self._turn = DeferredLock()
        self._written: dict[TableName, tuple[int, float]] = {}  # Each has its new rows, and when the first came.
        self._may_run, self._asked = threading.Event(), 0
        self._trouble: str | None = None
        self._rows = context.metrics.counter("pbtwist_compaction_rows", "Rows that compaction has rewritten")
        self._seconds = context.metrics.counter("pbtwist_compaction_seconds", "CPU time that compaction has taken")
        context.metrics.reading("pbtwist_compaction_backlog_rows", "Rows that are due to be rewritten", self._backlog)

    def start(self) -> None:
        self._next_sweep = self.reactor.seconds() + DELAY
        self.every(0.5, self._regulate)
        self.task = self.every(2, self._work)

    def status(self) -> Iterator[Problem]:
        yield from [Problem(self._trouble)] if self._trouble else ()

    async def stop(self) -> None:
        self._may_run.set()
        await self._thread(lambda: None)

    def saw(self, rows: Sequence[Rows]) -> None:
        for part in rows:
            count, since = self._written.get(part.table) or (0, self.reactor.seconds())
            self._written[part.table] = count + part.size, since

    async def caught_up(self) -> None:
        """Wait for the store to take the messages that have just been sent, or as many as it has waiting now."""
        await self.sleep(_SYNC)
        before = self._journal.accepted(STORE)
        while self._journal.backlog(STORE).messages > self._journal.accepted(STORE) - before:
            if STORE in self._journal.flow.isolated or not self.running:
                raise StoreAway("it has messages waiting that it can't take now; `pbtwist top` says why")
            await self.sleep(0.05)

    async def finish(self, tables: Sequence[TableName]) -> int:
        """Do all that is outstanding, and return how many rows were rewritten. It raises StoreAway if it can't."""
        self._asked += 1
        try:
            self._regulate()
            async with self._turn:
                return sum(
                    [
                        await self._compact(table, await self._thread(self._upkeep.outstanding, table))
                        for table in tables
                    ]
                )
        finally:
            self._asked -= 1

    def _backlog(self) -> int:
        return sum(self._upkeep.backlog.copy().values()) + sum(n for n, _ in self._written.values() if n >= RAW_ROWS)

    def _regulate(self) -> None:
        is_behind = self._journal.backlog(STORE).size > _BEHIND and not self._asked
        self._may_run.clear() if self.running and (is_behind or self._is_adopting()) else self._may_run.set()

    async def _work(self) -> None:
        now = self.reactor.seconds()
        due = [table for table, (count, since) in self._written.items() if count >= RAW_ROWS and now - since >= DELAY]
        try:
            if now >= self._next_sweep and self._may_run.is_set():
                young = {table for table, (count, since) in self._written.items() if count >= RAW_ROWS}
                due += [table.name for table in await self._thread(self._store.tables) if table.name not in young]
                self._upkeep.backlog.clear()
                self._next_sweep = now + max(SWEEP, len(due) / 5)
        except StoreAway:
            return  # The runner reports it.
        for table in due:
            while not self._may_run.is_set():
                await self.sleep(0.5)
            async with self._turn:
                try:
                    await self._compact(table, None)
                except StoreAway as error:
                    self.throttled.warn("{table} is not compacted: {why}", table=str(table), why=str(error))

    async def _compact(self, table: TableName, outstanding: set[str] | None) -> int:
        total = 0
        self._upkeep.backlog[table] = self._written.pop(table, (0,))[0]
        try:
            while (rows := await self._step(table, outstanding)) is not None:
                self._rows.inc(by=rows)
                total += rows
        except NoRoom:
            self._trouble = _NO_ROOM
            raise StoreAway(_NO_ROOM) from None
        except (CancelledError, StoreAway):
            raise
        except Interrupted:
            if outstanding is not None:
                raise StoreAway("compaction was interrupted, as the collector is starting or stopping") from None
            self._written.setdefault(table, (self._upkeep.backlog.pop(table, 0), 0))  # It is due again.
        except Exception as error:
            raise StoreAway(f"compaction failed with {error!r}") from error
        self._trouble = None
        return total

    async def _step(self, table: TableName, outstanding: set[str] | None) -> int | None:
        def check() -> None:
            if not (self._may_run.wait(_PATIENCE) and self.running):
                raise Interrupted

        def timed() -> tuple[int | None, float]:
            check()
            began = time.thread_time()
            return self._upkeep.step(table, check, outstanding), time.thread_time() - began

        rows, seconds = await self._thread(timed)
        self._seconds.inc(by=seconds)
        return rows
