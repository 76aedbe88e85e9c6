"""A collector's journal, runners and decoder in this process, on a Clock, with every blocking call made a step.

A `Life` lasts from a start to a stop or a crash. A crash copies the data folder as it stands at that instant, and the
next life starts from the copy, so whatever the dead one's objects do afterwards is without effect.
"""

import os
import shutil
from collections import deque
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.python.failure import Failure

from pbtwist.config.settings import Config
from pbtwist.core.batches import Additions, Routing
from pbtwist.core.errors import Outage
from pbtwist.core.ids import PLACE_BITS, ROW_BITS
from pbtwist.core.rows import TIME
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Component, Context
from pbtwist.sinks.rows import RowSink
from pbtwist.sinks.runner import Runner
from pbtwist.sinks.sink import Sink
from pbtwist.sources.inlet import Feed, Inlet
from pbtwist.sources.senders import Senders
from pbtwist.stores.cassandra.segments import cut
from pbtwist.stores.cassandra.text import Decoder
from pbtwist.stores.contract import Store, StoreAway, Table
from pbtwist.tap import DIALECTS

EPOCH = 1_800_000_000


class SegmentStore(Store):
    """It keeps Cassandra's real segments under their real keys, one step for each, so a write can end halfway."""

    title = "the segments"

    def __init__(self, context, segments):
        super().__init__(context)
        self.segments = segments
        self.away = False
        self._step = context.worker(context.reactor, "segments")

    async def write(self, rows):
        for table in dict.fromkeys(part.table for part in rows):
            for segment in cut([part for part in rows if part.table == table]):
                await self._step(self._put, segment, [column for part in rows for column in part.columns])

    def _put(self, segment, columns):
        if self.away:
            raise StoreAway("it is away")
        if "bad for the store" in segment.text:
            raise ValueError("the store can't take this")
        self.segments[segment.partition, segment.arrived, segment.batch, segment.places[0]] = segment, columns

    async def retract(self, write):
        for key in list(self.segments):
            partition, _, batch, place = key
            within = write.positions[0] <= (batch << PLACE_BITS | place >> ROW_BITS) <= write.positions[1]
            if within and partition.table in write.tables and partition.batches.run in write.runs:
                await self._step(self.segments.pop, key)
        return False

    async def adopt(self, batches, rows):
        raise AssertionError("nothing here was written by 0.1.0")

    def tables(self):
        columns = {}
        for segment, own in self.segments.values():
            columns.setdefault(segment.partition.table, {}).update({column.key: column for column in own})
        return [Table(name, tuple(own.values())) for name, own in columns.items()]

    def snapshot(self, table, variant, start, end):
        return nullcontext(SimpleNamespace(bundles=[], scan=self._scan))

    def _scan(self, raw, scan):
        for segment, _ in self.segments.values():
            if segment.partition.table == scan.table:
                arrays = Decoder(scan.table, scan.columns or [TIME]).decode([segment.text], [segment.rows])
                yield pa.record_batch(arrays, scan.schema)

    span = drop = flush = replace = leave = None


class ListSink(Sink):
    """It delivers at least once, as Kafka does, to a list of each message's id and bytes."""

    round_bytes = 2000

    def __init__(self, context, name, delivered):
        super().__init__(context)
        self.title = self.sink_name = name
        self.delivered = delivered
        self.outage: Outage | None = None
        self._step = context.worker(context.reactor, name)

    async def deliver(self, round):
        for batch in round.batches:
            await round.retry(partial(self._step, self._send, batch))
        return Additions()

    def _send(self, batch):
        if self.outage:
            raise self.outage
        self.delivered += zip(map(tuple, batch.ids().tolist()), batch.frames["data"].to_pylist(), strict=True)


def _copy(source, target):
    """A reserve never changes, and making one anew would take longer than a whole life."""
    (os.link if source.endswith(".reserve") else shutil.copyfile)(source, target)


class Life:
    """`fault` is called with the life and "before" or "after" around each step. It may crash it, stop it or raise."""

    def __init__(self, folder, make_store, fault=lambda life, when: None, dialects=DIALECTS, sinks=(), **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.fault = folder, fault
        self.clock = Clock()
        self.clock.advance(1)
        self.steps, self.crashed, self.stopped = 0, False, None
        self.on_crash = lambda: None
        self._calls = deque()
        config = Config(data_dir=folder, **settings)
        self.context = Context(self.clock, config, lambda: EPOCH + self.clock.seconds(), lambda *_: self._call)
        self.journal = Journal(self.context)
        self.senders = Senders(self.context, self.journal)
        self.store = make_store(self.context)
        self.rows = RowSink(self.journal, self.store, dialects)
        self.sinks = {sink.sink_name: sink for sink in (self.rows, *(make(self.context) for make in sinks))}
        runners = [Runner(self.journal, sink) for sink in self.sinks.values()]
        self.root = Component(self.context, self.journal, self.senders, *runners)
        self.root.title = "the collector"
        self.reload(config)
        for component in self.root.walk():
            component.claim()
        self.root.startService()

    def reload(self, config):
        self.context.config = config
        for apply in [component.prepare(config) for component in self.root.walk()]:
            if apply:
                apply()

    def inlet(self, kind, *arguments):
        (inlet := Inlet(self.journal, self.senders, kind, *arguments)).setServiceParent(self.root)
        return inlet

    def feed(self, inlet):
        inlet.attach(feed := Feed())
        return feed

    def crash(self):
        if not self.crashed:
            self.crashed = True
            shutil.copytree(self.folder, self.next_folder, copy_function=_copy)
            self.on_crash()

    def stop(self):
        if self.stopped is None:
            self.stop_began = self.clock.seconds()
            self.stopped = self.root.stopService()

    @property
    def next_folder(self):
        return self.folder.with_name(str(int(self.folder.name) + 1))

    @property
    def over(self):
        return self.crashed or (self.stopped is not None and self.stopped.called)

    def run(self, seconds=600, until=None):
        """Go on for so long, or until the life is over. With `until`, it is an error if the time passes first."""
        deadline = self.clock.seconds() + seconds
        while not self.over and not (until and until()):
            if self._calls:
                self._step()
                continue
            due = min((call.getTime() for call in self.clock.getDelayedCalls()), default=np.inf)
            if due > deadline:
                assert not until, f"it is stuck, with {self.journal.pending()} and {list(self.root.problems())}"
                self.clock.advance(deadline - self.clock.seconds())
                return
            self.clock.advance(max(0, due - self.clock.seconds()))

    def wait(self, work):
        outcome = []
        (work if isinstance(work, Deferred) else Deferred.fromCoroutine(work)).addBoth(outcome.append)
        self.run(until=lambda: outcome)
        if outcome and isinstance(outcome[0], Failure):
            outcome[0].raiseException()
        return outcome[0] if outcome else None

    def drain(self):
        self.run(until=lambda: not any(map(self.journal.expects, self.sinks)))

    def end(self):
        """Stop, unless it is over already, and return the folder from which the next life starts."""
        self.stop()
        self.run(until=lambda: self.over)
        if not self.crashed:
            assert self.clock.seconds() - self.stop_began <= self.context.config.journal.drain + 2.1
            assert not self.clock.getDelayedCalls()
            while self._calls:  # A thread would have finished its call.
                self._calls.popleft()[0]()
        self.crash()
        for close in (self.journal._db.close, getattr(self.store, "_close", lambda: None)):
            close()
        shutil.rmtree(self.folder)
        return self.next_folder

    def _call(self, function, *args, **kwargs):
        self._calls.append((partial(function, *args, **kwargs), result := Deferred()))
        return result

    def _step(self):
        call, result = self._calls.popleft()
        self.steps += 1
        try:
            self.fault(self, "before")
            outcome = call()
        except Exception:
            outcome = Failure()
        self.fault(self, "after")
        if not self.crashed:
            result.errback(outcome) if isinstance(outcome, Failure) else result.callback(outcome)


def route_by_first_byte(batch):
    """Each message goes to the sink that its first byte names."""
    names = np.array([data[:1].decode() for data in batch.frames["data"].to_pylist()])
    return Routing([(batch.kind, [name], np.flatnonzero(names == name)) for name in sorted(set(names.tolist()))])
