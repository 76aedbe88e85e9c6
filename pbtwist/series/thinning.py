"""Leaves out the readings of a counter that can make no difference to an answer.

Where a counter only rises, the intervals that end in a bucket add up to one, from the last reading before the bucket to
the last in it. So those readings are enough, with the real steps around any place where a rule may have to look closer.
The rules then run on what is left just as they would on all. A block's summary of a counter is its readings thinned to
hours.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import (
    NEVER,
    Ints,
    Mask,
    Numbers,
    around,
    by_run_and_time,
    count_in,
    numbered,
    owners,
    ranges,
    runs,
)
from pbtwist.series.identity import Keys

CONTEXT = 16
"""This many readings stay on each side of a fall. A rule looks eight steps away, and a period five more."""

_HEAD, TAIL = 3, 6
"""So many stay at the ends of an entry: enough to judge a change of tags, and to find the period of a series."""
LONG = 2.5
"""A step is long if it is more than so many times each of the two before it, or each of the two after it."""
_BUSY = 16
"""A family whose key changes more often than once in so many readings is taken to count side by side."""


class Grid(NamedTuple):
    """A time range, both ends included, and the width of its buckets."""

    start: int = 0
    end: int = NEVER - 1
    width: int = NEVER

    def buckets(self, times: Ints) -> Ints:
        """Number each time's bucket. All that is before the range is one bucket, and so is all that is after."""
        numbers = times // self.width
        if len(times) and (times.min() < self.start or times.max() > self.end):
            numbers[times < self.start] = self.start // self.width - 1
            numbers[times > self.end] = self.end // self.width + 1
        return numbers


class Thinner:
    """It thins any counters that were read at these times. `bounds` are the offsets of entries, which may be empty.

    If the readings have been thinned before, `gaps` says which follow some that were left out.
    """

    def __init__(self, times: Ints, bounds: Ints, keys: Keys, grid: Grid, gaps: Mask | None = None) -> None:
        self._bounds = bounds
        counts, steps = np.diff(bounds), np.diff(grid.buckets(times))
        self._keep = keep = np.ones(len(times), bool)
        keep[:-1] = steps != 0
        keep[1:] |= steps > 1  # This is the first after an empty bucket, which has the rate of the step that covers it.
        keep[ranges(bounds[:-1], np.minimum(counts, _HEAD))] = True
        keep[ranges(bounds[1:] - np.minimum(counts, TAIL), np.minimum(counts, TAIL))] = True
        for firsts in long_steps(times, gaps):
            keep[firsts[:, None] + np.arange(4)] = True
        self._ties = times[1:] == times[:-1]
        seams = bounds[1:-1][keys.key[1:] != keys.key[:-1]]
        self._seams = seams[(seams > 0) & (seams < len(times))] - 1
        self.flapping, self._busy = np.zeros((2, len(counts)), bool)
        """It says which entries are of a family whose key changes now and then. Readings near a change stay."""
        if keys.soft:
            self._keep_changes(times, keys)

    def doubtful(self, values: Numbers) -> Mask:
        """Say which entries may have links that thinning would hide: far too many to keep, or across zeros."""
        if not self.flapping.any():
            return self._busy
        zeros, counts = (
            np.bincount(self._family, each) for each in (count_in(values == 0, self._bounds), np.diff(self._bounds))
        )
        return self._busy | (self.flapping & ((zeros > 0) & (zeros < counts))[self._family])

    def _keep_changes(self, times: Ints, keys: Keys) -> None:
        # Schemas may differ on a key's family, and then its first entry decides, as it does for the order of storage.
        counts, series = np.diff(self._bounds), runs(keys.key)
        families, _ = numbered(keys.family[series[:-1]])
        self._family = families[owners(series)]
        several = (np.bincount(families) > 1)[self._family]
        rows, entry = (
            ranges(self._bounds[:-1][several], counts[several]),
            np.repeat(np.flatnonzero(several), counts[several]),
        )
        order = by_run_and_time(self._family[entry], times[rows])
        rows, key, family = rows[order], keys.key[entry[order]], self._family[entry[order]]
        changes = np.flatnonzero((key[1:] != key[:-1]) & (family[1:] == family[:-1]))
        readings = np.bincount(self._family, counts)
        busy = np.bincount(family[changes], minlength=len(readings)) * _BUSY > readings
        self._busy, self.flapping = busy[self._family], several & ~busy[self._family]
        changes = changes[~busy[family[changes]]]
        ends = np.sort(np.append(rows[changes], rows[changes + 1]))
        self._keep[around(ends + 1 - TAIL, ends + TAIL, len(times))] = True

    def thin(self, values: Numbers, whole: Mask) -> tuple[Ints, Ints]:
        """Return the readings that stay, and how many each entry has. The entries that are `whole` keep all."""
        keep, odd = self._keep.copy(), (values[1:] < values[:-1]) | self._ties
        odd[self._seams] = False
        steps = np.flatnonzero(odd)
        keep[around(steps + 1 - CONTEXT, steps + 1 + CONTEXT, len(keep))] = True
        zero = values == 0
        leaves_zero = zero[:-1] > zero[1:]
        keep[:-1] |= leaves_zero
        keep[1:] |= leaves_zero
        keep[2:] |= leaves_zero[:-1]
        keep[ranges(self._bounds[:-1][whole], np.diff(self._bounds)[whole])] = True
        kept = np.flatnonzero(keep)
        return kept, np.diff(kept.searchsorted(self._bounds))


def is_calm(values: Numbers, bounds: Ints) -> Mask:
    """Say which entries neither fall nor leave zero, so that their values make no difference to which readings stay."""
    zero, odd = values == 0, np.zeros(len(values) + 1, bool)
    odd[1:-1] = (values[1:] < values[:-1]) | (zero[:-1] > zero[1:])
    odd[bounds] = False
    return count_in(odd, bounds) == 0


def long_steps(times: Ints, gaps: Mask | None) -> Iterator[Ints]:
    """Give the first readings of any three steps of which the first is long, and then of those whose last is.

    `absences` looks into long steps. One that leads over readings which were left out is not long.
    """
    lengths = np.diff(times)
    twice = 2 * lengths[1:-1]
    for own, far in (0, 2), (2, 0):
        doubles = lengths[own:][: len(twice)] > twice
        at = np.flatnonzero(doubles if gaps is None else doubles > gaps[own + 1 :][: len(twice)])
        yield at[lengths[at + own] > LONG * np.maximum(lengths[at + 1], lengths[at + far])]


def skips(kept: Ints) -> Mask:
    """Say which of the readings that stay follow some that don't."""
    return np.diff(kept, prepend=-1) > 1


def present(times: Ints, bounds: Ints, usable: Mask | None) -> tuple[Ints, Ints]:
    """Return the times and the entries' offsets again, for just the rows that have a reading."""
    if usable is None:
        return times, bounds
    return times[usable], np.append(0, np.cumsum(count_in(usable, bounds)))
