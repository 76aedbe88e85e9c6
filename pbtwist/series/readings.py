"""Reads one counter from all the bundles of a window, a slab of whole series at a time.

Each entry is thinned by itself, or taken from its block's summary, before the entries of a series are joined. That is
right unless a rule has to look at a step that is no longer there, as when a counter falls between two blocks. So that
is checked, and such entries are read again *whole*.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pbtwist.core.rows import ARRIVED, SOURCE
from pbtwist.series.arrays import (
    Hashes,
    Ints,
    Mask,
    Numbers,
    around,
    numbered,
    offsets,
    order_within,
    owners,
    reordered,
    runs,
)
from pbtwist.series.blocks import Block
from pbtwist.series.deletes import Deletes
from pbtwist.series.entries import Entries, Way
from pbtwist.series.frames import Counted, Frame, T, end_to_end, field, numbers, only, unpacked, whole
from pbtwist.series.identity import Keys, senders
from pbtwist.series.linking import Scale, chained, find_links
from pbtwist.series.ordered import Ordered, units
from pbtwist.series.swaps import Tied
from pbtwist.series.thinning import CONTEXT, TAIL, Grid, Thinner, present, skips
from pbtwist.series.views import View

SLAB_ROWS = 1 << 18
"""A slab of this size stays in the processor's cache."""
_SHARED_PAGES = 12
"""A slab reads about so many pages of a block, and entries that are read in different ways lie mixed in them."""


class Slab(NamedTuple):
    """The readings of some series, in order of series, time and value. Five arrays have an item for each."""

    times: Ints
    values: Numbers
    series: Ints  # It counts from 0.
    entry: Ints  # This is a place in the arrays of the Entries.
    gaps: Mask  # This says which follow some that were left out.
    narrow_entries: Mask
    deleted: Ints | None = None  # Each series has the time at which it was deleted, or NEVER.
    moved: tuple[Ints, Ints] | None = None  # `absences` has moved these readings back from these times.

    def narrow(self, readings: Ints) -> Mask:
        """Say which of these readings may wrap."""
        return self.narrow_entries[self.entry[readings]]


class Readings:
    """`series` has the offsets of each series' entries, and `keys` an item for each series."""

    def __init__(
        self,
        view: View,
        counter: Counted,
        window: Grid,
        sources: Sequence[Ordered],
        entries: Entries,
        series: Ints,
        keys: Keys,
        deletes: Deletes,
    ) -> None:
        self._view, self._counter, self._window, self._sources = view, counter, window, sources
        self.entries, self._series, self.keys = entries, series, keys
        self._series_of, self._deletes = owners(series), deletes
        if deletes.columns:
            entries.whole |= self._next_deletes(np.arange(len(entries.first)), entries.first) <= entries.last

    def key_of(self, entries: Ints) -> Hashes:
        return self.keys.key[self._series_of[entries]]

    def kin_of(self, entries: Ints) -> Hashes:
        return self.keys.kin[self._series_of[entries]]

    def sender_of(self, entries: Ints) -> Hashes:
        found, sources = np.empty(len(entries), np.uint64), self.entries.source[entries]
        for source in np.unique(sources).tolist():
            own = np.flatnonzero(sources == source)
            tags = only(self._sources[source].directory.tags, [field(SOURCE)])
            found[own] = senders(tags.take(self.entries.entry[entries[own]]))
        return found

    def slabs(self) -> Iterator[Slab]:
        done = 0
        while done < len(self.keys.key):
            weights = np.add.reduceat(self.entries.costs, self._series[:-1])
            cuts, filled = units(self.keys.kin, weights, SLAB_ROWS), offsets(weights)
            while done < len(weights):
                fitting = cuts[filled[cuts].searchsorted(filled[done] + SLAB_ROWS, "right") - 1]
                end = max(fitting, cuts[cuts.searchsorted(done, "right")])
                slab, doubtful = self._slab(done, end)
                if len(doubtful):
                    self.entries.whole[doubtful] = True
                    break
                if len(slab.times):
                    yield slab
                done = end

    def tags(self, entry: int) -> dict[str, object]:
        directory = self._sources[self.entries.source[entry]].directory
        return directory.tags.slice(self.entries.entry[entry], 1).to_pylist()[0]

    def _next_deletes(self, entries: Ints, times: Ints) -> Ints:
        """Return when each of these entries' series is first deleted after the time given for it."""
        found, sources = np.empty_like(times), self.entries.source[entries]
        for source in np.unique(sources).tolist():
            own = np.flatnonzero(sources == source)
            tags = only(self._sources[source].directory.tags, map(field, self._deletes.columns))
            found[own] = self._deletes.after(tags.take(self.entries.entry[entries[own]]), times[own])
        return found

    def _slab(self, first: int, end: int) -> tuple[Slab, Ints]:
        """Return the readings of a range of series, and the entries that should have been read whole."""
        entries = np.arange(self._series[first], self._series[end])
        times, values, gaps, counts = self._read(entries)
        entry = np.repeat(entries, counts)
        bounds = offsets(counts)[self._series[first : end + 1] - entries[0]]
        series = owners(bounds)
        if not len(times):
            return Slab(times, values, series, entry, gaps, self.entries.narrow), entry
        if (order := order_within(bounds, times, lambda: [values])) is not None:
            later, earlier = order[1:], order[:-1]
            repeats = (
                (times[later] == times[earlier]) & (values[later] == values[earlier]) & (series[1:] == series[:-1])
            )
            gaps[later] |= repeats & gaps[earlier]
            order = order[np.append(True, ~repeats)]
            times, values, gaps, entry, series = times[order], values[order], gaps[order], entry[order], series[order]

        scale = Scale(self._counter.unit, self.entries.narrow[self._series[first:end]])
        before, after = find_links(times, values, series, self.keys.take(slice(first, end)), scale)
        doubtful = entry[_near_gaps(np.append(before, after), gaps, series, TAIL - 1)]
        if len(before):
            family = numbered(self.keys.family[first:end])[0][series]
            doubtful = np.append(doubtful, entry[_gaps_during(before, after, gaps, family, times)])
            order, bounds = chained(series, before, after)
            times, values, gaps, entry, series = times[order], values[order], gaps[order], entry[order], owners(bounds)
        else:
            series = series if np.diff(bounds).all() else owners(runs(series))
        if np.ptp(self.entries.ties[entries]):  # What follows a shift in the order of entries is another series.
            series = owners(runs(series, self.entries.ties[entry]))
        if self.keys.tie is not None:
            place = (self.keys.key - self.keys.family + self.keys.kin)[self._series_of] * (self.entries.ties > 1)
            tied = Tied(times, values, series, place[entry], self.entries.narrow[entry])
            if (unsure := tied.in_doubt()).any():
                doubtful = np.append(doubtful, entry[unsure & gaps])
                order, series = tied.followed(unsure, self._counter.unit)
                times, values, gaps, entry = times[order], values[order], gaps[order], entry[order]
        deleted = None
        if self._deletes.columns:  # What follows a delete is another series.
            deleted = self._next_deletes(entry, times)
            bounds = runs(series, deleted)
            series, deleted = owners(bounds), deleted[bounds[:-1]]
        steps = np.flatnonzero(values[1:] < values[:-1])
        falls = steps[series[steps] == series[steps + 1]] + 1
        doubtful = np.append(doubtful, entry[_near_gaps(falls, gaps, series, CONTEXT - 1)])
        return Slab(times, values, series, entry, gaps, self.entries.narrow, deleted), doubtful

    def _read(self, entries: Ints) -> tuple[Ints, Numbers, Mask, Ints]:
        """Return the thinned readings of these entries, which of them follow a gap, and how many each entry has."""
        way = np.where(self.entries.whole[entries], Way.ROWS, self.entries.way[entries])
        order = np.argsort((ways := self.entries.source[entries] * 4 + way) << 32 | self.entries.start[entries])
        parts, is_last = [], entries[-1] == self._series[-1] - 1
        for source, reads in groupby(np.split(order, runs(ways[order])[1:-1]), lambda own: int(ways[own[0]]) // 4):
            self._sources[source].keep_pages(_SHARED_PAGES)
            parts += [self._thin(entries[own], way[own[0]]) for own in reads]
            self._sources[source].keep_pages(0 if is_last else 1)  # The next slab starts where this one ends.
        times, gaps, counts = (np.concatenate([part[n] for part in parts]) for n in (0, 2, 3))
        values = end_to_end([part[1] for part in parts])
        places = np.argsort(order)
        if (places[1:] > places[:-1]).all():
            return times, values, gaps, counts
        times, values, gaps = (reordered(each, offsets(counts), places) for each in (times, values, gaps))
        return times, values, gaps, counts[places]

    def _thin(self, entries: Ints, way: int) -> tuple[Ints, Numbers, Mask, Ints]:
        """Do as `_read` does, for entries of one source that are all read in one way."""
        rows, fields = self._sources[self.entries.source[entries[0]]], self._counter.fields
        if way == Way.ROWS or not isinstance(rows, Block):
            return self._thin_rows(rows, entries)
        (name,) = set(fields).intersection(rows.fields)
        if way == Way.CALM:
            frame, times, gaps, counts = self._thin_alike(rows, name, entries)
        else:
            summary, counts = (
                rows.summary(f"{'ends' if way == Way.ENDS else 'hourly'} {name}"),
                self.entries.thinned[entries],
            )
            frame = summary.take(["T", "value", "skips"], self.entries.thin_start[entries], counts)
            times, gaps = whole(frame["T"]).to_numpy(), unpacked(whole(frame["skips"]))
            frame = frame.select(["value"]).rename_columns([name])
        self._view.progress(self.entries.rows[entries].sum() if way == Way.CALM else len(frame))
        return times, numbers(frame, self._counter)[0], gaps, counts

    def _thin_rows(self, rows: Ordered, entries: Ints) -> tuple[Ints, Numbers, Mask, Ints]:
        fields, bounds = self._counter.fields, offsets(counts := self.entries.rows[entries])
        frame = rows.rows(
            [T, *fields, *[field(ARRIVED)] * bool(rows.expired_until)], self.entries.start[entries], counts
        )
        self._view.progress(len(frame))
        if rows.expired_until:
            live = rows.unexpired(frame)
            frame, bounds = frame.filter(live), present(live, bounds, live)[1]
        values, usable = numbers(frame, self._counter)
        times, bounds = present(whole(frame[T]).to_numpy(), bounds, usable)
        if (keep := self.entries.whole[entries]).all():
            return times, values, np.zeros(len(times), bool), np.diff(bounds)
        thinner = Thinner(times, bounds, self.keys.take(self._series_of[entries]), self._window)
        # A block has looked for links where they are in doubt, and other rows keep all that may be.
        kept, counts = thinner.thin(values, keep if isinstance(rows, Block) else keep | thinner.doubtful(values))
        return times[kept], values[kept], skips(kept), counts

    def _thin_alike(self, block: Block, name: str, entries: Ints) -> tuple[Frame, Ints, Mask, Ints]:
        """Calm entries with the same times keep the same readings, so only one of them is thinned."""
        own, starts = self.entries.entry[entries], self.entries.start[entries]
        shared = block.shared_times(starts, self.entries.rows[entries])
        keys = block.directory.keys._replace(soft={}).take(own[shared.models])
        flat, none = np.ones(len(shared.times), np.int8), np.zeros(len(shared.models), bool)
        kept, _ = Thinner(shared.times, shared.bounds, keys, self._window).thin(flat, none)
        rows, places, counts = shared.spread(kept, starts)
        return block.pick(name, own, rows, counts), shared.times[kept][places], skips(kept)[places], counts


def _gaps_during(before: Ints, after: Ints, gaps: Mask, family: Ints, times: Ints) -> Ints:
    """Return the readings that follow a gap during a link of their family. What was left out may undo the link.

    Times go below their family's number as where `entries` looks for late rows.
    """
    least, shift = times.min(), max(0, int(np.ptp(times)).bit_length() - 40)
    is_linked = np.bincount(family[before], minlength=family.max() + 1) > 0
    ends = np.flatnonzero(gaps & is_linked.take(family))
    start, end, gap_start, gap_end = (
        family[at] << 40 | times[at] - least >> shift for at in (before, after, ends - 1, ends)
    )
    order = np.argsort(start)
    latest = start[order].searchsorted(gap_end, "right") - 1
    return ends[(latest >= 0) & (np.maximum.accumulate(end[order])[latest] >= gap_start)]


def _near_gaps(readings: Ints, gaps: Mask, series: Ints, reach: int) -> Ints:
    """Return the readings that follow a gap, and are so near one of these that a rule may look at the step."""
    readings = np.sort(readings)
    starts = np.maximum(readings - reach + 1, series.searchsorted(series[readings]))
    ends = np.minimum(readings + reach, series.searchsorted(series[readings], "right"))
    near = around(starts, ends, len(gaps))
    return near[gaps[near]]
