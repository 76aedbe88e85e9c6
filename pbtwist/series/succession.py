"""Finds where a series goes on under other tags, from the times of its rows alone.

`linking` decides that from how a counter runs on, but a status or a gauge gives no such sign. So here one key succeeds
another if their rows together keep one steady beat, as those of a single thing do. Where that is in doubt the two stay
apart, since a row too many in an answer is seen, and a missing one is not.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pbtwist.series.arrays import NEVER, SECOND, Hashes, Ints, Mask, among, look_up, mix, numbered
from pbtwist.series.groups import TooManySeries
from pbtwist.series.identity import Keys

CONTEXT = 900 * SECOND
"""Rows that are this long before a time range are read too, so that a change near its start can be judged."""

_BEATS = ((3, 1.15, 2), (8, 1.5, 7))
"""A few steps show a beat if they are very even, and more steps if they are roughly so. Each of these says how many on
each side of a change are looked at, how many times the shortest a steady one may be, and how many must be steady."""
_MOST_ROWS = 1_500_000
_CHANGES_AT_ONCE = 1 << 15

Read = Callable[[Hashes, int, int], Iterable[tuple[Keys, Ints, Ints]]]
"""It gives some families' rows in a time range, in parts. Each has keys, each row's place among those, and its time."""


def successors(read: Read, families: Hashes, keys: Hashes, times: Ints, start: int, end: int) -> Ints:
    """Return when a row with another key follows each of these rows in its series, or NEVER.

    The rows are from `start` to `end`. If too many others are around them, fewer families or less time go at once.
    """
    found = np.full(len(times), NEVER)
    if not len(times):
        return found
    margin, different = max(CONTEXT, (end - start) // 8), np.unique(families)
    if around := _gathered(read(different, start - margin, end + margin)):
        asked = _row_hashes(keys, times)
        order = np.argsort(asked)
        ascending = asked[order]
        for rows, then in _changes(*around, ascending):
            np.minimum.at(found, ascending.searchsorted(rows), then)
        return found[ascending.searchsorted(asked)]
    if len(different) > 1:
        shares = [(among(families, some), start, end) for some in np.array_split(different, 4)]
    elif end - start > CONTEXT:
        middle = (start + end) // 2
        shares = [(times <= middle, start, middle), (times > middle, middle + 1, end)]
    else:
        raise TooManySeries
    for own, first, last in shares:
        found[own] = successors(read, families[own], keys[own], times[own], first, last)
    return found


def _row_hashes(keys: Hashes, times: Ints) -> Hashes:
    return keys + mix(times.astype(np.uint64))


def _gathered(parts: Iterable[tuple[Keys, Ints, Ints]]) -> tuple[Keys, Ints, Ints] | None:
    """Join the parts, unless they have too many rows."""
    all_keys, all_places, all_times, rows, known = [], [], [], 0, 0
    for keys, places, times in parts:
        if (rows := rows + len(times)) > _MOST_ROWS:
            return None
        all_keys.append(keys)
        all_places.append(places + known)
        all_times.append(times)
        known += len(keys.key)
    return Keys.joined(all_keys), np.concatenate(all_places), np.concatenate(all_times)


def _changes(keys: Keys, places: Ints, times: Ints, asked: Hashes) -> Iterator[tuple[Hashes, Ints]]:
    """Give those of the asked rows, whose hashes ascend, that another key follows, and the time of that.

    It looks at the rows that differ only in some tags.
    """
    rows = _row_hashes(keys.key[places], times)
    _, is_asked = look_up(asked, rows)
    for free in keys.changeable():
        lanes = numbered(keys.key - sum(keys.soft[name] for name in free))[0][places]
        order = np.lexsort([times, lanes])
        lanes, own, moments = lanes[order], places[order], times[order]
        blank = np.all([keys.blank[name] for name in free], axis=0)[own]
        changes = np.diff(keys.key[own]) != 0
        keeps = ~changes | (blank[1:] != blank[:-1])  # A tag may also be left out of every other report.
        steps = np.flatnonzero(changes & (np.diff(lanes) == 0) & (np.diff(moments) > 0) & is_asked[order[:-1]])
        for at in np.split(steps, range(_CHANGES_AT_ONCE, len(steps), _CHANGES_AT_ONCE)):
            passed = at[np.any([_on_the_beat(lanes, moments, keeps, at, *beat) for beat in _BEATS], axis=0)]
            yield rows[order[passed]], moments[passed + 1]


def _on_the_beat(lanes: Ints, times: Ints, keeps: Mask, at: Ints, reach: int, jitter: float, least: int) -> Mask:
    """Say which of the steps `at` are within one series. Rows are in order of lane and time, and a step follows each.

    Most of the steps near the change must be about as long as the shortest, and one of those must keep its key. Times
    of 0, 10, 20 and 30 with the keys A, A, B, A pass. Things that report in turn, as A, B, A, B, never keep their key,
    and one that reports between another's rows, as at 0, 10, 14 and 20, makes a step too short.
    """
    near = at[:, None] + np.arange(-reach, reach + 1)
    steps = np.clip(near, 0, len(keeps) - 1)
    exists = (steps == near) & (lanes[steps] == lanes[at, None]) & (lanes[steps + 1] == lanes[at, None])
    lengths = np.where(exists, times[steps + 1] - times[steps], NEVER)
    shortest = lengths.min(axis=1, keepdims=True, initial=NEVER)
    steady = (lengths <= shortest * jitter) & (shortest > 0)
    count = steady.sum(axis=1)
    return (count >= least) & (2 * count > exists.sum(axis=1)) & (steady & keeps[steps]).any(axis=1)
