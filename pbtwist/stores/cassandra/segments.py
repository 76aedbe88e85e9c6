"""Cutting rows into segments, each of which becomes one CQL row.

The cuts and the keys depend only on the rows of one journal batch and on their positions there, and not on which
batches are written together. So a replay overwrites what was written before.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.ids import PLACE_BITS, ROW_BITS
from pbtwist.core.rows import ARRIVED, LATEST_TIME, SYSTEM_COLUMNS, TIME, Column, Rows, TableName, combine
from pbtwist.stores.cassandra.text import INDEXED_KINDS, Encoder

Numbers = npt.NDArray[np.int64]
T = TypeVar("T")

HOUR = 3_600_000_000
DAY = 24 * HOUR
SLOT = HOUR // 12
"""A partition takes the rows that arrive within this time. So it closes by itself, and can then be compacted."""

MAX_ROWS = 512
MAX_BYTES = 128 << 10
"""This bounds a segment, as estimated before encoding. A row larger than this is a segment by itself."""

PART_LENGTH = 256 << 10
"""A text of more characters is spread over several CQL rows, which bounds both a request and a page of results."""

PARTITION_BYTES = 64 << 20
RANGE_WIDTHS = (8192, 512, 32, 4, 1)
"""So many batches share a partition: the most of these for which it stays within PARTITION_BYTES."""

_MOST_AHEAD, _MOST_BEHIND = 366 * DAY, 3660 * DAY
_FEW_ROWS, _FEW_HOURS = 64, 32
_MINUTE = 60_000_000
_NUMBER_BYTES = 16


class BatchRange(NamedTuple):
    """Consecutive batches of one run of one collector."""

    run: int
    first: int
    last: int

    @classmethod
    def around(cls, run: int, batch: int, size: int) -> Self:
        """Return the range to which `size` bytes of a batch go."""
        width = next(width for width in RANGE_WIDTHS if width * size <= PARTITION_BYTES or width == 1)
        return cls(run, first := batch - batch % width, first + width - 1)


class Partition(NamedTuple):
    table: TableName
    hour: int  # It counts hours of `T` since 1970. For strays it counts hours of arrival, down from -1.
    stretch: str  # It names a range of batches and then, except in what format 1 wrote, a slot of arrival time.

    @classmethod
    def of(cls, table: TableName, hour: int, batches: BatchRange, arrived: int) -> Self:
        return cls(table, hour, f"{batches.run:012x}-{batches.first}-{batches.last}-{arrived // SLOT}")

    @property
    def key(self) -> tuple[str, str, int, str]:
        return *self.table, self.hour, self.stretch

    @property
    def day(self) -> "TableDay":
        return TableDay(self.table, self.hour // 24)

    @property
    def times(self) -> tuple[int, int]:
        """No row's `T` can be outside these two."""
        return (self.hour * HOUR, (self.hour + 1) * HOUR - 1) if self.hour >= 0 else (0, LATEST_TIME)

    @property
    def batches(self) -> BatchRange:
        run, first, last, *_ = self.stretch.split("-")
        return BatchRange(int(run, 16), int(first), int(last))

    @property
    def closes(self) -> int:
        """Rows that arrive from this time on go to other partitions."""
        slot = self.stretch.split("-")[3:]
        return (int(slot[0]) + 1) * SLOT if slot else 0


class TableDay(NamedTuple):
    table: TableName
    number: int  # It counts days of `T` since 1970. For strays it counts days of arrival, down from -1.

    @property
    def pile(self) -> int:
        return min(self.number, 0)

    @property
    def key(self) -> tuple[str, str, int]:
        return *self.table, self.number


class Segment(NamedTuple):
    partition: Partition
    batch: int
    places: tuple[int, int]  # These are the lowest and highest places of its rows within the batch.
    times: tuple[int, int]
    arrived: int  # Its retention counts from the arrival of its last row.
    rows: int
    text: str
    terms: set[str]

    @property
    def parts(self) -> list[str]:
        return [self.text[start : start + PART_LENGTH] for start in range(0, len(self.text), PART_LENGTH)]


def cut(parts: Sequence[Rows]) -> Iterator[Segment]:
    """Give the segments of some rows of one table, each encoded as it is asked for."""
    table = parts[0].table
    given = _joined(parts)
    columns = sorted(given, key=_outermost_first)

    time, arrived = given[TIME].to_numpy(), given[ARRIVED].to_numpy()
    positions = np.concatenate([part.positions for part in parts])
    run, (batch, message) = positions["run"], np.divmod(positions["message"], 1 << PLACE_BITS)
    place = message << ROW_BITS | positions["row"]
    # A segment expires as one, and a batch of retried rejects may have arrived over days.
    grouping = [run, batch, _hours(batch, time, arrived), arrived // _MINUTE]
    tags = [_ranks(given[column]) for column in columns if column.tag and column.kind in INDEXED_KINDS]
    order = np.lexsort([place, *reversed(_varying([*grouping, *tags]))])

    filled = np.concatenate([[0], np.cumsum(sum(map(_sizes, given.values()), np.zeros_like(place))[order])])
    changes = {row + 1 for key in _varying(grouping) for row in np.flatnonzero(np.diff(key[order])).tolist()}
    groups = [list(_starts(filled, begin, end)) for begin, end in pairwise([0, *sorted(changes), len(order)])]
    bounds = [*chain.from_iterable(groups), len(order)]
    places, times, arrivals = (_extremes(values[order], bounds[:-1]) for values in (place, time, arrived))
    indexes = pa.array(order)
    encoder = Encoder(table, ((column, given.pop(column).take(indexes)) for column in columns), bounds)

    for first, end in pairwise(accumulate(map(len, groups), initial=0)):
        own_run, own_batch, hour, minute = (int(key[order[bounds[first]]]) for key in grouping)
        size, encoded = _weighed(map(encoder.encode, range(first, end)))
        partition = Partition.of(table, hour, BatchRange.around(own_run, own_batch, size), minute * _MINUTE)
        for n, (text, terms) in enumerate(encoded, first):
            rows = bounds[n + 1] - bounds[n]
            yield Segment(partition, own_batch, places[n], times[n], arrivals[n][1], rows, text, terms)


def in_chunks(items: Iterable[T], size_of: Callable[[T], float], full: float) -> Iterator[list[T]]:
    """Gather the items into lists, each of which ends as soon as its size has reached `full`."""
    chunk, size = [], 0.0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= full:
            yield chunk
            chunk, size = [], 0.0
    if chunk:
        yield chunk


def _hours(batch: Numbers, time: Numbers, arrived: Numbers) -> Numbers:
    """Return the `hour` of each row's partition.

    A partition for each hour of `T` would make each row with a random time a partition, a day and a block of its own.
    So *strays* go by their hour of arrival. They are the rows whose time is years from that, and those of a batch that
    is spread thinly over many hours, other than those within a day of their arrival.
    """
    hours, ahead = time // HOUR, time - arrived
    is_stray = (ahead > _MOST_AHEAD) | (ahead < -_MOST_BEHIND)
    if len(distant := np.flatnonzero((abs(ahead) > DAY) & ~is_stray)) > _FEW_HOURS:
        # An hour fits 27 bits, so this makes one number of a batch and an hour.
        cells = (batch[distant] - batch.min()) << 27 | hours[distant]
        cells, cell_of_row, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        is_thin, batch_of_cell = sizes < _FEW_ROWS, np.unique(cells >> 27, return_inverse=True)[1]
        is_spread = np.bincount(batch_of_cell, is_thin) > _FEW_HOURS
        is_stray[distant] = (is_thin & is_spread[batch_of_cell])[cell_of_row]
    return np.where(is_stray, -1 - arrived // HOUR, hours)


def _weighed(encoded: Iterator[tuple[str, set[str]]]) -> tuple[int, Iterator[tuple[str, set[str]]]]:
    """Return their size, counted only as far as it matters to the range of batches, and the same segments again."""
    size, counted = 0, []
    for text, terms in encoded:
        counted.append((text, terms))
        size += len(text) + sum(map(len, terms))
        if size * RANGE_WIDTHS[-2] > PARTITION_BYTES:
            break
    return size, chain(counted, encoded)


def _joined(parts: Sequence[Rows]) -> dict[Column, pa.Array]:
    columns, table = combine(parts)
    return dict(zip(columns, (values.combine_chunks() for values in table.columns), strict=True))


def _outermost_first(column: Column) -> tuple[bool, int, tuple[str, str]]:
    return column not in SYSTEM_COLUMNS, column.name.count("."), column.key


def _varying(keys: Sequence[npt.NDArray[np.integer]]) -> list[npt.NDArray[np.integer]]:
    return [key for key in keys if key.min() != key.max()]


def _ranks(values: pa.Array) -> npt.NDArray[np.unsignedinteger]:
    """Return numbers that sort as the values do. NumPy sorts them in linear time if they fit 16 bits."""
    distinct = values.dictionary_encode(null_encoding="encode")
    ranks = pc.rank(distinct.dictionary).to_numpy()
    return ranks.astype(np.min_scalar_type(len(ranks)))[distinct.indices.to_numpy()]


def _sizes(values: pa.Array) -> Numbers:
    """Estimate how long each value is as text. A null takes no room."""
    if pa.types.is_list(values.type):
        filled = np.concatenate([[0], np.cumsum(_sizes(values.values))])
        return np.diff(filled[values.offsets.to_numpy()])
    if values.type in (pa.string(), pa.binary()):
        return pc.binary_length(values).fill_null(-3).to_numpy() + 3
    return values.is_valid().to_numpy(zero_copy_only=False) * np.int16(_NUMBER_BYTES)


def _starts(filled: Numbers, start: int, end: int) -> Iterator[int]:
    """Give the row at which each segment of a group begins. `filled` is the running total of the rows' sizes."""
    while start < end:
        yield start
        fitting = int(filled.searchsorted(filled[start] + MAX_BYTES, "right")) - 1
        start = min(start + MAX_ROWS, max(fitting, start + 1))


def _extremes(values: Numbers, starts: list[int]) -> list[tuple[int, int]]:
    lowest, highest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return list(zip(lowest.tolist(), highest.tolist(), strict=True))
