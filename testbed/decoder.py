"""The decoder with no socket, journal or store around it."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from prometheus_client import CollectorRegistry
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.core.errors import Refusal
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import Column, Rows
from pbtwist.decoding.dialects.protobuf import Schemas
from pbtwist.decoding.groups import Round
from pbtwist.decoding.library import Library
from pbtwist.decoding.memory import Memory
from pbtwist.decoding.messages import Messages, open_batches
from pbtwist.decoding.quota import Quota
from pbtwist.decoding.unknown import UnknownFields
from pbtwist.journal.journal import Batch, Reject
from pbtwist.logs import ThrottledLog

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
        self.registry = CollectorRegistry()
        log = ThrottledLog("test", self.clock)
        self.schemas = Schemas(self.clock.seconds, log)
        self.schemas.use(Library.load(config or Config()), {})
        self._unknown = UnknownFields(self.registry, log)
        self.forget()

    def forget(self) -> None:
        """Start afresh with senders' schemas and budgets."""
        self.clock.advance(86400)
        self.schemas.memory = Memory({}, {})
        self._quota = Quota(self.clock.seconds)

    def decode(self, *frames: bytes, kind: str = "envelope", senders: Sequence[str] = ()) -> Result:
        """The frames are one batch."""
        pairs = zip(frames, senders or ["192.0.2.1"] * len(frames), strict=True)
        batches = [Batch.of(kind, [Reject("", "", sender, ARRIVAL, kind, frame) for frame, sender in pairs])]
        self._unknown.next_round()
        messages = Messages(batches, _finish(open_batches(batches, self.schemas.formats())))
        return Result(*_finish(messages.decode(0, len(messages), Round(self._quota, self._unknown), {})))


def _finish(work: Generator[None, None, T]) -> T:
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
