"""Journal batches as Kafka records."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from pbtwist.core.ids import message_ids
from pbtwist.decoding.ves_headers import read_keys
from pbtwist.journal.journal import Batch, Reject

SLICE_BYTES = 1 << 20
_UUID_DIGITS = [place for place in range(36) if place not in (8, 13, 18, 23)]


def slices(batches: Sequence[Batch]) -> Iterator[list[Batch]]:
    """Runs of batches that are large enough to decode cheaply, and small enough not to hold up the reactor."""
    run: list[Batch] = []
    size = 0
    for batch in batches:
        run.append(batch)
        size += batch.frames.nbytes + 4096  # a batch costs about as much as that many bytes
        if size >= SLICE_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


class Records:
    """Lists of equal length: a record is a place in them."""

    def __init__(self) -> None:
        self.values: list[bytes] = []
        self.keys: list[bytes] = []
        self.ids: list[bytes] = []
        self._stamped: list[np.ndarray] = []
        self._batches: list[Batch] = []
        self._starts: list[int] = []

    def __len__(self) -> int:
        return len(self.values)

    def extend(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._starts.append(len(self))
            self.values += batch.frames["data"].to_pylist()
        keys, stamped = read_keys([batch.frames["data"] for batch in batches])
        self.keys += keys
        self.ids += _ids(batches)
        self._stamped.append(stamped)
        self._batches += batches

    def size(self, place: int) -> int:
        return len(self.keys[place]) + len(self.values[place])

    def times(self, without: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each record's lastEpochMicrosec and arrival."""
        stamped = np.concatenate(self._stamped)
        arrived = np.concatenate([batch.frames["arrived"].to_numpy() for batch in self._batches])
        return np.delete(stamped, without), np.delete(arrived, without)

    def reject(self, place: int, detail: str, sink: str) -> Reject:
        index = bisect_right(self._starts, place) - 1
        return self._batches[index].reject(place - self._starts[index], "kafka", detail, sink)


def _ids(batches: Sequence[Batch]) -> list[bytes]:
    """Each event's id in the journal, as the text of a UUID. It is the same however often the event is sent."""
    halves = np.concatenate([np.column_stack(message_ids(each.run, each.number, len(each))) for each in batches])
    text = np.full((len(halves), 36), ord("-"), np.uint8)
    text[:, _UUID_DIGITS] = np.frombuffer(halves.astype(">u8").tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    return text.view("S36").ravel().tolist()
