"""The count, sum, minimum and maximum of runs of rows. Totals of totals are totals again."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import Column
from pbtwist.series.arrays import Ints, Numbers

Function = Literal["count", "sum", "carry", "min", "max"]
TOTALLED_KINDS = ("int", "uint", "double")
Totals = dict[str, Numbers]
"""It has an array for each function, with an item for each run. Where the count is 0, the extremes mean nothing.

A sum of integers wraps as their type does, and its carry says how many times 2**64 must be added to it.
"""


class Statistic(NamedTuple):
    """One function of a column, over some rows. Counting the time counts rows."""

    column: Column
    function: Function

    @property
    def type(self) -> pa.DataType:
        return pa.int64() if self.function in ("count", "carry") else self.column.type

    def of_each(self, values: pa.Array) -> pa.Array:
        """Return its value for each single row. NaN is not counted."""
        if self.function == "carry":
            return pa.array(np.zeros(len(values), np.int64))
        if self.function != "count":
            return values
        return pc.invert(values.is_null(nan_is_null=True)).cast(pa.int64())


def totals_of(values: pa.Array, functions: Collection[str], starts: Ints) -> Totals:
    """Total the runs of a column's values that start at these places. NaN counts as absent."""
    absent, given = values.is_null(nan_is_null=True), {}
    if absent.true_count:
        given["count"] = pc.invert(absent).cast(pa.int64()).to_numpy()
        values = pc.if_else(absent, pa.scalar(0, values.type), values)
    wanted = [function for function in ("sum", "min", "max") if function in functions] or ["min"]
    return condensed(given | dict.fromkeys(wanted, values.to_numpy()), starts)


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
    if "sum" in result and result["sum"].dtype.kind != "f":
        result["carry"] = (
            np.add.reduceat(totals["carry"], starts) if "carry" in totals else np.zeros(len(starts), np.int64)
        )
        sums = totals["sum"]
        if max(-int(sums.min()), int(sums.max())) * int(np.diff(starts, append=size).max()) >= 1 << 63:
            roughly = np.add.reduceat(sums.astype(float), starts)
            result["carry"] += np.rint((roughly - result["sum"]) / 2.0**64).astype(np.int64)
    return result
