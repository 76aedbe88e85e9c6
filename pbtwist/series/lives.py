"""A *life* is a stretch of time in which one series is alive without a break, and in one group.

Time is counted in microseconds, and a range of it includes its start and not its end. An interval is alive from just
after its first reading, up to and including its second, so it has some time in the bucket in which it ends.
"""

from typing import NamedTuple

import numpy as np

from pbtwist.series.arrays import NEVER, Hashes, Ints, Numbers, look_up, offsets, runs
from pbtwist.series.intervals import Intervals
from pbtwist.series.readings import Slab

PERIOD_OF = 5
"""A series' period is the median of this many intervals."""


class Lives(NamedTuple):
    times: Ints  # This and the next are of the readings. The rest have an item for each life.
    values: Numbers
    first: Ints  # A life's intervals are the steps from this reading to its last.
    last: Ints
    group: Ints
    start: Ints
    end: Ints
    names: tuple[Hashes, Hashes]  # The window before knew the series by the first, and the next will by the second.

    @classmethod
    def of(cls, intervals: Intervals, slab: Slab, groups: Ints, names: tuple[Hashes, Hashes]) -> "Lives":
        """Return the lives that are in some group.

        `intervals` was made from the slab. `groups` has an item for each entry, and `names` for each series.
        """
        entry, deleted = slab.entry, slab.deleted
        times, seams = intervals.times, runs(entry)[1:-1]
        # An interval is in the group of its second reading, so a new group's life starts a reading early.
        cuts = intervals.place_of(seams[groups[entry[seams]] != groups[entry[seams - 1]]]) - 1
        cuts = cuts[runs(cuts)[:-1]]
        run = intervals.first.searchsorted(cuts) - 1
        cuts = cuts[(run >= 0) & (cuts < intervals.last[run])]
        first, last = (np.sort(np.append(ends, cuts)) for ends in (intervals.first, intervals.last))
        series = intervals.series[intervals.first.searchsorted(first, "right") - 1]

        resumes = np.append(np.where(series[1:] == series[:-1], times[first[1:]], NEVER), NEVER)
        dies = np.minimum(times[last] + _periods(intervals, first, last, series), resumes)
        dies = dies if deleted is None else np.minimum(dies, deleted[series])
        group = groups[entry[intervals.given(last)]]
        first, last, series, dies, group = (each[group >= 0] for each in (first, last, series, dies, group))
        own = names[0][series], names[1][series]
        start = times[first] + 1
        if slab.moved:  # Another series was alive until the true time of such a reading.
            places, is_moved = look_up(slab.moved[0], intervals.given(first))
            start[is_moved] = np.minimum(slab.moved[1][places[is_moved]] + 1, times[first[is_moved] + 1])
        return cls(times, intervals.values, first, last, group, start, dies + 1, own)


def _periods(intervals: Intervals, first: Ints, last: Ints, series: Ints) -> Ints:
    """A life's last intervals may be in earlier lives of its series, but not before any that rule 3 has left out."""
    before = offsets(last - first)  # This counts the intervals of all lives before each.
    era = runs(series, intervals.confused.searchsorted(intervals.given(last)))
    counts = np.minimum(PERIOD_OF, before[1:] - np.repeat(before[era[:-1]], np.diff(era)))
    back = np.arange(PERIOD_OF)
    ends = last[:, None] - back
    short = np.flatnonzero(last - first < PERIOD_OF)
    numbers = (before[short + 1, None] - 1 - back).clip(0)
    life = before.searchsorted(numbers, "right") - 1
    ends[short] = first[life] + numbers - before[life] + 1
    lengths = np.where(back < counts[:, None], intervals.times[ends] - intervals.times[ends - 1], NEVER)
    return np.sort(lengths, axis=1)[np.arange(len(last)), counts // 2]
