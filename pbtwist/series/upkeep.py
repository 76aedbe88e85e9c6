"""Compacts one table a task at a time, and remembers what need not be tried again. Everything here blocks."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from cachetools import LRUCache, TTLCache

from pbtwist.core.rows import TableName
from pbtwist.runtime.datadir import Disk
from pbtwist.series.arrays import SECOND
from pbtwist.series.blocks import Header
from pbtwist.series.compaction import MOST, compact, count_series
from pbtwist.series.schedule import Task, tasks
from pbtwist.series.views import SeriesStore, View
from pbtwist.stores.contract import Bundle

QUIET = 3600
"""A day whose bundles have not changed for this many seconds is finished, and a task that failed is tried again."""

_READINGS = 4
"""Rows are left raw unless their series have this many on average."""
_FEW_SERIES = 1000


class Interrupted(Exception):
    """A task was given up through no fault of its own."""


class NoRoom(Interrupted):
    """The disk is too full to compact on."""


class Upkeep:
    def __init__(self, series: SeriesStore, scratch: Path, retention: float | None, now: Callable[[], float]) -> None:
        self.backlog: dict[TableName, int] = {}
        """This has the rows of each table that were due when it was last looked at."""
        self._series, self._scratch, self._retention, self._now = series, scratch, retention, now
        self._next_release = 0.0
        self._unchanged: LRUCache[tuple[TableName, int | None], tuple[int, float]] = LRUCache(200_000)
        self._undecided: LRUCache[tuple[TableName, str], int] = LRUCache(100_000)
        self._failed: TTLCache[tuple[TableName, str], bool] = TTLCache(100_000, QUIET)

    def outstanding(self, table: TableName) -> set[str]:
        """Get ready to compact all that the table has now, and return the ids of its raw bundles."""
        self._failed.clear()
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
        try:
            with self._series.view(table, progress=progress) as view:
                if not (task := self._next(view, outstanding)):
                    return None
                raw = [each for each in task.bundles if not each.header]
                ids = [(table, each.id) for each in task.bundles]
                if self._room() < sum(Header.parse(each.header).size for each in task.bundles if each.header):
                    raise NoRoom
                self._failed.update(dict.fromkeys(ids, True))
                self._scratch.mkdir()
                scattered, rows = self._is_scattered(view, raw) if raw else (False, 0)
                used, blocks = (raw, []) if scattered else compact(view, task.bundles, self._scratch, self._room())
            if blocks:
                self._series.store.replace(table, used, blocks)
            elif task.is_final or rows >= MOST.rows // 4 or not scattered:
                self._series.store.leave(table, [each for each in used if not each.header])
            else:
                self._undecided[table, raw[0].id] = sum(each.rows for each in raw)
            (outstanding or set()).difference_update(each.id for each in used)
            # A bundle that is still there next time could not be replaced, and trying again at once would be no use.
            for key in set(ids) - {(table, each.id) for each in used if blocks or each.header}:
                del self._failed[key]
            return sum(each.rows for each in blocks)
        except Interrupted:
            self._failed.clear()
            raise
        finally:
            if self._scratch.exists():
                shutil.rmtree(self._scratch, ignore_errors=True)
                self._release_memory()

    def _next(self, view: View, outstanding: set[str] | None) -> Task | None:
        def is_quiet(day: int | None, bundles: Sequence[Bundle]) -> bool:
            state = hash(tuple(each.id for each in bundles))
            if self._unchanged.get((view.name, day), (0,))[0] != state:
                self._unchanged[view.name, day] = state, time.monotonic()
            return outstanding is not None or time.monotonic() - self._unchanged[view.name, day][1] > QUIET

        def has_grown(task: Task) -> bool:
            return task.is_final or sum(each.rows for each in task.bundles) >= 2 * self._undecided.get(
                (view.name, task.bundles[0].id), 0
            )

        bundles = [each for each in view.snapshot.bundles if (view.name, each.id) not in self._failed]
        if outstanding is not None:
            bundles = [replace(each, scattered=False) for each in bundles if each.header or each.id in outstanding]
        overdue = view.snapshot.expired_until - int((self._retention or 0) * SECOND / 24)
        due = list(filter(has_grown, tasks(bundles, view.in_order, int(self._now() * SECOND), overdue, is_quiet)))
        self.backlog[view.name] = sum(each.rows for task in due for each in task.bundles)
        return due[0] if due else None

    def _is_scattered(self, view: View, raw: Sequence[Bundle]) -> tuple[bool, int]:
        """Say whether nearly every row is a series of its own, and how many rows showed that.

        A few rows of many series look the same, so they pass if the table's blocks have about as many.
        """
        series, rows = count_series(view, raw, _READINGS)
        usual = max((Header.parse(each.header).entries for each in view.snapshot.bundles if each.header), default=0)
        return series > max(rows / _READINGS, _FEW_SERIES, usual), rows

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
