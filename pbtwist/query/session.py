"""One running query: how it is stopped, how its rows reach DuckDB, and how its answer comes out."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import TableName
from pbtwist.query import layouts
from pbtwist.query.feeds import Feeds
from pbtwist.query.inputs import RateInput, RowInput
from pbtwist.query.plan import Plan
from pbtwist.series.frames import expanded_size
from pbtwist.series.views import SeriesStore

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BATCH_ROWS = 2048
_BATCH_BYTES = 1 << 20
"""DuckDB works on so many rows at once, and copies their text several times outside its limit of memory. It is given
fewer if they would take more than so many bytes."""
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Batches = Generator[pa.RecordBatch, None, None]
Pieces = Generator[tuple[int, bytes], None, None]
"""These are the parts of an answer, each with the number of rows so far."""


class Job:
    """A Job stands for one running query. Any thread may stop it, and the query then raises the given reason.

    DuckDB forgets an interruption that comes between two statements, so `stop` must be repeated until the query ends.
    """

    def __init__(self) -> None:
        self.rows_read = 0
        self.warnings_by_counter: dict[str, list[str]] = {}
        self._reason: Exception | None = None
        self._connections: set[DuckDBPyConnection] = set()
        self._lock = threading.Lock()

    def stop(self, reason: Exception) -> None:
        with self._lock:
            self._reason = self._reason or reason
            for connection in self._connections:
                connection.interrupt()

    def check(self) -> None:
        if self._reason:
            raise self._reason

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.warnings_by_counter.values())))

    def has_read(self, rows: int) -> None:
        self.check()
        self.rows_read += int(rows)

    @contextmanager
    def watching(self, connection: "DuckDBPyConnection") -> Iterator["DuckDBPyConnection"]:
        with closing(connection):
            with self._lock:
                self._connections.add(connection)
            try:
                yield connection
            finally:
                with self._lock:
                    self._connections.remove(connection)


@dataclass(eq=False)
class _ArrowStream:
    """DuckDB pulls batches from this. Given a RecordBatchReader, it would have Arrow read ahead without bound."""

    schema: pa.Schema
    read: Callable[[], Iterator[pa.RecordBatch]]  # DuckDB may want the rows more than once.
    failures: list[Exception]

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._pull()).__arrow_c_stream__()

    def _pull(self) -> Iterator[pa.RecordBatch]:
        try:
            for batch in self.read():
                yield from _narrow_enough(batch)
        except Exception as error:  # Only its text survives the trip through DuckDB.
            self.failures.append(error)
            raise


class Room(NamedTuple):
    """A query may have so many bytes of memory, and so many of disk in this folder."""

    memory: int
    disk: int
    folder: Path
    window_rows: int


class Session:
    """It is one query's use of a database. What it registers there is temporary, and goes with its connections."""

    def __init__(
        self, series: SeriesStore, room: Room, job: Job, connect: Callable[[], "DuckDBPyConnection"], scans: ExitStack
    ) -> None:
        self.series, self.room, self.job, self.db = series, room, job, connect()
        self.failures: list[Exception] = []
        self._connect, self._scans = connect, scans

    def read(self, table: TableName, source: RowInput | RateInput) -> Batches:
        job = self.job
        feeds = Feeds(self.series, table, self._connect, job.has_read, job.warnings_by_counter, self.room.window_rows)
        return self._scans.enter_context(closing(feeds.of(source)))

    def register(self, name: str, schema: pa.Schema, read: Callable[[], Iterator[pa.RecordBatch]]) -> None:
        self.db.register(name, _ArrowStream(schema, read, self.failures))

    def feed(self, table: TableName, inputs: Iterable[RowInput | RateInput]) -> None:
        for source in inputs:
            self.register(source.name, source.schema, partial(self.read, table, source))

    def run(self, sql: str) -> Batches:
        """Give a statement's result. The first batch is empty, so that there always is one to show the types."""
        self.job.check()
        with self.db.sql(sql).to_arrow_reader(_BATCH_ROWS) as batches:
            yield pa.record_batch([pa.nulls(0, each) for each in batches.schema.types], batches.schema.names)
            yield from batches

    def run_plan(self, plan: Plan, sql: str) -> Batches:
        """Run SQL that reads the plan's inputs. After a failure the database is closed, so nothing need be undone."""
        if plan.ranking:
            self.feed(plan.table, plan.ranking[1])
            self.db.execute(f"CREATE TABLE best AS {plan.ranking[0]}")  # The connections of the feeds read it too.
        self.feed(plan.table, plan.inputs)
        yield from self.run(sql)
        if plan.ranking:
            self.db.execute("DROP TABLE best")

    def texts(self, batches: Batches, layout: layouts.AnswerFormat) -> Pieces:
        """Give the answer, from a result that has the layout's row. Nothing comes until the first row is known."""
        count = 0
        with closing(batches):
            for batch in batches:
                if len(batch) and (rows := batch.column(0).drop_null()):
                    text = _joined(rows)
                    yield count + len(rows), bytes(text) if count else layout.head + text[layout.skip :]
                    count += len(rows)
        tail = layout.tail(self.job.warnings())
        yield count, tail if count else layout.head + tail

    def arrow(self, batches: Batches, names: Sequence[str], types: Sequence[pa.DataType | None] = ()) -> Pieces:
        """Give a result in Arrow's IPC stream format. A column is cast if it has a type here."""
        count = 0
        with closing(batches):
            chosen = [wanted or own for own, wanted in zip_longest(next(batches).schema.types, types)]
            schema = pa.schema(zip(names, chosen, strict=True))
            yield count, schema.serialize().to_pybytes()
            for batch in filter(len, batches):
                yield (count := count + len(batch)), batch.rename_columns(names).cast(schema).serialize().to_pybytes()
        yield count, _END_OF_STREAM


def _narrow_enough(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Give the batch, in parts if its rows are wide."""
    size = expanded_size(pa.table(batch))
    step = _BATCH_BYTES * len(batch) // (size + 1) + 1
    if size <= _BATCH_BYTES or step >= _BATCH_ROWS:
        yield batch
        return
    pa.default_memory_pool().release_unused()  # Otherwise malloc keeps several times the memory that is in use.
    yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _joined(strings: pa.LargeStringArray) -> memoryview:
    """Return the strings end to end, without a copy.

    Arrow already keeps them that way: ["ab", "c"] is the data "abc" and the offsets [0, 2, 3].
    """
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64)
    return memoryview(data)[bounds[strings.offset] : bounds[strings.offset + len(strings)]]
