"""The decoder with no socket, journal or store around it."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.core.batches import FRAMES, Batch
from pbtwist.core.errors import Refusal
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import Column, Rows
from pbtwist.decoding.dialects.dialect import Schemas
from pbtwist.decoding.groups import Budget
from pbtwist.decoding.library import Library
from pbtwist.decoding.memory import Compiler, Memory
from pbtwist.decoding.messages import decode
from pbtwist.decoding.quota import Quota
from pbtwist.decoding.unknown import UnknownFields
from pbtwist.runtime.losses import Losses
from pbtwist.runtime.metrics import Metrics
from pbtwist.runtime.throttling import ThrottledLog
from pbtwist.tap import DIALECTS

T = TypeVar("T")
ARRIVAL = 1_800_000_000_000_001


class Row(NamedTuple):
    message: int
    place: int
    table: str  # the StatAttr
    time: int
    values: dict[str, Any]
    tags: frozenset[str]


class Result(NamedTuple):
    parts: list[Rows]
    refusals: dict[int, Refusal]

    @property
    def reasons(self) -> dict[int, str]:
        return {message: refusal.reason for message, refusal in self.refusals.items()}

    @property
    def columns(self) -> dict[str, Column]:
        return {column.name: column for part in self.parts for column in part.columns}

    @property
    def rows(self) -> list[Row]:
        rows = []
        for part in self.parts:
            columns = {column.name: values.to_pylist() for column, values in part.columns.items()}
            tags = {column.name for column in part.columns if column.tag}
            for cells in zip(*columns.values(), strict=True):
                row = dict(zip(columns, cells, strict=True))
                values = {name: value for name, value in row.items() if "." in name and value is not None}
                message, place = divmod(row["_id_low"] % (1 << 40), 1 << ROW_BITS)
                rows.append(Row(message, place, part.table.stat_attr, row["T"], values, frozenset(tags & set(values))))
        return sorted(rows, key=lambda row: row[:2])


class Decoder:
    def __init__(self, config: Config | None = None) -> None:
        self.clock: Any = Clock()
        self.metrics, self.losses = Metrics(), Losses(self.clock.seconds)
        log = ThrottledLog("test", self.clock)
        library, compiler = Library.load(config or Config()), Compiler(self.clock.seconds)
        self.schemas = Schemas(DIALECTS, library, Memory({}, {}), compiler, log)
        self.unknown = UnknownFields(self.metrics, self.losses, log)
        self.forget()

    def forget(self) -> None:
        """Start afresh with senders' schemas and budgets."""
        self.clock.advance(86400)
        self.schemas.memory = Memory({}, {})
        self._quota = Quota(self.clock.seconds)

    def decode(
        self, *frames: bytes, kind: str = "envelope", senders: Sequence[str] = (), retried: bool = False
    ) -> Result:
        """The frames are one batch."""
        batch = replace(make_batch(kind, frames, senders), retried=retried)
        return Result(*_finish(decode([batch], replace(self.schemas), Budget(self._quota, self.unknown)))[:2])


def make_batch(kind: str, frames: Sequence[bytes], senders: Sequence[str] = ()) -> Batch:
    return Batch(
        kind, pa.record_batch([frames, senders or ["192.0.2.1"] * len(frames), [ARRIVAL] * len(frames)], FRAMES)
    )


def _finish(work: Generator[None, None, T]) -> T:
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
