"""Pairs ranges of time with the moments inside them."""

from collections.abc import Iterator

import numpy as np

from pbtwist.series.arrays import Hashes, Ints, look_up, portions, ranges

_PAIRS_AT_ONCE = 1 << 20


def inside(labels: Hashes, starts: Ints, ends: Ints, own_labels: Hashes, times: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Give the places of ranges, and of the moments that have the same label and lie strictly inside, in portions.

    A moment's code is the rank of its label and then that of its time, so each range has one run of the sorted codes.
    """
    known, moments = np.unique(own_labels), np.unique(times)
    codes = known.searchsorted(own_labels) << 32 | moments.searchsorted(times)
    order = np.argsort(codes)
    ranks, found = look_up(known, labels)
    ranks, wanted = ranks[found] << 32, np.flatnonzero(found)
    firsts = codes[order].searchsorted(ranks | moments.searchsorted(starts[wanted], "right"))
    counts = codes[order].searchsorted(ranks | moments.searchsorted(ends[wanted])) - firsts
    for some in portions(counts, _PAIRS_AT_ONCE):
        yield np.repeat(wanted[some], counts[some]), order[ranges(firsts[some], counts[some])]
