"""Lists the entries that a window's rates need from all its bundles, and chooses how to read each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import HOUR, NEVER, Hashes, Ints, Mask, among, numbered, offsets, owners, ranges, runs
from pbtwist.series.blocks import Block
from pbtwist.series.frames import Counted, Frame, field, joined, only, plain
from pbtwist.series.groups import Groups
from pbtwist.series.identity import TIES, Keys
from pbtwist.series.ordered import Ordered, Spans, ranked
from pbtwist.series.thinning import Grid
from pbtwist.series.views import Condition, View

_ROWS_AT_ONCE = 1 << 18
_CALM_SHARE = 6
"""So many rows of a calm entry take as much memory as one of another."""


class Way(IntEnum):
    ROWS = 0  # All its rows are read, and then thinned.
    CALM = 1  # Its times say which rows are needed.
    HOURLY = 2  # This and the next are the block's summaries.
    ENDS = 3


class Chosen(NamedTuple):
    """Some ascending entries of some rows."""

    rows: Ordered
    spans: Spans
    entries: Ints


class _Grouped(NamedTuple):
    """Some entries of one source, or parts of them, each of which is in one group and has one number of ties."""

    entry: Ints
    start: Ints
    rows: Ints
    group: Ints
    ties: Ints


@dataclass
class Entries:
    """Each array has an item for each entry. One whose rows are in several groups counts as several."""

    source: Ints  # This is a place among the chosen.
    entry: Ints  # This is a place in that source's directory.
    start: Ints  # This and the next are its rows there.
    rows: Ints
    group: Ints
    ties: Ints
    first: Ints
    last: Ints
    narrow: Mask
    way: Ints
    thin_start: Ints  # This and the next are its rows in the summary that its way uses.
    thinned: Ints
    whole: Mask  # None of its readings may be left out, whatever its way.

    @property
    def costs(self) -> Ints:
        """This is about how many readings each holds in memory."""
        thinned = np.where(self.way == Way.CALM, self.rows // _CALM_SHARE + 1, self.thinned)
        return np.where(self.whole | (self.way == Way.ROWS), self.rows, thinned)

    def cuts(self, window: Grid, most: int) -> list[int]:
        """Return where to cut the window, so that each part keeps about `most` rows and covers in memory."""
        (start, end, width), wanted = window, self.group >= 0
        first, last = np.maximum(self.first, start), np.minimum(self.last, end)
        if not (wanted := wanted & (first <= last)).any():
            return []
        first, last, count, group = first[wanted], last[wanted], self.rows[wanted], self.group[wanted]
        step = (self.last - self.first + 1)[wanted] / count
        cells = (last - first + 1) / np.maximum(step, width)
        start, end = int(first.min()), int(last.max())
        rows = min(cells.sum(), (group.max() + 1) * ((end - start) / width + 1)) + cells[2 * step > width].sum()
        parts = int(rows // most) + 1
        return sorted(
            cut
            for cut in {(start + (end - start) * n // parts) // width * width for n in range(1, parts)}
            if cut > start
        )


def list_entries(
    view: View,
    counter: Counted,
    window: Grid,
    chosen: Sequence[Chosen],
    groups: Groups,
    narrowing: Condition | None,
    followed: Hashes,
) -> tuple[Entries, Ints, Keys]:
    """Return the entries in order of series and time, the offsets of the series, and each series' keys.

    A family is listed if any of its rows is in a group, or it is among the `followed`.
    """
    parts, sources = _grouped(view, chosen, groups, narrowing), [each.rows for each in chosen]
    if any((part.group < 0).any() for part in parts):
        families = [rows.directory.keys.kin[part.entry] for rows, part in zip(sources, parts, strict=True)]
        wanted = np.concatenate([followed, *(own[part.group >= 0] for own, part in zip(families, parts, strict=True))])
        needed = (among(own, wanted) for own in families)
        parts = [_Grouped(*(values[own] for values in part)) for own, part in zip(needed, parts, strict=True)]
    keys = Keys.joined([rows.directory.keys.take(part.entry) for rows, part in zip(sources, parts, strict=True)])
    described = [_describe(view, counter, window, n, sources[n], part) for n, part in enumerate(parts)]
    series = ranked(keys)
    order = np.lexsort([np.concatenate([each.first for each in described]), series])
    entries = Entries(
        *(np.concatenate([getattr(each, own.name) for each in described])[order] for own in fields(Entries))
    )
    bounds = runs(series[order])
    keys = keys.take(order[bounds[:-1]])
    if len(order) and _any_overlap(sources):
        entries.whole |= _interleaved(
            numbered(keys.family)[0][owners(bounds)], entries.source, entries.first, entries.last
        )
    return entries, bounds, keys


def _describe(view: View, counter: Counted, window: Grid, source: int, rows: Ordered, part: _Grouped) -> Entries:
    directory, entry = rows.directory, part.entry
    first, last, none = directory.first[entry], directory.last[entry], np.zeros(len(entry), np.int64)
    if not isinstance(rows, Block):
        narrow = view.identity.narrow(directory.tags, counter.name)[entry]
        return Entries(none + source, *part, first, last, narrow, none, none, none, none > 0)

    known, (start, end, width) = rows.knowledge(counter), window
    intact = (part.rows == directory.counts[entry]) & (not rows.expired_until)
    hourly = intact & (known.hourly[entry] > 0)
    ends = hourly & (window.buckets(first) == window.buckets(last))
    # The summary of hours serves unless the window or a bucket starts or ends within one of them.
    for cut in (start, end + 1):
        hourly &= (width == NEVER or width % HOUR == 0) & ((cut % HOUR == 0) | (cut <= first) | (cut > last))
    way = np.where(intact & known.calm[entry], Way.CALM.value, Way.ROWS.value)
    way[hourly], way[ends] = Way.HOURLY, Way.ENDS
    if (flapping := known.flapping[entry]).any():
        family = directory.keys.family[entry]
        way[among(family, family[flapping & (way == Way.ROWS)])] = Way.ROWS
    thin_start = np.where(ends, offsets(known.ends)[entry], offsets(known.hourly)[entry])
    thinned = np.where(ends, known.ends[entry], known.hourly[entry])
    return Entries(
        none + source, *part, first, last, known.narrow[entry], way, thin_start, thinned, known.linked[entry]
    )


def _grouped(view: View, chosen: Sequence[Chosen], groups: Groups, narrowing: Condition | None) -> list[_Grouped]:
    """For each of the chosen, return its entries that have readings, with their first rows, counts and groups."""
    names = list(map(field, groups.columns))
    entries = [each.entries[each.spans.readings[each.entries] > 0] for each in chosen]
    described = [n for n, each in enumerate(chosen) if each.rows.describes([*groups.columns, TIES])]
    tags, model = list[Frame](), {}  # One day's tags are often just as the last day's, and are then looked at once.
    for n in described:
        own = only(chosen[n].rows.directory.tags, names)
        own = own if len(entries[n]) == len(own) else own.take(entries[n])
        tags += [own] * (not (tags and own.equals(tags[-1])))
        model[n] = len(tags) - 1
    found = np.split(groups.of(joined(tags)), np.cumsum(list(map(len, tags)))[:-1]) if tags else []
    return [
        _Grouped(
            own,
            rows.directory.bounds[own],
            rows.directory.counts[own],
            found[model[n]],
            _ties(rows.directory.tags)[own],
        )
        if n in model
        else _by_rows(view, rows, own, groups, narrowing)
        for n, ((rows, _, _), own) in enumerate(zip(chosen, entries, strict=True))
    ]


def _by_rows(view: View, rows: Ordered, entries: Ints, groups: Groups, narrowing: Condition | None) -> _Grouped:
    """Where the group or the condition is not in the directory, read it, and cut the entries where it changes."""
    bounds, wanted = rows.directory.bounds, np.ones(len(entries), bool)
    if narrowing and rows.describes(narrowing.columns):
        wanted = narrowing.test(rows.directory.tags.take(entries))
    wanted |= not rows.describes([TIES])  # Entries that fail the condition may still hold readings of a series.
    starts, found = [bounds[entries[~wanted]]], [np.full((~wanted).sum(), -1)]
    tied = [_ties(rows.directory.tags)[entries[~wanted]]]
    for begins, counts in rows.in_pieces(entries[wanted], _ROWS_AT_ONCE):
        view.progress(counts.sum())
        frame = rows.rows(list(map(field, [*groups.columns, TIES])), begins, counts)
        group, ties = groups.of(frame), _ties(frame)
        firsts = runs(group, ties, owners(offsets(counts)))[:-1]
        starts.append(ranges(begins, counts)[firsts])
        found.append(group[firsts])
        tied.append(ties[firsts])
    order = np.argsort(start := np.concatenate(starts))
    start, group, ties = start[order], np.concatenate(found)[order], np.concatenate(tied)[order]
    entry = rows.directory.entry_of(start)
    firsts = runs(entry, group, ties)[:-1]
    start, group, entry = start[firsts], group[firsts], entry[firsts]
    return _Grouped(
        entry, start, np.minimum(np.append(start[1:], NEVER), bounds[entry + 1]) - start, group, ties[firsts]
    )


def _ties(frame: Frame) -> Ints:
    if field(TIES) not in frame.column_names:
        return np.ones(len(frame), np.int64)
    return plain(frame, [TIES])[0].fill_null(1).to_numpy()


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
