"""Finds which rows the destination has already, in bounded memory and with one read of each of its bundles.

Two rows are one if they are equal in their ids, their times and all their values, as they are to compaction. An id
alone won't do, as a producer in Kafka may state any.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count, dropwhile
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pbtwist.core.roles import is_marker
from pbtwist.core.rows import ARRIVED, ID_LOW, TIME, Column, TableName
from pbtwist.series.arrays import Mask
from pbtwist.series.frames import Frame, plain
from pbtwist.stores.contract import Bundle, Scan, Snapshot

_FIRST = (ARRIVED, TIME, ID_LOW)
_GROUP_ROWS = 100_000
"""Small bundles are read together, up to about this many rows. A trickle leaves one for every five minutes."""


class _Keys(NamedTuple):
    """A file has the sorted keys of some rows. The pairs are the lowest and highest `T` and time of arrival."""

    path: Path
    times: tuple[int, int]
    arrivals: tuple[int, int]


class Present:
    """It knows the rows of a snapshot, which must have raw bundles only. The caller empties `scratch` afterwards."""

    def __init__(self, snapshot: Snapshot, table: TableName, columns: Sequence[Column], scratch: Path) -> None:
        others = (column for column in columns if column not in _FIRST and not is_marker(column))
        self._snapshot, self._scan = snapshot, Scan(table, [*_FIRST, *others])
        self._hasher = duckdb.connect(config={"threads": 1})
        self._unread = sorted(snapshot.bundles, key=lambda bundle: bundle.first)
        self._read: list[_Keys] = []
        self._paths = (scratch / f"{number}.npy" for number in count())

    def close(self) -> None:
        self._hasher.close()

    def advance(self, start: int) -> None:
        """No row with a `T` before this will be asked about any more."""
        self._unread = list(dropwhile(lambda bundle: bundle.last < start, self._unread))
        for keys in self._read:
            if keys.times[1] < start:
                keys.path.unlink()
        self._read = [keys for keys in self._read if keys.times[1] >= start]

    def has(self, frame: Frame) -> Mask:
        """Say which of some rows are there."""
        arrived, times = plain(frame, [ARRIVED, TIME])
        first, last = _ends(times)
        while group := self._next_group(last):
            self._read += list(self._load(group))  # An outage leaves all of the group unread.
            del self._unread[: len(group)]
        found = np.zeros(len(frame), bool)
        if near := [keys for keys in self._read if keys.times[0] <= last and keys.times[1] >= first]:
            order = np.argsort(arrived := arrived.to_numpy(), kind="stable")
            wanted, arrived = self._keys(plain(frame, self._scan.columns)), arrived[order]
            for path, _, (oldest, newest) in near:
                if len(rows := order[arrived.searchsorted(oldest) : arrived.searchsorted(newest, "right")]):
                    there = np.load(path, "r")
                    found[rows] |= there[there.searchsorted(own := wanted[rows]) % len(there)] == own
        return found

    def _next_group(self, last: int) -> list[Bundle]:
        group, rows = [], 0
        for bundle in self._unread:
            if bundle.first > last or rows >= _GROUP_ROWS:
                break
            group.append(bundle)
            rows += bundle.rows
        return group

    def _load(self, bundles: list[Bundle]) -> Iterator[_Keys]:
        with closing(self._snapshot.scan(bundles, self._scan)) as batches:
            for batch in filter(len, batches):
                np.save(path := next(self._paths), np.sort(self._keys(batch.columns)))
                yield _Keys(path, _ends(batch.column(1)), _ends(batch.column(0)))

    def _keys(self, arrays: list[pa.Array]) -> npt.NDArray[np.bytes_]:
        """A key has 16 bytes: the lower half of the id, and a hash of the whole row."""
        rows = self._hasher.from_arrow(pa.table(arrays, self._scan.schema))
        (hashes,) = rows.project("hash(*COLUMNS(*))").fetchnumpy().values()
        return np.stack([np.asarray(hashes), arrays[2].to_numpy()], axis=1).view("S16").ravel()


def _ends(times: pa.Array) -> tuple[int, int]:
    values = times.to_numpy()
    return int(values.min()), int(values.max())
