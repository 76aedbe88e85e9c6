"""Finds the readings outside a time range that its rates depend on.

An interval may start long before the range, or end long after it, and a series may have no reading inside at all. To
find those without reading everything, a Reach remembers when each series of a table has readings of one counter. It is
made from the blocks' directories at the first query, and takes in each new bundle once.
"""

import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pbtwist.series.arrays import DAY, NEVER, Hashes, Ints, among, look_up, runs
from pbtwist.series.identity import Keys
from pbtwist.series.ordered import Spans
from pbtwist.series.thinning import CONTEXT, Grid
from pbtwist.stores.contract import Bundle

ENOUGH = 2 * CONTEXT
"""No rule looks further than this many readings beyond a range, not counting zeros."""

SIBLING_REACH = 2 * DAY
"""Beyond this, the search goes on only for families that have too few readings, and not for each of their keys.

Or a port that has been down once a month would be followed back to the first time, in search of its readings as down.
"""

Describe = Callable[[Bundle], tuple[Keys, Spans]]

_FIRST, _LAST, _FIRST_NONZERO, _LAST_NONZERO, _SLACK = range(5)
_JOIN = (np.minimum, np.maximum, np.minimum, np.maximum)


class Reach:
    """It has a line for each key and each family. It may overstate, as it does not forget rows that have gone.

    A line's slack is at least its longest step, and so at least its period.
    """

    def __init__(self) -> None:
        self.known: set[Bundle] = set()
        self._state: tuple[Hashes, Hashes, Ints] = (
            np.empty(0, np.uint64),
            np.empty(0, np.uint64),
            np.empty((5, 0), np.int64),
        )

    def __len__(self) -> int:
        return len(self._state[0])

    def context_rows(self, time: int) -> int:
        """Return about how many rows a window that ends at this time would need from beyond it."""
        times = self._state[2]
        return ENOUGH * int(np.count_nonzero((times[_FIRST] < time) & (times[_LAST] >= time)))

    def forget_all_but(self, bundles: Sequence[Bundle]) -> None:
        self.known.intersection_update(bundles)
        ids, families, times = self._state
        if not (kept := times[_LAST] >= min(bundle.first for bundle in bundles)).all():
            self._state = ids[kept], families[kept], times[:, kept]

    def learn(self, bundle: Bundle, keys: Keys, spans: Spans) -> None:
        new, entries = _ids(keys, spans)
        order = np.argsort(new)
        firsts, entries = runs(new[order])[:-1], entries[order]
        new = new[order[firsts]]
        ends = (spans.first, spans.last, spans.first_nonzero, spans.last_nonzero)
        own = [join.reduceat(values[entries], firsts) for join, values in zip(_JOIN, ends, strict=True)]

        ids, families, times = self._state
        places, found = look_up(ids, new)
        blank = np.array([[NEVER], [-NEVER], [NEVER], [-NEVER], [0]]).repeat((~found).sum(), 1)
        ids, times = np.insert(ids, places[~found], new[~found]), np.insert(times, places[~found], blank, 1)
        families = np.insert(families, places[~found], keys.family[entries[firsts[~found]]])
        places += np.cumsum(~found) - ~found
        old = times[:, places]
        gap = np.where(found, np.maximum(own[_FIRST] - old[_LAST], old[_FIRST] - own[_LAST]), 0)
        times[:_SLACK, places] = [join(*each) for join, *each in zip(_JOIN, old, own, strict=False)]
        times[_SLACK, places] = np.maximum.reduce([old[_SLACK], gap, own[_LAST] - own[_FIRST]])
        self._state = ids, families, times
        self.known.add(bundle)

    def context(
        self, window: Grid, inside: Sequence[Bundle], outside: Sequence[Bundle], describe: Describe
    ) -> Iterator[tuple[Bundle, Ints]]:
        """Give the bundles outside a window that are needed, each with the entries that are."""
        if not outside:
            return
        ids, families, times = self._state
        matters = (times[_FIRST] - times[_SLACK] <= window.end) & (times[_LAST] + times[_SLACK] >= window.start)
        ids, families, times = ids[matters], families[matters], times[:, matters]
        seen = list(map(describe, inside))
        # Looking ahead is looking back with time reversed.
        earlier = [(each.last, each) for each in outside if each.last < window.start]
        yield from _look_back(ids, families, times[:_SLACK], window.start, seen, earlier, describe)
        later = [(-each.first, each) for each in outside if each.first > window.end]
        mirrored = -times[[_LAST, _FIRST, _LAST_NONZERO, _FIRST_NONZERO]]
        yield from _look_back(
            ids,
            families,
            mirrored,
            -window.end,
            list(map(_mirrored, seen)),
            later,
            lambda each: _mirrored(describe(each)),
        )


class Reaches(list[Reach]):
    """It has a Reach for each share of a table's series. Only the thread that holds `lock` may change them."""

    def __init__(self, count: int) -> None:
        super().__init__(Reach() for _ in range(count))
        self.lock = threading.Lock()

    @property
    def lines(self) -> int:
        return sum(map(len, self))


def _mirrored(described: tuple[Keys, Spans]) -> tuple[Keys, Spans]:
    keys, spans = described
    return keys, spans._replace(first=-spans.last, last=-spans.first)


def _ids(keys: Keys, spans: Spans) -> tuple[Hashes, Ints]:
    """Return the key and the family of each entry that has readings, and that entry."""
    entries = np.flatnonzero(spans.readings)
    soft = entries[keys.key[entries] != keys.family[entries]]
    return np.append(keys.key[entries], keys.family[soft]), np.append(entries, soft)


def _look_back(
    ids: Hashes,
    families: Hashes,
    times: Ints,
    edge: int,
    seen: list[tuple[Keys, Spans]],
    earlier: list[tuple[int, Bundle]],
    describe: Describe,
) -> Iterator[tuple[Bundle, Ints]]:
    """Go back a bundle at a time, until each line has enough readings before the edge, or can have no more.

    Zeros are ignored if a counter comes back from them, so a line that is not zero later needs readings that are not.
    """
    counted = np.empty((4, 0), np.int64)  # Each entry has its line, its first time, and its two counts of readings.
    for end, bundle in sorted(earlier, key=lambda each: -each[0]):
        for keys, spans in seen:
            if (spans.last < edge).any():
                own, entries = _ids(keys, spans)
                lines, found = look_up(ids, own)
                found &= spans.last[entries] < edge
                more = [lines[found], *(each[entries[found]] for each in (spans.first, spans.readings, spans.nonzero))]
                counted = np.hstack([counted, np.array(more)])
        seen = []
        sure = counted[:, counted[1] > end]  # No bundle that is still to come has readings among these.
        readings, nonzero = (np.bincount(sure[0], counts, len(ids)) for counts in sure[2:])
        lacking = (readings < ENOUGH) & (times[_FIRST] <= end)
        lacking |= (nonzero < ENOUGH) & (times[_FIRST_NONZERO] <= end) & (times[_LAST_NONZERO] >= edge)
        if edge - end > SIBLING_REACH:
            lacking &= ids == families
        if not lacking.any():
            return
        keys, spans = describe(bundle)
        wanted = among(keys.family, families[lacking])
        wanted = wanted if keys.tie is None else among(keys.kin, keys.kin[wanted])  # Entries that tie may swap.
        if len(entries := np.flatnonzero(wanted)):
            seen = [(keys.take(entries), Spans(*(values[entries] for values in spans)))]
            yield bundle, entries
