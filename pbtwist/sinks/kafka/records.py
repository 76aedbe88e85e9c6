"""Batches of VES events, as Kafka records."""

from collections.abc import Generator, Sequence

import numpy as np

from pbtwist.core.batches import Batch, positions_of
from pbtwist.decoding.ves_headers import read_keys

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
        self.arrived = np.concatenate([batch.frames["arrived"].to_numpy() for batch in batches])
        self.stamped = np.zeros(len(self.arrived))  # Each is the event's lastEpochMicrosec.

    def read(self) -> Generator[None, None, None]:
        """Take batches in runs that are large enough to decode cheaply, and too small to hold up the reactor."""
        costs = np.cumsum([batch.frames.nbytes + 4096 for batch in self._batches]) // _SLICE_BYTES
        for places in np.split(np.arange(len(costs)), np.flatnonzero(np.diff(costs)) + 1):
            batches = self._batches[places[0] : places[-1] + 1]
            keys, stamped = read_keys([batch.frames["data"] for batch in batches])
            self.stamped[len(self.keys) :][: len(keys)] = stamped
            self.keys += keys
            self.ids += _as_uuids(batches)
            for batch in batches:
                self.values += batch.frames["data"].to_pylist()
            yield

    def size(self, place: int) -> int:
        return len(self.keys[place]) + len(self.values[place])


def _as_uuids(batches: Sequence[Batch]) -> list[bytes]:
    """Return each event's id as the text of a UUID. It is the same however often the event is sent."""
    digits = np.concatenate([batch.ids() for batch in batches]).astype(">u8").tobytes().hex().encode()
    text = np.full((len(digits) // 32, 36), ord("-"), np.uint8)
    text[:, _UUID_DIGITS] = np.frombuffer(digits, np.uint8).reshape(-1, 32)
    return text.view("S36").ravel().tolist()
