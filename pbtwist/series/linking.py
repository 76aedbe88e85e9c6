"""Joins series across a change in a tag that only describes, as "Tags that only describe" in docs/series.md says.

Readings come in order of key and time. `series` gives each one's key, as a place in `keys`. A *link* says that a
reading follows one with another key, and not its own key's last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import (
    NEVER,
    Hashes,
    Ints,
    Mask,
    Numbers,
    by_run_and_time,
    gap,
    numbered,
    offsets,
    order_within,
    owners,
    ranges,
    runs,
)
from pbtwist.series.identity import Keys
from pbtwist.series.intervals import WRAP

PLAUSIBLE = 10
"""A counter runs on if it rises by at most this many times what the steps beside it suggest."""
SLACK = 100
"""A counter that is flat on both sides, such as one of errors, runs on if it rises by at most this."""
SAME_PACE = 1.5
"""Steps that are at most this many times the shortest are of one pace."""
_NEARBY = np.arange(-5, 3)
"""These readings of a key, counted from a change, show how it reports. `thinning` keeps as many at an entry's ends."""


class Scale(NamedTuple):
    """It compares a counter's values. A 32-bit counter's lie on a circle, as the hours of a clock do."""

    unit: int  # This is the value that stands for 1.
    narrow: Mask  # It says for each key whether the counter has 32 bits.

    def may_wrap(self, series: Ints, high: Numbers, low: Numbers) -> Mask:
        """Say where a counter of these keys falls, and may have wrapped. One that is far from the top has not."""
        if not self.narrow.any():
            return np.zeros(len(series), bool)
        turn = float(WRAP * self.unit)
        return self.narrow[series] & (low < high) & (high >= turn / 4) & (high < turn)

    def rise(self, series: Ints, start: Numbers, end: Numbers) -> Numbers:
        """A fall by more than half of the circle is a rise."""
        rise, turn = gap(start, end), float(WRAP * self.unit)
        return rise + turn * (self.may_wrap(series, start, end) & (rise < -turn / 2))

    def in_order(self, series: Ints, first: Numbers, second: Numbers, third: Numbers) -> Mask:
        """Say whether a counter passes the second value on its way from the first to the third."""
        early, late = first <= second, second <= third
        return (early & late) | ((early | late) & self.may_wrap(series, first, third))


def shared(hashes: Hashes) -> Mask:
    """Say which values occur more than once."""
    numbers, _ = numbered(hashes)
    return np.bincount(numbers)[numbers] > 1


def find_links(times: Ints, values: Numbers, series: Ints, keys: Keys, scale: Scale) -> tuple[Ints, Ints]:
    """Return the readings at which links start, and those at which they end. A reading keeps its smallest each way."""
    if not keys.soft or np.diff(np.sort(keys.family)).all():
        return np.empty(0, np.int64), np.empty(0, np.int64)
    before, after = _candidates(times, values, series, keys, scale)
    if not values.all():
        starts, ends = _across_zeros(times, values, series, keys, scale)
        before, after = np.append(before, starts), np.append(after, ends)
    order = np.lexsort([times[after] - times[before], scale.rise(series[before], values[before], values[after])])
    before, after = before[order], after[order]
    smallest = np.intersect1d(numbered(before)[1], numbered(after)[1], assume_unique=True)
    return before[smallest], after[smallest]


def chained(series: Ints, before: Ints, after: Ints) -> tuple[Ints, Ints]:
    """Return the order that puts each linked series together, and the offsets of the series in that order.

    The readings are cut at every link, and each piece points at the piece that it follows. Following the pointers of
    the pointers finds each series' first piece, and how far it is, in a few rounds however long the series is.
    """
    begins = np.append(True, series[1:] != series[:-1])
    begins[after] = True
    begins[before[before + 1 < len(series)] + 1] = True
    starts = np.flatnonzero(begins)
    root, depth = np.arange(len(starts)), np.zeros(len(starts), np.int64)
    following = starts.searchsorted(after)
    root[following], depth[following] = starts.searchsorted(before, "right") - 1, 1
    while (root != root[root]).any():
        root, depth = root[root], depth + depth[root]
    pieces = np.lexsort([depth, root])
    counts = np.diff(starts, append=len(series))[pieces]
    return ranges(starts[pieces], counts), offsets(counts)[runs(root[pieces])]


def _candidates(times: Ints, values: Numbers, series: Ints, keys: Keys, scale: Scale) -> tuple[Ints, Ints]:
    found = [_links_in(times, values, series, *lane, scale) for lane in _lanes(times, values, series, keys)]
    before, after = np.hstack([np.empty((2, 0), np.int64), *map(np.array, found)])
    return before, after


def _across_zeros(times: Ints, values: Numbers, series: Ints, keys: Keys, scale: Scale) -> tuple[Ints, Ints]:
    """Find the links that pass over zeros of either key, as when a tag changes while reports lack the counter."""
    family, zero = numbered(keys.family)[0], values == 0
    has_zeros = np.bincount(family[series[zero]], minlength=len(family)) > 0
    rows = np.flatnonzero(has_zeros[family][series] & ~zero)
    before, after = (rows[each] for each in _candidates(times[rows], values[rows], series[rows], keys, scale))
    passes = np.zeros(len(before), bool)
    for own, beside in (before, np.minimum(before + 1, len(series) - 1)), (after, np.maximum(after - 1, 0)):
        between = (times[before] < times[beside]) & (times[beside] < times[after])
        passes |= between & (series[beside] == series[own]) & (values[beside] == 0)
    return before[passes], after[passes]


def _lanes(times: Ints, values: Numbers, series: Ints, keys: Keys) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Give ways to look at the readings, in each of which some soft tags are free to change, and the others are not.

    Each has some readings, a number that is equal for those which differ only in the free tags, and for each key a
    number that is equal for those in which the same free tags are blank.
    """
    for free in keys.changeable():
        rest = keys.key - sum(keys.soft[name] for name in free)
        rows = np.flatnonzero(shared(rest)[series])
        blanks = sum(keys.blank[name].astype(np.int64) << place % 63 for place, name in enumerate(free))
        yield rows, numbered(rest)[0][series[rows]], np.asarray(blanks)

    # Where a message has several entries whose ids never recur, the smallest counter follows the smallest, and so on.
    # That is tried among those whose other tags are equal, and among all, since one entry's tags may change meanwhile.
    single = np.flatnonzero(((np.bincount(series, minlength=len(keys.key)) == 1) & (keys.ids != 0))[series])
    for alike in (keys.key - keys.ids, keys.family) if len(single) else ():
        rest = numbered(alike)[0][series[single]]
        order = np.lexsort([values[single], times[single], rest])
        rows, rest = single[order], rest[order]
        bounds = runs(rest, times[rows])
        places = np.arange(len(rows)) - bounds[owners(bounds)]
        yield rows, numbered(rest * len(rows) + places)[0], np.zeros(len(keys.key), np.int64)


def _links_in(
    times: Ints, values: Numbers, series: Ints, rows: Ints, lanes: Ints, blanks: Ints, scale: Scale
) -> tuple[Ints, Ints]:
    order: Ints | None = by_run_and_time(lanes, times[rows])
    rows, lanes = rows[order], lanes[order]
    if (order := order_within(runs(lanes), times[rows], lambda: [values[rows]])) is not None:
        rows = rows[order]
    lengths, level = np.diff(times[rows]), values[rows]
    in_lane = lanes[1:] == lanes[:-1]
    # These are about the steps from each reading to the next in its lane, with one more at either end.
    tied = np.pad(in_lane & (lengths == 0), 1)
    onward = level[1:] >= level[:-1]
    falls = np.flatnonzero(in_lane & ~onward)
    onward[falls] = scale.rise(series[rows[falls]], level[falls], level[falls + 1]) > 0
    rising = np.pad(in_lane & (lengths > 0) & onward, 1)
    changes = rising[1:-1] & (np.diff(series[rows]) != 0) & (level[1:] > 0) & ~tied[:-2] & ~tied[2:]
    at = np.flatnonzero(changes)
    if not len(at):
        return at, at

    def own(readings: Ints, step: int | Ints) -> tuple[Ints, Numbers]:
        """Return the time and value of a reading of the same key, so many away. Without one, the time is endless."""
        places = np.clip(readings + step, 0, len(series) - 1)
        exists = (places == readings + step) & (series[places] == series[readings])
        return np.where(exists, times[places], np.sign(step) * NEVER), values[places]

    def rise(steps: Ints) -> Numbers:
        return scale.rise(series[rows[steps]], level[steps], level[steps + 1])

    def contradicted(steps: Ints) -> Mask:
        old, new = rows[steps], rows[steps + 1]
        (last_new, last_value), (next_old, next_value) = own(new, -1), own(old, 1)
        was_higher = (last_new > -NEVER) & (last_new >= own(old, -2)[0])
        was_higher &= ~scale.in_order(series[old], last_value, values[old], values[new])
        lacking = (next_value == 0) & (values[old] != 0)
        stays_lower = (next_old < NEVER) & (next_old <= own(new, 2)[0]) & ~lacking
        stays_lower &= ~scale.in_order(series[old], values[old], values[new], next_value)
        return (series[old] != series[new]) & (was_higher | stays_lower)

    def rate(steps: Ints) -> Numbers:
        """A step between two series that count side by side says nothing of how fast either counts."""
        inside = steps.clip(0, len(lengths) - 1)
        usable = rising[steps + 1] & ~contradicted(inside)
        return np.where(usable, rise(inside) / np.maximum(lengths[inside], 1), -1)

    at = at[~contradicted(at)]
    beside = np.maximum(rate(at - 1), rate(at + 1))
    at = at[rise(at) <= np.where(beside == 0, SLACK * scale.unit, PLAUSIBLE * beside * lengths[at])]
    old, new = rows[at], rows[at + 1]
    recur = (own(new, -1)[0] > -NEVER) | (own(old, 1)[0] < NEVER)
    apart = recur & (blanks[series[old]] == blanks[series[new]])
    nearby = [own(each[apart], _NEARBY[:, None])[0] for each in (old, new)]
    apart[apart] = _alternate(*nearby) | _keep_pace(*nearby)
    if apart.any():
        apart[apart] = ~_in_passing(series, rows, np.array([old[apart], new[apart]])).all(0)
    return old[~apart], new[~apart]


def _in_passing(series: Ints, rows: Ints, readings: Ints) -> Mask:
    """Say which readings are cut off from their key's others, on both sides, by three in a row with another key.

    `rows` has the readings in the order of their lanes. A status that goes up, up, up, down, testing, up, up, up, down,
    testing is down and testing in turn, and yet those are not two series.
    """
    keeps, places = np.diff(series[rows]) == 0, np.zeros(len(series), np.int64)
    places[rows] = np.arange(len(rows))
    middles = np.flatnonzero(keeps[1:] & keeps[:-1]) + 1  # These places have their own key on both sides.
    is_cut_off = np.ones(readings.shape, bool)
    for first, second in (readings - 1, readings), (readings, readings + 1):
        first, second = first.clip(0), second.clip(0, len(series) - 1)
        has_run = middles.searchsorted(places[first], "right") < middles.searchsorted(places[second])
        is_cut_off &= has_run | (first == second) | (series[first] != series[second])
    return is_cut_off


def _alternate(old: Ints, new: Ints) -> Mask:
    """Say where two keys take turns at every reading. Each has a column of `_NEARBY` times for each change."""
    return np.asarray((old <= new).all(0) & (new[:-1] <= old[1:]).all(0))


def _keep_pace(old: Ints, new: Ints) -> Mask:
    """Say where two keys report at one pace in the same time, which shows even if reports are lost or out of turn.

    The values of a tag that only describes don't, since each pauses while the other reports.
    """
    lengths = [np.diff(np.where(np.abs(each) < NEVER, each, np.nan), axis=0) for each in (old, new)]
    longest = SAME_PACE * np.fmin.reduce(np.vstack(lengths))
    at_once = (old[:-1, None] < new[1:]) & (new[:-1] < old[1:, None])
    return (at_once & (lengths[0][:, None] <= longest) & (lengths[1] <= longest)).sum((0, 1)) >= 2
