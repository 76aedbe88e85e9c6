"""Finds where a series goes on under other tags, from the times of its rows alone.

`linking` decides that from how a counter runs on, but a status or a gauge gives no such sign. So here one key succeeds
another if their rows together keep one steady beat, as those of a single thing do. Where that is in doubt the two stay
apart, since a row too many in an answer is seen, and a missing one is not.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pbtwist.series.arrays import NEVER, Hashes, Ints, Mask, numbered
from pbtwist.series.groups import TooManySeries
from pbtwist.series.identity import Keys

_NEAR = 3
"""A change is judged by this many steps on each side of it."""
_JITTER = 1.15
"""A step is on the beat if it is at most this many times the shortest one near it."""
_MOST_ROWS = 3_000_000

Read = Callable[[Hashes], Iterable[tuple[Keys, Ints, Ints]]]
"""It gives the rows of some families in parts. Each has some keys, each row's place among those, and its time."""


def successors(read: Read, families: Hashes) -> Iterator[tuple[Hashes, Ints, Ints]]:
    """Give the key and time of each row that a row with another key follows in its series, and the time of that."""
    parts, rows, known = [], 0, 0
    for keys, places, times in read(families) if len(families) else ():
        parts.append((keys, places + known, times))
        rows, known = rows + len(times), known + len(keys.key)
        if rows > _MOST_ROWS:
            break
    if rows > _MOST_ROWS:
        if len(families) == 1:
            raise TooManySeries
        del parts
        for some in np.array_split(families, min(len(families), 4)):
            yield from successors(read, some)
    elif rows:
        keys = Keys.joined([part[0] for part in parts])
        places, times = (np.concatenate([part[n] for part in parts]) for n in (1, 2))
        yield from _changes(keys, places, times)


def _changes(keys: Keys, places: Ints, times: Ints) -> Iterator[tuple[Hashes, Ints, Ints]]:
    """Look at the rows that differ only in some tags, which are each tag alone, and each with all those after it."""
    families = len(numbered(keys.family)[1])
    varying = [name for name, part in keys.soft.items() if len(numbered(keys.family + part)[1]) > families]
    for free in [[name] for name in varying] + [varying[first:] for first in range(len(varying) - 1)]:
        lanes = numbered(keys.key - sum(keys.soft[name] for name in free))[0][places]
        order = np.lexsort([times, lanes])
        own, moments = places[order], times[order]
        blank = np.all([keys.blank[name] for name in free], axis=0)[own]
        at = _on_the_beat(lanes[order], moments, keys.key[own], blank)
        yield keys.key[own[at]], moments[at], moments[at + 1]


def _on_the_beat(lanes: Ints, times: Ints, keys: Hashes, blank: Mask) -> Ints:
    """Return the rows after which the key changes within one series. Rows are in order of lane and time.

    Most of the steps near the change must be about as long as the shortest, and one of those must keep its key. Times
    of 0, 10, 20 and 30 with the keys A, A, B, A pass. Things that report in turn, as A, B, A, B, never keep their key,
    and one that reports between another's rows, as at 0, 10, 14 and 20, makes a step too short.
    """
    changes = keys[1:] != keys[:-1]
    at = np.flatnonzero(changes & (lanes[1:] == lanes[:-1]))
    near = at[:, None] + np.arange(-_NEAR, _NEAR + 1)
    steps = np.clip(near, 0, len(changes) - 1)
    exists = (steps == near) & (lanes[steps] == lanes[at, None]) & (lanes[steps + 1] == lanes[at, None])
    lengths = np.where(exists, times[steps + 1] - times[steps], NEVER)
    shortest = lengths.min(axis=1, keepdims=True, initial=NEVER)
    steady = (lengths <= shortest * _JITTER) & (shortest > 0)
    same = ~changes[steps] | (blank[steps] != blank[steps + 1])  # A tag may also be left out of every other report.
    return at[(2 * steady.sum(axis=1) > np.maximum(exists.sum(axis=1), 2)) & (steady & same).any(axis=1)]
