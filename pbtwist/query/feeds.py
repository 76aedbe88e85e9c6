"""Reads each of a plan's inputs from the store, as batches for DuckDB."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from pbtwist.core.rows import TableName
from pbtwist.query.database import Database
from pbtwist.query.errors import QueryTooLarge
from pbtwist.query.inputs import Filter, LatestInput, RateInput, RowInput
from pbtwist.series.arrays import Mask
from pbtwist.series.counters import RateQuestion, Rates
from pbtwist.series.frames import Frame, expanded_size, plain
from pbtwist.series.groups import TooManySeries
from pbtwist.series.latest import Latest, LatestQuestion
from pbtwist.series.scanning import scan
from pbtwist.series.thinning import Grid
from pbtwist.series.views import PIECE_BYTES, Condition, SeriesStore


class Feeds:
    """The query's database tests the conditions on tags, and `progress` is told of the rows that are read.

    `warnings` gets each counter's from the first pass that has any. For a `top`, the first sees all series.
    """

    def __init__(
        self,
        series: SeriesStore,
        table: TableName,
        db: Database,
        progress: Callable[[int], None],
        warnings: dict[str, list[str]],
        window_rows: int,
    ) -> None:
        self._warnings = warnings
        self._series, self._table, self._db, self._progress = series, table, db, progress
        self._window_rows = window_rows

    def of(self, source: RowInput | RateInput) -> Generator[pa.RecordBatch, None, None]:
        if source.query.start > source.query.end:
            return
        narrowing = self._condition(source.narrowing)
        try:
            if isinstance(source, RateInput):
                yield from self._rates(source, narrowing)
            elif isinstance(source, LatestInput):
                yield from self._latest(source, narrowing)
            else:
                yield from self._rows(source, narrowing)
        except TooManySeries:
            what = "the rate" if isinstance(source, RateInput) else "LAST"
            raise QueryTooLarge(
                f"{what} spans too many series or groups; narrow the time range, name a key's value, or declare keys."
                " If many rows are not yet compacted, `pbtwist compact` helps"
            ) from None

    def _rows(self, source: RowInput, narrowing: Condition | None) -> Iterator[pa.RecordBatch]:
        query, names = source.query, source.schema.names
        with (
            self._series.view(self._table, query.start, query.end, self._progress) as view,
            closing(scan(view, source.scan, narrowing, source.grouped)) as batches,
        ):
            yield from (batch.rename_columns(names) for batch in batches)

    def _latest(self, source: LatestInput, narrowing: Condition | None) -> Iterator[pa.RecordBatch]:
        grid, schema = Grid(source.query.start, source.query.end, source.width), source.schema
        deciding = list(source.fields)[1:]
        question = LatestQuestion(source.kinds, grid, deciding, narrowing, self._window_rows, source.query.now)
        with self._series.view(self._table, source.earliest, grid.end, self._progress) as view:
            yield from (pa.record_batch(arrays, schema) for arrays in Latest(view, question).batches())

    def _rates(self, source: RateInput, narrowing: Condition | None) -> Iterator[pa.RecordBatch]:
        grid, schema = Grid(source.query.start, source.query.end, source.width), source.schema
        keys, condition = list(source.fields)[1:], self._condition(source.condition)
        question = RateQuestion(
            source.counter, grid, keys, condition, narrowing, source.increases, self._window_rows, encoded=True
        )
        with self._series.view(self._table, progress=self._progress) as view:
            rates = Rates(view, question)
            yield from (pa.record_batch(arrays, schema) for arrays in rates.batches())
        if rates.warnings:  # An export reads a day at a time, and any of them may be the first with a warning.
            self._warnings.setdefault(source.counter[0].name, rates.warnings)

    def _condition(self, own: Filter) -> Condition | None:
        if not own.fields:
            return None
        meets, columns = self._db.tester(own.sql), list(own.fields)

        def test(frame: Frame) -> Mask:
            step = max(1, PIECE_BYTES * len(frame) // (expanded_size(frame) + 1))
            parts = (
                pa.table(plain(frame[at : at + step], columns), list(own.fields.values()))
                for at in range(0, len(frame), step)
            )
            found = (meets(part).to_numpy() for part in parts)
            return np.concatenate([np.empty(0, bool), *found])

        return Condition(columns, test)
