"""Small operations on arrays of indexes."""

import numpy as np
import pyarrow as pa

from pbtwist.decoding.groups import Indexes


def distinct(numbers: Indexes) -> tuple[Indexes, Indexes]:
    """Return the different numbers in the order in which they first come, and each item's place among those."""
    encoded = pa.array(numbers).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.int64)


def distinct_pairs(left: Indexes, right: Indexes) -> tuple[Indexes, Indexes, Indexes]:
    """Do as `distinct` does for pairs of indexes. Return the left halves, the right halves, and each pair's place."""
    pairs, place = distinct(left.astype(np.int64) << 32 | right)
    return pairs >> 32, pairs & 0xFFFFFFFF, place


def items_of(lists: pa.Array) -> tuple[Indexes, pa.Array]:
    """Return the items of all the lists, after the place of the list that each is in."""
    return np.repeat(np.arange(len(lists)), np.diff(lists.offsets.to_numpy())), lists.flatten()


def ranks(ascending: Indexes) -> Indexes:
    """Count how many equal numbers come before each: [4, 4, 4, 7, 9, 9] gives [0, 1, 2, 0, 0, 1]."""
    places = np.arange(len(ascending))
    return places - np.maximum.accumulate(places * (np.diff(ascending, prepend=-1) != 0))


class Members:
    """It finds the members of sets, given the set that each member is in."""

    def __init__(self, set_of: Indexes, sets: int) -> None:
        self._order = np.argsort(set_of, kind="stable")
        self.counts = np.bincount(set_of, minlength=sets)
        self._starts = np.cumsum(self.counts) - self.counts

    def __getitem__(self, one: int) -> Indexes:
        return self._order[self._starts[one] : self._starts[one] + self.counts[one]]

    def of(self, sets: Indexes) -> tuple[Indexes, Indexes]:
        """Return pairs of a place in `sets` and a member of that set.

        With `set_of` [1, 0, 1], the sets [1, 1, 0] give the places [0, 0, 1, 1, 2] and the members [0, 2, 0, 2, 1].
        """
        places = np.repeat(np.arange(len(sets)), self.counts[sets])
        return places, self._order[self._starts[sets][places] + ranks(places)]
