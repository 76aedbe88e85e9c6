"""Where rows are kept. A store writes rows and streams them back; filtering and aggregating are the query engine's."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
from twisted.internet.defer import Deferred

from pbtwist.core.rows import LATEST_TIME, Column, Rows, TableName


class StoreAway(Exception):
    """The store can't be used just now. The text says why, in one line; the caller tries again later."""


class RowsRefused(Exception):
    """The store will never take some of these rows, and has kept none of them."""


@dataclass(frozen=True)
class Table:
    name: TableName
    columns: tuple[Column, ...]  # the system columns, then the others; one for each name and kind


@dataclass(frozen=True)
class Scan:
    """Which rows and columns to read. Both ends of the time range are included, and it is applied exactly."""

    table: TableName
    columns: Sequence[Column]
    start: int = 0
    end: int = LATEST_TIME
    tags: Sequence[dict[Column, object]] = ()
    """A hint: only rows that equal one of these in all its tags are wanted. A store may return more."""

    @property
    def schema(self) -> pa.Schema:
        """Fields are named by position, so that no sender's name reaches SQL."""
        return pa.schema([(f"c{i}", column.type) for i, column in enumerate(self.columns)])


class Store(Protocol):
    """Any method but `close` may fail with StoreAway. A constructor starts no thread, as twistd may yet fork."""

    # On the reactor thread, one call at a time.

    def open(self) -> Deferred[None]:
        """Get ready. Called until it succeeds."""

    def write(self, rows: Sequence[Rows]) -> Deferred[None]:
        """Fire once all the rows are durable. Writing rows again, after an error or a crash, adds nothing.

        Calls follow the order of the journal. One call holds all the rows of some whole batches, and a replay may
        group the batches differently. Only a batch too large for one call is cut, between messages, and a replay
        cuts it at the same places. A table may appear several times, with different columns.
        """

    def close(self) -> Deferred[None]: ...

    # These block. Any other thread may call them, several at once.

    def tables(self) -> list[Table]: ...

    def scan(self, scan: Scan) -> Generator[pa.RecordBatch, None, None]:
        """Batches with `scan.schema`, in no particular order and in bounded memory. Closing it ends the work."""

    def span(self, table: TableName) -> tuple[int, int] | None:
        """The first and last `T`, or None without rows."""

    def drop(self, table: TableName) -> None: ...
