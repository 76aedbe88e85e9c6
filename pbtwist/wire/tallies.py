"""What a collector remembers of the senders that ask for acknowledgements. Nothing here does I/O.

Each sender has a tally of its frames, which is saved as a note with the batch that holds them. At most one connection
speaks for a sender. When a new one asks, the old one is dismissed with all that it has yet to deliver, and the answer
waits until what it did deliver is synced. The sender goes on from that count, so no frame is taken twice.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from pbtwist.wire.acknowledgements import COUNT, Request

MAX_TALLIES = 100_000
"""They take about 30 MB. A sender that is forgotten may repeat what it had sent and not seen acknowledged."""


class Peer(Protocol):
    """A sender's connection."""

    def acknowledge(self, count: int) -> None:
        """Tell the sender that this many of its frames are synced."""

    def dismiss(self) -> None:
        """Close, and take no further frame."""


@dataclass(slots=True)
class Tally:
    key: str
    address: str
    taken: int
    synced: int
    peer: Peer | None = None
    is_answered: bool = False

    def take(self, frames: int) -> bytes:
        """Count some more frames, and return the note that must be committed with them."""
        self.taken += frames
        return COUNT.pack(self.taken) + self.address.encode()


class Tallies:
    def __init__(self, notes: Mapping[str, bytes], limit: int = MAX_TALLIES) -> None:
        """`notes` are those that earlier runs committed, oldest first."""
        self._limit = limit
        self._by_key: dict[str, Tally] = {}  # The sender that connected longest ago is first.
        for key, note in notes.items():
            (count,) = COUNT.unpack_from(note)
            self._by_key[key] = Tally(key, note[COUNT.size :].decode(), count, count)

    def __len__(self) -> int:
        return len(self._by_key)

    def join(self, request: Request, address: str, peer: Peer) -> Tally:
        """Let a connection speak for a sender. It may give frames once it has been told a count."""
        key = request.sender.hex()
        tally = self._by_key[key] = self._by_key.pop(key, Tally(key, address, 0, 0))
        old, tally.peer, tally.address, tally.is_answered = tally.peer, peer, address, False
        if old:
            old.dismiss()
        # Another collector may have acknowledged more than this one has seen. That leaves nothing to wait for.
        if request.acknowledged > tally.taken:
            tally.taken = tally.synced = request.acknowledged
        self._tell(tally)
        return tally

    def leave(self, tally: Tally, peer: Peer) -> None:
        if tally.peer is peer:
            tally.peer = None
            if not tally.taken:
                del self._by_key[tally.key]

    def committed(self, key: str, note: bytes) -> None:
        """Take in that a note from `Tally.take` is synced."""
        if (tally := self._by_key.get(key)) and (count := COUNT.unpack_from(note)[0]) > tally.synced:
            tally.synced = count
            self._tell(tally)

    def shrink(self) -> list[str]:
        """If there are too many senders, forget a tenth, and return the keys of the notes to delete.

        Only those that have left are forgotten. The oldest of the address that has the most go first, so that a script
        which starts a sender for each message pushes out nobody else.
        """
        if len(self._by_key) <= self._limit:
            return []
        newer: Counter[str] = Counter()
        ranks: dict[str, int] = {}
        for tally in reversed(self._by_key.values()):
            if not tally.peer and tally.synced == tally.taken:
                newer[tally.address] = ranks[tally.key] = newer[tally.address] + 1
        keys = sorted(ranks, key=ranks.__getitem__)[::-1][: len(self._by_key) - self._limit * 9 // 10]
        for key in keys:
            del self._by_key[key]
        return keys

    def _tell(self, tally: Tally) -> None:
        if tally.peer and (tally.is_answered or tally.synced == tally.taken):
            tally.is_answered = True
            tally.peer.acknowledge(tally.synced)
