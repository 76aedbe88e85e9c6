"""Turns lengths of time into the TTLs that Cassandra takes."""

import math
import time

LAST_EXPIRY = 2**31 - 86_400
"""Cassandra refuses a TTL that ends after 19 January 2038. The day before that is for clocks that differ."""
_LONGEST = 20 * 365 * 86_400


def ttl_for(seconds: float) -> int:
    """Return the TTL of something that must last so long, or 0, which is for ever, if Cassandra would refuse that.

    Rows without a TTL still leave answers on time, as the directory has their retention, and `expiring` deletes them.
    """
    return max(1, math.ceil(seconds)) if seconds <= min(_LONGEST, LAST_EXPIRY - time.time()) else 0
