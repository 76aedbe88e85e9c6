"""Reads one counter from all the bundles of a window, a slab of whole series at a time.

Each entry is thinned by itself, or taken from its block's summary, before the entries of a series are joined. That is
right unless a rule has to look at a step that is no longer there, as when a counter falls between two blocks. So that
is checked, and such entries are read again *whole*.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pbtwist.core.rows import ARRIVED
from pbtwist.series.arrays import (
    HOUR,
    NEVER,
    Hashes,
    Ints,
    Mask,
    Numbers,
    around,
    numbered,
    offsets,
    owners,
    ranges,
    runs,
)
from pbtwist.series.blocks import Block
from pbtwist.series.frames import NANO, Frame, T, column_of, end_to_end, field, joined, numbers, only, whole
from pbtwist.series.groups import MAX_SERIES, Groups, TooManySeries
from pbtwist.series.identity import Keys
from pbtwist.series.linking import chained, find_links
from pbtwist.series.ordered import Ordered, Spans, by_time, ranked, units
from pbtwist.series.thinning import CONTEXT, TAIL, Grid, Thinner, present, skips
from pbtwist.series.views import Condition, View

SLAB_ROWS = 1 << 18
"""A slab of this size stays in the processor's cache."""


_ROWS, _CALM, _HOURLY, _ENDS = range(4)
"""An entry is read from its rows, from just those rows that its times say are needed, or from one of two summaries."""
_CALM_SHARE = 6
"""In a slab, so many rows of a calm entry weigh as much as one of another."""


class Chosen(NamedTuple):
    """Some ascending entries of some rows."""

    rows: Ordered
    spans: Spans
    entries: Ints


class Slab(NamedTuple):
    """The readings of some series, in order of series, time and value. Four arrays have an item for each."""

    times: Ints
    values: Numbers
    series: Ints  # It counts from 0.
    entry: Ints  # This is a place in the arrays of the Readings.
    narrow_entries: Mask

    def narrow(self, readings: Ints) -> Mask:
        """Say which of these readings may wrap."""
        return self.narrow_entries[self.entry[readings]]


class Counted(NamedTuple):
    """A counter has a field for each of its kinds. If one is a decimal, all values are in billionths."""

    fields: Sequence[str]

    @property
    def name(self) -> str:
        return column_of(self.fields[0]).name

    @property
    def in_nanos(self) -> bool:
        return any(column_of(name).kind == "decimal" for name in self.fields)

    @property
    def unit(self) -> int:
        return NANO if self.in_nanos else 1


class Readings:
    """Its arrays have an item for each entry that is needed, in order of series and time."""

    def __init__(
        self,
        view: View,
        counter: Counted,
        window: Grid,
        chosen: Sequence[Chosen],
        groups: Groups,
        narrowing: Condition | None,
        followed: Hashes,
    ) -> None:
        """The `followed` families are read even if the query wants none of their rows here."""
        self._view, self._counter, self._window = view, counter, window
        self._sources = [each.rows for each in chosen]
        parts = _grouped(view, chosen, groups, narrowing)
        family = np.concatenate(
            [each.rows.directory.keys.family[part[0]] for each, part in zip(chosen, parts, strict=True)]
        )
        needed = np.concatenate([part[3] >= 0 for part in parts])
        needed = np.isin(family, np.append(family[needed], followed)) if not needed.all() else needed
        cuts = offsets(np.array([len(part[0]) for part in parts]))
        parts = [tuple(values[needed[cuts[n] : cuts[n + 1]]] for values in part) for n, part in enumerate(parts)]
        keys = Keys.joined([rows.directory.keys.take(part[0]) for rows, part in zip(self._sources, parts, strict=True)])
        columns = zip(*(self._describe(n, *part) for n, part in enumerate(parts)), strict=True)
        source, self._entry, start, count, group, first, last, narrow, way, thin_start, thinned, whole = map(
            np.concatenate, columns
        )

        series = ranked(keys)
        order = np.lexsort([first, series])
        self._series = runs(series[order])  # These are the offsets of each series' entries.
        self._keys = keys.take(order[self._series[:-1]])
        if len(self._keys.key) > MAX_SERIES:
            raise TooManySeries
        self._source, self._entry, self._start, self._count = (
            source[order],
            self._entry[order],
            start[order],
            count[order],
        )
        self._way, self._thin_start, self._thinned = way[order], thin_start[order], thinned[order]
        self.group, self._narrow, self.key = group[order], narrow[order], keys.key[order]
        self._whole = whole[order]
        self._series_of = owners(self._series)
        self._first, self._last = first[order], last[order]
        if len(order) and _any_overlap(self._sources):
            family = numbered(self._keys.family)[0][self._series_of]
            self._whole |= _interleaved(family, self._source, self._first, self._last)

    @property
    def families(self) -> Hashes:
        return self._keys.family

    def cuts(self, most: int) -> list[int]:
        """Return where to cut the window, so that each part keeps about `most` rows and covers in memory."""
        (start, end, width), wanted = self._window, self.group >= 0
        first, last = np.maximum(self._first, start), np.minimum(self._last, end)
        if not (wanted := wanted & (first <= last)).any():
            return []
        first, last, count, group = first[wanted], last[wanted], self._count[wanted], self.group[wanted]
        step = (self._last - self._first + 1)[wanted] / count
        cells = (last - first + 1) / np.maximum(step, width)
        start, end = int(first.min()), int(last.max())
        rows = min(cells.sum(), (group.max() + 1) * ((end - start) / width + 1)) + cells[2 * step > width].sum()
        parts = int(rows // most) + 1
        return sorted(
            cut
            for cut in {(start + (end - start) * n // parts) // width * width for n in range(1, parts)}
            if cut > start
        )

    def slabs(self) -> Iterator[Slab]:
        done = 0
        while done < len(self._keys.key):
            costs = np.where(self._whole | (self._way == _ROWS), self._count, self._thinned)
            weights = np.add.reduceat(costs, self._series[:-1])
            cuts, filled = units(self._keys.family, weights, SLAB_ROWS), offsets(weights)
            while done < len(weights):
                fitting = cuts[filled[cuts].searchsorted(filled[done] + SLAB_ROWS, "right") - 1]
                end = max(fitting, cuts[cuts.searchsorted(done, "right")])
                slab, doubtful = self._slab(done, end)
                if len(doubtful):
                    self._whole[doubtful] = True
                    break
                if len(slab.times):
                    yield slab
                done = end

    def tags(self, entry: int) -> dict[str, object]:
        return self._sources[self._source[entry]].directory.tags.slice(self._entry[entry], 1).to_pylist()[0]

    def _describe(self, source: int, entry: Ints, start: Ints, count: Ints, group: Ints) -> tuple[Numbers, ...]:
        rows, (begin, end, width) = self._sources[source], self._window
        directory = rows.directory
        first, last = directory.first[entry], directory.last[entry]
        way = thin_start = thinned = np.zeros(len(entry), np.int64)
        linked = np.zeros(len(entry), bool)
        if isinstance(rows, Block):
            counter = rows.counter(self._counter.fields)
            linked = counter.linked[entry]
            intact = (count == directory.counts[entry]) & (not rows.expired_until)
            # The summary of hours serves unless the window or a bucket starts or ends within one of them.
            hourly = intact & (counter.hourly[entry] > 0)
            ends = hourly & (self._window.buckets(first) == self._window.buckets(last))
            for cut in (begin, end + 1):
                hourly &= (width == NEVER or width % HOUR == 0) & ((cut % HOUR == 0) | (cut <= first) | (cut > last))
            way = np.select([ends, hourly, intact & counter.calm[entry]], [_ENDS, _HOURLY, _CALM], _ROWS)
            if (flapping := counter.flapping[entry]).any():
                family = directory.keys.family[entry]
                way[np.isin(family, family[flapping & (way == _ROWS)])] = _ROWS
            thin_start = np.where(ends, offsets(counter.ends)[entry], offsets(counter.hourly)[entry])
            thinned = np.select([ends, hourly], [counter.ends[entry], counter.hourly[entry]], count // _CALM_SHARE + 1)
        narrow = self._view.identity.narrow(directory.tags, self._counter.name)[entry]
        return (
            np.full(len(entry), source),
            entry,
            start,
            count,
            group,
            first,
            last,
            narrow,
            way,
            thin_start,
            thinned,
            linked,
        )

    def _slab(self, first: int, end: int) -> tuple[Slab, Ints]:
        """Return the readings of a range of series, and the entries that should have been read whole."""
        entries = np.arange(self._series[first], self._series[end])
        times, values, gaps, counts = self._read(entries)
        entry = np.repeat(entries, counts)
        bounds = offsets(counts)[self._series[first : end + 1] - entries[0]]
        series = owners(bounds)
        if not len(times):
            return Slab(times, values, series, entry, self._narrow), entry
        if (order := by_time(bounds, times, lambda: [values])) is not None:
            later, earlier = order[1:], order[:-1]
            repeats = (
                (times[later] == times[earlier]) & (values[later] == values[earlier]) & (series[1:] == series[:-1])
            )
            gaps[later] |= repeats & gaps[earlier]
            order = order[np.append(True, ~repeats)]
            times, values, gaps, entry, series = times[order], values[order], gaps[order], entry[order], series[order]

        before, after = find_links(times, values, series, self._keys.take(slice(first, end)), self._counter.unit)
        doubtful = entry[_near_gaps(np.append(before, after), gaps, series, TAIL - 1)]
        if len(before):
            family = numbered(self._keys.family[first:end])[0][series]
            doubtful = np.append(doubtful, entry[_gaps_during(before, after, gaps, family, times)])
            order, bounds = chained(series, before, after)
            times, values, gaps, entry, series = times[order], values[order], gaps[order], entry[order], owners(bounds)
        else:
            series = series if np.diff(bounds).all() else owners(runs(series))
        steps = np.flatnonzero(values[1:] < values[:-1])
        falls = steps[series[steps] == series[steps + 1]] + 1
        return Slab(times, values, series, entry, self._narrow), np.append(
            doubtful, entry[_near_gaps(falls, gaps, series, CONTEXT - 1)]
        )

    def _read(self, entries: Ints) -> tuple[Ints, Numbers, Mask, Ints]:
        """Return the thinned readings of these entries, which of them follow a gap, and how many each entry has."""
        way = np.where(self._whole[entries], _ROWS, self._way[entries])
        order = np.argsort((ways := self._source[entries] * 4 + way) << 32 | self._start[entries])
        parts = [self._thin(entries[own], way[own[0]]) for own in np.split(order, runs(ways[order])[1:-1])]
        times, gaps, counts = (np.concatenate([part[n] for part in parts]) for n in (0, 2, 3))
        values = end_to_end([part[1] for part in parts])
        places = np.argsort(order)
        if (places[1:] > places[:-1]).all():
            return times, values, gaps, counts
        rows = ranges(offsets(counts)[places], counts[places])
        return times[rows], values[rows], gaps[rows], counts[places]

    def _thin(self, entries: Ints, way: int) -> tuple[Ints, Numbers, Mask, Ints]:
        """Do as `_read` does, for entries of one source that are all read in one way."""
        rows, fields = self._sources[self._source[entries[0]]], self._counter.fields
        if way == _ROWS or not isinstance(rows, Block):
            return self._thin_rows(rows, entries)
        (name,) = set(fields).intersection(rows.fields)
        if way == _CALM:
            frame, times, gaps, counts = self._thin_alike(rows, name, entries)
        else:
            summary, counts = rows.summary(f"{'ends' if way == _ENDS else 'hourly'} {name}"), self._thinned[entries]
            frame = summary.take(["T", "value", "skips"], self._thin_start[entries], counts)
            times, gaps = whole(frame["T"]).to_numpy(), frame["skips"].to_numpy()
            frame = frame.select(["value"]).rename_columns([name])
        self._view.progress(self._count[entries].sum() if way == _CALM else len(frame))
        return times, numbers(frame, fields, self._counter.in_nanos)[0], gaps, counts

    def _thin_rows(self, rows: Ordered, entries: Ints) -> tuple[Ints, Numbers, Mask, Ints]:
        fields, bounds = self._counter.fields, offsets(counts := self._count[entries])
        frame = rows.rows([T, *fields, *[field(ARRIVED)] * bool(rows.expired_until)], self._start[entries], counts)
        self._view.progress(len(frame))
        if rows.expired_until:
            live = rows.unexpired(frame)
            frame, bounds = frame.filter(live), present(live, bounds, live)[1]
        values, usable = numbers(frame, fields, self._counter.in_nanos)
        times, bounds = present(whole(frame[T]).to_numpy(), bounds, usable)
        if (keep := self._whole[entries]).all():
            return times, values, np.zeros(len(times), bool), np.diff(bounds)
        thinner = Thinner(times, bounds, self._keys.take(self._series_of[entries]), self._window)
        # A block has looked for links where they are in doubt, and other rows keep all that may be.
        kept, counts = thinner.thin(values, keep if isinstance(rows, Block) else keep | thinner.doubtful(values))
        return times[kept], values[kept], skips(kept), counts

    def _thin_alike(self, block: Block, name: str, entries: Ints) -> tuple[Frame, Ints, Mask, Ints]:
        """Calm entries with the same times keep the same readings, so only one of them is thinned."""
        own = self._entry[entries]
        alike, models = numbered(block.timelines[own])
        bounds = offsets(counts := self._count[entries[models]])
        times = block.times(own[models], 0 * models, counts)
        flat, none = np.ones(len(times), np.int8), np.zeros(len(models), bool)
        kept, counts = Thinner(
            times, bounds, block.directory.keys._replace(soft={}).take(own[models]), self._window
        ).thin(flat, none)
        places, counts = ranges(offsets(counts)[alike], counts[alike]), counts[alike]
        rows = kept[places]
        rows += np.repeat(self._start[entries] - bounds[alike], counts)
        return block.pick(name, own, rows, counts), times[kept][places], skips(kept)[places], counts


def _grouped(
    view: View, chosen: Sequence[Chosen], groups: Groups, narrowing: Condition | None
) -> list[tuple[Ints, ...]]:
    """For each of the chosen, return its entries that have readings, with their first rows, counts and groups."""
    fields = list(map(field, groups.columns))
    entries = [each.entries[each.spans.readings[each.entries] > 0] for each in chosen]
    described = [n for n, each in enumerate(chosen) if each.rows.describes(groups.columns)]
    tags = [only(chosen[n].rows.directory.tags, fields).take(entries[n]) for n in described]
    found = np.split(groups.of(joined(tags)), np.cumsum(list(map(len, tags)))[:-1]) if tags else []
    known = dict(zip(described, found, strict=True))
    return [
        (own, rows.directory.bounds[own], rows.directory.counts[own], known[n])
        if n in known
        else _by_rows(view, rows, own, groups, narrowing)
        for n, ((rows, _, _), own) in enumerate(zip(chosen, entries, strict=True))
    ]


def _by_rows(view: View, rows: Ordered, entries: Ints, groups: Groups, narrowing: Condition | None) -> tuple[Ints, ...]:
    """Where the group or the condition is not in the directory, read it, and cut the entries where it changes."""
    bounds, wanted = rows.directory.bounds, np.ones(len(entries), bool)
    if narrowing and rows.describes(narrowing.columns):
        wanted = narrowing.test(rows.directory.tags.take(entries))
    starts, found = [bounds[entries[~wanted]]], [np.full((~wanted).sum(), -1)]
    for begins, counts in rows.in_pieces(entries[wanted], SLAB_ROWS):
        view.progress(counts.sum())
        group = groups.of(rows.rows(list(map(field, groups.columns)), begins, counts))
        firsts = runs(group, owners(offsets(counts)))[:-1]
        starts.append(ranges(begins, counts)[firsts])
        found.append(group[firsts])
    order = np.argsort(start := np.concatenate(starts))
    start, group = start[order], np.concatenate(found)[order]
    entry = bounds.searchsorted(start, "right") - 1
    firsts = runs(entry, group)[:-1]
    start, group, entry = start[firsts], group[firsts], entry[firsts]
    return entry, start, np.minimum(np.append(start[1:], NEVER), bounds[entry + 1]) - start, group


def _any_overlap(sources: Sequence[Ordered]) -> bool:
    extents = sorted((each.directory.first.min(), each.directory.last.max()) for each in sources)
    return any(later[0] <= earlier[1] for earlier, later in pairwise(extents))


def _interleaved(family: Ints, source: Ints, first: Ints, last: Ints) -> Mask:
    """Say which entries are of a family that another source has rows of in the same time, as late rows are.

    Times are rounded to 40 bits and put below their family's number, so that one running maximum serves all families.
    """
    shift = max(0, int(last.max() - first.min()).bit_length() - 40)
    first, last = (family << 40 | times - first.min() >> shift for times in (first, last))
    part, firsts = numbered(family << 32 | source)
    starts, ends = first[firsts], last[firsts]
    np.minimum.at(starts, part, first)
    np.maximum.at(ends, part, last)
    order = np.argsort(starts)
    overlaps = np.zeros(len(order), bool)
    overlaps[order[1:]] = starts[order[1:]] <= np.maximum.accumulate(ends[order])[:-1]
    overlaps[order[:-1]] |= ends[order[:-1]] >= starts[order[1:]]
    return overlaps[part]


def _gaps_during(before: Ints, after: Ints, gaps: Mask, family: Ints, times: Ints) -> Ints:
    """Return the readings that follow a gap during a link of their family. What was left out may undo the link.

    Times go below their family's number as in `_interleaved`.
    """
    times = family << 40 | times - times.min() >> max(0, int(np.ptp(times)).bit_length() - 40)
    order, ends = np.argsort(times[before]), np.flatnonzero(gaps)
    latest = times[before[order]].searchsorted(times[ends], "right") - 1
    return ends[(latest >= 0) & (np.maximum.accumulate(times[after[order]])[latest] >= times[ends - 1])]


def _near_gaps(readings: Ints, gaps: Mask, series: Ints, reach: int) -> Ints:
    """Return the readings that follow a gap, and are so near one of these that a rule may look at the step."""
    readings = np.sort(readings)
    starts = np.maximum(readings - reach + 1, series.searchsorted(series[readings]))
    ends = np.minimum(readings + reach, series.searchsorted(series[readings], "right"))
    near = around(starts, ends, len(gaps))
    return near[gaps[near]]
