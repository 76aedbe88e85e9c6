"""Moves one table at a time."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pbtwist.core.rows import ARRIVED, Column, TableName
from pbtwist.ops.moving.parts import Part, gathered, whole_messages
from pbtwist.ops.moving.present import Present
from pbtwist.ops.moving.writes import Refused, Writes, patiently
from pbtwist.series import frames
from pbtwist.series.frames import Frame
from pbtwist.series.views import SeriesStore, View
from pbtwist.stores.cassandra.store import CassandraStore
from pbtwist.stores.contract import StoreAway, Table

_RAW = "raw"
"""No block is of this variant, so Cassandra lists the raw rows that it keeps beside its blocks."""


@dataclass
class Outcome:
    lacking: int = 0  # The destination lacked these rows. If there is no fault, a mover that writes has moved them.
    present: int = 0
    expired: int = 0
    faults: list[str] = field(default_factory=list)  # Each says why some rows are not moved.


class Mover:
    """Without `writes` it only looks. `progress` is told of the source's rows as they are dealt with."""

    def __init__(
        self,
        source: SeriesStore,
        destination: CassandraStore,
        writes: Writes | None,
        scratch: Path,
        progress: Callable[[int], None],
    ) -> None:
        self.outcome = Outcome()
        self._source, self._destination, self._writes = source, destination, writes
        self._scratch, self._progress = scratch, progress
        self._known = {table.name: table for table in patiently(destination, destination.tables)}

    def move(self, table: Table) -> None:
        """The destination is looked at as it was before this began, so equal rows of the source are all moved."""
        if not (span := self._source.store.span(table.name)):
            return
        destination = self._destination
        with ExitStack() as stack:
            view, columns = stack.enter_context(self._source.view(table.name)), self._columns(table, span[1])
            patiently(destination, partial(destination.reveal, table.name))
            before = patiently(destination, lambda: stack.enter_context(destination.snapshot(table.name, _RAW, *span)))
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
            stack.callback(shutil.rmtree, self._scratch)
            present = stack.enter_context(closing(Present(before, table.name, columns, self._scratch)))
            for start, frame in gathered(view, self._parts(view)):
                present.advance(start)
                self._write(table.name, columns, frame, present)
                self._progress(len(frame))

    def _write(self, table: TableName, columns: Sequence[Column], frame: Frame, present: Present) -> None:
        there = patiently(self._destination, partial(present.has, frame))
        # This is asked after the look, or a row that has just expired there would seem to be lacking.
        until = self._destination.retention.expired_until(table, self._destination.context.now())
        expired = ~there & (frames.plain(frame, [ARRIVED])[0].to_numpy() <= until)
        self.outcome.present += int(there.sum())
        self.outcome.expired += int(expired.sum())
        new = frame.filter(~unwanted) if (unwanted := there | expired).any() else frame
        try:
            if self._writes and len(new):
                self._writes.write(table, columns, frames.plain(new, columns))
            self.outcome.lacking += len(new)
        except Refused as refusal:
            self.outcome.faults.append(f"{len(new):,} rows of {table} were refused: {refusal}")

    def _columns(self, table: Table, last: int) -> list[Column]:
        """A column's flags describe the newest rows, which are the destination's if a collector has gone on there."""
        known = self._known.get(table.name)
        span = known and patiently(self._destination, partial(self._destination.span, table.name))
        newer = {column.key: column for column in known.columns} if known and span and span[1] > last else {}
        return [newer.get(column.key, column) for column in table.columns]

    def _parts(self, view: View) -> Iterator[Part]:
        """Every row that the store lists is given, has expired, or is in a fault. A damaged file stops no other."""
        for bundle in sorted(view.snapshot.bundles, key=lambda bundle: bundle.first):
            left = bundle.rows
            try:
                for part in whole_messages(view, bundle, self._scratch):
                    left -= len(part.frame)
                    yield part
                if left and not view.snapshot.expired_until:
                    raise StoreAway(f"the file of {bundle.id} does not have the rows that the catalogue lists")
                self.outcome.expired += left
            except StoreAway as damage:
                self.outcome.faults.append(f"{abs(left):,} rows of {view.name} can't be read: {damage}")
            self._progress(left)


def count_rows(source: SeriesStore) -> int:
    total = 0
    for table in source.store.tables():
        with source.view(table.name) as view:
            total += sum(bundle.rows for bundle in view.snapshot.bundles)
    return total
