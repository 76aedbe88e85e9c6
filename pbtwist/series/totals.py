"""The count, sum, minimum and maximum of runs of rows. Totals of totals are totals again."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import Column
from pbtwist.series.arrays import Ints, Numbers

Function = Literal["count", "sum", "min", "max"]
TOTALLED_KINDS = ("int", "uint", "double")
Totals = dict[str, Numbers]
"""It has an array for each function, with an item for each run. Where the count is 0, the others mean nothing."""


class Statistic(NamedTuple):
    """One function of a column, over some rows. Counting the time counts rows."""

    column: Column
    function: Function

    @property
    def type(self) -> pa.DataType:
        return pa.int64() if self.function == "count" else self.column.type

    def of_each(self, values: pa.Array) -> pa.Array:
        """Return its value for each single row. NaN is not counted."""
        if self.function != "count":
            return values
        return pc.invert(values.is_null(nan_is_null=True)).cast(pa.int64())


def condensed(totals: Totals, starts: Ints) -> Totals:
    """Total the runs that start at these places. Without counts, each item is one value."""
    counts = totals.get("count")
    size = len(next(iter(totals.values())))
    result = {"count": np.diff(starts, append=size) if counts is None else np.add.reduceat(counts, starts)}
    for function, join in (("sum", np.add), ("min", np.minimum), ("max", np.maximum)):
        if (values := totals.get(function)) is not None:
            if counts is not None and not counts.all():
                neutral = 0 if join is np.add else values.max() if join is np.minimum else values.min()
                values = np.where(counts > 0, values, neutral).astype(values.dtype)
            result[function] = join.reduceat(values, starts)
    return result
