"""Batches of messages, as Kafka records. A record's value is always the message as it was accepted."""

from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from pbtwist.core.batches import Batch, positions_of
from pbtwist.decoding.ves_headers import read_keys
from pbtwist.hv_ves.metrics import HvVesMetrics

ID_HEADER = "pbtwist-id"
SENDER_HEADER = "pbtwist-sender"
ARRIVED_HEADER = "pbtwist-arrived"
FORMAT_HEADER = "pbtwist-format"
METADATA_HEADER = "pbtwist-metadata"

Headers = list[tuple[str, str | bytes | None]]

_SLICE_BYTES = 1 << 20
_UUID_DIGITS = [place for place in range(36) if place not in (8, 13, 18, 23)]


class Records:
    """Its lists and arrays are equally long, once `read` has ended. A record is a place in them."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = batches
        self.values: list[bytes] = []
        self.keys: list[bytes] = []
        self.ids: list[bytes] = []
        self.positions = positions_of(batches)

    def read(self) -> Generator[None, None, None]:
        """Take batches in runs that are large enough to decode cheaply, and too small to hold up the reactor."""
        costs = np.cumsum([batch.frames.nbytes + 4096 for batch in self._batches]) // _SLICE_BYTES
        for places in np.split(np.arange(len(costs)), np.flatnonzero(np.diff(costs)) + 1):
            batches = self._batches[places[0] : places[-1] + 1]
            self.read_keys(batches)
            self.ids += _as_uuids(batches)
            for batch in batches:
                self.values += batch.frames["data"].to_pylist()
            yield

    def size(self, place: int) -> int:
        return len(self.keys[place]) + len(self.values[place])

    def read_keys(self, batches: Sequence[Batch]) -> None:
        """Add the keys of the next few batches, and whatever the headers will need."""
        raise NotImplementedError

    def headers(self, places: Iterable[int]) -> Iterator[Headers]:
        raise NotImplementedError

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

    def headers(self, places: Iterable[int]) -> Iterator[Headers]:
        return ([(ID_HEADER, self.ids[at])] for at in places)

    def published(self, topic: str, refused: Sequence[int]) -> None:
        self._metrics.published(topic, np.delete(self._stamped, refused), np.delete(self._arrived, refused))


class FrameRecords(Records):
    """A frame is keyed by its sender, which keeps each sender's in order. Its headers have all else that rows need."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self._arrived: list[bytes] = []
        self._formats: list[bytes] = []
        self._metadata: list[bytes] = []

    def read_keys(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self.keys += batch.frames["sender"].dictionary_decode().cast(pa.binary()).to_pylist()
            self._arrived += batch.frames["arrived"].cast(pa.string()).cast(pa.binary()).to_pylist()
            self._formats += [batch.kind.partition("@")[0].removesuffix(":").encode()] * len(batch)
            self._metadata += batch.metadata.to_pylist()

    def headers(self, places: Iterable[int]) -> Iterator[Headers]:
        for at in places:
            headers: Headers = [
                (ID_HEADER, self.ids[at]),
                (SENDER_HEADER, self.keys[at]),
                (ARRIVED_HEADER, self._arrived[at]),
                (FORMAT_HEADER, self._formats[at]),
            ]
            yield [*headers, (METADATA_HEADER, self._metadata[at])] if self._metadata[at] else headers


def _as_uuids(batches: Sequence[Batch]) -> list[bytes]:
    """Return each message's id as the text of a UUID. It is the same however often the message is sent."""
    digits = np.concatenate([batch.ids() for batch in batches]).astype(">u8").tobytes().hex().encode()
    text = np.full((len(digits) // 32, 36), ord("-"), np.uint8)
    text[:, _UUID_DIGITS] = np.frombuffer(digits, np.uint8).reshape(-1, 32)
    return text.view("S36").ravel().tolist()
