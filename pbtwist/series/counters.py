"""Works out the rates of one counter, over any range and in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from pbtwist.core.rows import ID_HIGH, ID_LOW, SOURCE, TIME, Column
from pbtwist.series.absences import Absences, Sieve
from pbtwist.series.arrays import DAY, HOUR, SECOND, Hashes, Ints, among, count_in, mix, runs
from pbtwist.series.blocks import Block, Header
from pbtwist.series.confusion import Confusion
from pbtwist.series.deletes import Deletes
from pbtwist.series.entries import Chosen, list_entries
from pbtwist.series.frames import Counted, field, joined
from pbtwist.series.groups import MAX_SERIES, Groups, TooManySeries
from pbtwist.series.identity import Keys
from pbtwist.series.intervals import find_intervals
from pbtwist.series.lives import Lives
from pbtwist.series.ordered import Ordered, Spans, arrange
from pbtwist.series.rates import Adder, Totals
from pbtwist.series.reach import Reach, Reaches
from pbtwist.series.readings import Readings, Slab
from pbtwist.series.shards import Share, bits_of
from pbtwist.series.thinning import Grid
from pbtwist.series.views import PIECE_BYTES, Condition, View
from pbtwist.stores.contract import Bundle

WINDOW_ROWS = 2_000_000
"""A window holds about this many raw rows, and as many rows of the answer."""
_ENTRY_COST, _BLOCK_COST = 48, 62_500
"""An entry of a block's directory takes as much memory as so many raw rows, and so does having a block open."""
_MOST_RAW_ROWS = 16_000_000
"""Raw bundles that overlap in time can't go in different windows, and may have this many rows."""
_MOST_ENTRIES = 8_000_000
"""A window, with what it needs from outside, may have this many entries, which take about 200 bytes each."""

_RAW_OUTSIDE = 2_000_000
_NEW_ENTRIES = 4_000_000
"""In search of readings beyond its range, a query reads this many raw rows, and entries that are new to it."""
_NEARBY, _SCATTERED_OUTSIDE = 900 * SECOND, 200_000
"""Of rows that are nearly each a series of their own, it reads those that are this near, and only so many more."""

RESULTS = {"rate": pa.float64(), "high": pa.int64(), "low": pa.int64(), "real": pa.float64()}
"""An increase is `high` * 2**32 + `low` + `real`. The first two count in the counter's `unit`."""


@dataclass(frozen=True)
class RateQuestion:
    counter: Sequence[Column]  # It has one for each numeric kind.
    grid: Grid
    keys: Sequence[Column]  # These make a group, with the bucket.
    condition: Condition | None = None
    narrowing: Condition | None = None  # It is about tags, and all that meets `condition` meets it.
    increases: bool = True
    window_rows: int = WINDOW_ROWS
    encoded: bool = False  # Keys that are text come as dictionary arrays.


class _Source(NamedTuple):
    rows: Ordered
    spans: Spans


class Rates:
    def __init__(self, view: View, question: RateQuestion) -> None:
        self.warnings: list[str] = []
        view = view.measuring(question.counter[0].name)
        self._view, self._question = view, question
        self._counter = Counted(list(map(field, question.counter)))
        self._groups = Groups(question.keys, question.condition)
        self._followed = np.empty(0, np.uint64)  # These families may have series in a bucket that is carried over.
        self._deletes: Deletes | None = None
        self._shares = [Share()]
        self._confusion = Confusion(view, question.counter)
        self._absences = Absences(self._counter.unit)
        self._sources: LRUCache[Bundle, _Source | None] = LRUCache(4 * PIECE_BYTES, _size)

    def batches(self) -> Iterator[list[pa.Array]]:
        """Give the start of each row's bucket, its keys, and the RESULTS."""
        question, view = self._question, self._view
        whole = view.snapshot.bundles
        if not view.identity.has_one_lot_for_each_series():  # All shards must then be read together.
            whole = view.shards_within()
        bundles = [part for each in whole for part in ([each] if view.in_order(each) else view.sortable(each))]
        grid = _without_last_instant(question.grid, bundles)
        if not any(_overlaps(each, grid) for each in bundles):
            return
        self._shares = Share.all(max([0, *(bits_of(each) for each in bundles if view.in_order(each))]))
        reaches, bundles = self._survey(bundles, grid)
        adder = Adder(grid.width, question.increases)
        for planned in self._windows([each for each in bundles if _overlaps(each, grid)], grid, reaches):
            pending = [planned]
            while pending:
                window = pending.pop()
                # Series are alive in the last instant of the range, even if it has no rows.
                weighed = window._replace(end=question.grid.end) if window.end == grid.end else window
                if cuts := self._add_window(window, weighed, bundles, reaches, adder, is_part=window != planned):
                    adder.start_again()
                    edges = pairwise([window.start, *cuts, window.end + 1])
                    pending += reversed([Grid(start, end - 1, window.width) for start, end in edges])
                    continue
                for totals in adder.finish(weighed, is_last=window.end == grid.end):
                    yield from self._rows(totals)
        self.warnings += self._confusion.warnings()

    def _add_window(
        self, window: Grid, weighed: Grid, bundles: Sequence[Bundle], reaches: Reaches, adder: Adder, is_part: bool
    ) -> list[int]:
        """Give the adder a window's lives. If it turns out to have too many rows of the answer, say where to cut it.

        Any share may show that, since one router may have most of the series. Once work would be wasted, it takes
        twice as many rows.
        """
        if not adder.carries:
            self._groups.clear()
            self._followed = self._followed[:0]
        held, followed, series, lines = dict[Bundle, _Source](), self._followed, 0, max(1, reaches.lines)
        for share, reach in zip(self._shares, reaches, strict=True):
            chosen = self._choose(window, bundles, share, reach, held)
            if chosen and (count := len((readings := self._readings(window, chosen, followed)).keys.key)):
                most = int(self._question.window_rows * max(1 / len(reaches), len(reach) / lines)) + 1
                if len(cuts := readings.entries.cuts(window, most)) > (1 if is_part or series else 0):
                    return cuts
                if (series := series + count) > MAX_SERIES:
                    raise TooManySeries
                self._add(readings, window, weighed, adder)
        if self._absences.judge(window, partial(self._search, bundles, reaches, held)):
            adder.start_again()
            held.clear()
            return self._add_window(window, weighed, bundles, reaches, adder, is_part)
        return []

    def _search(
        self, bundles: Sequence[Bundle], reaches: Reaches, held: Mapping[Bundle, _Source], span: Grid, sieve: Sieve
    ) -> Iterator[tuple[Readings, Grid]]:
        """Search for `Absences`, whatever the query's condition. With no buckets, the shortest summaries serve."""
        view, counter = self._view, self._counter
        for window in self._windows([each for each in bundles if _overlaps(each, span)], span, reaches):
            own = dict(held)
            for share, reach in zip(self._shares, reaches, strict=True):
                if chosen := sieve(self._choose(window, bundles, share, reach, own)):
                    listed = list_entries(view, counter, Grid(), chosen, Groups((), None), None, _NO_HASHES)
                    sources = [each.rows for each in chosen]
                    yield Readings(view, counter, Grid(), sources, *listed, self._deletes_of(sources, window)), window

    def _readings(self, window: Grid, chosen: Sequence[Chosen], followed: Hashes) -> Readings:
        view, counter, sources = self._view, self._counter, [each.rows for each in chosen]
        listed = list_entries(view, counter, window, chosen, self._groups, self._question.narrowing, followed)
        readings = Readings(view, counter, window, sources, *listed, self._deletes_of(sources, window))
        if self._question.condition:
            self._followed = np.append(self._followed, readings.keys.kin[~among(readings.keys.kin, followed)])
        return readings

    def _deletes_of(self, sources: Sequence[Ordered], window: Grid) -> Deletes:
        first = min(int(each.directory.first.min()) for each in sources)
        last = max(window.end, *(int(each.directory.last.max()) for each in sources))
        if not (self._deletes and self._deletes.start <= first and last <= self._deletes.end):  # They may serve again.
            self._deletes = Deletes(self._view, first // HOUR * HOUR, last + HOUR, self._counter.name)
        return self._deletes

    def _survey(self, bundles: Sequence[Bundle], grid: Grid) -> tuple[Reaches, list[Bundle]]:
        """Have the table's Reaches take in the bundles, nearest first. Return them, and those that are near enough."""
        view, near, count = self._view, [], len(self._shares)
        key = view.name, view.variant, self._counter.name, count
        reaches = view.series.remember(key, lambda: (Reaches(count), 0))
        reaches = Reaches(count) if reaches.lines > 4 * MAX_SERIES else reaches
        raw_rows, entries, scattered_rows = _RAW_OUTSIDE, _NEW_ENTRIES, _SCATTERED_OUTSIDE
        with reaches.lock:
            for reach in reaches:
                reach.forget_all_but(bundles)
            for bundle in sorted(bundles, key=lambda each: _distance(each, grid)):
                is_new = bundle not in reaches[-1].known
                if bundle.scattered and _distance(bundle, grid) > _NEARBY:
                    if (scattered_rows := scattered_rows - bundle.rows) < 0:
                        continue
                elif distance := _distance(bundle, grid):
                    if raw_rows < 0 or entries < 0 or reaches.lines > 2 * MAX_SERIES:
                        self.warnings += [_OUT_OF_REACH] * (distance < 7 * DAY)
                        break
                    if not view.in_order(bundle):
                        raw_rows -= bundle.rows
                    elif is_new:
                        entries -= Header.parse(bundle.header).entries
                near.append(bundle)
                if is_new:
                    for share, reach in zip(self._shares, reaches, strict=True):
                        reach.learn(bundle, *_described(self._share_of(bundle, share, {})))
                    view.series.keep(key, reaches, 56 * reaches.lines + 200 * count * len(reaches[0].known))
                    if reaches.lines > 6 * MAX_SERIES:
                        raise TooManySeries
        return reaches, near

    def _windows(self, bundles: Sequence[Bundle], grid: Grid, reaches: Reaches) -> Iterator[Grid]:
        """Cut the range where a bundle starts, and on the hour if that is near, so that summaries serve.

        A window with fewer rows than it needs from outside would save no memory, and be read over and over.
        """
        limit, costs = self._question.window_rows, []
        for bundle in bundles:
            cost = bundle.rows
            if self._view.in_order(bundle):
                header = Header.parse(bundle.header)
                cost = max(
                    _ENTRY_COST * (header.fullest or header.entries) + header.longest, min(bundle.rows, _BLOCK_COST)
                )
            costs.append((max(bundle.first, grid.start), cost, bundle.rows))
        start, filled, rows, previous = grid.start, 0, 0, 0
        for time, cost, own in sorted(costs):
            is_full = filled + cost > limit and time > previous > 0
            if is_full and rows >= sum(reach.context_rows(time) for reach in reaches):
                cut = time // HOUR * HOUR if time // HOUR * HOUR > previous else time
                yield Grid(start, cut - 1, grid.width)
                start, filled, rows = cut, 0, 0
            filled, rows, previous = filled + cost, rows + own, time
        yield grid._replace(start=start)

    def _choose(
        self, window: Grid, bundles: Sequence[Bundle], share: Share, reach: Reach, held: dict[Bundle, _Source]
    ) -> list[Chosen]:
        """Return all that a share has in the window, and what its rates need from outside it."""
        inside = [each for each in bundles if _overlaps(each, window)]
        if sum(each.rows for each in inside if not self._view.in_order(each)) > _MOST_RAW_ROWS:
            raise TooManySeries
        chosen: dict[Bundle, Chosen] = {}
        room = _MOST_ENTRIES

        def choose(bundle: Bundle, which: Ints | slice) -> None:
            nonlocal room
            if part := self._share_of(bundle, share, held):
                if (room := room - len(part.spans.first)) < 0:
                    raise TooManySeries
                chosen[bundle] = part._replace(entries=part.entries[which])
                if not isinstance(part.rows, Block):
                    held[bundle] = _Source(part.rows, part.spans)

        def describe(bundle: Bundle) -> tuple[Keys, Spans]:
            return _described(chosen.get(bundle) or self._share_of(bundle, share, held))

        for bundle in inside:
            choose(bundle, slice(None))
        outside = [each for each in bundles if not _overlaps(each, window)]
        for bundle, which in reach.context(window, list(chosen), outside, describe):
            choose(bundle, which)
        return [chosen[each] for each in sorted(chosen, key=lambda each: each.first)]

    def _share_of(self, bundle: Bundle, share: Share, held: Mapping[Bundle, _Source]) -> Chosen | None:
        """Return a bundle's entries in a share, if it has any. `held` has rows that are not to be sorted again."""
        settled = bits_of(bundle) if self._view.in_order(bundle) else 0
        shard = self._view.shard_with(bundle, share) if settled else bundle
        if not (source := shard and (held.get(shard) or self._source(shard))):
            return None
        return Chosen(*source, entries) if len(entries := share.of(source.rows.directory.keys, settled)) else None

    def _add(self, readings: Readings, window: Grid, weighed: Grid, adder: Adder) -> None:
        for slab in self._absences.slabs(readings):
            intervals = find_intervals(slab.times, slab.values, slab.series, slab.narrow, self._counter.unit)
            self._confusion.note(readings, slab, intervals.confused, window)
            adder.rename(names := _names(readings, slab, window))
            if len(intervals.first):
                adder.add(Lives.of(intervals, slab, readings.entries.group, names), weighed)

    def _rows(self, totals: Totals) -> Iterator[list[pa.Array]]:
        scale, most = self._counter.unit, min(1 << 17, PIECE_BYTES // (64 + self._groups.width) + 1)
        for start in range(0, len(totals.group), most):
            group, bucket, rate, high, low, real = (values[start : start + most] for values in totals)
            times = pa.array(bucket * self._question.grid.width)
            keys = self._groups.keys(group, self._question.encoded)
            yield [times, *keys, *map(pa.array, (rate * SECOND / scale, high, low, real / scale))]

    def _source(self, bundle: Bundle) -> _Source | None:
        """Open a block, or put other rows in order. There may turn out to be none."""
        if bundle in self._sources:
            return self._sources[bundle]
        view, identity, asked = self._view, self._view.identity, [*self._groups.columns, *self._question.counter]
        rows: Ordered | None = view.block(bundle) if view.in_order(bundle) else None
        if not rows:
            columns = {each.key: each for each in (*asked, TIME, ID_HIGH, ID_LOW, *identity.columns)}
            frames, count = [], 0
            with closing(view.frames(bundle, list(columns.values()))) as read:
                for frame in read:
                    frames.append(frame)
                    if (count := count + len(frame)) > _MOST_RAW_ROWS:
                        raise TooManySeries
            describing = [each for each in asked if each.tag and each not in (SOURCE, *identity.columns)]
            rows = arrange(joined(frames), identity, describing, list(map(field, [TIME, *asked]))) if frames else None
        self._sources[bundle] = source = _Source(rows, rows.spans(self._counter)) if rows else None
        return source


_NO_HASHES = np.empty(0, np.uint64)
_NOTHING = (
    Keys(_NO_HASHES, _NO_HASHES, _NO_HASHES, _NO_HASHES, np.empty(0, np.uint16), {}, {}),
    Spans(*[np.empty(0, np.int64)] * 6),
)
_OUT_OF_REACH = (
    "There were too many rows around the time range to search them all, so an interval that starts or ends far outside"
    " it may be missing. If they are not yet compacted, `pbtwist compact` helps."
)


def _described(part: Chosen | None) -> tuple[Keys, Spans]:
    if not part:
        return _NOTHING
    which = part.entries if len(part.entries) < len(part.spans.first) else slice(None)
    return part.rows.directory.keys.take(which), Spans(*(values[which] for values in part.spans))


def _size(source: _Source | None) -> int:
    """Return about the bytes that it holds, but no more than half the room for all."""
    if not source:
        return 1
    rows = source.rows
    held = 2 << 20 if isinstance(rows, Block) else int(rows.directory.bounds[-1]) * (rows.width + 8)
    return min(2 * PIECE_BYTES, held + 2 * rows.directory.nbytes)


def _overlaps(bundle: Bundle, grid: Grid) -> bool:
    return bundle.last >= grid.start and bundle.first <= grid.end


def _distance(bundle: Bundle, grid: Grid) -> int:
    return max(0, grid.start - bundle.last, bundle.first - grid.end)


def _without_last_instant(grid: Grid, bundles: Sequence[Bundle]) -> Grid:
    """A range that ends on the hour has a microsecond of the next. Unless that has rows, summaries can serve."""
    instant = Grid(grid.end, grid.end)
    used = any(not each.header or Header.parse(each.header).on_the_hour for each in bundles if _overlaps(each, instant))
    return grid if used or grid.end % HOUR else grid._replace(end=grid.end - 1)


def _names(readings: Readings, slab: Slab, window: Grid) -> tuple[Hashes, Hashes]:
    """Name each series after its last reading before the window, and again after its last before the next window.

    Two windows thus agree on a series' name, though its tags may have changed on the way.
    """
    bounds = runs(slab.series)
    places = (
        bounds[:-1] + np.maximum(0, count_in(slab.times < window.start, bounds) - 1),
        np.maximum(bounds[:-1], bounds[1:] - 1 - count_in(slab.times > window.end, bounds)),
    )
    before, after = (mix(readings.key_of(slab.entry[at])) + slab.times[at].view(np.uint64) for at in places)
    return before, after
