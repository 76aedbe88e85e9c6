"""Compaction as a part of the collector: when it runs, and what it reports."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from twisted.internet.defer import CancelledError

from pbtwist.core.batches import STORE
from pbtwist.core.rows import Rows, TableName
from pbtwist.core.text import printable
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
_NO_ROOM = "the disk is nearly full"


class Compactor(Component):
    """It waits while the store has much to catch up on, unless it was asked for.

    It always waits while `is_adopting`, as the store may then have to find rows of 0.1.0's among its raw ones.
    """

    title = "compaction"

    def __init__(self, series: SeriesStore, journal: Journal, is_adopting: Callable[[], bool]) -> None:
        super().__init__(context := series.store.context)
        self._store, self._journal, self._is_adopting = series.store, journal, is_adopting
        self._upkeep = Upkeep(series, context.config.data_dir / "compaction", context.now, self.reactor.seconds)
        self._thread = context.worker(self.reactor, "compaction")
        self._due: dict[TableName, None] = {}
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
        """Do all that is outstanding, and return how many rows were rewritten.

        If that can't be done for some table, the others are still tried, and then StoreAway is raised.
        """
        self._asked += 1
        total, errors = 0, []
        try:
            self._regulate()
            for table in tables:
                try:
                    outstanding = await self._thread(self._upkeep.outstanding, table)
                    while (rows := await self._step(table, outstanding)) is not None:
                        total += rows
                except StoreAway as error:
                    errors.append(f"{table} is not compacted, as {error}")
        except Interrupted:
            raise StoreAway("compaction was interrupted, as the collector is starting or stopping") from None
        finally:
            self._asked -= 1
        if errors:
            raise StoreAway(errors[0] + f"; nor are {len(errors) - 1} more" * (len(errors) > 1))
        return total

    def _backlog(self) -> int:
        return sum(self._upkeep.backlog.copy().values()) + sum(n for n, _ in self._written.values() if n >= RAW_ROWS)

    def _regulate(self) -> None:
        is_behind = self._journal.backlog(STORE).size > _BEHIND and not self._asked
        self._may_run.clear() if self.running and (is_behind or self._is_adopting()) else self._may_run.set()

    async def _work(self) -> None:
        """Tables take turns, a task at a time, so that one which fills fast holds up no other."""
        while self._may_run.is_set() and not self._asked:
            await self._find_due()
            if not self._due:
                return
            del self._due[table := next(iter(self._due))]
            try:
                if await self._step(table, None) is not None:
                    self._due[table] = None
            except Interrupted:
                self._due[table] = None
            except StoreAway as error:
                self.throttled.warn("{table} is not compacted, as {why}", table=str(table), why=str(error))

    async def _find_due(self) -> None:
        now, many = (
            self.reactor.seconds(),
            {table: since for table, (n, since) in self._written.items() if n >= RAW_ROWS},
        )
        self._due |= dict.fromkeys(table for table, since in many.items() if now - since >= DELAY)
        if now >= self._next_sweep:
            with suppress(StoreAway):  # The runner reports it.
                tables = await self._thread(self._store.tables)
                self._due |= dict.fromkeys(table.name for table in tables if table.name not in many)
                self._upkeep.backlog.clear()
            self._next_sweep = now + max(SWEEP, len(self._due) / 5)

    async def _step(self, table: TableName, outstanding: set[str] | None) -> int | None:
        """It raises Interrupted if the task may be tried again soon, and StoreAway for any other failure."""

        def check() -> None:
            if not (self._may_run.wait(_PATIENCE) and self.running):
                raise Interrupted

        def timed() -> tuple[int | None, float]:
            check()
            began = time.thread_time()
            return self._upkeep.step(table, check, outstanding), time.thread_time() - began

        self._upkeep.backlog[table] = self._upkeep.backlog.get(table, 0) + self._written.pop(table, (0,))[0]
        try:
            rows, seconds = await self._thread(timed)
        except NoRoom:
            self._trouble = f"compaction is stopped, as {_NO_ROOM}"
            raise StoreAway(_NO_ROOM) from None
        except (CancelledError, Interrupted, StoreAway):
            raise
        except Exception as error:
            self.log.failure("Compacting {table} went wrong, which is a fault in pbtwist", table=printable(str(table)))
            raise StoreAway(f"it failed with {error!r}") from error
        self._trouble = None
        self._seconds.inc(by=seconds)
        self._rows.inc(by=rows or 0)
        return rows
