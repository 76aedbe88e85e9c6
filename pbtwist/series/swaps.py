"""Follows entries of a message that tie when they change places, as "Which rows make a series" in docs/series.md says.

Such entries go by their order. If they change places, one of them seems to fall and another to leap. So where one
falls, the smallest counter is taken to follow the smallest, and so on, provided that none falls then.
"""

import numpy as np

from pbtwist.series.arrays import Hashes, Ints, Mask, Numbers, gap, numbered

NARROW_RISE = 1 << 26
"""Fast 32-bit counters that wrap may fit in another order by chance, so together they may rise by only this much."""


def find_swaps(values: Numbers, steps: Ints, together: Hashes, narrow: Mask, unit: int) -> tuple[Ints, Ints]:
    """Return the readings at which links start, and those at which they end, as `linking.find_links` does.

    Each of `steps` is a reading of a tied entry that another follows. `together` is equal for the steps between the
    same two messages, and `narrow` says which may wrap. The counts 5, 900 and then 910, 6 link 5 to 6, and 900 to 910.
    """
    sets, firsts = numbered(together)

    def anywhere(mask: Mask) -> Mask:
        return (np.bincount(sets, mask, len(firsts)) > 0)[sets]

    falling = anywhere(values[steps + 1] < values[steps])
    order = np.flatnonzero(falling)[np.argsort(sets[falling], kind="stable")]
    steps, sets, narrow = steps[order], sets[order], narrow[order]
    before, after = (each[np.lexsort([values[each], sets])] for each in (steps, steps + 1))
    rises = gap(values[before], values[after])
    fits = ~anywhere((rises < 0) | (narrow & (np.bincount(sets, rises)[sets] > NARROW_RISE * unit)))
    return before[fits], after[fits]
