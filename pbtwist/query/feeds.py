"""Reads each of a plan's inputs from the store, as batches for DuckDB."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import TableName
from pbtwist.query.errors import QueryTooLarge
from pbtwist.query.inputs import Filter, RateInput, RowInput
from pbtwist.series.arrays import Mask
from pbtwist.series.counters import RateQuestion, Rates
from pbtwist.series.frames import Frame, expanded_size, plain
from pbtwist.series.groups import TooManySeries
from pbtwist.series.scanning import scan
from pbtwist.series.thinning import Grid
from pbtwist.series.views import PIECE_BYTES, Condition, SeriesStore

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


class Feeds:
    """`connect` gives a connection beside the query's own, and `progress` is told of the rows that are read.

    `warnings` gets each counter's from the first pass over it, which for a `top` is the one that sees all series.
    """

    def __init__(
        self,
        series: SeriesStore,
        table: TableName,
        connect: Callable[[], "DuckDBPyConnection"],
        progress: Callable[[int], None],
        warnings: dict[str, list[str]],
        window_rows: int,
    ) -> None:
        self._warnings = warnings
        self._series, self._table, self._connect, self._progress = series, table, connect, progress
        self._window_rows = window_rows

    def of(self, source: RowInput | RateInput) -> Generator[pa.RecordBatch, None, None]:
        query, schema = source.query, source.schema
        if query.start > query.end:
            return
        narrowing = self._condition(source.narrowing)
        if isinstance(source, RowInput):
            with (
                self._series.view(self._table, query.start, query.end, self._progress) as view,
                closing(scan(view, source.scan, narrowing, source.grouped)) as batches,
            ):
                yield from (batch.rename_columns(schema.names) for batch in batches)
            return
        grid, keys = Grid(query.start, query.end, source.width), list(source.fields)[1:]
        condition = self._condition(source.condition)
        question = RateQuestion(source.counter, grid, keys, condition, narrowing, source.increases, self._window_rows)
        try:
            with self._series.view(self._table, progress=self._progress) as view:
                rates = Rates(view, question)
                yield from (pa.record_batch(arrays, schema) for arrays in rates.batches())
        except TooManySeries:
            raise QueryTooLarge(
                "the rate spans too many series or groups; narrow the time range, name a key's value, or declare keys"
            ) from None
        self._warnings.setdefault(source.counter[0].name, rates.warnings)

    def _condition(self, own: Filter) -> Condition | None:
        if not own.fields:
            return None
        db, columns = self._connect(), list(own.fields)

        def test(frame: Frame) -> Mask:
            step = max(1, PIECE_BYTES * len(frame) // (expanded_size(frame) + 1))
            parts = (
                pa.table(plain(frame[at : at + step], columns), list(own.fields.values()))
                for at in range(0, len(frame), step)
            )
            found = (db.from_arrow(part).select(f"({own.sql}) IS TRUE AS met").fetchnumpy()["met"] for part in parts)
            return np.concatenate([np.empty(0, bool), *found])

        return Condition(columns, test)
