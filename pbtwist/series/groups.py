"""Sorts rows, or entries of a directory, into the groups of a query."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import SOURCE, Column
from pbtwist.series.arrays import Ints, numbered
from pbtwist.series.frames import Frame, distinct, field, hashed, only, plain
from pbtwist.series.views import Condition

MAX_SERIES = 2_000_000
"""A rate may span this many series, or groups, at one time."""
_MAX_TAG_BYTES = 128 << 20


class TooManySeries(Exception):
    """A query would need too much memory."""


class Groups:
    """Groups are numbered as they are met. A row that fails the condition is in the group -1."""

    def __init__(self, keys: Sequence[Column], condition: Condition | None) -> None:
        self._keys, self._condition = keys, condition
        self.columns = list(dict.fromkeys([SOURCE, *keys, *(condition.columns if condition else ())]))
        """A frame must have those of these that are not null."""
        self.clear()

    def clear(self) -> None:
        self._hashes = np.empty(0, np.uint64)
        self._values = [pa.nulls(0, column.type) for column in self._keys]

    def of(self, frame: Frame) -> Ints:
        alike, firsts = distinct(frame := only(frame, map(field, self.columns)))
        frame, groups = frame.take(firsts), np.full(len(firsts), -1)
        wanted = np.flatnonzero(self._condition.test(frame)) if self._condition else np.arange(len(frame))
        frame, known = frame.take(wanted), len(self._hashes)
        parts = (hashed(frame, name)[0] for name in only(frame, map(field, self._keys)).column_names)
        hashes = np.append(self._hashes, sum(parts, np.zeros(len(frame), np.uint64)))
        numbers, firsts = numbered(hashes)
        groups[wanted] = numbers[known:]
        if len(firsts) > known:
            self._hashes, new = hashes[firsts], plain(frame.take(firsts[known:] - known), self._keys)
            self._values = [pa.concat_arrays(each) for each in zip(self._values, new, strict=True)]
            if len(firsts) > MAX_SERIES or sum(values.nbytes for values in self._values) > _MAX_TAG_BYTES:
                raise TooManySeries
        return groups[alike]

    @property
    def width(self) -> int:
        """A group's keys take about this many bytes."""
        return sum(values.nbytes for values in self._values) // max(1, len(self._hashes))

    def keys(self, groups: Ints, encoded: bool) -> list[pa.Array]:
        """The groups must ascend. If `encoded`, text has a dictionary, of just that range of groups."""
        first, places = int(groups[0]), pa.array((groups - groups[0]).astype(np.int32))
        ranges = (values[first : int(groups[-1]) + 1] for values in self._values)
        return [
            pa.DictionaryArray.from_arrays(places, own, safe=False)
            if encoded and own.type == pa.string()
            else own.take(places)
            for own in ranges
        ]
