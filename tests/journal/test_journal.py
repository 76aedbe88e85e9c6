"""The journal, in this process and on a Clock."""

import itertools
import random
import sqlite3
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from pbtwist.config.settings import JournalSettings
from pbtwist.core.batches import STORE, Additions, Reject
from pbtwist.core.errors import IsolatedOutage, Outage
from pbtwist.journal import rejects
from pbtwist.journal.formats import migrate
from pbtwist.runtime.component import Severity
from tests.sinks.simulation import Life, ListSink, SegmentStore, route_by_first_byte


def start(folder, **options):
    sinks = [lambda context, name=name: ListSink(context, name, []) for name in "ab"]
    return Life(folder, lambda context: SegmentStore(context, {}), sinks=sinks, **options)


def reject(sender, size=1, arrived=0):
    return Reject("malformed", "", sender, arrived, "envelope", bytes(size), STORE)


def kept(life):
    return [each for _, _, each in life.wait(life.journal.rejects({}, 10**6, with_data=False))]


@pytest.mark.parametrize(("flood", "size"), [(rejects.MAX_REJECTS, 1), (40, 4 << 20)])
def test_a_flood_of_rejects_pushes_out_only_the_oldest_of_its_own_sender(tmp_path, flood, size):
    life = start(tmp_path / "0")
    life.wait(life.journal.add(Additions(rejects=[reject(f"10.0.0.{n % 50}") for n in range(500)])))
    for half in range(2):
        own = [reject("10.9.9.9", size, half * flood + n) for n in range(flood * 3 // 4)]
        life.wait(life.journal.add(Additions(rejects=own)))
        life = start(life.end())
    found = kept(life)
    assert sum(each.sender != "10.9.9.9" for each in found) == 500
    arrivals = [each.arrived for each in found if each.sender == "10.9.9.9"]
    assert arrivals == sorted(arrivals, reverse=True)
    assert arrivals[0] == own[-1].arrived
    assert 0.9 < (500 * 1342 + len(arrivals) * max(size, 1342)) / rejects.MAX_WEIGHT <= 1


@pytest.mark.parametrize("seed", range(5))
def test_eviction_keeps_the_limit_and_spares_the_light_senders(seed):
    chance, db = random.Random(seed), sqlite3.connect(":memory:")
    migrate(db, Path("/nowhere/journal.sqlite"))
    table, limit, arrivals, sent = rejects.RejectTable(db, 2_000_000), 200_000, itertools.count(), defaultdict(list)
    evicted = Counter()
    for _ in range(60):
        senders = [str(int(chance.paretovariate(0.7))) for _ in range(chance.choice([1, 5, 200]))]
        new = [reject(sender, chance.choice([1, 1, 5000]), next(arrivals)) for sender in senders]
        evicted += table.add([each._replace(reason=chance.choice("aab")) for each in new])
        weights, left, groups = Counter(), defaultdict(list), defaultdict(list)
        for each in new:
            sent[each.sender].append(each.arrived)
        for id, size, each in reversed(table.newest({}, 10**6, False)):
            weights[each.sender] += max(size, 1342)
            left[each.sender].append(each.arrived)
            groups[each.sender, each.reason].append((id, each))
        assert weights == table._contents.weights
        assert evicted == +Counter({sender: len(own) - len(left.get(sender, ())) for sender, own in sent.items()})
        expected = sorted(((len(own), *own[-1]) for own in groups.values()), key=lambda group: -group[1])
        assert table.groups({}, 10**6) == rejects.RejectTable(db, 2_000_000).groups({}, 10**6) == expected
        assert weights.total() <= limit
        assert weights.total() > limit * 0.95 - 5000 or sum(map(len, sent.values())) == sum(map(len, left.values()))
        assert all(own == sent[sender][-len(own) :] for sender, own in left.items())
    assert weights.total() > limit * 0.6
    assert max(weights.values()) < limit / 4


def test_the_writer_recovers_from_any_error_and_says_so_meanwhile(tmp_path):
    life = start(tmp_path / "0")
    life.run(1)
    commit, life.journal._db.commit = life.journal._db.commit, lambda _: bytearray(1 << 62)
    feed = life.feed(inlet := life.inlet("raw", ["a"]))
    inlet.add(feed, [b"one"], 3, "10.0.0.1")
    synced = inlet.flush()
    life.run(30)
    assert (synced.called, feed.paused) == (False, True)
    assert list(life.root.problems()) == [("the journal can't be written: MemoryError()", Severity.NOT_READY)]
    life.journal._db.commit = commit
    life.run(until=lambda: life.sinks["a"].delivered)
    assert (synced.called, feed.paused, list(life.root.problems())) == (True, False, [])


def test_a_note_commits_with_its_batch_or_not_at_all(tmp_path):
    outcomes = set()
    for step in range(1, 12):
        (tmp_path / str(step)).mkdir()
        life = start(tmp_path / str(step) / "0")
        life.run(0.5)
        life.sinks["a"].outage, first = Outage("it is away"), life.steps
        life.fault = lambda life, when, last=first + step / 2: (
            life.steps + (when == "after") / 2 > last and life.crash()
        )
        feed = life.feed(inlet := life.inlet("raw", ["a"]))
        for offset in (b"1", b"2", b"3"):
            inlet.add(feed, [offset], 1, "10.0.0.1", notes={("offset", "topic"): offset})
            life.run(0.1)
        life = start(life.end())
        life.drain()
        outcomes.add(count := len(life.sinks["a"].delivered))
        assert life.wait(life.inlet("raw").notes("offset")) == ({"topic": b"%d" % count} if count else {})
    assert len(outcomes) > 2


def flood(life, inlet, feed, prefixes):
    """Send until the feed is paused, or for long enough to fill the journal several times. Return what was sent."""
    sent, noise = [], random.Random(1).randbytes
    while not feed.paused and len(sent) < 400:
        sent += (frames := [prefix + noise(1000) for prefix in prefixes])
        inlet.add(feed, frames, 0, "10.0.0.1")
        life.run(0.3)
    return sent


@pytest.fixture
def life(tmp_path):
    return start(tmp_path / "0", journal=JournalSettings(max_size=100_000))


@pytest.mark.parametrize("outage", [Outage, IsolatedOutage])
def test_a_sink_that_is_away_pauses_its_own_senders_and_no_others(life, outage):
    life.sinks["a"].outage = outage("it is away")
    inlets = [life.inlet("raw", [name]) for name in "ab"]
    stuck, other = map(life.feed, inlets)
    held = flood(life, inlets[0], stuck, [b""])
    assert 0.74 < life.journal.size / 100_000 < 0.78
    assert len(flood(life, inlets[1], other, [b""])) == len(life.sinks["b"].delivered) == 400
    worst = max(problem.severity for problem in life.root.problems())
    assert worst == (Severity.NOTICE if outage is IsolatedOutage else Severity.NOT_READY)
    life.sinks["a"].outage = None
    life.drain()
    assert ([data for _, data in life.sinks["a"].delivered], stuck.paused, kept(life)) == (held, False, [])


@pytest.mark.parametrize("outage", [Outage, IsolatedOutage])
def test_a_sender_that_feeds_both_goes_on_only_in_an_isolated_outage(life, outage):
    life.sinks["a"].outage = outage("it is away")
    feed = life.feed(inlet := life.inlet("raw", [], route_by_first_byte))
    sent = flood(life, inlet, feed, [b"a", b"b"])
    assert feed.paused == (outage is Outage)
    assert bool(kept(life)) == (outage is IsolatedOutage)
    life.sinks["a"].outage = None
    life.drain()
    life.journal.max_size = 10**9
    life.wait(life.journal.retry({"reason": "backlog"}))
    life.drain()
    assert Counter(data for name in "ab" for _, data in life.sinks[name].delivered) == Counter(sent)


def test_a_sink_that_has_overflowed_its_share_does_not_keep_the_journal_full_for_the_others(life):
    life.sinks["a"].outage = IsolatedOutage("it is away")
    feed = life.feed(inlet := life.inlet("raw", [], route_by_first_byte))
    flood(life, inlet, feed, [b"a", b"b"])
    inlet.add(feed, [b"b" + random.Random(1).randbytes(20_000)], 0, "10.0.0.1")
    life.wait(inlet.flush())
    assert life.journal.trouble
    life.run(5)
    assert (life.journal.trouble, feed.paused) == (None, False)
