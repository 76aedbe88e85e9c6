"""Calling a store from plain blocking code, on a reactor in another thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import pyarrow as pa
from twisted.internet.selectreactor import SelectReactor
from twisted.internet.threads import blockingCallFromThread

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.config.settings import Config
from pbtwist.core.rows import Rows
from pbtwist.runtime.component import Context
from pbtwist.runtime.tasks import Reactor
from pbtwist.series.scanning import scan
from pbtwist.series.views import SeriesStore
from pbtwist.stores.contract import Scan, Store, WriteSummary


@contextmanager
def running_reactor() -> Iterator[Reactor]:
    reactor = SelectReactor()
    thread = threading.Thread(target=reactor.run, args=[False], daemon=True)
    thread.start()
    try:
        yield reactor
    finally:
        reactor.callFromThread(reactor.stop)
        thread.join(60)


def make_store(reactor: Reactor | None, **settings: Any) -> Store:
    """Make the store that these settings ask for, as far as a start does before it forks."""
    context = Context(reactor, Config(**settings))
    if "cassandra" in settings:
        from pbtwist.stores.cassandra.store import CassandraStore as Kind
    else:
        from pbtwist.stores.embedded.store import EmbeddedStore as Kind
    store = Kind(context)
    store.prepare(context.config)
    store.claim()
    return store


def cassandra_store(reactor: Reactor | None, settings: CassandraSettings, retention: float | None = None) -> Store:
    return make_store(reactor, cassandra=settings, retention=retention)


def scanned(store: Store, wanted: Scan) -> Iterator[pa.RecordBatch]:
    with SeriesStore(store).view(wanted.table, wanted.start, wanted.end) as view:
        yield from scan(view, wanted)


class Driven:
    """A store whose methods all block."""

    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor = reactor
        self._store = store
        self.tables, self.span, self.drop = store.tables, store.span, store.drop
        self.series = SeriesStore(store)

    def scan(self, wanted: Scan) -> Iterator[pa.RecordBatch]:
        return scanned(self._store, wanted)

    def open(self) -> Self:
        if not self._store.running:
            blockingCallFromThread(self._reactor, self._store.startService)
        blockingCallFromThread(self._reactor, self._store.open)
        return self

    def write(self, *rows: Rows) -> None:
        blockingCallFromThread(self._reactor, self._store.write, rows)

    def retract(self, write: WriteSummary) -> bool:
        return blockingCallFromThread(self._reactor, self._store.retract, write)

    def close(self) -> None:
        blockingCallFromThread(self._reactor, self._store.stopService)
