"""Batches of messages, as Kafka records. A record's value is always the message as it was accepted."""

from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from pbtwist.core.batches import Batch, positions_of
from pbtwist.decoding.restating import Restater
from pbtwist.decoding.ves_headers import read_keys
from pbtwist.hv_ves.metrics import HvVesMetrics
from pbtwist.wire import kafka_headers as header

Headers = list[tuple[str, str | bytes | None]]

_SLICE_BYTES = 1 << 20


class Records:
    """Its lists and arrays are equally long, once `read` has ended. A record is a place in them."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = batches
        self.values: list[bytes] = []
        self.keys: list[bytes] = []
        self._ids: list[bytes] = []
        self._senders: list[bytes] = []
        self._arrivals: list[bytes] = []
        self._formats: list[bytes] = []
        self._extra: dict[int, Headers] = {}  # Some records have more headers.
        self.positions = positions_of(batches)

    def read(self) -> Generator[None, None, None]:
        """Take batches in runs that are large enough to decode cheaply, and too small to hold up the reactor."""
        costs = np.cumsum([batch.frames.nbytes + 4096 for batch in self._batches]) // _SLICE_BYTES
        for places in np.split(np.arange(len(costs)), np.flatnonzero(np.diff(costs)) + 1):
            batches = self._batches[places[0] : places[-1] + 1]
            self._ids += _as_uuids(batches)
            for batch in batches:
                self.values += batch.frames["data"].to_pylist()
                self._senders += batch.frames["sender"].dictionary_decode().cast(pa.binary()).to_pylist()
                self._arrivals += batch.frames["arrived"].cast(pa.string()).cast(pa.binary()).to_pylist()
                self._formats += [_format_of(batch.kind)] * len(batch)
            self.read_keys(batches)
            yield

    def size(self, place: int) -> int:
        return len(self.keys[place]) + len(self.values[place])

    def read_keys(self, batches: Sequence[Batch]) -> None:
        """Add the keys of the next few batches, and any extra headers."""
        raise NotImplementedError

    def headers(self, places: Iterable[int]) -> Iterator[Headers]:
        """They have all that rows need besides the message."""
        ids, senders, arrivals, formats, extra = self._ids, self._senders, self._arrivals, self._formats, self._extra
        for at in places:
            headers: Headers = [
                (header.ID, ids[at]),
                (header.SENDER, senders[at]),
                (header.ARRIVED, arrivals[at]),
                (header.FORMAT, formats[at]),
            ]
            yield headers + extra[at] if at in extra else headers

    def published(self, topic: str, refused: Sequence[int]) -> None:
        """This is called once Kafka has acknowledged all records but those at the `refused` places."""


class EventRecords(Records):
    """A VES event is keyed as HV-VES keys it."""

    def __init__(self, metrics: HvVesMetrics, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self._metrics = metrics
        self._arrived = np.concatenate([batch.frames["arrived"].to_numpy() for batch in batches])
        self._stamped = np.zeros(len(self._arrived))  # Each is the event's lastEpochMicrosec.

    def read_keys(self, batches: Sequence[Batch]) -> None:
        keys, stamped = read_keys([batch.frames["data"] for batch in batches])
        self._stamped[len(self.keys) :][: len(keys)] = stamped
        self.keys += keys

    def published(self, topic: str, refused: Sequence[int]) -> None:
        self._metrics.published(topic, np.delete(self._stamped, refused), np.delete(self._arrived, refused))


class FrameRecords(Records):
    """A frame is keyed by its sender, which keeps each sender's in order."""

    def __init__(self, restater: Restater, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self._restater = restater

    def read_keys(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            first = len(self.keys)
            self.keys += self._senders[first : first + len(batch)]
            if "metadata" in batch.frames.schema.names:
                known = enumerate(batch.metadata.to_pylist(), first)
                self._extra |= {at: [(header.METADATA, metadata)] for at, metadata in known if metadata}
            for place, files in self._restater.due(batch).items():
                self._extra.setdefault(first + place, []).append((header.SCHEMA, files))


def _format_of(kind: str) -> bytes:
    """A listener's name, and a VES route's, mean nothing to another collector."""
    return b"ves" if kind.startswith("ves:") else kind.partition("@")[0].removesuffix(":").encode()


def _as_uuids(batches: Sequence[Batch]) -> list[bytes]:
    """Return each message's id as the text of a UUID. It is the same however often the message is sent."""
    digits = np.concatenate([batch.ids() for batch in batches]).astype(">u8").tobytes().hex().encode()
    text = np.full((len(digits) // 32, 36), ord("-"), np.uint8)
    text[:, header.UUID_DIGITS] = np.frombuffer(digits, np.uint8).reshape(-1, 32)
    return text.view("S36").ravel().tolist()
