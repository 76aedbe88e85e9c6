"""Pairs each reading of a counter with the one before it in its series, like SQL's `lag` but with no full sort.

Rows are sorted a chunk at a time, and each series' last reading is carried from chunk to chunk. That works while no
series goes back in time between chunks, as is usual. If one does, `OutOfOrder` asks for the rows again, sorted.
"""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.ids import ROW_BITS
from pbtwist.query.errors import QueryTooLarge
from pbtwist.query.inputs import CounterFields

MAX_SERIES = 2_000_000
"""Each series holds its tags and its last reading in memory."""

CHUNK_ROWS = 1 << 17
_CHUNK_BYTES = 32 << 20
_MAX_TAG_BYTES = 128 << 20

Integers = npt.NDArray[np.int64]


class OutOfOrder(Exception):
    """The rows must come in order of time and id."""


class Intervals:
    """This adds the fields `series`, and `last_X` for the time and the counter, which are null at a first reading."""

    def __init__(self, counter: CounterFields, schema: pa.Schema, chunk_rows: int = CHUNK_ROWS) -> None:
        self._counter = counter
        self._chunk_rows = chunk_rows
        self._reading = [counter.time, *(name for name in counter.values if name != counter.time)]
        lasts = [schema.field(name).with_name(f"last_{name}") for name in self._reading]
        self.schema = pa.schema([*schema, pa.field("series", pa.int64()), *lasts])

        empty = pa.RecordBatch.from_pylist([], schema)
        self._tags = self._tags_of(empty)  # These are the distinct tags so far. A row's place is its number.
        self._reached = np.empty((3, 0), np.uint64)  # This has the moment of the latest row with each of those.
        self._series = np.empty(0, np.int64)  # The series so far are kept sorted.
        self._readings = empty.select(self._reading)  # This has the latest reading of each of those.

    def of(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        waiting: list[pa.RecordBatch] = []
        count = size = 0
        for batch in batches:
            waiting.append(batch)
            count, size = count + len(batch), size + batch.nbytes
            # The work for a chunk also grows with the series carried, so chunks grow with them.
            if count >= max(self._chunk_rows, 2 * len(self._series)) or size >= _CHUNK_BYTES:
                rows = pa.concat_batches(waiting)
                cut = self._last_message(rows)
                waiting, count, size = [rows[cut:]], 0, 0
                if cut:
                    yield self._pair(rows[:cut])
        if any(map(len, waiting)):
            yield self._pair(pa.concat_batches(waiting))

    def _last_message(self, rows: pa.RecordBatch) -> int:
        """Return the row at which the last message starts. That message may go on in the next batch."""
        _, high, message = self._moments(rows)
        differs = (high != high[-1]) | (message != message[-1])
        return len(rows) - int(differs[::-1].argmax()) if differs.any() else 0

    def _moments(self, rows: pa.RecordBatch) -> list[npt.NDArray[np.uint64]]:
        """Return what orders messages: each row's time, then the two halves of its message's id."""
        time, high, low = (
            rows[name].to_numpy() for name in (self._counter.time, self._counter.id_high, self._counter.id_low)
        )
        return [time.view(np.uint64), high, low >> np.uint64(ROW_BITS)]

    def _pair(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Add each row's series and previous reading, and remember each series' latest reading.

        The carried readings are put after the chunk's own, so one `take` fetches both. Suppose three rows belong to the
        series A, B and A, and only B has a carried reading, which is thus at place 3. Then `order` is [0, 2, 1], and
        `before` is [-1, 3, 0], where -1 becomes null.
        """
        order, series = self._in_series(rows)
        usable = self._usable(rows)[order]
        order, series = order[usable], series[usable]

        readings = pa.concat_batches([rows.select(self._reading), self._readings])
        firsts, lasts = _ends(series)
        carried = np.searchsorted(self._series, series[firsts])
        known = np.append(self._series, -1)[carried] == series[firsts]
        before = np.full(len(rows), -1)
        before[order[1:]] = order[:-1]
        before[order[firsts]] = np.where(known, len(rows) + carried, -1)
        series_of_row = np.zeros(len(rows), np.int64)
        series_of_row[order] = series

        places = np.append(order[lasts], len(rows) + np.arange(len(self._series)))
        self._series, newest = np.unique(np.append(series[lasts], self._series), return_index=True)
        self._readings = readings.take(places[newest])
        if max(len(self._series), len(self._tags)) > MAX_SERIES or self._tags.nbytes > _MAX_TAG_BYTES:
            raise QueryTooLarge(
                "the rate spans too many series; narrow the time range, name a key's value, or declare keys"
            )
        previous = readings.take(pa.array(before, mask=before < 0))
        return pa.record_batch([*rows.columns, series_of_row, *previous.columns], schema=self.schema)

    def _in_series(self, rows: pa.RecordBatch) -> tuple[Integers, Integers]:
        """Return the order that sorts the rows by series and time, and each row's series in that order.

        Rows usually come in order of time, so a stable sort by tags is enough. It is done by sorting each number with
        its place in the low bits: the numbers [1, 0, 1] sort as (0, 1), (1, 0), (1, 2), which gives the order [1, 0,
        2].

        Rows of one message that have equal tags are separate series, told apart by `entry`. It counts from the last row
        that is not tied with the one before: if `tied` is [0, 1, 1, 0, 1], then `entry` is [0, 1, 2, 0, 1].
        """
        numbers = self._number(rows)
        moments = self._moments(rows)
        low = rows[self._counter.id_low].to_numpy()
        packed = np.sort(numbers << 32 | np.arange(len(rows)))  # A stable argsort is several times slower.
        order, tags = packed & 0xFFFFFFFF, packed >> 32
        time = moments[0][order]
        if ((tags[1:] == tags[:-1]) & (time[1:] <= time[:-1])).any():
            order = np.lexsort((low, moments[1], moments[0], numbers))
            high, message = moments[1][order], moments[2][order]
            tied = np.append(False, (tags[1:] == tags[:-1]) & (high[1:] == high[:-1]) & (message[1:] == message[:-1]))
            place = np.arange(len(rows))
            entry = place - np.maximum.accumulate(np.where(tied, 0, place))
        else:
            entry = np.zeros(len(rows), np.int64)

        firsts, lasts = _ends(tags)
        self._reached = np.pad(self._reached, ((0, 0), (0, len(self._tags) - self._reached.shape[1])))
        later = np.zeros(len(firsts), np.bool_)
        for part, reached in zip(moments[::-1], self._reached[::-1], strict=True):
            new, old = part[order[firsts]], reached[tags[firsts]]
            later = (new > old) | (new == old) & later
            reached[tags[lasts]] = part[order[lasts]]
        if not later.all():
            raise OutOfOrder

        series = tags << ROW_BITS | entry
        by_series = np.argsort(series, kind="stable")
        return order[by_series], series[by_series]

    def _tags_of(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        tags = [
            rows[names[0]] if len(names) == 1 else pc.coalesce(*(_comparable(rows[name]) for name in names))
            for names in self._counter.tags
        ]
        return pa.record_batch(tags, [names[0] for names in self._counter.tags])

    def _number(self, rows: pa.RecordBatch) -> Integers:
        """Give rows with equal tags equal numbers, which stay the same from chunk to chunk.

        Each column's dictionary index is one digit of a code. The columns [a, b, a] and [x, x, y] have the indexes [0,
        1, 0] and [0, 0, 1], so the codes are [0, 2, 1], and `_densely` makes those [0, 1, 2]. Arrow numbers values as
        it first meets them, so the known tags keep their numbers by going first. A row has new tags wherever the
        running maximum of the numbers rises.
        """
        known = len(self._tags)
        tags = pa.concat_batches([self._tags, self._tags_of(rows)])
        codes, possible = np.zeros(len(tags), np.int64), 1
        for column in tags.columns:
            encoded = column.dictionary_encode("encode")
            if possible * len(encoded.dictionary) >= 2**63:
                codes, possible = _densely(codes), len(tags)
            codes *= len(encoded.dictionary)
            codes += encoded.indices.to_numpy()
            possible *= len(encoded.dictionary)
        numbers = _densely(codes)
        if numbers.max() >= known:
            self._tags = tags.take(np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1)))
        return numbers[known:]

    def _usable(self, rows: pa.RecordBatch) -> npt.NDArray[np.bool_]:
        kinds = (rows[name] for name in self._counter.values)
        present = (
            pc.is_finite(values).fill_null(False) if values.type == pa.float64() else values.is_valid()
            for values in kinds
        )
        return reduce(pc.or_, present).to_numpy(zero_copy_only=False)


def _comparable(values: pa.Array) -> pa.Array:
    """Return the values as bytes, so that a series outlives a change in the type of its key."""
    return (values if values.type == pa.binary() else values.cast(pa.string())).cast(pa.binary())


def _densely(codes: Integers) -> Integers:
    """Number the codes in order of first appearance: [70, 5, 70] gives [0, 1, 0]."""
    return pa.array(codes).dictionary_encode().indices.to_numpy().astype(np.int64)


def _ends(values: Integers) -> tuple[Integers, Integers]:
    """Return where each run of equal values starts, and where it ends. No value may be negative.

    For example, [4, 4, 7] gives the starts [0, 2] and the ends [1, 2].
    """
    edges = np.flatnonzero(np.diff(values, prepend=-1, append=-1))
    return edges[:-1], edges[1:] - 1
