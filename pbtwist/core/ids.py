"""A row's UUID, as two unsigned 64-bit halves.

From the top: the run that accepted the message (48 bits), its batch (40), its place in the batch (20), and the
row's place in the message (20). A replay gives the same ids, and within a run they sort in order of arrival.
"""

from typing import TypeVar

import numpy as np
import numpy.typing as npt

Halves = npt.NDArray[np.uint64]
Half = TypeVar("Half", int, Halves)

RUN_BITS = 48
ROW_BITS = 20


def message_ids(run: int, batch: int, count: int) -> tuple[Halves, Halves]:
    """The id of the first row of each message of a batch."""
    high, low = divmod(run << 80 | batch << 40, 1 << 64)
    return np.full(count, high, np.uint64), np.arange(count, dtype=np.uint64) << np.uint64(ROW_BITS) | np.uint64(low)


def position(high: Half, low: Half) -> tuple[Half, Half]:
    """The run, and a number that grows with each message of that run."""
    return high >> 16, (high & 0xFFFF) << 44 | low >> ROW_BITS  # type: ignore[return-value]


def runs(high: Halves) -> Halves:
    return high >> np.uint64(16)


def batches(high: Halves, low: Halves) -> Halves:
    return (high & np.uint64(0xFFFF)) << np.uint64(24) | low >> np.uint64(40)
