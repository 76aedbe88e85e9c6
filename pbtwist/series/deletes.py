"""Finds when a column's series were deleted.

A row with `PATH.deleted` ends the values at or under that path, in its own table and in those below it. It ends them
for the series that have its sender and the keys that it has, so a row that lacks a key deletes all its values.

A row with `PATH.replaced` does the same for the latest values. Rates ignore it, as a counter runs on through it.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from pbtwist.core.roles import Role, is_marker, roles_in
from pbtwist.core.rows import SOURCE, TIME, Column
from pbtwist.series.arrays import NEVER, Hashes, Ints, numbered
from pbtwist.series.frames import Frame, T, column_of, field, hashed, only, whole
from pbtwist.series.groups import MAX_SERIES, TooManySeries
from pbtwist.series.views import View
from pbtwist.stores.contract import Table


class Deletes:
    """It reads the deletes that bear on a whole table, and on one of its columns, from `start` to `end`."""

    def __init__(self, view: View, start: int, end: int, column: str = "", replacing: bool = False) -> None:
        self.start, self.end = start, end
        paths, roles = [view.name.path, column], [Role.DELETED, *[Role.REPLACED] * replacing]
        self._found: dict[tuple[str, ...], list[tuple[Hashes, Ints]]] = {}
        """For each set of keys that deletes have, this lists the hashes of those keys' values, and the times."""
        self.flags = list(dict.fromkeys(flag for _, flag, _ in _deleting(view.table, paths, roles)))
        """A row of the table itself is such a delete if one of these is true."""
        for table in view.lineage:
            if markers := list(_deleting(table, paths, roles)):
                with view.series.view(table.name, start, end, view.progress) as own:
                    for marker, flag, keys in markers:
                        for frame in _rows(own, marker, [flag, *keys], start, end):
                            self._add(frame.filter(frame[field(flag)].cast(pa.bool_())), keys)
        named = {name for names in self._found for name in names}
        self.columns = [each for each in view.table.columns if each.name in named]
        """A frame must have those of these that are not null."""

    def after(self, frame: Frame, times: Ints) -> Ints:
        """Return the time of the first delete of each row's series that is later than the row, or NEVER."""
        ended = np.full(len(times), NEVER)
        for names, parts in self._found.items():
            hashes, moments = (np.concatenate(each) for each in zip(*parts, (_hash(frame, names), times), strict=True))
            count = len(hashes) - len(times)
            # In this order, a delete comes before a row of the same time, which is how devices mean it.
            order = np.lexsort([moments, hashes])
            deletes = np.flatnonzero(order < count)
            rows = np.flatnonzero(order >= count)
            following = order[deletes.take(deletes.searchsorted(rows), mode="clip")]
            own = order[rows]
            hit = (hashes[following] == hashes[own]) & (moments[following] > moments[own])
            np.minimum.at(ended, own[hit] - count, moments[following[hit]])
        return ended

    def _add(self, frame: Frame, keys: Sequence[Column]) -> None:
        if not len(frame):
            return
        names = sorted({column.name for column in keys})
        present = np.array([_hash(frame, [name]) != 0 for name in names])
        patterns, firsts = numbered(sum(mask.astype(np.int64) << place % 63 for place, mask in enumerate(present)))
        for number, first in enumerate(firsts.tolist()):
            own, rows = tuple(np.array(names)[present[:, first]].tolist()), frame.filter(patterns == number)
            self._found.setdefault(own, []).append((_hash(rows, own), whole(rows[T]).to_numpy()))
        if sum(len(times) for parts in self._found.values() for _, times in parts) > MAX_SERIES:
            raise TooManySeries


def _deleting(
    table: Table, paths: Sequence[str], ending: Sequence[Role]
) -> Iterator[tuple[Column, Column, list[Column]]]:
    """Give each marker of rows that delete one of the paths, with the column that says so, and the keys."""
    levels = [path[:end] for path in paths for end, letter in enumerate(f"{path}.") if letter == "."]
    above = {f"{level}.{role.name.lower()}": role for level in levels for role in ending}
    for flag in (each for each in table.columns if each.name in above and each.kind == "bool"):
        for marker in filter(is_marker, table.columns):
            if (above[flag.name], flag.name) in roles_in(marker, [flag.name]):
                roles = roles_in(marker, [each.name for each in table.columns])
                yield marker, flag, [SOURCE, *(each for each in table.columns if (Role.KEY, each.name) in roles)]


def _rows(view: View, marker: Column, columns: Sequence[Column], start: int, end: int) -> Iterator[Frame]:
    """Give the rows in a time range that have the marker, if they have the first of the columns."""
    fields = list(map(field, [TIME, *columns]))
    for bundle in view.shards_within(start, end):
        if bundle.header:
            block = view.block(bundle)
            for marked in only(block.directory.tags, [field(marker)]).columns:
                frames = view.block_rows(block, np.flatnonzero(marked.is_valid().to_numpy()), fields, start, end)
                yield from (frame for frame in frames if fields[1] in frame.column_names)
            continue
        with closing(view.frames(bundle, [TIME, marker, *columns])) as frames:
            for frame in frames:
                if {field(marker), fields[1]} <= set(frame.column_names):
                    times = whole(frame[T]).to_numpy()
                    yield frame.filter(frame[field(marker)].is_valid().to_numpy() & (times >= start) & (times <= end))


def _hash(frame: Frame, names: Sequence[str]) -> Hashes:
    parts = (hashed(frame, name)[0] for name in frame.column_names if column_of(name).name in names)
    return sum(parts, np.zeros(len(frame), np.uint64))
