"""One running query: how it is stopped, how its rows reach DuckDB, and how its answer comes out."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import TableName
from pbtwist.query import layouts
from pbtwist.query.database import Batches, Database, Read
from pbtwist.query.feeds import Feeds
from pbtwist.query.inputs import RateInput, RowInput
from pbtwist.query.plan import Plan
from pbtwist.query.spreads import SpreadInput, Trial
from pbtwist.series.views import SeriesStore

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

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
        self._database: Database | None = None
        self._lock = threading.Lock()

    def stop(self, reason: Exception) -> None:
        with self._lock:
            self._reason = self._reason or reason
            if self._database:
                self._database.interrupt()

    def check(self) -> None:
        if self._reason:
            raise self._reason

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.warnings_by_counter.values())))

    def has_read(self, rows: int) -> None:
        self.check()
        self.rows_read += int(rows)

    @contextmanager
    def watching(self, database: Database) -> Iterator[None]:
        self._database = database
        try:
            self.check()
            yield
        finally:
            with self._lock:
                self._database = None


class Room(NamedTuple):
    """A query may have so many bytes of memory, and so many of disk in this folder."""

    memory: int
    disk: int
    folder: Path
    window_rows: int


class Session:
    """It is one query, with the database that runs it."""

    def __init__(self, series: SeriesStore, room: Room, job: Job, db: Database, scans: ExitStack) -> None:
        self.series, self.room, self.job, self.db = series, room, job, db
        self._scans = scans

    def read(self, table: TableName, source: RowInput | RateInput) -> Batches:
        job = self.job
        feeds = Feeds(self.series, table, self.db, job.has_read, job.warnings_by_counter, self.room.window_rows)
        return self._scans.enter_context(closing(feeds.of(source)))

    def feed(self, table: TableName, inputs: Iterable[RowInput | RateInput]) -> None:
        for source in inputs:
            read: Read = partial(self.read, table, source)
            if isinstance(source, SpreadInput):
                trial = Trial(source, read)
                self.db.register(source.varied_name, source.schema, partial(trial.rows, varied=True))
                read = partial(trial.rows, varied=False)
            self.db.register(source.name, source.schema, read)

    def run(self, sql: str) -> Batches:
        self.job.check()
        return self.db.run(sql)

    def run_plan(self, plan: Plan, sql: str) -> Batches:
        """Run SQL that reads the plan's inputs. After a failure the database is closed, so nothing need be undone."""
        if plan.ranking:
            self.feed(plan.table, plan.ranking[1])
            # These are not temporary, as the connections of the feeds read them too.
            self.db.execute(f"CREATE TABLE ranked AS {plan.ranking[0]}")
            self.db.execute(f"CREATE VIEW best AS FROM ranked WHERE place <= {plan.query.top}")
        self.feed(plan.table, plan.inputs)
        yield from self.run(sql)
        if plan.ranking:
            self.db.execute("DROP VIEW best; DROP TABLE ranked")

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


def _joined(strings: pa.LargeStringArray) -> memoryview:
    """Return the strings end to end, without a copy.

    Arrow already keeps them that way: ["ab", "c"] is the data "abc" and the offsets [0, 2, 3].
    """
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64)
    return memoryview(data)[bounds[strings.offset] : bounds[strings.offset + len(strings)]]
