"""The few things that a query asks of a database, and the in-memory DuckDB that does them in this process.

A child that runs SQL imports this too, so it must stay light.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pyarrow as pa

from pbtwist.series.frames import expanded_size

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection
    from duckdb.sqltypes import DuckDBPyType

Batches = Generator[pa.RecordBatch, None, None]
Read = Callable[[], Iterator[pa.RecordBatch]]  # DuckDB may want the rows more than once.

_BATCH_ROWS = 2048
_BATCH_BYTES = 1 << 20
"""DuckDB works on so many rows at once, and copies their text several times outside its limit of memory. It is given
fewer if they would take more than so many bytes."""
_SETTINGS = """
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL error_on_division_by_zero = false;
    SET GLOBAL ieee_floating_point_ops = false;
    SET enable_external_access = false;
    SET allowed_configs = ['max_temp_directory_size'];
    SET lock_configuration = true"""


class SqlType(NamedTuple):
    id: str
    text: str
    parts: "list[tuple[str, SqlType]]"  # These are the types within it.
    scale: int  # Only a decimal has one.


class Database(Protocol):
    """It is one query's use of a database. What the query registers there is temporary."""

    def execute(self, sql: str) -> None:
        """Run a statement that has no result. Its error may come from a later call."""

    def rows(self, sql: str, parameters: Sequence[str] = ()) -> Sequence[Sequence[Any]]:
        """Return a small result of texts, numbers and booleans."""

    def describe(self, sql: str) -> list[tuple[str, SqlType]]:
        """Return the names and types of a statement's columns."""

    def register(self, name: str, schema: pa.Schema, read: Read) -> None:
        """Make a table whose rows are read when a statement pulls them."""

    def run(self, sql: str) -> Batches:
        """Give a statement's result. The first batch is empty, so that there always is one to show the types."""

    def tester(self, condition: str) -> Callable[[pa.Table], pa.ChunkedArray]:
        """Return what says which rows meet a condition. A `read` may use it while a statement runs."""

    def interrupt(self) -> None:
        """Make what is running fail. Any thread may call this."""


class LocalDatabase:
    def __init__(self, duck: "DuckDBPyConnection") -> None:
        self.failures: list[Exception] = []
        """These were raised by a `read`. Only their text survives the trip through DuckDB."""
        self._duck, self._main = duck, duck.cursor()
        self._connections = [self._main]

    def execute(self, sql: str) -> None:
        self._main.execute(sql)

    def rows(self, sql: str, parameters: Sequence[str] = ()) -> Sequence[Sequence[Any]]:
        return self._main.execute(sql, parameters).fetchall()

    def describe(self, sql: str) -> list[tuple[str, SqlType]]:
        result = self._main.sql(sql)
        return list(zip(result.columns, map(_described, result.types), strict=True))

    def register(self, name: str, schema: pa.Schema, read: Read) -> None:
        self._main.register(name, _ArrowStream(schema, read, self.failures))

    def run(self, sql: str) -> Batches:
        with self._main.sql(sql).to_arrow_reader(_BATCH_ROWS) as batches:
            yield pa.RecordBatch.from_arrays([pa.nulls(0, each) for each in batches.schema.types], batches.schema.names)
            yield from batches

    def tester(self, condition: str) -> Callable[[pa.Table], pa.ChunkedArray]:
        self._connections.append(own := self._duck.cursor())
        return lambda rows: own.from_arrow(rows).select(f"{condition} AS met").to_arrow_table()["met"]

    def interrupt(self) -> None:
        for connection in self._connections:
            connection.interrupt()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


class LocalDatabases:
    """Making a DuckDB costs more than a small query, so each is reused. `spill` names a new folder for one."""

    def __init__(self, memory: int, threads: int, spill: Callable[[], str]) -> None:
        self._memory, self._threads, self._spill = memory, threads, spill
        self._idle: list[tuple[DuckDBPyConnection, int]] = []  # Each has the bytes that it may spill.

    @contextmanager
    def lend(self, disk: int) -> Iterator[LocalDatabase]:
        """Lend a database that no other query is using, and that can reach nothing but the rows that it is fed."""
        try:
            duck, allowed = self._idle.pop()
        except IndexError:
            duck, allowed = self._connect(), 0
        with ExitStack() as on_failure:
            on_failure.callback(duck.close)
            if not 0.95 * disk <= allowed <= disk:
                duck.execute(f"SET max_temp_directory_size = '{(allowed := disk * 49 // 50)}B'")
            with closing(LocalDatabase(duck)) as database:
                yield database
            on_failure.pop_all()
        self._idle.append((duck, allowed))

    def _connect(self) -> "DuckDBPyConnection":
        import duckdb

        duck = duckdb.connect(
            config={
                "memory_limit": f"{self._memory}B",
                # With one thread, DuckDB would join small batches of an answer, however wide their rows.
                # Threads that are external are only counted, and not started.
                "threads": max(2, self._threads),
                "external_threads": 2 if self._threads == 1 else 1,
                "temp_directory": self._spill(),
                "arrow_large_buffer_size": True,
                "python_enable_replacements": False,
                "autoload_known_extensions": False,
            }
        )
        return duck.execute(_SETTINGS)


@dataclass(eq=False)
class _ArrowStream:
    """DuckDB pulls batches from this. Given a RecordBatchReader, it would have Arrow read ahead without bound."""

    schema: pa.Schema
    read: Read
    failures: list[Exception]

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._pull()).__arrow_c_stream__()

    def _pull(self) -> Iterator[pa.RecordBatch]:
        try:
            for batch in self.read():
                yield from _narrow_enough(batch)
        except Exception as error:
            self.failures.append(error)
            raise


def _narrow_enough(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Give the batch, in parts if its rows are wide."""
    size = expanded_size(pa.Table.from_batches([batch]))
    step = _BATCH_BYTES * len(batch) // (size + 1) + 1
    if size <= _BATCH_BYTES or step >= _BATCH_ROWS:
        yield batch
        return
    pa.default_memory_pool().release_unused()  # Otherwise malloc keeps several times the memory that is in use.
    yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _described(kind: "DuckDBPyType") -> SqlType:
    within: list[Any] = kind.children if kind.id in ("list", "array", "map", "struct", "tuple", "decimal") else []
    parts = [(name, _described(part)) for name, part in within if not isinstance(part, int)]
    return SqlType(kind.id, str(kind), parts, dict(within)["scale"] if kind.id == "decimal" else 0)
