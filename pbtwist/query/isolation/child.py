"""The program of a child. It does what the collector asks of a database, for one query at a time."""

import fcntl
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from pbtwist.query.database import LocalDatabase, LocalDatabases
from pbtwist.query.isolation.channel import PIECE_BYTES, Channel, Message
from pbtwist.runtime.process import hide_unused_modules

_LONGEST_ERROR = 10_000


class _Query:
    def __init__(self, channel: Channel, database: LocalDatabase) -> None:
        self._channel, self._database = channel, database
        self._tester, self._passes = cache(database.tester), count()
        # DuckDB's threads pull rows too. They take turns on the channel, and only while the collector listens.
        self._turn, self._listening = threading.Lock(), False

    def serve(self) -> None:
        """Answer calls until the query ends. A call that has no answer leaves its error to the next one that has."""
        failure = None
        while (call := self._channel.receive()).kind != "end":
            self._listening, result = call.kind not in ("execute", "register"), None
            try:
                result = None if failure else self._do(call)
            except Exception as error:
                failure = _worded(next(iter(self._database.failures), error))
            with self._turn:
                if self._listening:
                    self._channel.put(*(("failed", failure) if failure else ("done", result)))
                self._listening = False

    def _do(self, call: Message) -> Any:
        if call.kind == "register":
            assert call.rows is not None
            return self._database.register(call.values[0], call.rows.schema, partial(self._pull, call.values[0]))
        if call.kind != "run":
            return getattr(self._database, call.kind)(*call.values)
        for batch in self._database.run(*call.values):
            for piece in _pieces(batch):
                with self._turn:
                    self._channel.put("batch", schema=piece.schema, batches=[piece])
        return None

    def _pull(self, name: str) -> Iterator[pa.RecordBatch]:
        number, more = next(self._passes), True
        while more:
            with self._turn:
                if not self._listening:
                    raise EOFError("the statement has ended")
                self._channel.put("pull", name, number)
                try:
                    while (answer := self._channel.receive()).kind == "test":
                        self._test(answer)
                except MemoryError:  # Half a message may be left, so nothing more can be said.
                    os.abort()
            assert answer.rows is not None
            (more,) = answer.values
            yield from answer.rows.to_batches()

    def _test(self, call: Message) -> None:
        try:
            met = pa.Table.from_arrays([self._tester(*call.values)(call.rows)], ["met"])
        except Exception as error:
            self._channel.put("failed", _worded(error))
        else:
            self._channel.put("done", None, schema=met.schema, batches=met.to_batches())


def _pieces(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    if len(batch) <= 1 or batch.nbytes <= PIECE_BYTES:
        return [batch]
    return [*_pieces(batch[: len(batch) // 2]), *_pieces(batch[len(batch) // 2 :])]


def _worded(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "Parser Error: the statement is nested too deeply"
    if isinstance(error, MemoryError) or "bad_alloc" in str(error):
        return "Out of Memory Error: the system gave no more"
    return str(error)[:_LONGEST_ERROR] or repr(error)


def _end_with_the_collector() -> None:
    """Only the collector holds the pipe on standard input. When that closes, the kernel sends SIGIO, which is fatal."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)


def _mapped() -> int:
    """Return the bytes that count toward RLIMIT_DATA. At first they are mostly the unused stacks of threads."""
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()


def main(descriptor: int, memory: int, allowance: int, threads: int) -> None:
    hide_unused_modules()
    _end_with_the_collector()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # If the whole machine runs short, the kernel should choose this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel, folder, at_first = Channel(socket.socket(fileno=descriptor)), None, 0
    while True:
        spill, disk = channel.receive().values
        if spill != folder:
            databases, folder = LocalDatabases(memory, threads, partial(os.fsdecode, spill)), spill
        with databases.lend(disk) as database:
            if not at_first:
                most = (at_first := _mapped()) + memory + allowance
                resource.setrlimit(resource.RLIMIT_DATA, (most, most))
                os.dup2(1, 2)  # Nobody reads standard error from now on, and a full pipe would block.
                channel.put("ready")
            _Query(channel, database).serve()
        # Memory that the allocators have kept would count against the next query.
        channel.put("done", _mapped() - at_first < allowance // 2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
