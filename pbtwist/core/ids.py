"""What identifies a message: its position in the journal, and its id.

A *position* is a batch's number followed by 20 bits for the message's place in that batch. Replays, the stores' keys
and their clean-up all go by position, together with the *run*: a random number for each start of a collector, which
tells one journal's positions from another's.

An *id* is only data. It is the `UUID` of the message's first row, as two unsigned 64-bit halves. From the top, it
holds the run that first accepted the message (48 bits), its position there (60), and 20 bits in which its rows count
up. A message keeps its id when it is retried, and so moves to another position.
"""

import numpy as np
import numpy.typing as npt

RUN_BITS = 48
PLACE_BITS = 20
ROW_BITS = 20

ROW_POSITION = np.dtype([("run", "i8"), ("message", "i8"), ("row", "i8")])
"""Where a row came from: its batch's run, its message's position, and its own place among that message's rows."""


def message_ids(run: int, first: int, count: int) -> npt.NDArray[np.uint64]:
    """Return the halves of the ids of `count` messages of one batch, from the position `first` on, a pair a line."""
    high, low = divmod(run << 80 | first << ROW_BITS, 1 << 64)
    return np.array([np.full(count, high, np.uint64), np.arange(count, dtype=np.uint64) * (1 << ROW_BITS) + low]).T
