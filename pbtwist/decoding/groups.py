"""How a kind of frame becomes rows.

A Format looks at a batch and gives each message a Shape. Messages of one shape, from any batches, are cut into
MessageGroups of about 10 ms of work, and the shape unpacks each.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pbtwist.core.errors import Refusal
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, TIME, Column, Rows, TableName
from pbtwist.decoding.limits import MAX_EXPANSION, MAX_LEVELS, MAX_ROUND_EXPANSION, MAX_ROWS
from pbtwist.decoding.quota import Quota
from pbtwist.decoding.times import Times
from pbtwist.decoding.unknown import UnknownFields
from pbtwist.decoding.values import is_set
from pbtwist.journal.packing import Batch

Indexes = npt.NDArray[Any]
Mask = npt.NDArray[np.bool_]


class Shape(Protocol):
    """Hashable. Messages whose shapes are equal are unpacked together."""

    def unpack(self, group: "MessageGroup") -> Iterator[None]:
        """Call `group.afford` before making rows and `group.emit` after. Yield to let the reactor run."""


class Opened(NamedTuple):
    """A batch's messages, one for each frame."""

    data: pa.Array  # binary, without nulls
    time: Times  # 0 where the frame has none
    shapes: Sequence[Shape | Refusal]
    shape_of: Indexes

    @classmethod
    def alike(cls, batch: Batch, shape: Shape | Refusal) -> "Opened":
        """Each frame is a message of that shape, with no time yet."""
        return cls(batch.frames["data"], np.zeros(len(batch), np.int64), [shape], np.zeros(len(batch), np.int64))


class Format(Protocol):
    def open(self, batch: Batch) -> Opened: ...


class RoundFull(Exception):
    """These messages are too much for one write to the store."""


@dataclass
class Round:
    """What the groups of one write share."""

    quota: Quota
    unknown: UnknownFields
    room: float = MAX_ROUND_EXPANSION


class Origin(NamedTuple):
    """Where messages came from: an array of each, with an item for each message."""

    time: Times
    arrived: Times
    sender: Indexes  # into an array of addresses
    id_high: Indexes
    id_low: Indexes

    def take(self, which: Indexes) -> "Origin":
        return Origin(*(each[which] for each in self))


class MessageGroup:
    """Messages of one shape, and the rows that they have made so far.

    `owners` is always an ascending array that gives, for each row or instance, the place of its message in `data`.
    A message may be refused at any point, and then none of its rows are kept.
    """

    def __init__(self, round: Round, data: pa.Array, origin: Origin, addresses: pa.Array) -> None:
        self.round = round
        self.data = data
        self.time = origin.time
        """A shape may fill this in. Where it stays 0, the arrival time is used."""
        self.alive = np.ones(len(data), bool)
        self.refusals: dict[int, Refusal] = {}
        self._origin = origin
        self._addresses = addresses
        self._levels = np.zeros(len(data), np.int64)
        self._rows = np.zeros(len(data), np.int64)
        self._size = np.zeros(len(data))
        self._emitted: list[tuple[TableName, Indexes, Indexes, dict[Column, pa.Array]]] = []

    def refuse(self, owners: Indexes | Iterable[int], refusal: Refusal) -> None:
        """A message keeps the first reason that it was given."""
        places = np.asarray(owners, np.int64)
        self.refusals.update(dict.fromkeys(np.unique(places[self.alive[places]]).tolist(), refusal))
        self.alive[places] = False

    def senders(self, owners: Indexes) -> list[str]:
        return self._addresses.take(np.unique(self._origin.sender[owners])).to_pylist()

    def afford(self, owners: Indexes, width: int, extra: Indexes | None = None) -> Mask:
        """Before making a row of `width` fields for each owner, with `extra` bytes of text: which may be made?"""
        count = np.bincount(owners, minlength=len(self.data))
        size = count * 8.0 * (width + 5)
        if extra is not None:
            size += np.bincount(owners, extra, len(self.data))
        self._levels += count > 0
        self.expect(count)
        self._limit(self._levels, MAX_LEVELS, "too_many_tables", "has rows for more than {} tables")
        self.weigh(size)
        self.round.room -= size[self.alive].sum()
        if self.round.room < 0:
            raise RoundFull
        return self.alive[owners]

    def expect(self, rows: Indexes) -> None:
        """Refuse each message that would have too many rows with this many more."""
        self._limit(self._rows + rows, MAX_ROWS, "too_many_rows", "makes more than {:,} rows")

    def weigh(self, size: Indexes) -> None:
        """Count bytes, for each message, toward the limit on its expansion."""
        self._size += size
        self._limit(self._size, MAX_EXPANSION, "too_large", "would fill more than {:,} bytes as rows")

    def emit(self, table: TableName, owners: Indexes, columns: dict[Column, pa.Array]) -> None:
        if self.round.quota.missing(table, columns) is not None:
            self._admit(table, owners, columns)
        count = np.bincount(owners, minlength=len(self.data))
        places = (self._rows + count - np.cumsum(count))[owners] + np.arange(len(owners))
        self._rows += count
        self._emitted.append((table, owners, places.view(np.uint64), columns))

    def finish(self) -> Iterator[Rows]:
        origin = self._origin
        time = np.where(self.time > 0, self.time, origin.arrived)
        for table, owners, places, columns in self._emitted:
            system = {
                TIME: pa.array(time[owners]),
                SOURCE: pa.DictionaryArray.from_arrays(origin.sender[owners], self._addresses, safe=False),
                ARRIVED: pa.array(origin.arrived[owners]),
                ID_HIGH: pa.array(origin.id_high[owners]),
                ID_LOW: pa.array(origin.id_low[owners] | places),
            }
            rows = Rows(table, system | columns)
            if self.refusals:
                rows = rows.filter(self.alive[owners])
                rows = Rows(table, {c: values for c, values in rows.columns.items() if is_set(values).any()})
            if rows.columns:
                yield rows

    def _limit(self, used: Indexes, limit: int, reason: str, detail: str) -> None:
        if used.max() > limit:
            self.refuse(np.flatnonzero(used > limit), Refusal(reason, "the message " + detail.format(limit)))

    def _admit(self, table: TableName, owners: Indexes, columns: dict[Column, pa.Array]) -> None:
        """Charge each new name to the first sender who needs it and can pay."""
        quota, senders = self.round.quota, self._origin.sender[owners]
        used = {column: is_set(columns[column]) for column in quota.missing(table, columns) or ()}
        waiting = self.alive[owners]
        while waiting.any() and (missing := quota.missing(table, used)) is not None:
            sender = senders[waiting.argmax()]
            own = waiting & (senders == sender)
            waiting &= ~own
            wanted = [column for column in missing if used[column][own].any()]
            try:
                quota.admit(self._addresses[sender].as_py(), table, wanted)
            except Refusal as refusal:
                if quota.missing(table, ()) is None:  # the table exists, so rows with no new column are fine
                    own &= np.any([used[column] for column in wanted], axis=0)
                self.refuse(owners[own], refusal)
