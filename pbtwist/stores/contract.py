"""What every store promises. A store writes rows, streams them back, and keeps the blocks that compaction makes.

It never looks inside a block. That, and all else, is the work of `series` and `query`.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.batches import Batch
from pbtwist.core.errors import IsolatedOutage
from pbtwist.core.rows import LATEST_TIME, TIME, Column, Rows, TableName
from pbtwist.runtime.component import Component
from pbtwist.stores.retention import Retention


class StoreAway(IsolatedOutage):
    """The store can't be used just now, whatever the rows. The caller tries again later."""


@dataclass(frozen=True)
class WriteSummary:
    """Enough about one write to find its rows in a store, without the rows."""

    tables: list[TableName]
    times: tuple[int, int]  # These are the lowest and the highest `T`.
    runs: list[int]
    positions: tuple[int, int]  # These are of its first message, and of the last that has rows.

    @classmethod
    def of(cls, rows: Sequence[Rows], batches: Sequence[Batch]) -> Self:
        times = pc.min_max(pa.chunked_array([part.columns[TIME] for part in rows])).as_py()
        positions = batches[0].start, int(max(part.positions["message"][-1] for part in rows))
        tables, runs = {part.table for part in rows}, {batch.run for batch in batches}
        return cls(list(tables), (times["min"], times["max"]), list(runs), positions)


@dataclass(frozen=True)
class Table:
    name: TableName
    columns: tuple[Column, ...]  # The system columns come first. There is one for each name and kind.


@dataclass(frozen=True)
class Scan:
    """Which rows and columns to read. Both ends of the time range are included, and it is applied exactly."""

    table: TableName
    columns: Sequence[Column]
    start: int = 0
    end: int = LATEST_TIME
    tags: Sequence[dict[Column, object]] = ()
    """This is a hint that only rows that equal one of these in all its tags are wanted. A store may return more."""
    encoded: bool = False
    """If this is set, tags that are text may come as dictionary arrays."""

    @property
    def schema(self) -> pa.Schema:
        """Fields are named by position, so that no sender's name reaches SQL."""
        return pa.schema([(f"c{i}", column.type) for i, column in enumerate(self.columns)])


@dataclass(frozen=True)
class Bundle:
    """Some rows of one table, which are read and replaced together. It has all of a message's rows of one time."""

    id: str  # It is never used for other rows of the table, even after a drop.
    first: int  # No row's `T` is outside these two.
    last: int
    rows: int  # It may be an estimate, unless this is a block.
    header: bytes = b""  # A block has the header that it was made with, of at most 1 KB. A bundle without one is *raw*.
    ready: bool = True  # It is unlikely to get more rows, and may be replaced.
    scattered: bool = False  # It is raw, and compaction has chosen to leave it so.
    pile: int = 0
    """If this is not 0, the store keeps these rows apart from their days, as their times are all over the place.

    Such bundles are replaced only together with others of the same pile, and by one block. A pile's number is negative.
    """


class NewBlock(NamedTuple):
    path: Path  # The store may move this file away.
    variant: str
    header: bytes
    rows: int
    times: tuple[int, int]  # These are the lowest and the highest `T`.
    arrivals: tuple[int, int]


class Snapshot(ABC):
    """A table's rows at about one moment. Each is in exactly one bundle, whatever compaction does meanwhile."""

    bundles: Sequence[Bundle]

    expired_until: int = 0
    """A block may still hold rows that arrived before this time. They have expired, and readers leave them out."""

    @abstractmethod
    def scan(self, raw: Sequence[Bundle], scan: Scan) -> Generator[pa.RecordBatch, None, None]:
        """Give batches with `scan.schema`, in no particular order and in bounded memory. Closing it ends the work."""

    @abstractmethod
    def open(self, block: Bundle) -> pa.NativeFile:
        """Return the block's bytes as a file that is quick to read in parts. Its reads raise OSError or StoreAway."""


class Store(Component, ABC):
    """Each of these methods may fail with StoreAway."""

    @property
    def retention(self) -> Retention:
        """A reload may change it."""
        return Retention.of(self.context.config)

    # These are called on the reactor's thread, one at a time.

    async def open(self) -> None:
        """Get ready. It is called until it succeeds, and may be called again later."""

    @abstractmethod
    async def write(self, rows: Sequence[Rows]) -> None:
        """Return once all the rows are durable. A table may appear several times, with different columns.

        Calls follow the order of the journal, and each has all the rows of some messages. Making the last call again,
        after an error or a crash, adds nothing. Rows are known by their positions, and never by their ids.

        An error other than StoreAway means that the store has been found to work, so these rows are the cause.
        TooMuch means that it may take fewer.
        """

    @abstractmethod
    async def retract(self, write: WriteSummary) -> bool:
        """Give up on the last write. Return True if the store keeps all of its rows, and False if it now has none."""

    @abstractmethod
    async def adopt(self, batches: Sequence[Batch], rows: Sequence[Rows]) -> list[int]:
        """Get ready to write rows of messages that 0.1.0 may have begun, leaving no record of what it decided.

        Return the positions of the messages that the store has and keeps. Those are then left out of the write.
        """

    # These block. Any other thread may call them, several at once.

    @abstractmethod
    def tables(self) -> list[Table]:
        """Each has every column of the rows in any snapshot that was taken before."""

    @abstractmethod
    def snapshot(
        self, table: TableName, variant: str, start: int = 0, end: int = LATEST_TIME
    ) -> AbstractContextManager[Snapshot]:
        """List at least the bundles that have rows in that time range.

        A block's `variant` stands for the settings that it was made with. A store that keeps raw rows beside its blocks
        gives those in place of a block of another variant.
        """

    def deletable_until(self, table: TableName) -> int:
        """Compaction may leave out the expired rows that arrived before this time.

        It is 0 if the store keeps raw rows beside its blocks, as a block must then have all the rows of its inputs.
        """
        return 0

    @abstractmethod
    def flush(self, table: TableName) -> None:
        """Make all the rows that have been written so far ready, or as many as are worth compacting."""

    @abstractmethod
    def replace(self, table: TableName, old: Sequence[Bundle], new: Sequence[NewBlock]) -> bool:
        """Have later snapshots give the new blocks in place of the old bundles, all at once or not at all.

        Return whether that was done, which it is not if an old bundle has changed or gone. Old bundles that all lie in
        one day, or in one pile, become one block.
        """

    @abstractmethod
    def leave(self, table: TableName, raw: Sequence[Bundle]) -> None:
        """Have later snapshots give these bundles as scattered."""

    @abstractmethod
    def span(self, table: TableName) -> tuple[int, int] | None:
        """Return the first and the last `T`, or None if there are no rows."""

    @abstractmethod
    def drop(self, table: TableName) -> str | None:
        """Return anything that the operator should know about the rows' disk space."""
