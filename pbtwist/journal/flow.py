"""Flow control: which senders must wait, so that the journal stays within its limit and every sink has its share.

A sink's *share* is its backlog, divided by its backlog plus the journal's free room. So one sink can use most of the
journal in an outage, and however many are stuck, some room is left for the others.

A sink whose share reaches PAUSE is full, and pauses the senders that feed it, which loses nothing. But a sink in an
isolated outage lets a sender go on that also feeds a sink that works. What such a sender has for the full sink takes
the room up to OVERFLOW, and after that goes to rejects.
"""

from collections.abc import Mapping, Set

from pbtwist.core.errors import Refusal

RESUME, PAUSE, OVERFLOW = 0.7, 0.75, 0.9


class FlowControl:
    def __init__(self) -> None:
        self.sinks: set[str] = set()
        """These have a runner. The backlog of any other sink is stranded."""
        self.isolated: dict[str, Refusal] = {}
        """These sinks are in an isolated outage. Each has the refusal for the messages that overflow its share."""
        self.full: set[str] = set()
        self._stopped = False
        self._shares: dict[str, float] = {}

    def update(self, stopped: bool, sizes: Mapping[str, int], room: int) -> object:
        """Take in the journal's state. The result differs from the last one if any sender's lot may have changed."""
        self._stopped = stopped
        # A sink that is alone may have the whole journal.
        self._shares = {sink: size / (size + max(0, room)) for sink, size in sizes.items() if size and len(sizes) > 1}
        self.full = {sink for sink, share in self._shares.items() if share >= (RESUME if sink in self.full else PAUSE)}
        return stopped, self.full, self.full and set(self.isolated)

    def must_pause(self, sinks: Set[str], crowded: bool = False) -> bool:
        """Say whether a sender that feeds these sinks must wait. In a crowd, it is spared if it can be."""
        full = sinks & self.full
        spared = full <= self.isolated.keys() and (crowded or not sinks <= self.isolated.keys())
        return self._stopped or (bool(full) and not spared)

    def overflow(self, sink: str) -> Refusal | None:
        """Return the refusal for what a spared sender has for this sink, if that has no room left."""
        return self.isolated.get(sink) if self._shares.get(sink, 0) >= OVERFLOW else None
