"""Finds each series' latest row that has a value in one column, in each bucket of a time range.

Only *candidates* are kept, which are the newest rows so far of each key and bucket. A block gives them from its
directory and the last rows of its entries, where it can. Then those are dropped whose series was deleted (`deletes`),
or went on under other tags (`succession`).
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pbtwist.core.roles import Role, is_marker, roles_in
from pbtwist.core.rows import ARRIVED, SOURCE, TIME, Column
from pbtwist.series.arrays import (
    NEVER,
    Hashes,
    Ints,
    Mask,
    among,
    any_of,
    count_in,
    mix,
    numbered,
    offsets,
    portions,
    runs,
)
from pbtwist.series.blocks import Block, Header
from pbtwist.series.deletes import Deletes
from pbtwist.series.frames import Counted, Frame, T, expanded_size, field, only, plain, whole
from pbtwist.series.groups import MAX_SERIES, TooManySeries
from pbtwist.series.identity import Keys
from pbtwist.series.succession import CONTEXT, successors
from pbtwist.series.thinning import Grid
from pbtwist.series.views import PIECE_BYTES, Condition, View
from pbtwist.stores.contract import Bundle

_ROWS_AT_ONCE = 1 << 17
_MOST_BYTES = 256 << 20
"""The candidates of one window may take this much memory."""


@dataclass(frozen=True)
class LatestQuestion:
    column: Sequence[Column]  # It has one for each kind.
    grid: Grid
    deciding: Sequence[Column]  # The caller groups the rows by these, or tests them.
    narrowing: Condition | None  # It is about tags. Series that can never meet it may be left out.
    window_rows: int
    now: int  # A value that lasts is not carried into buckets after this time, unless some row is later.


class _Rows(NamedTuple):
    """Each array has an item for each row of the frame."""

    frame: Frame
    times: Ints
    keys: Keys
    lasting: Mask  # Its value holds until it changes.

    def take(self, which: Ints) -> "_Rows":
        return _Rows(self.frame.take(which), self.times[which], self.keys.take(which), self.lasting[which])


class Latest:
    def __init__(self, view: View, question: LatestQuestion) -> None:
        self._question, self._name = question, question.column[0].name
        self._view = view = view.measuring(self._name)
        schemas = [set(each["keys"]) for each in view.identity.described()]
        sure, keys = set.intersection(*schemas), set.union(*schemas)
        narrowing = question.narrowing
        self._narrowing = narrowing if narrowing and {each.name for each in narrowing.columns} <= sure else None
        """A term on any other tag would hide the row that shows a series to meet it no longer."""
        self._by_family = {each.name for each in question.deciding} <= sure
        """All of a family is then in one group, which takes its newest row, so the family may count as one series."""
        self._telling = [
            each for each in view.identity.columns if not self._by_family or each.name in keys or is_marker(each)
        ]
        markers = [each for each in view.identity.columns if is_marker(each)]
        self._changes = [field(each) for each in markers if (Role.CHANGES, TIME.name) in roles_in(each, [TIME.name])]
        self._deletes = Deletes(
            view, 0 if self._changes else question.grid.start, question.grid.end, self._name, replacing=True
        )
        is_in_deletes = any(each.tag or each == TIME for each in question.column)
        self._flags = self._deletes.flags * is_in_deletes
        """The row of a delete has a time and tags too, but they are not those of a report."""
        self._kept = list(dict.fromkeys([*question.column, *question.deciding, *self._deletes.columns, *self._flags]))
        self._bundles = sorted(view.shards_within(), key=lambda each: -each.last)

    def batches(self) -> Iterator[list[pa.Array]]:
        """Give a time in each row's bucket, its deciding columns, its own time, and the column's kinds."""
        grid, lasting = self._question.grid, list[_Rows]()
        if not self._bundles:
            return
        if self._changes and grid.start and grid.width > 1:
            lasting = self._lasting(self._candidates(Grid(0, grid.start - 1)))
        for window in self._windows():
            parts = [*lasting, *self._candidates(window)]
            if parts:
                yield from self._give(parts, window)
            if self._changes and grid.width > 1:
                lasting = self._lasting(parts)
            del parts

    def _windows(self) -> Iterator[Grid]:
        """Cut the range between buckets, so that each part has about `window_rows` candidates."""
        start, end, width = grid = self._question.grid
        if not (bundles := [each for each in self._bundles if each.last >= start and each.first <= end]):
            yield grid
            return
        firsts, lasts = (np.clip(times, start, end) for times in np.array([(b.first, b.last) for b in bundles]).T)
        sizes = []
        for bundle, first, last in zip(bundles, firsts.tolist(), lasts.tolist(), strict=True):
            entries = Header.parse(bundle.header).entries if bundle.header else bundle.rows
            share = (last - first + 1) / (bundle.last - bundle.first + 1)
            sizes.append(min(bundle.rows * share, entries * (last // width - first // width + 1)))
        # A bundle's candidates are taken to be spread evenly over its time. This is how many come before each edge.
        edges = np.unique(np.append(firsts, lasts + 1))
        slopes, each = np.zeros(len(edges)), np.array(sizes) / (lasts + 1 - firsts)
        np.add.at(slopes, edges.searchsorted(firsts), each)
        np.add.at(slopes, edges.searchsorted(lasts + 1), -each)
        before = np.append(0, np.cumsum(np.maximum(0, np.cumsum(slopes)[:-1]) * np.diff(edges)))
        most = self._question.window_rows // 8 + 1
        cuts = np.unique(np.interp(np.arange(most, before[-1], most), before, edges).astype(np.int64) // width * width)
        for first, after in pairwise([start, *cuts[(cuts > start) & (cuts <= end)].tolist(), end + 1]):
            yield Grid(first, after - 1, width)

    def _candidates(self, window: Grid) -> list[_Rows]:
        parts: list[_Rows] = []
        pending = held = 0
        for bundle in self._bundles:
            if bundle.last < window.start or bundle.first > window.end:
                continue
            if self._view.in_order(bundle):
                found = self._from_block(self._view.block(bundle), window, parts)
            else:
                found = self._from_rows(bundle, window, self._kept)
            for rows in found:
                parts.append(rows.take(np.flatnonzero(_newest(rows.keys.key, rows.times, window.width))))
                if (pending := pending + len(parts[-1].times)) > held + _ROWS_AT_ONCE:
                    parts[:] = _only_newest(parts, window.width)
                    pending, held = 0, sum(len(each.times) for each in parts)
                    if held > MAX_SERIES or sum(each.frame.nbytes for each in parts) > _MOST_BYTES:
                        raise TooManySeries
        return self._without_succeeded(_only_newest(parts, window.width), window)

    def _from_rows(self, bundle: Bundle, window: Grid, kept: Sequence[Column]) -> Iterator[_Rows]:
        tested = self._narrowing.columns if self._narrowing else ()
        columns = {each.key: each for each in (TIME, SOURCE, *self._telling, *self._question.column, *kept, *tested)}
        with closing(self._view.frames(bundle, list(columns.values()))) as frames:
            for frame in frames:
                if not len(frame):
                    continue
                times = whole(frame[T]).to_numpy()
                wanted = self._has_value(frame) & (times >= window.start) & (times <= window.end)
                if self._narrowing and wanted.any():
                    wanted &= self._narrowing.test(frame)
                if wanted.any():
                    frame = self._view.identity.marked(frame if wanted.all() else frame.filter(wanted))
                    keys = self._keys(self._view.identity.keys(frame))
                    yield _Rows(
                        only(frame, map(field, [TIME, *kept])), times[wanted], keys, _any_true(frame, self._changes)
                    )

    def _from_block(self, block: Block, window: Grid, known: Sequence[_Rows]) -> Iterator[_Rows]:
        """`known` has candidates from newer bundles, which often leave nothing to read."""
        directory, fields = block.directory, list(map(field, self._kept))
        keys, lasting = self._keys(directory.keys), _any_true(directory.tags, self._changes)
        wanted = self._entries(block, window)
        first, last = np.maximum(directory.first, window.start), np.minimum(directory.last, window.end)
        single = first // window.width == last // window.width
        if known and window.width == NEVER:
            lowest, highest = keys.lot.min(), keys.lot.max()  # A shard has only a narrow range of these.
            near = [(each, (each.keys.lot >= lowest) & (each.keys.lot <= highest)) for each in known]
            numbers, _ = numbered(np.concatenate([keys.key, *(each.keys.key[own] for each, own in near)]))
            latest = np.full(len(numbers), -1)
            np.maximum.at(latest, numbers[len(wanted) :], np.concatenate([each.times[own] for each, own in near]))
            wanted &= last >= latest[numbers[: len(wanted)]]

        def described(frame: Frame, entries: Ints) -> _Rows:
            tags = only(directory.tags, fields)
            for name, values in zip(
                tags.column_names, tags.take(entries).columns if tags.num_columns else (), strict=True
            ):
                frame = frame.append_column(name, values)
            return _Rows(frame, whole(frame[T]).to_numpy(), keys.take(entries), lasting[entries])

        stored = [name for name in block.fields if name in (T, *fields)]
        if len(entries := np.flatnonzero(wanted & single)) and not block.expired_until:
            for some in portions(np.full(len(entries), block.width), PIECE_BYTES // 2):
                frame, settled = self._last_rows(block, entries[some], window, stored)
                wanted[entries[some][settled]] = False
                if settled.any():
                    yield described(frame, entries[some][settled])
        for frame, entries in self._usable_rows(block, np.flatnonzero(wanted), window, stored):
            times = whole(frame[T]).to_numpy()
            bounds = runs(entries, times // window.width)
            newest = np.flatnonzero(times == np.repeat(times[bounds[1:] - 1], np.diff(bounds)))
            yield described(frame.take(newest), entries[newest])

    def _entries(self, block: Block, window: Grid) -> Mask:
        """Say which entries may have a value in the window."""
        directory = block.directory
        wanted = (directory.last >= window.start) & (directory.first <= window.end)
        if block.describes(self._question.column):
            wanted &= self._has_value(directory.tags)
        if self._narrowing and wanted.any() and block.describes(self._narrowing.columns):
            wanted &= self._narrowing.test(directory.tags)
        return wanted

    def _last_rows(self, block: Block, entries: Ints, window: Grid, stored: Sequence[str]) -> tuple[Frame, Mask]:
        """Return the last row in the window of each entry for which that has a value, and a time of its own."""
        directory, name = block.directory, stored[-1]
        reached = directory.counts[entries]
        if is_cut := (cut := directory.last[entries] > window.end).any():
            reached[cut] = _rows_until(block, entries[cut], window.end)
        counts = np.minimum(reached, 2)
        is_counter = len(stored) == 2 and [name] == [*map(field, self._question.column)] and name.endswith("int")
        if is_counter and not is_cut and (ends := block.knowledge(Counted([name])).ends)[entries].min() >= 2:
            # A counter's summary ends with its last readings, and is far shorter than its rows.
            frame = block.summary(f"ends {name}").take(["T", "value"], offsets(ends)[entries + 1] - 2, counts)
            frame = frame.rename_columns(stored)
        else:
            frame = block.rows(stored, directory.bounds[entries] + reached - counts, counts)
        self._view.progress(len(frame))
        times, last = whole(frame[T]).to_numpy(), offsets(counts)[1:] - 1
        settled = ((counts == 1) | (times[last - 1] < times[last])) & (times[last] >= window.start)
        if not block.describes(self._question.column):
            settled &= self._has_value(frame)[last]
        return frame.take(last[settled]), settled

    def _usable_rows(
        self, block: Block, entries: Ints, window: Grid, stored: Sequence[str]
    ) -> Iterator[tuple[Frame, Ints]]:
        """Give the rows of these entries that have a value and are in the window, and each one's entry."""
        own = list(map(field, self._question.column))
        needed = [*stored, *own * (not block.describes(self._question.column))]
        needed += [field(ARRIVED)] * bool(block.expired_until)
        for starts, counts in self._view.block_ranges(block, entries, needed, window.start, window.end):
            frame = block.rows(needed, starts, counts)
            usable = np.ones(len(frame), bool) & block.unexpired(frame)
            if not block.describes(self._question.column):
                usable &= self._has_value(frame)
            if usable.any():
                of = np.repeat(block.directory.entry_of(starts), counts)
                frame = frame.select(stored)
                yield (frame, of) if usable.all() else (frame.filter(usable), of[usable])

    def _has_value(self, frame: Frame) -> Mask:
        found = np.zeros(len(frame), bool)
        for values in only(frame, map(field, self._question.column)).columns:
            found |= ~values.is_null(nan_is_null=True).to_numpy()
        return found

    def _keys(self, keys: Keys) -> Keys:
        """Entries of a message that tie count as one series here. Nor does the column itself tell series apart."""
        soft = {name: part for name, part in keys.soft.items() if name != self._name and not self._by_family}
        family, blank = keys.kin, {name: keys.blank[name] for name in soft}
        return keys._replace(key=sum(soft.values(), family), family=family, soft=soft, blank=blank, tie=None)

    def _without_succeeded(self, parts: list[_Rows], window: Grid) -> list[_Rows]:
        """Drop the candidates whose series has a later row in their bucket, under other tags."""
        if not any(each.keys.soft for each in parts):
            return parts
        keys, times = Keys.joined([each.keys for each in parts]), np.concatenate([each.times for each in parts])
        doubtful = np.flatnonzero(~_newest(keys.family, times, window.width))
        start, end = max(window.start, min(each.first for each in self._bundles)), min(window.end, int(times.max()))
        then = np.full(len(times), NEVER)
        then[doubtful] = successors(self._times, keys.family[doubtful], keys.key[doubtful], times[doubtful], start, end)
        return _those(parts, (then > window.end) | (then // window.width > times // window.width))

    def _times(self, families: Hashes, start: int, end: int) -> Iterator[tuple[Keys, Ints, Ints]]:
        """Give the times of these families' rows that have a value: some keys, each row's place in them, and times."""
        grid = self._question.grid
        window = Grid(max(start, 0 if self._changes else grid.start - CONTEXT), min(end, grid.end))
        for bundle in self._bundles:
            if bundle.last < window.start or bundle.first > window.end:
                continue
            if not self._view.in_order(bundle):
                for rows in self._from_rows(bundle, window, ()):
                    own = np.flatnonzero(among(rows.keys.family, families))
                    places, firsts = numbered(rows.keys.key[own])
                    yield rows.keys.take(own[firsts]), places, rows.times[own]
                continue
            block = self._view.block(bundle)
            keys = self._keys(block.directory.keys)
            entries = np.flatnonzero(self._entries(block, window) & among(keys.family, families))
            for frame, of in self._usable_rows(block, entries, window, [T]):
                yield keys.take(slice(of[0], of[-1] + 1)), of - of[0], whole(frame[T]).to_numpy()

    def _lasting(self, parts: Sequence[_Rows]) -> list[_Rows]:
        """Return the newest of each series, if its value holds until it changes."""
        parts = _only_newest(parts, NEVER)
        return _those(parts, np.concatenate([np.empty(0, bool), *(each.lasting for each in parts)]))

    def _give(self, parts: Sequence[_Rows], window: Grid) -> Iterator[list[pa.Array]]:
        """Give each candidate once for each bucket that it stands for, which is its own unless its value lasts."""
        (start, end, width), deciding = window, self._question.deciding
        times = np.concatenate([each.times for each in parts])
        first = np.maximum(times, start) // width
        last = first.copy()
        if self._changes and width > 1:
            lasting, keys = (np.concatenate(own) for own in zip(*((p.lasting, p.keys.key) for p in parts), strict=True))
            final = min(end, max(self._question.grid.start, self._question.now, self._bundles[0].last)) // width
            until = np.minimum(final, _next_times(keys, times) // width - 1)
            last = np.where(lasting, until, first)
        ended = np.concatenate([self._deletes.after(each.frame, each.times) for each in parts])
        last = np.where(ended <= self._question.grid.end, np.minimum(last, ended // width - 1), last)
        is_delete = np.concatenate([_any_true(each.frame, map(field, self._flags)) for each in parts])
        counts = np.maximum(0, last + 1 - first) * ~is_delete

        for rows, low in zip(parts, offsets(np.array([len(each.times) for each in parts])).tolist(), strict=False):
            filled = offsets(counts[low : low + len(rows.times)])
            size = expanded_size(rows.frame) // len(rows.times) + 1
            for at in range(0, filled[-1], most := max(1, min(_ROWS_AT_ONCE, PIECE_BYTES // size))):
                places = np.arange(at, min(at + most, filled[-1]))
                which = filled.searchsorted(places, "right") - 1
                self._view.progress(0)
                buckets = first[low + which] + places - filled[which]
                frame = rows.frame.take(which)
                yield [
                    pa.array(np.maximum(buckets * width, np.maximum(rows.times[which], start))),
                    *plain(frame, [*deciding, TIME, *self._question.column]),
                ]


def _rows_until(block: Block, entries: Ints, end: int) -> Ints:
    """Count each entry's rows up to a time. Entries often share their times, which are then read once."""
    alike, firsts = numbered(block.timelines[entries])
    models, found = entries[firsts], []
    for some in portions(counts := block.directory.counts[models], 8 * _ROWS_AT_ONCE):
        times = whole(block.rows([T], block.directory.bounds[models[some]], counts[some])[T]).to_numpy()
        found.append(count_in(times <= end, offsets(counts[some])))
    return np.concatenate(found)[alike]


def _any_true(frame: Frame, fields: Iterable[str]) -> Mask:
    flags = (values.cast(pa.bool_()).fill_null(False).to_numpy() for values in only(frame, fields).columns)
    return any_of(flags, len(frame))


def _newest(hashes: Hashes, times: Ints, width: int) -> Mask:
    """Say which rows have the latest time of their hash and bucket."""
    numbers, firsts = numbered(hashes if width == NEVER else hashes + mix((times // width).astype(np.uint64)))
    latest = times[firsts]
    np.maximum.at(latest, numbers, times)
    return times == latest[numbers]


def _only_newest(parts: Sequence[_Rows], width: int) -> list[_Rows]:
    if not parts:
        return []
    hashes, times = np.concatenate([each.keys.key for each in parts]), np.concatenate([each.times for each in parts])
    return _those(parts, _newest(hashes, times, width))


def _those(parts: Sequence[_Rows], keep: Mask) -> list[_Rows]:
    """`keep` has an item for each row of all the parts."""
    masks = np.split(keep, np.cumsum([len(each.times) for each in parts], dtype=int))
    pairs = zip(parts, masks, strict=False)
    return [each if mask.all() else each.take(np.flatnonzero(mask)) for each, mask in pairs if mask.any()]


def _next_times(hashes: Hashes, times: Ints) -> Ints:
    """Return the next later time that each row's hash has, or else a time beyond every bucket."""
    order = np.lexsort([times, hashes])
    bounds = runs(hashes[order], times[order])
    own = order[bounds[:-1]]
    later = np.append(np.where(hashes[own[1:]] == hashes[own[:-1]], times[own[1:]], NEVER), NEVER)
    found = np.empty_like(times)
    found[order] = np.repeat(later, np.diff(bounds))
    return found
