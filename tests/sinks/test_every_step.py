"""Whatever happens at any step, each accepted message ends up stored once or in rejects, and every stop ends.

Schemas, keys, times and budgets change from one life of the collector to the next.
"""

import random
from collections import Counter
from functools import partial
from itertools import count

import pyarrow as pa
import pytest
from msgspec.structs import replace

from pbtwist.config.settings import JournalSettings, TypeSettings
from pbtwist.core.batches import STORE
from pbtwist.core.errors import Outage
from pbtwist.core.rows import Column, TableName
from pbtwist.decoding import limits, quota
from pbtwist.decoding.dialects.dialect import Dialect
from pbtwist.stores.contract import Scan
from pbtwist.stores.embedded.store import EmbeddedStore
from pbtwist.tap import DIALECTS
from pbtwist.wire.envelope import Envelope
from testbed.stores import scanned
from tests.sinks.simulation import EPOCH, Life, ListSink, SegmentStore
from tests.support import first, proto

FIELDS = "uint32 n = 1; uint32 queue = 2; uint64 at = 3; string text = 4; repeated Part parts = 5;"
PART = 'syntax = "proto3"; message Part { uint32 n = 1; }'
LIBRARY = proto(f"{PART} message Known {{ {FIELDS} }}")
OWN = [proto(f"{PART} message Own{kind} {{ {FIELDS} }}") for kind in range(3)]
# Two programs at one address give one name to different types. Read with the other's schema, `n` would be wrong.
TWINS = [
    proto(f"{PART} message Twin {{ {FIELDS} }}"),
    proto(f"{PART} message Twin {{ {FIELDS.replace('n = 1', 'n = 9')} }}"),
]
SENDERS = ["192.0.2.1", "192.0.2.2"]


class Fragile(Dialect):
    """Each message is a number and a word. One word makes it raise, and another kills the process."""

    def __init__(self, world):
        self._world = world

    def unpack(self, group):
        numbers, words = zip(*(each.split() for each in group.data.to_pylist()), strict=True)
        if b"kill" in words:
            self._world.life.crash()
        if b"raise" in words:
            raise ArithmeticError
        owners = group.alive.nonzero()[0]
        group.afford(owners, 1)
        group.emit(TableName("F", "F"), owners, {Column("F.n", "uint"): pa.array(map(int, numbers), pa.uint64())})
        yield


class World:
    """It outlives the collector, and knows what was sent."""

    def __init__(self, folder, store, seed, poison):
        folder.mkdir()
        (folder / "known.desc").write_bytes(LIBRARY.files.SerializeToString())
        self.folder, self.known = folder / "0", folder / "known.desc"
        self.random, self.poison, self.store = random.Random(seed), poison, store
        self.numbers = count(1)
        self.sent, self.accepted, self.hopeless = {}, set(), set()
        self.for_list, self.segments, self.listed = set(), {}, []

    def settings(self, everything=False):
        chance = self.random.random
        types = TypeSettings(keys=("queue",) * (chance() < 0.5), time="at" if chance() < 0.5 else None)
        schemas = (self.known,) * (everything or chance() < 0.5)
        journal = JournalSettings(drain=self.random.choice([0.01, 3]))
        return {"schemas": schemas, "types": {"Known": types, "Own0": replace(types, time=None)}, "journal": journal}

    def start(self, fault=lambda life, when: None, everything=False):
        segments, listed = self.segments, self.listed
        store = EmbeddedStore if self.store == "embedded" else partial(SegmentStore, segments=segments)
        sinks = [lambda context: ListSink(context, "list", listed)]
        dialects = DIALECTS | {"fragile": Fragile(self)}
        self.life = life = Life(self.folder, store, fault, dialects, sinks, **self.settings(everything))
        life.on_crash = lambda: vars(self).update(segments=dict(segments), listed=list(listed))
        life.rows.round_period = 0.1
        for sender in SENDERS:  # A budget may be all but spent.
            if not everything and self.random.random() < 0.4:
                life.rows._quota._spent[sender] = quota._Spent(tables=limits.SENDER_TABLES - 1)
            if not everything and self.random.random() < 0.3:
                life.rows.schemas.compiler._spent[sender] = [limits.SENDER_SCHEMAS - 1]
        self.inlets = {kind: life.inlet(kind) for kind in ("envelope", "bare:Known")}
        self.inlets["fragile"] = life.inlet("fragile", [STORE, "list"])
        return life

    def message(self, kind):
        choose, n = self.random.choice, next(self.numbers)
        bad = self.poison and self.random.random() < 0.06
        self.hopeless |= {n} if bad and (kind == "fragile" or self.store != "embedded") else set()
        if kind == "fragile":
            self.for_list.add(n)
            return n, f"{n} {choose(['raise', 'kill']) if bad else 'fine'}".encode()
        at, text = EPOCH - choose([1, 5, 9]) * 3600, "bad for the store" if bad else "fine"
        fields = {"n": n, "queue": -n % 3, "at": at, "text": text, "parts": [{"n": n}] * 2}
        if kind != "envelope":
            return n, LIBRARY["Known"](**fields).SerializeToString()
        match choose(["own", "own", "known", "twin", "twin", "garbage"]):
            case "own":
                return n, OWN[own := choose(range(3))].envelope(f"Own{own}", fields, schema=self.random.random() < 0.7)
            case "known":
                return n, LIBRARY.envelope("Known", fields, schema=False)
            case "twin":
                return n, twin(choose(range(2)), fields, schema=self.random.random() < 0.3)
        self.hopeless.add(n)
        return n, b"\xff%d" % n

    def send(self, kind, sender, messages):
        if self.life.stopped is None and not self.life.over:
            life, inlet = self.life, self.inlets[kind]
            self.sent |= {data: n for n, data in messages}
            inlet.add(life.feed(inlet), [data for _, data in messages], 0, sender)
            inlet.flush().addCallback(lambda _: life.crashed or self.accepted.update(dict(messages)))

    def traffic(self, batches):
        for _ in range(batches):
            kind = self.random.choice(["envelope", "envelope", "bare:Known", "fragile"])
            messages = [self.message(kind) for _ in range(self.random.randint(1, 12))]
            self.send(kind, self.random.choice(SENDERS), messages)
            if self.random.random() < 0.4:
                self.life.run(0.2)

    def end(self):
        self.folder = self.life.end()

    def settle(self):
        """Start as often as it takes to deliver everything."""
        for _ in range(200):
            self.start().drain()
            if not self.life.over:
                return
            self.end()
        raise AssertionError("the collector never stops dying")

    def schema_bearer(self, kind):
        fields = {"n": (n := next(self.numbers)), "parts": [{"n": n}] * 2}
        return n, OWN[kind].envelope(f"Own{kind}", fields) if kind < 3 else twin(kind - 3, fields, schema=True)

    def audit(self):
        """Check the invariant, and return the reason of each message that is in rejects."""
        life, stored, parts = self.life, Counter(), Counter()
        for table in life.store.tables():
            column = Column(f"{table.name.stat_attr}.n", "uint")
            for batch in scanned(life.store, Scan(table.name, [column])):
                (parts if "." in table.name.stat_attr else stored).update(batch.column(0).to_pylist())
        rejects = [
            (self.sent[each.data], each.reason) for _, _, each in life.journal._db.rejects.newest({}, 10**6, True)
        ]
        fates = stored + Counter(n for n, _ in rejects)
        assert fates.keys() <= set(self.sent.values()), "a message was misread"
        assert [n for n, times in fates.items() if times > 1] == [], "they were doubled"
        assert self.accepted - fates.keys() == set(), "they were lost"
        assert parts == Counter({n: 2 for n in stored if n not in self.for_list}), "they have only some of their rows"
        listed = {id: self.sent[data] for id, data in self.listed}
        assert sorted(listed.values()) == sorted(self.for_list & fates.keys())
        assert not [problem for problem in life.root.problems() if problem.severity]
        return dict(rejects)

    def finish(self):
        """Then, with every schema there and a retry, only the hopeless stay in rejects."""
        self.settle()
        self.audit()
        self.end()
        life = self.start(everything=True)
        for sender in SENDERS:
            self.send("envelope", sender, [self.schema_bearer(kind) for kind in range(5)])
        life.drain()
        for id, _, reject in life.wait(life.journal.rejects({}, 10**6)):
            if self.sent[reject.data] not in self.hopeless:
                life.wait(life.journal.retry({"id": id}))
        life.drain()
        assert self.audit().keys() <= self.hopeless
        self.end()


def twin(which, fields, schema):
    envelope = Envelope.FromString(TWINS[which].envelope("Twin", fields, schema=schema))
    envelope.schema_id = which + 1
    return envelope.SerializeToString()


def at_step(step, when, harm):
    def fault(life, now):
        if (life.steps, now) == (step, when):
            harm(life)

    return fault


def out_of_memory(life):
    raise MemoryError


HARMS = {
    "a crash after": ("after", Life.crash),
    "a crash before": ("before", Life.crash),
    "a stop": ("after", Life.stop),
    "an error": ("before", out_of_memory),
}


def harm_each_step(folder, store, seed, harm, send, **options):
    """Play the same life again and again, each time with the harm one step later. Return the number of its steps."""
    for step in count(1):
        world = World(folder / str(step), store, seed, poison=False)
        life = world.start(at_step(step, *HARMS[harm]), **options)
        send(world)
        life.drain()
        world.end()
        world.finish()
        if life.steps < step:
            break
    return life.steps


@pytest.mark.parametrize("harm", first(1, HARMS))
@pytest.mark.parametrize(("store", "seed"), [("segments", 1), ("embedded", 3)])
def test_at_every_step(tmp_path, store, seed, harm):
    assert harm_each_step(tmp_path, store, seed, harm, lambda world: world.traffic(5)) > 14


@pytest.mark.parametrize("harm", first(1, HARMS))
def test_at_every_step_of_the_search_for_a_message_that_the_store_fails_on(tmp_path, harm):
    def send(world):
        bad = OWN[1].envelope("Own1", {"n": 1000, "text": "bad for the store"})
        world.hopeless.add(1000)
        world.send("envelope", SENDERS[0], [world.schema_bearer(0), (1000, bad), world.schema_bearer(1)])

    assert harm_each_step(tmp_path, "segments", 1, harm, send, everything=True) > 39


@pytest.mark.parametrize(("store", "seed"), [*first(12, range(30), "segments"), *first(4, range(6), "embedded")])
def test_many_faults_in_many_lives(tmp_path, store, seed):
    world, chance = World(tmp_path / "world", store, seed, poison=seed % 2), random.Random(-seed).random

    def fault(life, when):
        if chance() < 0.015:
            life.crash() if chance() < 0.7 else life.stop()
        elif chance() < 0.02 and life.stopped is None:
            life.reload(replace(life.context.config, **world.settings() | {"journal": life.context.config.journal}))
        elif chance() < 0.02:
            life.store.away = chance() < 0.5
            life.sinks["list"].outage = Outage("it is away") if chance() < 0.5 else None
        elif chance() < 0.03 and when == "before" and life.stopped is None:
            raise MemoryError

    for _ in range(6):
        life = world.start(fault)
        world.traffic(5)
        if chance() < 0.3 and life.stopped is None and not life.over:
            life.root.run(life.journal.retry({"reason": "unknown_type"}))
        life.run(2)
        world.end()
    world.finish()
    assert len(world.accepted) > 20
