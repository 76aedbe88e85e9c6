"""The journal's table of rejects. It is bounded, and a sender who floods it pushes out only their own."""

import heapq
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pbtwist.core.batches import Reject

MAX_WEIGHT = 128 << 20
MAX_REJECTS = 100_000
_LEAST_WEIGHT = MAX_WEIGHT // MAX_REJECTS
"""A reject weighs its bytes, but at least this much, so that one limit bounds both their size and their number."""

_WEIGHT = f"max(length(data), {_LEAST_WEIGHT})"
_COLUMNS = "reason, detail, sender, arrived, kind, {}, sink, awaits, metadata, message_id"
_RETRY_WEIGHT = 1 << 20

_TERMS = {
    "id": "id = :id",
    "reason": "reason = :reason",
    "sender": "sender = :sender",
    "up_to": "id <= :up_to",
    "retryable": "(sink != '') = :retryable",
    "due": """id IN (SELECT id FROM rejects INDEXED BY rejects_by_awaited
        WHERE awaits != '' AND EXISTS (SELECT 1 FROM notes WHERE key = awaits))""",
}

Match = Mapping[str, object]
"""It chooses rejects, by any of the names in `_TERMS`. A reject is `due` once the note that it awaits is there."""


class RejectTable:
    """Calls block, and changes belong to the caller's transaction. Make a new one if that is rolled back."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._weights: Counter[str] | None = None  # They are by sender, and are read when they are first needed.

    def add(self, rejects: Sequence[Reject]) -> None:
        weights = self._weighed()
        self._db.executemany(f"INSERT INTO rejects ({_COLUMNS.format('data')}) VALUES (?{', ?' * 9})", rejects)
        for reject in rejects:
            weights[reject.sender] += max(len(reject.data), _LEAST_WEIGHT)
        if (excess := weights.total() - MAX_WEIGHT) > 0:
            self._evict(excess)

    def take(self, match: Match) -> list[Reject]:
        """Remove and return the oldest that match, as many as make a batch."""
        weights, taken, room = self._weighed(), {}, _RETRY_WEIGHT
        for id, weight, *fields in self._select(f"id, {_WEIGHT}, {_COLUMNS.format('data')}", match, "ORDER BY id"):
            taken[id] = reject = Reject(*fields)
            weights[reject.sender] -= weight
            if (room := room - weight) <= 0:
                break
        self._db.executemany("DELETE FROM rejects WHERE id = ?", zip(taken))
        return list(taken.values())

    def newest(self, match: Match, limit: int, with_data: bool) -> list[tuple[int, int, Reject]]:
        columns = _COLUMNS.format("data" if with_data else "x''")
        found = self._select(f"id, length(data), {columns}", match, f"ORDER BY id DESC LIMIT {limit:d}")
        return [(id, size, Reject(*fields)) for id, size, *fields in found]

    def count(self, match: Match) -> int:
        return self._select("count(*)", match).fetchone()[0]

    def _select(self, columns: str, match: Match, order: str = "") -> sqlite3.Cursor:
        terms = " AND ".join(["1", *(_TERMS[name] for name in match)])
        return self._db.execute(f"SELECT {columns} FROM rejects WHERE {terms} {order}", dict(match))

    def _weighed(self) -> Counter[str]:
        if self._weights is None:
            self._weights = Counter(dict(self._select(f"sender, sum({_WEIGHT})", {}, "GROUP BY sender")))
        return self._weights

    def _evict(self, excess: int) -> None:
        """Again and again, drop the oldest reject of whichever sender now weighs the most."""
        weights = self._weighed()
        heaviest = [(-weight, seniority, sender) for seniority, (sender, weight) in enumerate(weights.items())]
        heapq.heapify(heaviest)
        oldest: dict[str, Iterator[tuple[int, int]]] = {}
        last_dropped = {}
        while excess > 0:
            _, seniority, sender = heaviest[0]
            if sender not in oldest:
                rest = f"ORDER BY id LIMIT {excess // _LEAST_WEIGHT + 1}"
                oldest[sender] = iter(self._select(f"id, {_WEIGHT}", {"sender": sender}, rest).fetchall())
            last_dropped[sender], weight = next(oldest[sender])
            weights[sender] -= weight
            excess -= weight
            heapq.heapreplace(heaviest, (-weights[sender], seniority, sender))
        self._db.executemany("DELETE FROM rejects WHERE sender = ? AND id <= ?", last_dropped.items())
        self._weights = +weights
