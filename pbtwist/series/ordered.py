"""Rows in order of series and time, wherever they are kept, with a directory of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.ids import ROW_BITS
from pbtwist.core.roles import is_marker
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, Column
from pbtwist.series.arrays import (
    NEVER,
    Ints,
    Mask,
    Numbers,
    numbered,
    offsets,
    order_within,
    owners,
    ranges,
    runs,
    stable_order,
)
from pbtwist.series.frames import (
    Counted,
    Frame,
    T,
    coded,
    column_of,
    compacted,
    distinct,
    field,
    joined,
    longest,
    numbers,
    only,
    whole,
)
from pbtwist.series.identity import ENTRY, TIES, Identity, Keys
from pbtwist.series.thinning import present

_PAGE_BYTES = 1 << 20
_LONG_TAG = 256
"""A tag of more bytes stays in the directory however often it changes, as there it is stored only once."""


class Directory(NamedTuple):
    """An *entry* is a run of rows that have one key and equal tags. Each array has an item for each entry."""

    tags: Frame  # Its fields are dictionary arrays. The rows themselves don't have them.
    bounds: Ints  # These are the offsets of the entries' rows, so there is one more.
    first: Ints
    last: Ints
    keys: Keys

    @property
    def counts(self) -> Ints:
        return np.diff(self.bounds)

    def entry_of(self, rows: Ints) -> Ints:
        """Return the entry that each of these rows is in."""
        return self.bounds.searchsorted(rows, "right") - 1

    @property
    def nbytes(self) -> int:
        return self.tags.get_total_buffer_size() + len(self.first) * (58 + 9 * len(self.keys.soft))


class Spans(NamedTuple):
    """What each entry has of one counter: how many readings and from when to when, and the same without zeros."""

    readings: Ints
    first: Ints
    last: Ints
    nonzero: Ints
    first_nonzero: Ints
    last_nonzero: Ints

    @classmethod
    def of(cls, times: Ints, values: Numbers, bounds: Ints) -> "Spans":
        def span(before: Ints, time_of: Callable[[Ints], Ints]) -> tuple[Ints, Ints, Ints]:
            counts = np.diff(before)
            first, last, some = np.full(len(counts), NEVER), np.full(len(counts), -NEVER), counts > 0
            first[some], last[some] = time_of(before[:-1][some]), time_of(before[1:][some] - 1)
            return counts, first, last

        every = span(bounds, times.take)
        if values.all():
            return cls(*every, *every)
        nonzero = np.flatnonzero(values != 0)
        return cls(*every, *span(nonzero.searchsorted(bounds), lambda places: times[nonzero[places]]))


class Pages:
    """A long frame that is read a page at a time. The last page stays, since reads mostly move forward."""

    def __init__(self, counts: Sequence[int], read: Callable[[int, Sequence[str]], Frame]) -> None:
        self.bounds = offsets(np.array(counts, np.int64))
        self._read = read
        self._kept: dict[tuple[object, ...], Frame] = {}
        self.room = 1

    def take(self, fields: Sequence[str], starts: Ints, counts: Ints) -> Frame:
        """Return the rows of some ranges, which must ascend, and not all be empty."""
        ends, parts = starts + counts, []
        firsts, lasts = ends.searchsorted(self.bounds[:-1], "right"), starts.searchsorted(self.bounds[1:])
        for page in np.flatnonzero(firsts < lasts).tolist():
            own, (low, high) = slice(firsts[page], lasts[page]), self.bounds[page : page + 2]
            begins = np.maximum(starts[own], low) - low
            sizes = np.minimum(ends[own], high) - low - begins
            frame, size = self._page(page, fields), sizes.sum()
            unbroken = begins[-1] + sizes[-1] - begins[0] == size
            parts.append(frame.slice(begins[0], size) if unbroken else frame.take(ranges(begins, sizes)))
        return joined(parts)

    def pick(self, fields: Sequence[str], rows: Ints) -> Frame:
        """Return single rows, of which there must be some, in ascending order."""
        cuts = rows.searchsorted(self.bounds)
        pages = np.flatnonzero(np.diff(cuts)).tolist()
        return joined([self._page(n, fields).take(rows[cuts[n] : cuts[n + 1]] - self.bounds[n]) for n in pages])

    def keep(self, count: int) -> None:
        """Keep no more than so many pages from now on. They are the ones that were read last."""
        self.room = count
        while len(self._kept) > count:
            del self._kept[next(iter(self._kept))]

    def _page(self, page: int, fields: Sequence[str]) -> Frame:
        frame = self._kept.pop(key := (page, *fields), None)
        self._kept[key] = frame = self._read(page, fields) if frame is None else frame
        self.keep(self.room)
        return frame


class Ordered:
    """The rows have `fields`, and also the directory's tags."""

    expired_until = 0
    """If this is set, some rows arrived before it, and must be left out."""

    def __init__(self, directory: Directory, fields: Sequence[str], pages: Pages, width: int) -> None:
        self.directory, self.fields, self.pages = directory, fields, pages
        self.width = width
        """A row takes about this many bytes in memory, without the directory's tags."""

    def rows(self, fields: Sequence[str], starts: Ints, counts: Ints) -> Frame:
        """Return these fields of the rows in some ascending ranges, each of which lies within one entry."""
        wanted = set(fields)
        frame = self._stored([name for name in self.fields if name in wanted] or [T], starts, counts)
        if (tags := only(self.directory.tags, fields)).num_columns:
            entries = np.repeat(self.directory.entry_of(starts), counts)
            for name, values in zip(tags.column_names, tags.take(entries).columns, strict=True):
                frame = frame.append_column(name, values)
        return frame

    def keep_pages(self, count: int) -> None:
        self.pages.keep(count)

    def _stored(self, fields: Sequence[str], starts: Ints, counts: Ints) -> Frame:
        return self.pages.take(fields, starts, counts)

    def spans(self, counter: Counted) -> Spans:
        bounds = self.directory.bounds
        frame = self.rows([T, *counter.fields], bounds[:-1], np.diff(bounds))
        values, usable = numbers(frame, counter)
        times, bounds = present(whole(frame[T]).to_numpy(), bounds, usable)
        return Spans.of(times, values, bounds)

    def in_pieces(self, entries: Ints, most: int) -> Iterator[tuple[Ints, Ints]]:
        """Give the ranges of these entries' rows, `most` rows at a time, however long an entry is."""
        starts, filled = self.directory.bounds[entries], offsets(self.directory.counts[entries])
        for low in range(0, filled[-1], most):
            own = slice(filled.searchsorted(low, "right") - 1, min(filled.searchsorted(low + most), len(entries)))
            begins, ends = np.maximum(filled[own], low), np.minimum(filled[1:][own], low + most)
            yield starts[own] + begins - filled[own], ends - begins

    def tag_width(self, fields: Sequence[str]) -> int:
        """Return the most bytes that the directory's tags among these fields add to a row."""
        return sum(4 + longest(whole(values).dictionary) for values in only(self.directory.tags, fields).columns)

    def unexpired(self, frame: Frame) -> Mask:
        """The frame must have the rows' times of arrival if `expired_until` is set."""
        if not self.expired_until:
            return np.ones(len(frame), bool)
        return whole(frame[field(ARRIVED)]).to_numpy() >= self.expired_until

    def describes(self, columns: Sequence[Column]) -> bool:
        """Say whether the directory is enough to know these columns of every row."""
        return not {*map(field, columns)}.intersection(self.fields)


def arrange(frame: Frame, identity: Identity, describing: Sequence[Column], keep: Sequence[str]) -> Ordered:
    """Put rows in order, in memory. They have the identity's columns, their time and their ids.

    The `describing` columns go in the directory, unless they change too often. Of the rest, `keep` names those to keep.
    """
    frame = identity.marked(frame)
    optional = {*map(field, describing)}.intersection(frame.column_names)
    telling = {*map(field, identity.columns), ENTRY}
    needed = [name for name in frame.column_names if name in telling or is_marker(column_of(name))]
    order, bounds = _in_order(frame, identity, needed)
    times = whole(frame[T]).to_numpy()[order]
    if tied := _count_ties(frame, identity, order, bounds, times):
        entry, ties = tied
        frame, keep = frame.append_column(field(TIES), pa.array(ties, mask=ties == 1)), [*keep, field(TIES)]
        optional.add(field(TIES))
        frame, needed = frame.append_column(ENTRY, pa.array(entry, mask=entry == 0)), [*needed, ENTRY]
        order, bounds = _in_order(frame, identity, needed)
        times = whole(frame[T]).to_numpy()[order]

    series = owners(bounds)
    steady = [
        name
        for name in sorted(optional)
        if len(runs(series, coded(frame.select([name])).take(order))) <= 2 * len(bounds) + len(frame) // 16
        or longest(whole(frame[name]).dictionary_encode().dictionary) > _LONG_TAG
    ]
    tags = frame.select(needed + steady)
    bounds = runs(coded(tags).take(order))
    tags = pa.table(list(map(compacted, tags.take(order[bounds[:-1]]).columns)), tags.column_names)
    directory = Directory(tags, bounds, times[bounds[:-1]], times[bounds[1:] - 1], identity.keys(tags))

    rest = only(frame, [name for name in keep if name not in tags.column_names])
    rest = pa.table(
        [
            whole(values).cast(column_of(name).type)
            for name, values in zip(rest.column_names, rest.columns, strict=True)
        ],
        rest.column_names,
    )
    size = max(1, _PAGE_BYTES * len(rest) // (rest.nbytes + 1))
    counts = np.diff([*range(0, len(rest), size), len(rest)]).tolist()
    pages = Pages(counts, lambda page, fields: rest.select(fields).take(order[page * size :][:size]))
    return Ordered(directory, rest.column_names, pages, rest.nbytes // len(rest) + 1)


def _in_order(frame: Frame, identity: Identity, needed: Sequence[str]) -> tuple[Ints, Ints]:
    """Return the order of the rows by series, time and id, and the offsets of the series in that order."""
    alike, firsts = distinct(tags := frame.select(needed))
    series = ranked(identity.keys(tags.take(firsts))).take(alike)
    order, times = stable_order(series), whole(frame[T]).to_numpy()
    bounds = offsets(np.bincount(series))
    mended = order_within(bounds, times[order], partial(id_halves, frame, order))
    return order if mended is None else order[mended], bounds


def ranked(keys: Keys) -> Ints:
    """Number each key by its place in the order of storage. Rows with equal keys go by the first of them."""
    alike, firsts = numbered(keys.key)
    ranks = np.empty(len(firsts), np.int64)
    ranks[keys.take(firsts).order()] = np.arange(len(firsts))
    return ranks[alike]


def units(family: Ints, weights: Ints, limit: int) -> Ints:
    """Return the offsets of the runs of series that must be worked on together. There is an item for each series.

    That is each family, since its series may be linked. But one that is far over the limit goes 64 series at a time,
    which keeps together those that are most alike.
    """
    bounds = runs(family)
    of = owners(bounds)
    too_large = np.add.reduceat(weights, bounds[:-1]) > 4 * limit
    return runs(of, too_large[of] * ((np.arange(len(of)) - bounds[of]) // 64))


def id_halves(frame: Frame, rows: Ints) -> list[Ints]:
    return [whole(frame[field(half)]).to_numpy()[rows] for half in (ID_HIGH, ID_LOW)]


def _count_ties(frame: Frame, identity: Identity, order: Ints, bounds: Ints, times: Ints) -> tuple[Ints, Ints] | None:
    """Number the rows of each message that have one key and time, and count them. Return None if no two have.

    A row that is stored twice has one id, and gets one number. Deletes come last in a message, and are not counted.
    """
    tied = np.append(False, times[1:] == times[:-1])
    tied[bounds[:-1]] = False
    if not tied.any():
        return None
    high, low = id_halves(frame, order)
    tied[1:] &= (high[1:] == high[:-1]) & (low[1:] >> ROW_BITS == low[:-1] >> ROW_BITS)
    counted = np.cumsum(tied & np.append(False, low[1:] != low[:-1]))
    if not counted[-1]:
        return None
    bounds = np.append(np.flatnonzero(~tied), len(tied))
    numbers = counted - np.repeat(counted[bounds[:-1]], counts := np.diff(bounds))
    highest = np.maximum.reduceat(numbers * ~identity.deleting(frame)[order], bounds[:-1])
    entry, ties = np.empty_like(counted), np.empty_like(counted)
    entry[order], ties[order] = numbers, np.repeat(highest + 1, counts)
    return entry, ties
