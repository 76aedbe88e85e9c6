"""Decoding several batches at once, so that each shape and table is handled once for all of them."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core import ids
from pbtwist.core.errors import Refusal
from pbtwist.core.rows import Rows
from pbtwist.decoding.groups import Format, Indexes, MessageGroup, Opened, Origin, Round, Shape
from pbtwist.journal.packing import STORE, Batch, Reject

GROUP_BYTES = 1 << 20
GROUP_MESSAGES = 16_384


class Decoded(NamedTuple):
    rows: list[Rows]
    refusals: dict[int, Refusal]


class Messages:
    """The messages of some batches, numbered from 0."""

    def __init__(self, batches: Sequence[Batch], opened: Sequence[Opened]) -> None:
        self._batches = batches
        self._starts = np.cumsum([0, *map(len, batches)])
        shapes: dict[Shape | Refusal, int] = {}
        self._shape_of = np.concatenate(
            [
                np.array([shapes.setdefault(shape, len(shapes)) for shape in each.shapes])[each.shape_of]
                for each in opened
            ]
        )
        self._shapes = list(shapes)
        self._data = pa.concat_arrays([each.data for each in opened])
        self._lengths = pc.binary_length(self._data).to_numpy()
        senders = pa.concat_arrays([batch.frames["sender"] for batch in batches])
        self._addresses = senders.dictionary
        self._origin = Origin(
            np.concatenate([each.time for each in opened]),
            np.concatenate([batch.frames["arrived"].to_numpy() for batch in batches]),
            senders.indices.to_numpy(),
            *np.concatenate([ids.message_ids(batch.run, batch.number, len(batch)) for batch in batches], axis=1),
        )

    def __len__(self) -> int:
        return len(self._data)

    def middle(self, first: int, end: int) -> int:
        """Where to cut a range: between batches if it can be, so that a replay cuts a batch at the same places."""
        between = self._starts[(self._starts > first) & (self._starts < end)]
        return int(between[len(between) // 2]) if len(between) else (first + end) // 2

    def decode(self, first: int, end: int, round: Round, skip: Mapping[int, Refusal]) -> Generator[None, None, Decoded]:
        """Make the rows of a range of messages, yielding often. Raises RoundFull if it should be cut in two."""
        decoded = Decoded([], {number: refusal for number, refusal in skip.items() if first <= number < end})
        numbers = np.setdiff1d(np.arange(first, end), list(decoded.refusals), assume_unique=True)
        numbers = numbers[np.argsort(self._shape_of[numbers], kind="stable")]
        for alike in np.split(numbers, np.flatnonzero(np.diff(self._shape_of[numbers])) + 1) if len(numbers) else ():
            shape = self._shapes[self._shape_of[alike[0]]]
            if isinstance(shape, Refusal):
                decoded.refusals.update(dict.fromkeys(alike.tolist(), shape))
                continue
            for which in self._cut(alike):
                group = MessageGroup(round, self._data.take(which), self._origin.take(which), self._addresses)
                yield from shape.unpack(group)
                decoded.rows.extend(group.finish())
                decoded.refusals.update((int(which[place]), refusal) for place, refusal in group.refusals.items())
        return decoded

    def rejects(self, refusals: Mapping[int, Refusal]) -> Generator[None, None, list[Reject]]:
        rejects = []
        numbers = np.array(sorted(refusals), np.int64)
        for batch, start, own in zip(
            self._batches, self._starts, np.split(numbers, np.searchsorted(numbers, self._starts[1:-1])), strict=False
        ):
            data, senders, arrivals = (column.to_pylist() for column in _plain(batch.frames.take(own - start)))
            for number, frame, sender, arrived in zip(own.tolist(), data, senders, arrivals, strict=True):
                refusal = refusals[number]
                rejects.append(Reject(refusal.reason, refusal.detail, sender, arrived, batch.kind, frame, STORE))
            yield
        return rejects

    def _cut(self, numbers: Indexes) -> Iterator[Indexes]:
        work = np.cumsum(self._lengths[numbers] + GROUP_BYTES // GROUP_MESSAGES) // GROUP_BYTES
        return iter(np.split(numbers, np.flatnonzero(np.diff(work)) + 1))


def open_batches(batches: Sequence[Batch], formats: Mapping[str, Format]) -> Generator[None, None, list[Opened]]:
    opened = []
    for batch in batches:
        if format := formats.get(batch.kind.partition(":")[0]):
            opened.append(format.open(batch))
        else:
            refusal = Refusal("unknown_type", f"the settings no longer say how to read {batch.kind}")
            opened.append(Opened.alike(batch, refusal))
        yield
    return opened


def _plain(frames: pa.RecordBatch) -> list[pa.Array]:
    """Arrow is slow to make Python values of a dictionary array."""
    return [frames["data"], frames["sender"].dictionary_decode(), frames["arrived"]]
