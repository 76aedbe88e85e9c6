"""The table of rejects, beside a list from which they are evicted one at a time."""

import random
import sqlite3
from collections import Counter
from fractions import Fraction
from itertools import accumulate

import pytest

from pbtwist.core.batches import Reject
from pbtwist.journal.formats import migrate
from pbtwist.journal.rejects import MAX_REJECTS, MAX_WEIGHT, RejectTable

LIMIT = 200_000


def weigh(reject):
    return max(len(reject.data), MAX_WEIGHT // MAX_REJECTS)


def evict(kept):
    weights, evicted = Counter(), Counter()
    for each in kept:
        weights[each.sender] += weigh(each)
    if weights.total() <= LIMIT:
        return evicted
    excess, ranked = weights.total() - LIMIT * 19 // 20, weights.most_common()
    level = max(Fraction(total - excess, n) for n, total in enumerate(accumulate(w for _, w in ranked), 1))
    for sender, weight in ranked:
        for each in [each for each in kept if each.sender == sender]:
            if excess > 0 and weight > level:
                kept.remove(each)
                weight, excess = weight - weigh(each), excess - weigh(each)
                evicted[sender] += 1
    return evicted


@pytest.mark.parametrize("seed", range(4))
def test_the_heaviest_senders_lose_their_oldest(seed, tmp_path):
    rng, db, kept = random.Random(seed), sqlite3.connect(":memory:"), []
    migrate(db, tmp_path / "journal.sqlite")
    table, clock = RejectTable(db, 10 * LIMIT), iter(range(10**6))
    for _ in range(30):
        new = []
        for _ in range(rng.choice([1, 3, 30])):
            sender, reason = rng.randrange(1 + 6 * seed), rng.choice(["malformed", "unknown_type"])
            # Each sender has sizes of its own, since the order of two that weigh the same is not promised.
            sizes = [1500 + 37 * sender + rng.randrange(9000), 10 if sender == 0 else 1400 + sender**2]
            for _ in range(rng.choice([1, 1, 20])):
                new.append(Reject(reason, "", f"10.0.0.{sender}", next(clock), "envelope", bytes(rng.choice(sizes))))
        kept += new
        assert table.add(new) == evict(kept)
        assert [reject for *_, reject in table.newest({}, 1000, True)] == kept[::-1]
        assert table.counts() == Counter((each.sender, each.reason) for each in kept)
        newest = {(each.sender, each.reason): each.arrived for each in kept}
        assert sorted(group.newest.arrived for group in table.groups({}, 1000)) == sorted(newest.values())
