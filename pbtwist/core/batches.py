"""What the journal holds: batches of messages, rejects and notes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pbtwist.core.errors import Refusal
from pbtwist.core.ids import PLACE_BITS, message_ids

STORE = "store"
"""The name of the sink that turns messages into rows."""

FRAMES = pa.schema([("data", pa.binary()), ("sender", pa.dictionary(pa.int32(), pa.string())), ("arrived", pa.int64())])
"""Every batch has each message's bytes, its sender's IP address, and its time of arrival in microseconds."""

_RETRIED = FRAMES.append(pa.field("metadata", pa.binary())).append(pa.field("id", pa.binary()))
"""A batch may also have what the source knew about each message, and the id that a message brings with it."""

Notes = Mapping[tuple[str, str], bytes | None]
"""Notes are state that must agree with the journal's messages. They go by topic and key, and None deletes one."""
NO_NOTES: Notes = MappingProxyType({})

Places = npt.NDArray[np.intp]


class Reject(NamedTuple):
    """A message that was set aside."""

    reason: str
    detail: str
    sender: str
    arrived: int
    kind: str
    data: bytes
    sink: str = ""  # A retry goes to this sink. It is empty where no retry could help.
    awaits: str = ""
    metadata: bytes = b""
    id: bytes = b""  # It is empty for a message that was never accepted.


@dataclass(frozen=True)
class Batch:
    """Messages that are all read in one way.

    `kind` says how. It is the name of a dialect, perhaps with a colon and an argument, as in "bare:acme.Stats".
    `run` and `start`, the position of the first message, are 0 until the batch has been through the journal.
    """

    kind: str
    frames: pa.RecordBatch
    retried: bool = False
    run: int = 0
    start: int = 0

    @classmethod
    def retrying(cls, rejects: Sequence[Reject]) -> Self:
        """Make a batch of rejects that are all of one kind."""
        columns = [[getattr(each, name) for each in rejects] for name in _RETRIED.names]
        return cls(rejects[0].kind, pa.record_batch(columns, _RETRIED), retried=True)

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def number(self) -> int:
        return self.start >> PLACE_BITS

    @property
    def end(self) -> int:
        """The position that follows the last message."""
        return self.start + len(self)

    @property
    def metadata(self) -> pa.Array:
        """What the source knew about each message, which is empty unless it said something."""
        return self.frames["metadata"] if "metadata" in self.frames.schema.names else pa.repeat(b"", len(self))

    @property
    def turns(self) -> npt.NDArray[np.int64]:
        """A consumer gives its records a new number whenever it takes up a partition at another place than it left."""
        return self.frames["turn"].to_numpy() if "turn" in self.frames.schema.names else np.zeros(len(self), np.int64)

    def ids(self) -> npt.NDArray[np.uint64]:
        """Return the halves of each message's id, which comes from its position unless it has brought one."""
        ids = message_ids(self.run, self.start, len(self))
        if "id" in self.frames.schema.names:
            brought = np.array(self.frames["id"].to_pylist(), "S16").view(">u8").reshape(-1, 2)
            ids = np.where(brought[:, :1] > 0, brought, ids)
        return ids

    def select(self, places: Places, kind: str) -> "Batch":
        """Make a new batch, of another kind, from the messages at these ascending places."""
        return Batch(kind, self.frames if len(places) == len(self) else self.frames.take(places), self.retried)

    def blanked(self, positions: Collection[int]) -> Self:
        """Return the same batch with the messages at these positions emptied."""
        blank = np.fromiter(map(positions.__contains__, range(self.start, self.end)), bool)
        data = self.frames["data"].take(pa.array(np.arange(len(self)), mask=blank)).fill_null(b"")
        return replace(self, frames=self.frames.set_column(0, "data", data))

    def rejects(self, refusals: Mapping[int, Refusal], sink: str = "") -> list[Reject]:
        """Make a reject of each of this batch's messages that has a refusal under its position."""
        positions = list(filter(refusals.__contains__, range(self.start, self.end))) if refusals else []
        if not positions:
            return []
        places = np.array(positions) - self.start
        frames = self.frames.take(places)
        own = list(map(refusals.__getitem__, positions))
        fields = zip(
            map(attrgetter("reason"), own),
            map(attrgetter("detail"), own),
            frames["sender"].dictionary_decode().to_pylist(),  # Arrow is slow to make values of a dictionary array.
            frames["arrived"].to_pylist(),
            repeat(self.kind),
            frames["data"].to_pylist(),
            repeat(sink),
            map(attrgetter("awaits"), own),
            self.metadata.take(places).to_pylist(),
            self.ids()[places].astype(">u8", order="C").view("V16").ravel().tolist() if self.run else repeat(b""),
        )
        return list(map(tuple.__new__, repeat(Reject), fields))  # `_make` would do the same, in Python.


def positions_of(batches: Sequence[Batch]) -> npt.NDArray[np.int64]:
    """Return the position of each message of these batches, in their order."""
    return np.concatenate([np.arange(batch.start, batch.end) for batch in batches])


def rejects_of(batches: Sequence[Batch], refusals: Mapping[int, Refusal], sink: str) -> list[Reject]:
    return [each for batch in batches for each in batch.rejects(refusals, sink)]


class Additions(NamedTuple):
    """What the journal is to gain in one transaction. Each batch comes with the names of the sinks that want it."""

    batches: Sequence[tuple[Batch, Sequence[str]]] = ()
    rejects: Sequence[Reject] = ()
    notes: Notes = NO_NOTES


class Routing(NamedTuple):
    """Where the messages of a batch go. Each part has a kind, the names of its sinks, and its places in the batch."""

    parts: Sequence[tuple[str, Sequence[str], Places]]
    rejects: Sequence[Reject] = ()
