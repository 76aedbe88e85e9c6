"""Tells the user about readings that can't be those of one counter, and looks for a field that would part them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import SOURCE, TIME, Column
from pbtwist.series.arrays import Ints, Mask
from pbtwist.series.frames import Frame, field, plain
from pbtwist.series.intervals import REACH
from pbtwist.series.readings import Readings, Slab
from pbtwist.series.scanning import scan
from pbtwist.series.thinning import Grid
from pbtwist.series.views import Condition, View
from pbtwist.stores.contract import Scan

_KEY_KINDS = ("string", "bytes", "int", "uint", "bool")
_MOST_ROWS = 200


class Confusion:
    def __init__(self, view: View, counter: Sequence[Column]) -> None:
        self._view, self._counter = view, counter
        self._keys: set[int] = set()
        self._example: tuple[dict[Column, object], int, int] | None = None

    def note(self, readings: Readings, slab: Slab, confused: Ints, window: Grid) -> None:
        """Take in the readings at which a step was left out. Only those that the query asks about count."""
        times, entries = slab.times[confused], slab.entry[confused]
        confused = confused[(times >= window.start) & (times <= window.end) & (readings.entries.group[entries] >= 0)]
        self._keys.update(np.unique(readings.key_of(slab.entry[confused])).tolist())
        if len(confused) and not self._example:
            at = confused[0]
            near = np.arange(max(0, at - REACH), min(len(slab.times), at + 2 * REACH))
            times, tags = slab.times[near[slab.series[near] == slab.series[at]]], readings.tags(slab.entry[at])
            named = [each for each in self._view.identity.columns if each == SOURCE or "." in each.name]
            values = {each: tags[field(each)] for each in named if tags.get(field(each)) is not None}
            self._example = values, int(times[0]), int(times[-1])

    def warnings(self) -> Iterator[str]:
        if not self._example:
            return
        table, name = self._view.name, self._counter[0].name.rpartition(".")[2]
        shown = ", ".join(
            f"{each.name.rpartition('.')[2]}={str(value)[:60]}" for each, value in self._example[0].items()
        )
        fields = [each.name.removeprefix(f"{table.stat_name}.") for each in self._telling_fields(*self._example)][:5]
        advice = (
            f'{" or ".join(fields)} would tell them apart: add one to `keys` under [types."{table.stat_name}"],'
            " with the other keys of its level."
            if fields
            else "No field tells them apart. Either it is a gauge, for which AVG or MAX is right, or several programs"
            " send equal tags from one address, and each must send a tag of its own."
        )
        yield (
            f"{name} falls too often to be one counter, so intervals were left out of {len(self._keys):,} series,"
            f" such as {shown[:400]}. {advice}"
        )

    def _telling_fields(self, tags: dict[Column, object], start: int, end: int) -> Iterator[Column]:
        """Give the columns by which the example's rows would make several counters that never fall."""
        taken = {each.name for each in (*tags, *self._counter)}
        others = [each for each in self._view.table.columns if "." in each.name and each.name not in taken]
        others = [each for each in others if each.kind in _KEY_KINDS]

        def test(frame: Frame) -> Mask:
            equal = (
                pc.equal(own, pa.scalar(tags[each], each.type))
                for each, own in zip(tags, plain(frame, list(tags)), strict=True)
            )
            return np.all([each.fill_null(False).to_numpy(zero_copy_only=False) for each in equal], axis=0)

        columns, rows = [TIME, *self._counter, *tags, *others], list[dict[str, Any]]()
        with closing(
            scan(self._view, Scan(self._view.name, columns, start, end), Condition(list(tags), test))
        ) as batches:
            for batch in batches:
                frame = pa.table(batch.columns, list(map(field, columns)))
                rows += frame.filter(test(frame))[: _MOST_ROWS - len(rows)].to_pylist()
        rows.sort(key=lambda row: row[field(TIME)])
        for column in others:
            apart: dict[object, list[Any]] = defaultdict(list)
            for row in rows:
                apart[row[field(column)]] += [
                    row[field(each)] for each in self._counter if row[field(each)] is not None
                ]
            if 1 < len(apart) <= len(rows) // 2 and all(a <= b for own in apart.values() for a, b in pairwise(own)):
                yield column
