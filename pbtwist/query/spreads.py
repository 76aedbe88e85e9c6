"""Describes the input of a column's percentiles, whose rows reach DuckDB as one of two tables.

Merging equal values first is a great saving for a gauge. For a counter, whose values seldom repeat, it would be most of
the work. The first rows show which of the two a column is. The answer is the same either way.
"""

import threading
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.query.database import Read
from pbtwist.query.inputs import RowInput
from pbtwist.query.names import Columns
from pbtwist.query.request import Query

TRIAL_ROWS = 32_768
_TRIAL_BYTES = 4 << 20
_RELEASE_BYTES = 32 << 20
"""When DuckDB spills rows, malloc is left with holes that it would keep. They are given back after so much input."""


class SpreadInput(RowInput):
    """If the column's values repeat, `rows` has all the rows and `varied_rows` none. Otherwise it is the reverse."""

    def __init__(self, name: str, columns: Columns, query: Query, column: str) -> None:
        super().__init__(name, columns, query)
        self.varied_name = f"{name}_varied"
        self.varied_rows = self.varied_name + self.rows.removeprefix(name)
        self.kinds = [each for each in columns.by_name.get(column, ()) if not each.kind.endswith("[]")]


class Trial:
    """It looks at the start of one scan, and then hands that same scan to the table that is to have it."""

    def __init__(self, source: SpreadInput, read: Read) -> None:
        self._fields, self._read = [source.fields[each] for each in source.kinds], read
        self._lock = threading.Lock()  # DuckDB may read both tables at once.
        self._is_varied: bool | None = None
        self._begun: list[Iterator[pa.RecordBatch]] = []

    def rows(self, varied: bool) -> Iterator[pa.RecordBatch]:
        with self._lock:
            if self._is_varied is None:
                self._is_varied = self._begin()
        if varied != self._is_varied:
            return
        size = 0
        for batch in self._begun.pop() if self._begun else self._read():
            yield batch
            if varied and (size := size + batch.nbytes) > _RELEASE_BYTES:
                size = 0
                pa.default_memory_pool().release_unused()

    def _begin(self) -> bool:
        batches, first, rows, size = self._read(), [], 0, 0
        for batch in batches:
            first.append(batch)
            if (rows := rows + len(batch)) >= TRIAL_ROWS or (size := size + batch.nbytes) >= _TRIAL_BYTES:
                break
        self._begun.append(chain(first, batches))
        columns = (pa.chunked_array([batch[name] for batch in first]) for name in self._fields if first)
        return sum(pc.count_distinct(each[:TRIAL_ROWS]).as_py() for each in columns) > TRIAL_ROWS // 2
