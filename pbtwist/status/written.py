"""What has been stored since the start: each type's totals, and each sender's rows in each table.

It is kept in arrays, as a round may have rows of thousands of senders in dozens of tables.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import ARRIVED, SOURCE, TIME, Rows, TableName
from pbtwist.series.frames import distinct

MAX_PAIRS = 100_000
"""This many pairs of a sender and a table are remembered. Those whose last rows arrived first are forgotten first."""

CLOCK_TOLERANCE = 300_000_000
"""Rows that are dated within this many microseconds of their arrival show on a chart of the last minutes."""

_LATELY = 600_000_000
_NUMBERS = ("table", "rows", "arrived", "time")
_PAIRS = pa.schema([("sender", pa.string()), *((name, pa.int64()) for name in _NUMBERS)])
_MAX_UNMERGED_PAIRS, _MAX_UNMERGED_PARTS = 100_000, 1000


class TableShare(NamedTuple):
    """One sender's part of one table. The times are those of its last row, in microseconds."""

    table: TableName
    rows: int
    arrived: int
    time: int


class Written:
    def __init__(self) -> None:
        self.messages, self.rows = Counter[str](), Counter[str]()  # They go by type.
        self._numbers: dict[TableName, int] = {}
        self._merged = _PAIRS.empty_table()
        self._unmerged: list[pa.RecordBatch] = []
        self._unmerged_pairs = 0

    def saw(self, written: Sequence[Rows]) -> None:
        for part in written:
            self.rows[part.table.stat_name] += part.size
            self.messages[part.table.stat_name] += int(np.count_nonzero(part.positions["row"] == 0))
            self._unmerged.append(pairs := self._pairs(part))
            self._unmerged_pairs += len(pairs)
            if self._unmerged_pairs > _MAX_UNMERGED_PAIRS or len(self._unmerged) > _MAX_UNMERGED_PARTS:
                merged = _merge(self._all())
                if len(merged) > MAX_PAIRS:
                    merged = merged.take(np.sort(np.argpartition(merged["arrived"], -MAX_PAIRS)[-MAX_PAIRS:]))
                self._merged, self._unmerged, self._unmerged_pairs = merged, [], 0

    def of(self, sender: str) -> list[TableShare]:
        tables, own = list(self._numbers), _merge(self._all(sender))
        rows = zip(*(own[name].to_pylist() for name in _NUMBERS), strict=True)
        return sorted(TableShare(tables[number], *rest) for number, *rest in rows)

    def clock_offsets(self, only: str | None = None) -> dict[str, int]:
        """Return by how many microseconds each sender dates its rows ahead of their arrival, where that is far.

        A device dates some values by their last change. So the least offset of a sender's recent tables counts.
        """
        pairs = self._all(only)
        suspects = pairs["sender"].filter(np.abs(_offsets(pairs)) > CLOCK_TOLERANCE).unique()
        pairs = _merge(pairs.filter(pc.is_in(pairs["sender"], suspects)))
        sender_of, arrived = pc.index_in(pairs["sender"], suspects).to_numpy(), pairs["arrived"].to_numpy()
        offsets, latest = _offsets(pairs), np.zeros(len(suspects), np.int64)
        np.maximum.at(latest, sender_of, arrived)
        order = np.lexsort((np.abs(offsets), arrived < latest[sender_of] - _LATELY))
        least = offsets[order[np.unique(sender_of[order], return_index=True)[1]]].tolist()
        found = zip(suspects.to_pylist(), least, strict=True)
        return {sender: offset for sender, offset in found if abs(offset) > CLOCK_TOLERANCE}

    def _all(self, only: str | None = None) -> pa.Table:
        pairs = pa.Table.from_batches([*self._merged.to_batches(), *self._unmerged], _PAIRS)
        return pairs if only is None else pairs.filter(pc.equal(pairs["sender"], only))

    def _pairs(self, part: Rows) -> pa.RecordBatch:
        """Sum up the rows of each sender that has any. Senders come in runs, so this goes by the last row of each run.

        With the senders [1, 1, 0, 1], those `ends` are [1, 2, 3], and `last` becomes [2, 3].
        """
        sources, number = part.columns[SOURCE], self._numbers.setdefault(part.table, len(self._numbers))
        sender_of = sources.indices.to_numpy()
        ends = np.flatnonzero(np.append(sender_of[1:] != sender_of[:-1], True))
        counts = np.bincount(sender_of[ends], np.diff(ends, prepend=-1)).astype(np.int64)
        present, last = np.flatnonzero(counts), np.zeros(len(counts), np.intp)
        np.maximum.at(last, sender_of[ends], ends)
        times = [part.columns[column].to_numpy()[last[present]] for column in (ARRIVED, TIME)]
        columns = [sources.dictionary.take(present), np.full(len(present), number), counts[present], *times]
        return pa.record_batch(columns, _PAIRS)


def _offsets(pairs: pa.Table) -> npt.NDArray[np.int64]:
    return pairs["time"].to_numpy() - pairs["arrived"].to_numpy()


def _merge(pairs: pa.Table) -> pa.Table:
    """Keep the last of each sender and table, with the rows of all. Arrow's grouping takes far more time and memory."""
    pairs = pairs.take(np.arange(len(pairs))[::-1])
    numbers, lasts = distinct(pairs.select(["sender", "table"]))
    rows = np.zeros(len(lasts), np.int64)
    np.add.at(rows, numbers, pairs["rows"].to_numpy())
    return pairs.take(lasts).set_column(_PAIRS.names.index("rows"), "rows", pa.array(rows))
