"""Starts, lends and ends the children, and passes a query's calls to one."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from pbtwist.query.database import Batches, Read, SqlType
from pbtwist.query.errors import CannotStart, QueryError, QueryTooLarge
from pbtwist.query.isolation.channel import PIECE_BYTES, Channel, Message, TooLong

IDLE_SECONDS = 300.0
MAX_MESSAGE = 16_000_000
MAX_DESCRIPTION = 1_000_000
"""The collector takes no more bytes than these at once from a child, so that SQL can't fill its memory that way."""

_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME")
_ENVIRONMENT = {
    "PYTHONUTF8": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own pool maps a gigabyte at once, which the limit would count.
    # Without these, malloc would ask the kernel for fresh pages for each piece of rows.
    "MALLOC_MMAP_THRESHOLD_": str(16 * PIECE_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(32 * PIECE_BYTES),
}


class ChildError(Exception):
    """It has the words of an error that DuckDB raised in a child."""


def allowance(memory: int) -> int:
    """Return the bytes that a child may take beside DuckDB's working memory, for rows in transit and single values."""
    return 256_000_000 + memory // 4


class Child:
    """It is a `Database` in a process of its own. Only the thread that has borrowed it may call it."""

    def __init__(self, memory: int, threads: int) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            numbers = (theirs.fileno(), memory, allowance(memory), threads)
            inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pbtwist.query.isolation.child", *map(str, numbers)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=_ENVIRONMENT | inherited | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
            self._channel = Channel(ours)
        self.used = time.monotonic()
        self.ended = threading.Event()
        self._name = secrets.token_hex(8)
        self._spill: Path | None = None
        self._tables: dict[str, tuple[pa.Schema, Read]] = {}
        self._passes: dict[int, Iterator[pa.RecordBatch]] = {}
        self._unanswered, self._ready, self.spoilt = 0, False, False

    def begin(self, scratch: Path, disk: int) -> None:
        self._spill = scratch.absolute() / self._name
        self._put("begin", bytes(self._spill), disk)
        self._ready = self._ready or self._receive(MAX_MESSAGE).kind == "ready"

    def finish(self) -> bool:
        """End the query, and say whether the child is fit for another."""
        self._tables.clear()
        self._passes.clear()
        self.used = time.monotonic()
        with suppress(QueryTooLarge):
            return not (self._unanswered or self.spoilt) and self._call("end").values[0]
        return False

    def close(self) -> None:
        with self.process:
            self.process.kill()
        self._channel.close()
        self.ended.set()
        if self._spill:
            shutil.rmtree(self._spill, ignore_errors=True)

    def interrupt(self) -> None:
        self.spoilt = True
        self.process.kill()

    def execute(self, sql: str) -> None:
        self._put("execute", sql)

    def rows(self, sql: str, parameters: Sequence[str] = ()) -> Sequence[Sequence[Any]]:
        return self._call("rows", sql, parameters).values[0]

    def describe(self, sql: str) -> list[tuple[str, SqlType]]:
        return _typed(self._call("describe", sql).values[0])

    def register(self, name: str, schema: pa.Schema, read: Read) -> None:
        self._tables[name] = schema, read
        self._put("register", name, schema=schema)

    def run(self, sql: str) -> Batches:
        for message in self._answers("run", sql):
            if message.rows is not None:
                yield from message.rows.to_batches() or [pa.RecordBatch.from_pylist([], message.rows.schema)]

    def tester(self, condition: str) -> Callable[[pa.Table], pa.ChunkedArray]:
        def test(rows: pa.Table) -> pa.ChunkedArray:
            met = self._call("test", condition, schema=rows.schema, batches=rows.to_batches()).rows
            assert met is not None
            return met["met"]

        return test

    def _call(self, kind: str, *values: object, **rows: Any) -> Message:
        (done,) = self._answers(kind, *values, **rows)
        return done

    def _answers(self, kind: str, *values: object, **rows: Any) -> Generator[Message, None, None]:
        """Make a call, give the child the rows that it pulls, and yield its other messages."""
        self._unanswered += 1
        self._put(kind, *values, **rows)
        most = MAX_DESCRIPTION if kind == "describe" else MAX_MESSAGE
        while (message := self._receive(most)).kind not in ("done", "failed"):
            if message.kind == "pull":
                self._supply(*message.values)
            else:
                yield message
        self._unanswered -= 1
        if message.kind == "failed":
            words = message.values[0]
            self.spoilt |= words.partition(" Error: ")[0].endswith(("Out of Memory", "INTERNAL", "FATAL"))
            raise ChildError(words)
        yield message

    def _supply(self, name: str, number: int) -> None:
        """Small batches go together, as each pull costs a round trip."""
        schema, read = self._tables[name]
        if number not in self._passes:
            self._passes[number] = read()
        batches, size = [], 0
        for batch in self._passes[number]:
            batches.append(batch)
            if (size := size + batch.get_total_buffer_size()) >= PIECE_BYTES:
                break
        self._put("rows", size >= PIECE_BYTES, schema=schema, batches=batches)

    def _put(self, kind: str, *values: object, **rows: Any) -> None:
        try:
            self._channel.put(kind, *values, **rows)
        except ConnectionError:
            raise self._death() from None

    def _receive(self, most: int) -> Message:
        try:
            return self._channel.receive(most)
        except (EOFError, ConnectionError):
            raise self._death() from None
        except TooLong:
            what = "a row of the answer, the list of its types, or the parsed statement"
            raise QueryTooLarge(f"{what} takes more than {most:,} bytes; ask for less") from None

    def _death(self) -> QueryError:
        if not self._ready:
            self.spoilt = True
            # It is not killed, as Python may close the channel before it has written why it ends.
            assert self.process.stderr
            words = self.process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            return _cannot_start(words or f"it ended with status {self.process.wait()}")
        self.interrupt()
        return QueryTooLarge(
            f"the process that ran the statement has ended, with status {self.process.wait()}. Most likely the"
            " statement needs more than `query_memory` allows; make its strings and lists smaller"
        )


def _cannot_start(cause: object) -> CannotStart:
    return CannotStart(f"the collector can't start a process to run SQL: {cause}")


def _typed(parts: list[Any]) -> list[tuple[str, SqlType]]:
    return [(name, SqlType(kind, text, _typed(within), scale)) for name, (kind, text, within, scale) in parts]


_idle: dict[tuple[int, int], list[Child]] = defaultdict(list)
"""These children wait for a query, by their memory and threads. They hold no data, so any engine may use them."""


@contextmanager
def lend(
    memory: int, threads: int, scratch: Path, disk: int, watching: Callable[[Child], AbstractContextManager[None]]
) -> Iterator[Child]:
    """Lend a child that no other query is using. Starting one costs far more than a small query, so each is reused.

    All that waits for the child is within `watching`, which may interrupt it.
    """
    child, finished = _take(idle := _idle[memory, threads]), False
    if not child:
        try:
            child = Child(memory, threads)
        except OSError as error:
            raise _cannot_start(error) from None
        threading.Thread(target=_end_when_idle, args=(child, idle), name="sql-child", daemon=True).start()
    try:
        with watching(child):
            try:
                child.begin(scratch, disk)
                yield child
            finally:
                finished = child.finish()
    finally:
        if finished and not child.spoilt:
            idle.append(child)
        else:
            child.close()


def _take(idle: list[Child]) -> Child | None:
    with suppress(IndexError):
        while (child := idle.pop()).process.poll() is not None:
            child.close()
        return child
    return None


def _end_when_idle(child: Child, idle: list[Child]) -> None:
    while not child.ended.wait(IDLE_SECONDS / 10):
        if time.monotonic() - child.used > IDLE_SECONDS:
            with suppress(ValueError):  # A query has it. Whoever takes a child from the list is its only user.
                idle.remove(child)
                child.close()
