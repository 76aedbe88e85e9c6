"""Follows entries of a message that tie when they change places, as "Which rows make a series" in docs/series.md says.

Such entries go by their order. If they change places, one of them seems to fall and another to leap. So where one
falls, the smallest counter is taken to follow the smallest, and so on, provided that none falls then. Where that fails,
as when one of them lacks the counter just then, the fall and the leap each start a new series.
"""

from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import Hashes, Ints, Mask, Numbers, among, gap, mix, numbered, owners, runs
from pbtwist.series.intervals import WRAP
from pbtwist.series.linking import chained
from pbtwist.series.overlaps import inside

NARROW_RISE = 1 << 26
"""Fast 32-bit counters that wrap may fit in another order by chance, so together they may rise by only this much."""


class Tied(NamedTuple):
    """Each array has an item for each reading, in order of series and time."""

    times: Ints
    values: Numbers
    series: Ints
    place: Hashes  # It is equal for entries that tie with each other, and is 0 for any other.
    narrow: Mask

    def in_doubt(self) -> Mask:
        """Say which readings are of entries that tie with one which falls."""
        place = self.place[1:]
        falls = (self.series[1:] == self.series[:-1]) & (self.values[1:] < self.values[:-1]) & (place != 0)
        return among(self.place, place[falls])

    def followed(self, doubtful: Mask, unit: int) -> tuple[Ints, Ints]:
        """Return the order that puts each counter's readings together, and the series in that order."""
        order, bounds = chained(self.series, *self._matches(doubtful, unit))
        matched = Tied(*(values[order] for values in self))._replace(series=owners(bounds))
        leaps = np.cumsum(np.bincount(matched._leaps(doubtful[order], unit), minlength=len(order)))
        return order, owners(runs(matched.series, leaps))

    def _matches(self, doubtful: Mask, unit: int) -> tuple[Ints, Ints]:
        """Return the starts and the ends of links. The counts 5, 900 and then 910, 6 link 5 to 6, and 900 to 910."""
        values, steps = self.values, np.flatnonzero((self.series[1:] == self.series[:-1]) & doubtful[1:])
        old, new = (mix(self.place[at] + self.times[at].view(np.uint64)) for at in (steps, steps + 1))
        sets, firsts = numbered(mix(old) + new)

        def anywhere(mask: Mask) -> Mask:
            return (np.bincount(sets, mask, len(firsts)) > 0)[sets]

        falling = anywhere(values[steps + 1] < values[steps])
        order = np.flatnonzero(falling)[np.argsort(sets[falling], kind="stable")]
        steps, sets = steps[order], sets[order]
        before, after = (each[np.lexsort([values[each], sets])] for each in (steps, steps + 1))
        rises = gap(values[before], values[after])
        # Any integer that pbtwist 0.1.0 stored counts as narrow, but a value above 32 bits shows that it is not.
        narrow = self.narrow[steps] & ~anywhere(values[steps] >= WRAP * unit)
        fits = ~anywhere((rises < 0) | (narrow & (np.bincount(sets, rises)[sets] > NARROW_RISE * unit)))
        return before[fits], after[fits]

    def _leaps(self, doubtful: Mask, unit: int) -> Ints:
        """Return the ends of the steps, over any zeros, in which one entry falls from a value and one reaches it."""
        times, values, rows = self.times, self.values, np.flatnonzero(doubtful & (self.values != 0))
        within = self.series[rows[1:]] == self.series[rows[:-1]]
        old, new = rows[:-1][within], rows[1:][within]
        rise, place = gap(values[old], values[new]), self.place[new]
        may_wrap = self.narrow[old] & (values[old] < WRAP * unit) & (rise < -WRAP * unit / 2)
        falls = np.flatnonzero((rise < 0) & ~may_wrap)
        found = [rows[:0]]
        for moments in times[old[falls]] + 1, times[new[falls]]:
            for step, fall in inside(place, times[old], times[new] + 1, place[falls], moments):
                left = values[old[falls[fall]]]
                reaches = (values[old[step]] < left) & (left <= values[new[step]])
                found += [new[step[reaches]], new[falls[fall[reaches]]]]
        return np.concatenate(found)
