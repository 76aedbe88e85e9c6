"""Calling a store from plain blocking code, on a reactor in another thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from twisted.internet.selectreactor import SelectReactor
from twisted.internet.threads import blockingCallFromThread

from pbtwist.core.rows import Rows
from pbtwist.runtime.tasks import Reactor
from pbtwist.stores.contract import Store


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


class Driven:
    """A store whose methods all block."""

    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor = reactor
        self._store = store
        self.tables, self.scan, self.span, self.drop = store.tables, store.scan, store.span, store.drop

    def open(self) -> Self:
        blockingCallFromThread(self._reactor, self._store.open)
        return self

    def write(self, *rows: Rows) -> None:
        blockingCallFromThread(self._reactor, self._store.write, rows)

    def close(self) -> None:
        blockingCallFromThread(self._reactor, self._store.close)
