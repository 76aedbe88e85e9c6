"""Runs queries of either language within limits of memory, disk and rows.

Each query has an in-memory DuckDB to itself, which can reach nothing but the rows that it is fed. `_explained` is the
one place where the engine depends on how DuckDB words its errors.
"""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import pyarrow as pa

from pbtwist.query import layouts
from pbtwist.query.errors import QueryError, QueryTooLarge
from pbtwist.query.names import find_table
from pbtwist.query.plan import Plan
from pbtwist.query.request import Query
from pbtwist.query.session import Batches, Job, Pieces, Room, Session
from pbtwist.query.slices import by_day
from pbtwist.series.counters import WINDOW_ROWS
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import StoreAway

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["Engine", "Job", "Limits"]

_SMALL_ANSWER = 1 << 18  # An answer of this size stays in memory, so a full disk doesn't stop it.
_SETTINGS = """
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL error_on_division_by_zero = false;
    SET GLOBAL ieee_floating_point_ops = false;
    SET enable_external_access = false;
    SET allowed_configs = ['max_temp_directory_size'];
    SET lock_configuration = true"""
_NARROW = "narrow the time range, add a condition or select fewer fields"


@dataclass(frozen=True)
class Limits:
    memory: int = 256_000_000
    disk: int = 4_000_000_000  # A query may spill this many bytes, and its answer may take as many again.
    rows: int = 2_500_000
    threads: int = 2
    window_rows: int = WINDOW_ROWS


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
        sql = plan.sql([layout.row], self.limits.rows)
        return self.keep(lambda session: session.texts(session.run_plan(plan, sql), layout), job)

    def stream_csv(self, plan: Plan, job: Job, write: Callable[[bytes], object]) -> None:
        """Write any number of rows, in any order."""
        layout = layouts.csv(plan)
        self._stream(lambda session: session.texts(self._export(session, plan, [layout.row]), layout), job, write)

    def stream_arrow(self, plan: Plan, job: Job, write: Callable[[bytes], object]) -> None:
        """Do as `stream_csv` does, in Arrow's IPC stream format."""
        names, columns, types = zip(*layouts.typed_columns(plan), strict=True)
        self._stream(lambda session: session.arrow(self._export(session, plan, columns), names, types), job, write)

    def _export(self, session: Session, plan: Plan, selection: Sequence[str]) -> Batches:
        for part in by_day(plan, self._series):
            yield from session.run_plan(part, part.sql(selection, None))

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

                room = Room(self.limits.memory, self._disk(), self._scratch, self.limits.window_rows)
                session = Session(self._series, room, job, connect, scans)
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
                    # With one thread, DuckDB would join small batches of an answer, however wide their rows.
                    # Threads that are external are only counted, and not started.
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


def _explained(error: Exception, explain: Callable[[Exception], Exception] | None = None) -> Exception:
    """Say what the user can do about an error. It goes by DuckDB's words, as an error in mid-stream has no class."""
    if isinstance(error, QueryError | StoreAway):
        return error
    kind, _, detail = str(error).partition(" Error: ")
    if "No space left on device" in str(error):
        return QueryTooLarge(f"the query needs disk space, and the disk is full; {_NARROW}")
    if kind.endswith("Out of Memory"):
        advice = f"{_NARROW}. Rows that are too wide to sort can be exported"
        return QueryTooLarge(f"the query needs more than `query_memory` and `query_disk` allow; {advice}")
    if explain and detail and not kind.endswith(("INTERNAL", "FATAL", "IO")):
        return explain(error)
    if kind.endswith(("Invalid Input", "Out of Range", "Conversion")):
        return QueryError(f"a regular expression or a number in the query won't do: {detail.splitlines()[0][:300]}")
    return error
