"""Converts columns of times to microseconds since 1970. A time that can't be used becomes 0."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pbtwist.core.rows import LATEST_TIME
from pbtwist.decoding.values import or_zero

Times = npt.NDArray[np.int64]

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# These are 2001 and 2262, in seconds. They are less than a factor of 1,000 apart, so at most one unit fits a number.
_FIRST, _LAST = 978_307_200, 9_223_372_036


def likely_unit(time: float) -> str | None:
    return next((unit for unit, ticks in PER_SECOND.items() if _FIRST <= time / ticks <= _LAST), None)


def from_numbers(column: pa.Array, unit: str | None) -> Times:
    """Without `unit`, each number is in whichever unit puts it between 2001 and 2262."""
    numbers = or_zero(column).to_numpy()
    times = np.zeros(len(numbers), np.int64)
    first, last = (0, LATEST_TIME // 10**6) if unit else (_FIRST, _LAST)
    for name in [unit] if unit else PER_SECOND:
        ticks = PER_SECOND[name]
        seconds = numbers / ticks
        fits = (seconds >= first) & (seconds <= last)
        if numbers.dtype.kind == "f":
            times[fits] = np.rint(numbers[fits] * (10**6 / ticks))
        else:
            times[fits] = numbers[fits] * (10**6 // ticks) if ticks <= 10**6 else numbers[fits] // 1000
    return times


def from_timestamps(column: pa.Array) -> Times:
    """Convert the text of Timestamp values. Years before 1970, or with more than four digits, are out of range."""
    is_usable = pc.and_(pc.equal(pc.binary_length(column), 30), pc.greater_equal(column, "1970"))
    texts = pc.utf8_slice_codeunits(pc.if_else(is_usable, column, None), 0, len("1970-01-01T00:00:00.000000"))
    return or_zero(texts.cast(pa.timestamp("us")).cast(pa.int64())).to_numpy()
