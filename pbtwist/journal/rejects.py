"""The journal's table of rejects. When it is full, those of the senders who have the most go first."""

import heapq
import sqlite3
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, compress, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pbtwist.core.batches import Reject

MAX_WEIGHT = 128 << 20
MAX_REJECTS = 100_000
_LEAST_WEIGHT = MAX_WEIGHT // MAX_REJECTS
"""A reject weighs its bytes, but at least this much, so that one limit bounds both their size and their number."""

_WEIGHT = f"max(length(data), {_LEAST_WEIGHT})"
_COLUMNS = "reason, detail, sender, arrived, kind, {}, sink, awaits, metadata, message_id"
_RETRY_WEIGHT = 1 << 20
_GROUP = attrgetter("sender", "reason")

_TERMS = {
    "id": "id = :id",
    "reason": "reason = :reason",
    "sender": "sender = :sender",
    "up_to": "id <= :up_to",
    "before": "arrived < :before",
    "retryable": "(sink != '') = :retryable",
    "due": """awaits != '' AND EXISTS (SELECT 1 FROM notes
        WHERE topic = substr(awaits, 1, instr(awaits, ':') - 1) AND key = substr(awaits, instr(awaits, ':') + 1))""",
}

Match = Mapping[str, object]
"""It chooses rejects, by any of the names in `_TERMS`. A reject is `due` once the note that it awaits is there."""


def insert_many(db: sqlite3.Connection, insert: str, rows: Sequence[Sequence[object]]) -> None:
    """Insert many rows with each statement, as `executemany` would wait for the GIL after every row."""
    for start in range(0, len(rows), 500):
        some = rows[start : start + 500]
        marks = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
        values: list[Any] = list(chain.from_iterable(some))
        for place, first in enumerate(some[0]):
            if isinstance(first, bytes):  # sqlite3 binds a bytearray at once, but looks for an adapter for each bytes.
                values[place :: len(some[0])] = map(bytearray, values[place :: len(some[0])])
        db.execute(f"{insert} VALUES {marks}", values)


def matches(match: Match, sender: str, reason: str) -> bool:
    """Say whether a group of rejects is wanted by a match that names a sender, a reason, both or neither."""
    return match.get("sender", sender) == sender and match.get("reason", reason) == reason


def _weights(rejects: Sequence[Reject]) -> list[int]:
    """Weigh rejects that are not yet in the table, as `_WEIGHT` does those that are."""
    return np.maximum(np.fromiter(map(len, map(attrgetter("data"), rejects)), int), _LEAST_WEIGHT).tolist()


class RejectGroup(NamedTuple):
    """The rejects that one sender has for one reason."""

    messages: int
    newest_id: int
    newest: Reject  # It lacks its data.


@dataclass
class _RejectTotals:
    """What the table holds, kept in step with it, as reading it through would delay the journal's syncs."""

    weights: Counter[str] = field(default_factory=Counter)  # These go by sender, and the others by sender and reason.
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    last_ids: dict[tuple[str, str], int] = field(default_factory=dict)  # No reject of the group has a higher id.

    def remove(self, sender: str, reasons: Iterable[str], weight: int) -> None:
        """Take off one reject for each of the reasons. The weight is that of them all."""
        self.weights[sender] -= weight
        if not self.weights[sender]:
            del self.weights[sender]
        for reason, count in Counter(reasons).items():
            self.counts[sender, reason] -= count
            if not self.counts[sender, reason]:
                del self.counts[sender, reason]
                self.last_ids.pop((sender, reason), None)


class RejectTable:
    """Calls block, and changes belong to the caller's transaction. Make a new one if that is rolled back."""

    def __init__(self, db: sqlite3.Connection, disk_size: int) -> None:
        self._db = db
        self._limit = min(MAX_WEIGHT, disk_size // 10)

    def add(self, rejects: Sequence[Reject]) -> Counter[str]:
        """Return how many rejects of each sender, old or new, were evicted to make room."""
        contents, evicted = self._contents, Counter[str]()
        weights, places, end = _weights(rejects), defaultdict[str, list[int]](list), 0
        for (sender, reason), run in groupby(rejects, _GROUP):
            start, end = end, end + len(list(run))
            places[sender] += range(start, end)
            contents.weights[sender] += sum(weights[start:end])
            contents.counts[sender, reason] += end - start
        if (total := contents.weights.total()) > self._limit:
            # The next twentieth needs no eviction.
            rejects, evicted = self._evict(total - self._limit * 19 // 20, rejects, places)
        insert_many(self._db, f"INSERT INTO rejects ({_COLUMNS.format('data')})", rejects)
        end = (self._select("max(id)", {}).fetchone()[0] or 0) + 1
        contents.last_ids.update(zip(map(_GROUP, rejects), range(end - len(rejects), end), strict=True))
        return evicted

    def take(self, match: Match) -> list[Reject]:
        """Remove and return the oldest that match, as many as make a batch."""
        contents, taken, room = self._contents, {}, _RETRY_WEIGHT
        order = "ORDER BY awaits, id" if "due" in match else "ORDER BY id"
        for id, weight, *fields in self._select(f"id, {_WEIGHT}, {_COLUMNS.format('data')}", match, order):
            taken[id] = reject = Reject(*fields)
            contents.remove(reject.sender, [reject.reason], weight)
            if (room := room - weight) <= 0:
                break
        self._db.executemany("DELETE FROM rejects WHERE id = ?", zip(taken))
        return list(taken.values())

    def counts(self) -> dict[tuple[str, str], int]:
        """Count the rejects by sender and reason."""
        return dict(self._contents.counts)

    def groups(self, match: Match, limit: int) -> list[RejectGroup]:
        """Return the groups with the newest rejects, newest first."""
        contents, found = self._contents, []
        wanted = [
            (last_id, sender, reason)
            for (sender, reason), last_id in contents.last_ids.items()
            if matches(match, sender, reason)
        ]
        for last_id, sender, reason in heapq.nlargest(limit, wanted):
            ((id, _, newest),) = self.newest({"sender": sender, "reason": reason, "up_to": last_id}, 1, False)
            found.append(RejectGroup(contents.counts[sender, reason], id, newest))
        return found

    def newest(self, match: Match, limit: int, with_data: bool) -> list[tuple[int, int, Reject]]:
        columns = _COLUMNS.format("data" if with_data else "x''")
        found = self._select(f"id, length(data), {columns}", match, f"ORDER BY id DESC LIMIT {limit:d}")
        return [(id, size, Reject(*fields)) for id, size, *fields in found]

    def count(self, match: Match) -> int:
        return self._select("count(*)", match).fetchone()[0]

    def _select(self, columns: str, match: Match, order: str = "") -> sqlite3.Cursor:
        terms = " AND ".join(["1", *(_TERMS[name] for name in match)])
        index = "INDEXED BY rejects_by_awaited" * ("due" in match)
        return self._db.execute(f"SELECT {columns} FROM rejects {index} WHERE {terms} {order}", dict(match))

    @cached_property
    def _contents(self) -> _RejectTotals:
        contents, columns = _RejectTotals(), f"sender, reason, sum({_WEIGHT}), count(*), max(id)"
        for sender, reason, weight, count, last_id in self._select(columns, {}, "GROUP BY sender, reason"):
            contents.weights[sender] += weight
            contents.counts[sender, reason], contents.last_ids[sender, reason] = count, last_id
        return contents

    def _evict(
        self, excess: int, new: Sequence[Reject], places: Mapping[str, list[int]]
    ) -> tuple[list[Reject], Counter[str]]:
        """Cut the heaviest senders down to one level, oldest rejects first.

        `places` says where each sender's are among the new. Return the new ones that are left, and each sender's loss.
        To take 7 from the weights [10, 6, 2], the level is (10 + 6 - 7) / 2: the highest such mean of the heaviest.
        """
        ranked = self._contents.weights.most_common()
        level = ((np.cumsum([weight for _, weight in ranked]) - excess) / np.arange(1, len(ranked) + 1)).max()
        is_kept, evicted = np.ones(len(new), bool), Counter[str]()
        for sender, weight in ranked:
            if (wanted := min(excess, weight - int(level))) <= 0:
                break
            reasons, removed = self._delete_oldest(sender, wanted)
            if removed < wanted:
                own = list(map(new.__getitem__, places[sender]))
                count, more = _enough(_weights(own), wanted - removed)
                is_kept[places[sender][:count]] = False
                reasons += map(attrgetter("reason"), own[:count])
                removed += more
            self._contents.remove(sender, reasons, removed)
            evicted[sender], excess = len(reasons), excess - removed
        return list(compress(new, is_kept.tolist())), evicted

    def _delete_oldest(self, sender: str, weight: int) -> tuple[list[str], int]:
        """Delete a sender's rejects until that much has gone, or all. Return their reasons, and their weight.

        They are read as one row of lists, since each row would wait for the GIL.
        """
        ids, weights, reasons = self._db.execute(
            f"""SELECT group_concat(id), group_concat(weight), group_concat(reason, char(10)) FROM (
            SELECT id, {_WEIGHT} AS weight, reason FROM rejects WHERE sender = ? ORDER BY id LIMIT ?)""",
            (sender, -(-weight // _LEAST_WEIGHT)),
        ).fetchone()
        if ids is None:
            return [], 0
        count, removed = _enough(map(int, weights.split(",")), weight)
        self._db.execute("DELETE FROM rejects WHERE sender = ? AND id <= ?", (sender, int(ids.split(",")[count - 1])))
        return reasons.split("\n")[:count], removed


def _enough(weights: Iterable[int], wanted: int) -> tuple[int, int]:
    """Return how many of the first weights it takes to reach that much, or else how many there are, and their sum."""
    sums = list(accumulate(weights))
    count = min(bisect_left(sums, wanted) + 1, len(sums))
    return count, sums[count - 1]
