"""A few operations on numpy arrays, which the rest of the package is written in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Ints = npt.NDArray[Any]
Hashes = npt.NDArray[Any]  # They are unsigned, and have 64 bits.
Mask = npt.NDArray[np.bool_]
Numbers = npt.NDArray[Any]

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
NEVER = 1 << 62
"""This is later than any row's time."""

_ODD = np.uint64(0x9E3779B97F4A7C15)


def offsets(counts: Ints) -> Ints:
    """Return where each of some runs starts, and where the last ends: [2, 3] gives [0, 2, 5]."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=bounds[1:])
    return bounds


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Return ranges of numbers end to end: the starts [5, 20] and the counts [2, 3] give [5, 6, 20, 21, 22]."""
    bounds = offsets(counts)
    numbers = np.repeat(starts - bounds[:-1], counts)
    numbers += np.arange(bounds[-1])
    return numbers


def reordered(values: Numbers, bounds: Ints, order: Ints) -> Numbers:
    """Put runs in another order: [a, b, c] with the offsets [0, 2, 3] and the order [1, 0] gives [c, a, b].

    Arrow copies each run at once if it takes it for a string of bytes, which is several times as fast as indexing.
    """
    buffers = [None, pa.py_buffer(bounds * values.itemsize), pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))]
    taken = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers).take(order)
    return np.frombuffer(taken.buffers()[2], values.dtype, len(values))


def runs(*keys: Numbers) -> Ints:
    """Return the offsets of the runs in which no key changes: [4, 4, 7] gives [0, 2, 3]."""
    changes = np.ones(len(keys[0]) + 1, bool)
    changes[1:-1] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        changes[1:-1] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)


def owners(bounds: Ints) -> Ints:
    """Return the run that each item is in: the offsets [0, 2, 3] give [0, 0, 1]."""
    return np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))


def count_in(mask: Mask, bounds: Ints) -> Ints:
    """Count the true items of each run, which may be empty."""
    return np.diff(np.flatnonzero(mask).searchsorted(bounds))


def any_of(masks: Iterable[Mask], size: int) -> Mask:
    """Say where any of some masks is true. There may be none."""
    return np.any([np.zeros(size, bool), *masks], axis=0)


def numbered(values: Ints) -> tuple[Ints, Ints]:
    """Number values as they first appear, and say where that is: [70, 70, 5, 70] gives [0, 0, 1, 0] and [0, 2].

    Each item writes its place in a hash table, and reads back the earliest that went to its slot. Those that find
    another value there try again with another hash. With many distinct values, this is six times as fast as Arrow.
    """
    places, bits = np.arange(len(values)), len(values).bit_length() + 1
    hashes = values.astype(np.uint64)
    if (width := int(hashes.max(initial=1)).bit_length()) < bits:  # Small numbers are their own slots.
        bits = width
        hashes <<= 64 - bits
    else:
        hashes *= _ODD
    table = np.empty(1 << bits, np.int32)

    def earliest(own: Ints, hashes: Hashes) -> Ints:
        slots = (hashes >> 64 - bits).view(np.int64)
        table[slots[::-1]] = own[::-1]  # Of several writes to one place, the last stays.
        return table.take(slots).astype(np.int64)

    first = earliest(places, hashes)
    left = np.flatnonzero(values.take(first) != values)
    while len(left):
        hashes[left] *= _ODD
        first[left] = earliest(left, hashes[left])
        left = left[values[first[left]] != values[left]]
    firsts = np.flatnonzero(first == places)
    places[firsts] = np.arange(len(firsts))
    return places.take(first), firsts


def among(hashes: Hashes, wanted: Hashes) -> Mask:
    """Do as `np.isin` does, which takes ten times as long where many are wanted."""
    return places_among(hashes, wanted) < len(wanted)


def places_among(hashes: Hashes, wanted: Hashes) -> Ints:
    """Return where each hash first comes among the wanted. If it is not there, that is past their end."""
    numbers, firsts = numbered(np.append(wanted, hashes))
    return firsts[numbers[len(wanted) :]]


def stable_order(numbers: Ints) -> Ints:
    """Do a stable `argsort` of small numbers, several times faster, by sorting each with its place attached."""
    order = numbers << 32
    order |= np.arange(len(numbers))
    order.sort()
    order &= 0xFFFFFFFF
    return order


def by_run_and_time(numbers: Ints, times: Ints) -> Ints:
    """Do a stable sort by small numbers and then times, which is quick where long runs are in order already."""
    if not len(times) or int(numbers.max() + 1) * (span := int(np.ptp(times)) + 1) >= 1 << 63:
        return np.lexsort([times, numbers])
    return np.argsort(numbers * span + (times - times.min()), kind="stable")


def order_within(bounds: Ints, first: Ints, then: Callable[[], Sequence[Numbers]]) -> Ints | None:
    """Return the order that sorts each run by `first` and `then`, or None if `first` rises in all, as is usual."""
    stalls = np.flatnonzero(first[1:] <= first[:-1]) + 1
    run = bounds.searchsorted(stalls, "right") - 1
    if not len(run := run[bounds[run] != stalls]):
        return None
    mixed = run[runs(run)[:-1]]
    order, rows = np.arange(len(first)), ranges(bounds[mixed], counts := np.diff(bounds)[mixed])
    order[rows] = rows[np.lexsort([*(key[rows] for key in then()[::-1]), first[rows], np.repeat(mixed, counts)])]
    return order


def look_up(ascending: Ints, wanted: Ints) -> tuple[Ints, Mask]:
    """Return where each wanted value is or would be, and whether it is there."""
    places = ascending.searchsorted(wanted)
    return places, ascending.take(places, mode="clip") == wanted if len(ascending) else np.zeros(len(wanted), bool)


def around(starts: Ints, ends: Ints, size: int) -> Ints:
    """Return, once each, the places below `size` that are in some range. The ends must not descend."""
    ends = np.clip(ends, 0, size)
    starts = np.minimum(ends, np.maximum(starts, np.append(0, ends[:-1])))
    return ranges(starts, ends - starts)


def portions(weights: Ints, limit: int) -> Iterator[slice]:
    """Cut items into consecutive portions, each of which is within the limit or has a single item."""
    filled, start = offsets(weights), 0
    while start < len(weights):
        end = max(start + 1, int(filled.searchsorted(filled[start] + limit, "right")) - 1)
        yield slice(start, end)
        start = end


def gap(low: Numbers, high: Numbers) -> Numbers:
    """Subtract without overflow, and round only the result."""
    return (high.astype(np.longdouble) - low).astype(float)


def mix(values: Hashes) -> Hashes:
    """Scramble each number, so that a sum of such numbers is as unlikely to recur as any one of them."""
    values = (values ^ values >> 31) * _ODD
    values = (values ^ values >> 29) * np.uint64(0xD6E8FEB86659FD93)
    return values ^ values >> 32
