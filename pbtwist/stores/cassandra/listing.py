"""Lists a table's bundles, and remembers each day's until `changes` says otherwise. Everything here blocks."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from cachetools import RRCache

from pbtwist.core.rows import TableName
from pbtwist.stores.cassandra import blocks, directory
from pbtwist.stores.cassandra.blocks import Manifest, StoredBlock
from pbtwist.stores.cassandra.bundles import DayView, RawBundle, choose
from pbtwist.stores.cassandra.connection import ClusterConnection, CqlRow
from pbtwist.stores.cassandra.directory import PartitionState
from pbtwist.stores.cassandra.segments import Partition, TableDay
from pbtwist.stores.contract import Bundle

_CACHE_BYTES = 96 << 20
_OBJECT_BYTES = 450
"""A remembered day, and each of its bundles, takes about this much memory beside its strings."""


class _Remembered(NamedTuple):
    bundles: list[Bundle]
    until: int
    stamps: int  # This is a hash of the day's rows in `changes`, which were read before all else.
    flushed: int | None  # It is None if all the bundles are ready, so that no flush can matter.

    def size(self) -> int:
        texts = (
            len(each.id) + len(each.packed if isinstance(each, RawBundle) else each.header) for each in self.bundles
        )
        return min(sum(texts) + _OBJECT_BYTES * (len(self.bundles) + 1), _CACHE_BYTES)


class Listings:
    """Any thread may use this, several at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Days are evicted at random. By age, a listing of slightly more than fits would find none of them.
        self._days: RRCache[tuple[TableDay, str], _Remembered] = RRCache(_CACHE_BYTES, getsizeof=_Remembered.size)
        self._flushed: dict[TableName, int] = {}
        self._variants: dict[TableName, str] = {}
        self._unused: dict[TableDay, dict[StoredBlock, float]] = {}
        """This says since when, by this process's own clock, no listing has given each block."""

    def bundles(
        self, connection: ClusterConnection, table: TableName, variant: str, start: int, end: int
    ) -> list[Bundle]:
        self._variants[table] = variant
        bundles = self._of_days(connection, table, variant, directory.changes(connection, table, start, end))
        return [each for each in bundles if each.last >= start and each.first <= end]

    def strays(self, connection: ClusterConnection, table: TableName) -> list[Bundle]:
        """Any variant would do, and the one that was last asked for is likely to have blocks, and to be remembered."""
        changes = [change for change in directory.changes(connection, table, 0, 0) if change[0] < 0]
        return self._of_days(connection, table, self._variants.get(table, ""), changes)

    def _of_days(
        self, connection: ClusterConnection, table: TableName, variant: str, found: Sequence[CqlRow]
    ) -> list[Bundle]:
        changes = {TableDay(table, day): tuple(rows) for day, rows in groupby(found, itemgetter(0))}
        stamps = {day: hash(rows) for day, rows in changes.items()}
        now, flushed = directory.now(), self._flushed.get(table, 0)
        with self._lock:
            days = {
                day: known
                for day, stamp in stamps.items()
                if (known := self._days.get((day, variant)))
                and known.stamps == stamp
                and known.until > now
                and known.flushed in (None, flushed)
            }
        stale = {day: rows for day, rows in changes.items() if day not in days}
        for day, view in self._read_unless_sealed(connection, stale, variant):
            waiting = not all(bundle.ready for bundle in view.bundles)
            days[day] = _Remembered(view.bundles, view.until, stamps[day], flushed if waiting else None)
            with self._lock:
                self._days[day, variant] = days[day]
        return [each for day in stamps for each in days[day].bundles]

    def read(self, connection: ClusterConnection, day: TableDay, variant: str) -> DayView:
        """Return a day as Cassandra has it now, with every block checked against its inputs."""
        (stored,) = blocks.by_day(connection, [day])
        ((_, view),) = self._check(connection, {day: stored}, variant)
        return view

    def _read_unless_sealed(
        self, connection: ClusterConnection, changes: Mapping[TableDay, Sequence[CqlRow]], variant: str
    ) -> Iterator[tuple[TableDay, DayView]]:
        """Most past days are one block, whose seal saves reading a thousand rows of `partitions` after each start.

        Beside it, a day may have one block for each of other `keys`.
        """
        unsealed = {}
        for day, stored in zip(changes, blocks.by_day(connection, changes), strict=True):
            now, seal = directory.now(), directory.seal(changes[day])
            whole = {
                manifest.variant: (block, manifest)
                for block, manifest in stored.items()
                if manifest and manifest.seal == seal and manifest.expires > now
            }
            if len(whole) == len(stored) and variant in whole:
                (view := DayView(now, flushed=0)).add_block(*whole[variant])
                self._note_unused(day, [])
                yield day, view
            else:
                unsealed[day] = stored
        yield from self._check(connection, unsealed, variant)

    def _check(
        self,
        connection: ClusterConnection,
        days: Mapping[TableDay, Mapping[StoredBlock, Manifest | None]],
        variant: str,
    ) -> Iterator[tuple[TableDay, DayView]]:
        for (day, stored), partitions in zip(days.items(), directory.partitions_by_day(connection, days), strict=True):
            now = directory.now()
            view, chosen = DayView(now, self._flushed.get(day.table, 0)), choose(stored, partitions, now)
            self._note_unused(day, [block for block in stored if block not in chosen])
            covered: set[bytes] = set()
            for block, manifest in chosen.items():
                if manifest.variant == variant:
                    view.add_block(block, manifest)
                    covered |= manifest.versions
            raw = {partition: state for partition, state in partitions.items() if state.version not in covered}
            view.add_raw(raw | _with_arrivals(connection, raw))
            yield day, view

    def forget(self, day: TableDay, variant: str) -> None:
        with self._lock:
            self._days.pop((day, variant), None)

    def flush(self, connection: ClusterConnection, table: TableName) -> None:
        stamps = [stamp for _, _, stamp in directory.changes(connection, table)]  # Another's clock may be ahead.
        self._flushed[table] = max([connection.timestamp(), *stamps])

    def unused(self, seconds: float) -> list[StoredBlock]:
        """Return the blocks that have been unfinished, superseded or void for that long, as far as is known."""
        limit = time.monotonic() - seconds
        with self._lock:
            return [block for found in self._unused.values() for block, since in found.items() if since <= limit]

    def _note_unused(self, day: TableDay, unused: Sequence[StoredBlock]) -> None:
        with self._lock:
            before = self._unused.pop(day, {})
            if unused:
                self._unused[day] = {block: before.get(block, time.monotonic()) for block in unused}


def _with_arrivals(
    connection: ClusterConnection, partitions: dict[Partition, PartitionState]
) -> dict[Partition, PartitionState]:
    """Look up the first arrival of those partitions of format 1 that may be compacted and will expire."""
    queries = (
        (partition, connection.cql.first_arrival.bind((*partition.key, state.extent.expired_until)))
        for partition, state in partitions.items()
        if state.shortest_retention and not state.arrived and not state.scattered
    )
    return {each: partitions[each]._replace(arrived=rows[0][0]) for each, rows in connection.answers(queries) if rows}
