"""Writes rows to the destination, each write once however often it is interrupted."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from pbtwist.core.ids import PLACE_BITS, ROW_POSITION, RUN_BITS
from pbtwist.core.rows import TIME, Column, Rows, TableName
from pbtwist.ops.moving.parts import PACKED
from pbtwist.runtime.datadir import sync
from pbtwist.runtime.tasks import back_off
from pbtwist.stores.contract import Store, StoreAway, WriteSummary

T = TypeVar("T")

PATIENCE = 60
"""An outage that lasts longer than this many seconds ends the move."""

_BATCH_STEP = 8
"""Cassandra sizes a partition for batches that each arrived within a minute. One of these may fill all five of its
minutes, so it counts as several."""


class Refused(Exception):
    """The destination works, and won't take these rows. It has none of them."""


class _Write(msgspec.Struct):
    """It has all that makes a write again, but for the values."""

    table: TableName
    columns: list[Column]
    run: int
    batch: int

    def rows(self, values: pa.RecordBatch) -> Rows:
        positions = np.zeros(len(values), ROW_POSITION)
        positions["run"], positions["message"] = self.run, np.arange(len(values)) + (self.batch << PLACE_BITS)
        return Rows(self.table, dict(zip(self.columns, values.columns, strict=True)), positions)


class Writes:
    """A write is saved at `path` until it is confirmed, much as a round is begun in the journal.

    Cassandra may have any part of a write that was cut short, and shows that part to nobody until some other write
    announces the same day. Making the same write again overwrites the same keys, and announces them.
    """

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path, self._partial = store, path, path.with_suffix(".part")
        self._run, self._batch = secrets.randbits(RUN_BITS), 0

    def finish_interrupted(self) -> None:
        self._partial.unlink(missing_ok=True)
        if self._path.exists():
            with pa.OSFile(str(self._path)) as file:
                values, saved = pa.ipc.open_stream(file).read_next_batch_with_custom_metadata()
            with suppress(Refused):  # Its rows are then lacking, and are tried again with the others.
                self._make(msgspec.json.decode(saved[b"write"], type=_Write).rows(values))

    def write(self, table: TableName, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> None:
        self._batch += _BATCH_STEP
        write = _Write(table, list(columns), self._run, self._batch)
        values, partial = pa.record_batch(arrays, list(map(str, range(len(arrays))))), self._partial
        with pa.OSFile(str(partial), "wb") as file, pa.ipc.new_stream(file, values.schema, options=PACKED) as stream:
            stream.write_batch(values, {"write": msgspec.json.encode(write)})
        sync(partial)
        sync(partial.replace(self._path).parent)
        self._make(write.rows(values))

    def _make(self, rows: Rows) -> None:
        try:
            patiently(self._store, lambda: done(self._store.write([rows])))
        except StoreAway:
            raise
        except Exception as error:
            times, messages = rows.columns[TIME].to_numpy(), rows.positions["message"].tolist()
            span, run = (int(times.min()), int(times.max())), int(rows.positions["run"][0])
            summary = WriteSummary([rows.table], span, [run], (messages[0], messages[-1]))
            patiently(self._store, lambda: done(self._store.retract(summary)))
            self._path.unlink()
            raise Refused(str(error)) from error
        self._path.unlink()


def patiently(store: Store, call: Callable[[], T]) -> T:
    """Make a call of the store, and again through a short outage."""
    delays, deadline = back_off(), None
    while True:
        try:
            done(store.open())
            return call()
        except StoreAway:
            deadline = deadline or time.monotonic() + PATIENCE
            if time.monotonic() > deadline:
                raise
        time.sleep(next(delays))


def done(call: Awaitable[T]) -> T:
    """Return the result of a store's coroutine. Its workers run in this thread, so it ends without a reactor."""

    async def awaited() -> T:
        return await call

    results: list[T | Failure] = []
    Deferred.fromCoroutine(awaited()).addBoth(results.append)
    if isinstance(result := results[0], Failure):
        result.raiseException()
    return result
