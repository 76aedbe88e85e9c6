"""Runs queries of either language within limits of memory, disk and rows.

Each query has an in-memory DuckDB to itself, which can reach nothing but the rows that it is fed. For SQL, which users
write, that is in a child process. `_explained` goes by how DuckDB words its errors.
"""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pyarrow as pa

from pbtwist.query import layouts
from pbtwist.query.database import Batches, Database, LocalDatabases
from pbtwist.query.errors import QueryError, QueryTooLarge
from pbtwist.query.isolation import children
from pbtwist.query.names import find_table
from pbtwist.query.plan import Plan
from pbtwist.query.request import Query
from pbtwist.query.session import Job, Pieces, Room, Session
from pbtwist.query.slices import by_day
from pbtwist.series.counters import WINDOW_ROWS
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import StoreAway

__all__ = ["Engine", "Job", "Limits"]

_SMALL_ANSWER = 1 << 18  # An answer of this size stays in memory, so a full disk doesn't stop it.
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
        self._local = LocalDatabases(limits.memory, limits.threads, lambda: str(scratch / secrets.token_hex(8)))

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

    def keep(
        self, work: Work, job: Job, explain: Callable[[Exception], Exception] | None = None, isolated: bool = False
    ) -> IO[bytes]:
        """Return all that the work gives, in a temporary file. `explain` is given DuckDB's errors about the query.

        Work that runs any SQL of a user's must be `isolated`.
        """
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
            self._run(work, job, write, explain, isolated)
            on_failure.pop_all()
        return file

    def _run(
        self,
        work: Work,
        job: Job,
        write: Callable[[int, bytes], object],
        explain: Callable[[Exception], Exception] | None = None,
        isolated: bool = False,
    ) -> None:
        import duckdb  # It takes 40 MB, which a collector with Cassandra needs only once it is asked something.

        job.check()
        failures: list[Exception] = []
        room = Room(self.limits.memory, self._disk(), self._scratch, self.limits.window_rows)
        try:
            with ExitStack() as scans, ExitStack() as loan:
                db: Database
                if isolated:
                    child = children.lend(room.memory, self.limits.threads, room.folder, room.disk, job.watching)
                    db = loan.enter_context(child)
                else:
                    db = local = loan.enter_context(self._local.lend(room.disk))
                    failures = local.failures
                    loan.enter_context(job.watching(db))
                session = Session(self._series, room, job, db, scans)
                with closing(work(session)) as pieces:
                    for piece in pieces:
                        job.check()
                        write(*piece)
        except (duckdb.Error, children.ChildError, QueryError, pa.ArrowException, OSError) as error:
            job.check()  # A query that was stopped fails in any of these ways.
            raise _explained(failures[0] if failures else error, explain) from None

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
