"""Compacts one table a task at a time, and remembers what need not be tried again. Everything here blocks."""

import errno
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from cachetools import TTLCache

from pbtwist.core.rows import TableName
from pbtwist.runtime.datadir import Disk
from pbtwist.series.arrays import SECOND
from pbtwist.series.blocks import Header
from pbtwist.series.census import MOST_ROWS, is_scattered
from pbtwist.series.compaction import compact
from pbtwist.series.schedule import Task, tasks
from pbtwist.series.views import SeriesStore, View
from pbtwist.stores.contract import Bundle

QUIET = 3600
"""A day whose bundles have not changed for this many seconds is finished, and a task that failed is tried again."""
_MEMORY = 7 * 86_400
"""What is known of a day is forgotten after this many seconds, by when it has long been finished."""


class Interrupted(Exception):
    """A task was given up through no fault of its own."""


class NoRoom(Interrupted):
    """The disk is too full to compact on."""


class Upkeep:
    def __init__(
        self, series: SeriesStore, scratch: Path, now: Callable[[], float], steady: Callable[[], float] = time.monotonic
    ) -> None:
        """`now` gives the time of day, and `steady` seconds that never step."""
        self.backlog: dict[TableName, int] = {}
        """This has the rows of each table that were due when it was last looked at."""
        self._series, self._scratch, self._now, self._steady = series, scratch, now, steady
        self._next_release = 0.0
        self._unchanged: TTLCache[tuple[TableName, int | None], tuple[int, float]] = TTLCache(200_000, _MEMORY, steady)
        self._undecided: TTLCache[tuple[TableName, str], int] = TTLCache(100_000, _MEMORY, steady)
        self._failed: TTLCache[tuple[TableName, str], bool] = TTLCache(100_000, QUIET, steady)
        self._tries: TTLCache[tuple[TableName, int], int] = TTLCache(100_000, QUIET, steady)

    def outstanding(self, table: TableName) -> set[str]:
        """Get ready to compact all that the table has now, and return the ids of its raw bundles."""
        self._failed.clear()
        self._tries.clear()
        self._series.store.flush(table)
        with self._series.view(table) as view:
            return {each.id for each in view.snapshot.bundles if not each.header}

    def step(self, table: TableName, check: Callable[[], None], outstanding: set[str] | None = None) -> int | None:
        """Do one task, and return how many rows it has rewritten, or None if none was due.

        With `outstanding`, each day is finished now, with those raw bundles. Any that were left raw get a second look,
        as the keys may have changed. `check` may raise Interrupted to stop the work.
        """

        def progress(_: int) -> None:
            check()
            self._room()
            if time.monotonic() > self._next_release:
                self._release_memory()

        shutil.rmtree(self._scratch, ignore_errors=True)
        task = None
        try:
            with self._series.view(table, progress=progress) as view:
                view.snapshot.expired_until = self._series.store.deletable_until(table)
                if not (task := self._next(view, outstanding)):
                    return None
                if self._room() < sum(Header.parse(each.header).size for each in task.bundles if each.header):
                    raise NoRoom
                self._scratch.mkdir()
                raw = [each for each in task.bundles if not each.header]
                scattered, rows = is_scattered(view, raw) if raw else (False, 0)
                used, blocks = (raw, []) if scattered else compact(view, task.bundles, self._scratch, self._room())
            if blocks and not self._series.store.replace(table, used, blocks):
                used, blocks = [], []  # One of them has changed meanwhile, and the next task is without it.
            elif scattered and not task.is_quiet and rows < MOST_ROWS:
                self._undecided[table, raw[0].id] = sum(each.rows for each in raw)
            elif not blocks:
                self._series.store.leave(table, [each for each in used if not each.header])
            tried = table, _ids(task.bundles)
            self._tries[tried] = self._tries.get(tried, 0) + 1
            (outstanding or set()).difference_update(each.id for each in used)
            return sum(each.rows for each in blocks)
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise NoRoom from None
            if task and not isinstance(error, Interrupted):
                self._failed.update({(table, each.id): True for each in task.bundles})
            raise
        finally:
            if self._scratch.exists():
                shutil.rmtree(self._scratch, ignore_errors=True)
                self._release_memory()

    def _next(self, view: View, outstanding: set[str] | None) -> Task | None:
        def is_quiet(day: int | None, bundles: Sequence[Bundle]) -> bool:
            state = _ids(bundles)
            if self._unchanged.get((view.name, day), (0,))[0] != state:
                self._unchanged[view.name, day] = state, self._steady()
            return outstanding is not None or self._steady() - self._unchanged[view.name, day][1] > QUIET

        def is_worthwhile(task: Task) -> bool:
            """A task that has been done twice and is still due has no effect. Undecided rows wait for as many again."""
            wanted = 0 if task.is_quiet else 2 * self._undecided.get((view.name, task.bundles[0].id), 0)
            return (
                sum(each.rows for each in task.bundles) >= wanted
                and self._tries.get((view.name, _ids(task.bundles)), 0) < 2
            )

        bundles = [each for each in view.snapshot.bundles if (view.name, each.id) not in self._failed]
        if outstanding is not None:
            bundles = [replace(each, scattered=False) for each in bundles if each.header or each.id in outstanding]
        overdue = view.snapshot.expired_until - int(
            (self._series.store.retention.seconds(view.name) or 0) * SECOND / 24
        )
        due = list(filter(is_worthwhile, tasks(bundles, view.in_order, int(self._now() * SECOND), overdue, is_quiet)))
        self.backlog[view.name] = sum(each.rows for task in due for each in task.bundles)
        return due[0] if due else None

    def _release_memory(self) -> None:
        """Large buffers come and go between small ones that stay, and the holes would soon outgrow the buffers."""
        pa.default_memory_pool().release_unused()
        self._next_release = time.monotonic() + 0.4

    def _room(self) -> int:
        """The journal and the store come first, so compaction stops long before the disk is full."""
        disk = Disk.of(self._scratch.parent)
        if (room := disk.free - disk.floor - disk.headroom) < 0:
            raise NoRoom
        return room


def _ids(bundles: Sequence[Bundle]) -> int:
    return hash(tuple(each.id for each in bundles))
