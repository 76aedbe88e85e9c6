"""Moves one table at a time."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import ARRIVED, Column, TableName
from pbtwist.ops.moving.present import IDENTIFYING, Present
from pbtwist.ops.moving.writes import Refused, Writes, patiently
from pbtwist.series import frames
from pbtwist.series.frames import Frame
from pbtwist.series.views import SeriesStore, View
from pbtwist.stores.contract import Bundle, Store, StoreAway, Table

WRITE_ROWS, WRITE_BYTES = 1 << 19, 80 << 20
"""A write has at most about this much. A block's rows come by series, so a smaller one would make small segments."""

_RAW = "raw"
"""No block is of this variant, so Cassandra lists the raw rows that it keeps beside its blocks."""


@dataclass
class Outcome:
    moved: int = 0
    present: int = 0
    expired: int = 0
    faults: list[str] = field(default_factory=list)  # Each says why some rows are not moved.


class Mover:
    """`progress` is told of the source's rows as they are dealt with."""

    def __init__(
        self, source: SeriesStore, destination: Store, writes: Writes, scratch: Path, progress: Callable[[int], None]
    ) -> None:
        self.outcome = Outcome()
        self._source, self._destination, self._writes = source, destination, writes
        self._scratch, self._progress = scratch, progress
        self._known = {table.name: table for table in patiently(destination, destination.tables)}

    def move(self, table: Table) -> None:
        """The destination is looked at as it was before this began, so equal rows of the source are all moved."""
        if not (span := self._source.store.span(table.name)):
            return
        with ExitStack() as stack:
            view, columns = stack.enter_context(self._source.view(table.name)), self._columns(table, span[1])
            before = patiently(
                self._destination, lambda: stack.enter_context(self._destination.snapshot(table.name, _RAW, *span))
            )
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
            stack.callback(shutil.rmtree, self._scratch)
            present = Present(before, table.name, self._scratch)
            for start, frame in self._parts(view, columns):
                present.advance(start)
                self._write(table.name, columns, frame, present)

    def _write(self, table: TableName, columns: Sequence[Column], frame: Frame, present: Present) -> None:
        there = patiently(self._destination, lambda: present.has(frames.plain(frame, IDENTIFYING)))
        self.outcome.present += int(there.sum())
        if len(new := frame.filter(~there) if there.any() else frame):
            try:
                self._writes.write(table, columns, frames.plain(new, columns))
                self.outcome.moved += len(new)
            except Refused as refusal:
                self.outcome.faults.append(f"{len(new):,} rows of {table} were refused: {refusal}")
        self._progress(len(frame))

    def _columns(self, table: Table, last: int) -> list[Column]:
        """A column's flags describe the newest rows, which are the destination's if a collector has gone on there."""
        known = self._known.get(table.name)
        span = known and patiently(self._destination, partial(self._destination.span, table.name))
        newer = {column.key: column for column in known.columns} if known and span and span[1] > last else {}
        return [newer.get(column.key, column) for column in table.columns]

    def _parts(self, view: View, columns: Sequence[Column]) -> Iterator[tuple[int, Frame]]:
        """Give the rows a write at a time. With each part comes a lower bound for `T`, in it and all later parts."""
        most = min(WRITE_ROWS, WRITE_BYTES // (8 * len(columns)))  # Every write has every column, if only as nulls.
        gathered, start, rows, size = list[Frame](), 0, 0, 0
        for bundle in sorted(view.snapshot.bundles, key=lambda bundle: bundle.first):
            for frame in self._unexpired(view, bundle):
                for part in (frame.slice(at, most) for at in range(0, len(frame), most)):
                    own = frames.expanded_size(part)
                    if gathered and (rows + len(part) > most or size + own > WRITE_BYTES):
                        yield start, frames.joined(gathered)
                        gathered, rows, size = [], 0, 0
                    start = start if gathered else bundle.first
                    gathered.append(part)
                    rows, size = rows + len(part), size + own
        if gathered:
            yield start, frames.joined(gathered)

    def _unexpired(self, view: View, bundle: Bundle) -> Iterator[Frame]:
        """A damaged file stops no other."""
        left = bundle.rows
        try:
            for frame in view.frames(bundle, view.table.columns):
                if until := view.snapshot.expired_until:
                    frame = frame.filter(pc.greater(frame[frames.field(ARRIVED)], pa.scalar(until)))
                left -= len(frame)
                yield frame
            self.outcome.expired += left
        except StoreAway as damage:
            self.outcome.faults.append(f"{left:,} rows of {view.name} can't be read: {damage}")
        self._progress(left)


def count_rows(source: SeriesStore) -> int:
    total = 0
    for table in source.store.tables():
        with source.view(table.name) as view:
            total += sum(bundle.rows for bundle in view.snapshot.bundles)
    return total
