"""Runs queries of either language within limits of memory, disk and rows.

Each query has an in-memory DuckDB to itself, which can reach nothing but the rows that it is fed. `_explained` is the
one place where the engine depends on how DuckDB words its errors.
"""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import TableName
from pbtwist.query import layouts
from pbtwist.query.errors import QueryError, QueryTooLarge
from pbtwist.query.feeds import Feeds
from pbtwist.query.inputs import RateInput, RowInput
from pbtwist.query.names import find_table
from pbtwist.query.plan import Plan
from pbtwist.query.request import Query
from pbtwist.series.counters import WINDOW_ROWS
from pbtwist.series.frames import expanded_size
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import StoreAway

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BATCH_ROWS = 2048
_BATCH_BYTES = 1 << 20
"""DuckDB works on so many rows at once, and copies their text several times outside its limit of memory. It is given
fewer if they would take more than so many bytes."""
_SMALL_ANSWER = 1 << 18  # An answer of this size stays in memory, so a full disk doesn't stop it.
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SETTINGS = """
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL error_on_division_by_zero = false;
    SET GLOBAL ieee_floating_point_ops = false;
    SET enable_external_access = false;
    SET allowed_configs = ['max_temp_directory_size'];
    SET lock_configuration = true"""
_NARROW = "narrow the time range, add a condition or select fewer fields"

Pieces = Generator[tuple[int, bytes], None, None]
"""These are the parts of an answer, each with the number of rows so far."""


@dataclass(frozen=True)
class Limits:
    memory: int = 256_000_000
    disk: int = 4_000_000_000  # A query may spill this many bytes, and its answer may take as many again.
    rows: int = 2_500_000
    threads: int = 2
    window_rows: int = WINDOW_ROWS


class Job:
    """A Job stands for one running query. Any thread may stop it, and the query then raises the given reason."""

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


class Session:
    """It is one query's use of a database. What it registers there is temporary, and goes with its connections."""

    def __init__(
        self,
        series: SeriesStore,
        limits: Limits,
        job: Job,
        connect: Callable[[], "DuckDBPyConnection"],
        scans: ExitStack,
    ) -> None:
        self.series, self.db = series, connect()
        self.failures: list[Exception] = []
        self._limits, self._job, self._connect, self._scans = limits, job, connect, scans

    def feed(self, table: TableName, inputs: Iterable[RowInput | RateInput]) -> None:
        job = self._job
        feeds = Feeds(
            self.series, table, self._connect, job.has_read, job.warnings_by_counter, self._limits.window_rows
        )

        def read(source: RowInput | RateInput) -> Iterator[pa.RecordBatch]:
            return self._scans.enter_context(closing(feeds.of(source)))

        for source in inputs:
            self.db.register(source.name, _ArrowStream(source.schema, partial(read, source), self.failures))

    @contextmanager
    def prepared(self, plan: Plan) -> Iterator[None]:
        """Make all that the plan's SQL reads. After a failure the database is closed, so nothing need be undone."""
        if plan.ranking:
            self.feed(plan.table, plan.ranking[1])
            self.db.execute(f"CREATE TABLE best AS {plan.ranking[0]}")  # The connections of the feeds read it too.
        self.feed(plan.table, plan.inputs)
        yield
        if plan.ranking:
            self.db.execute("DROP TABLE best")

    def texts(self, sql: str, layout: layouts.AnswerFormat) -> Pieces:
        """Run SQL that selects the layout's row, and give the answer. Nothing comes until the first row is known."""
        count = 0
        with self.db.sql(sql).to_arrow_reader(_BATCH_ROWS) as batches:
            for batch in batches:
                if rows := batch.column(0).drop_null():
                    text = _joined(rows)
                    yield count + len(rows), bytes(text) if count else layout.head + text[layout.skip :]
                    count += len(rows)
        tail = layout.tail(self._job.warnings())
        yield count, tail if count else layout.head + tail

    def arrow(self, sql: str, names: Sequence[str], types: Sequence[pa.DataType | None] = ()) -> Pieces:
        """Do as `texts` does, in Arrow's IPC stream format. A column is cast if it has a type here."""
        count = 0
        with self.db.sql(sql).to_arrow_reader(_BATCH_ROWS) as batches:
            chosen = [wanted or own for own, wanted in zip_longest(batches.schema.types, types)]
            schema = pa.schema(zip(names, chosen, strict=True))
            head = schema.serialize().to_pybytes()
            for batch in batches:
                yield (
                    (count := count + len(batch)),
                    head + batch.rename_columns(names).cast(schema).serialize().to_pybytes(),
                )
                head = b""
        yield count, head + _END_OF_STREAM


Work = Callable[[Session], Pieces]


class Engine:
    """The Engine's methods block, and several threads may call them at once. They raise QueryError or StoreAway."""

    def __init__(self, series: SeriesStore, scratch: Path, limits: Limits) -> None:
        self.limits = limits
        self._series = series
        self._scratch = scratch
        self._idle: list[tuple[DuckDBPyConnection, int]] = []  # Each has the bytes that it may spill.

    def plan(self, query: Query) -> Plan:
        return Plan(query, find_table(self._series.store.tables(), query.table))

    def answer(self, plan: Plan, layout: layouts.AnswerFormat, job: Job) -> IO[bytes]:
        """Return the whole answer, in order, in a temporary file that the caller must close."""

        def work(session: Session) -> Pieces:
            with session.prepared(plan):
                yield from session.texts(plan.sql([layout.row], self.limits.rows), layout)

        return self.keep(work, job)

    def stream_csv(self, plan: Plan, job: Job, write: Callable[[bytes], object]) -> None:
        """Write any number of rows, in any order."""

        def work(session: Session) -> Pieces:
            layout = layouts.csv(plan)
            with session.prepared(plan):
                yield from session.texts(plan.sql([layout.row], None), layout)

        self._stream(work, job, write)

    def stream_arrow(self, plan: Plan, job: Job, write: Callable[[bytes], object]) -> None:
        """Do as `stream_csv` does, in Arrow's IPC stream format."""

        def work(session: Session) -> Pieces:
            names, columns, types = zip(*layouts.typed_columns(plan), strict=True)
            with session.prepared(plan):
                yield from session.arrow(plan.sql(columns, None), names, types)

        self._stream(work, job, write)

    def _stream(self, work: Work, job: Job, write: Callable[[bytes], object]) -> None:
        """Small pieces are joined, as each write waits for the reactor."""
        waiting = bytearray()

        def gather(_: int, data: bytes) -> None:
            waiting.extend(data)
            if len(waiting) >= _SMALL_ANSWER:
                write(bytes(waiting))
                waiting.clear()

        self._run(work, job, gather)
        write(bytes(waiting))

    def keep(self, work: Work, job: Job, explain: Callable[[Exception], Exception] | None = None) -> IO[bytes]:
        """Return all that the work gives, in a temporary file. `explain` is given DuckDB's errors about the query."""
        file = tempfile.SpooledTemporaryFile(_SMALL_ANSWER, dir=str(self._scratch))  # noqa: SIM115 (the caller's to close)
        room = self._disk()

        def write(count: int, data: bytes) -> None:
            if count > self.limits.rows:
                raise QueryTooLarge(f"the answer has more than {self.limits.rows:,} rows; {_NARROW}, or export them")
            if file.tell() + len(data) > room:
                raise QueryTooLarge(f"the answer is larger than the {room:,} bytes of disk it may have; {_NARROW}")
            file.write(data)

        with ExitStack() as on_failure:
            on_failure.enter_context(file)
            self._run(work, job, write, explain)
            on_failure.pop_all()
        return file

    def _run(
        self,
        work: Work,
        job: Job,
        write: Callable[[int, bytes], object],
        explain: Callable[[Exception], Exception] | None = None,
    ) -> None:
        import duckdb  # It takes 40 MB, which a collector with Cassandra needs only once it is asked something.

        job.check()
        failures: list[Exception] = []
        try:
            with ExitStack() as scans, self._database() as database, ExitStack() as connections:

                def connect() -> "DuckDBPyConnection":
                    return connections.enter_context(job.watching(database.cursor()))

                session = Session(self._series, self.limits, job, connect, scans)
                failures = session.failures
                with closing(work(session)) as pieces:
                    for piece in pieces:
                        job.check()
                        write(*piece)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            job.check()
            raise _explained(failures[0] if failures else error, explain) from None

    @contextmanager
    def _database(self) -> Iterator["DuckDBPyConnection"]:
        """Lend a database that no other query is using. Making one costs more than a small query, so each is reused."""
        import duckdb

        try:
            db, allowed = self._idle.pop()
        except IndexError:
            allowed = 0
            db = duckdb.connect(
                config={
                    "memory_limit": f"{self.limits.memory}B",
                    # With one thread, DuckDB would join small batches of an answer, however wide their rows. Threads that
                    # are external are only counted, and not started.
                    "threads": max(2, self.limits.threads),
                    "external_threads": 2 if self.limits.threads == 1 else 1,
                    "temp_directory": str(self._scratch / secrets.token_hex(8)),
                    "arrow_large_buffer_size": True,
                    "python_enable_replacements": False,
                    "autoload_known_extensions": False,
                }
            )
            db.execute(_SETTINGS)
        with ExitStack() as on_failure:
            on_failure.callback(db.close)
            if not 0.95 * (disk := self._disk()) <= allowed <= disk:
                db.execute(f"SET max_temp_directory_size = '{(allowed := disk * 49 // 50)}B'")
            yield db
            on_failure.pop_all()
        self._idle.append((db, allowed))

    def _disk(self) -> int:
        """Return how many bytes a query may write. Most of the free space is left to the journal and the store."""
        return min(self.limits.disk, max(_SMALL_ANSWER, shutil.disk_usage(self._scratch).free // 16))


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


def _explained(error: Exception, explain: Callable[[Exception], Exception] | None = None) -> Exception:
    """Say what the user can do about an error. It goes by DuckDB's words, as an error in mid-stream has no class."""
    if isinstance(error, QueryError | StoreAway):
        return error
    kind, _, detail = str(error).partition(" Error: ")
    if "No space left on device" in str(error):
        return QueryTooLarge(f"the query needs disk space, and the disk is full; {_NARROW}")
    if kind.endswith("Out of Memory"):
        return QueryTooLarge(f"the query needs more than `query_memory` and `query_disk` allow; {_NARROW}")
    if explain and detail and not kind.endswith(("INTERNAL", "FATAL", "IO")):
        return explain(error)
    if kind.endswith(("Invalid Input", "Out of Range", "Conversion")):
        return QueryError(f"a regular expression or a number in the query won't do: {detail.splitlines()[0][:300]}")
    return error
