"""A collector without sockets, in this thread, whose clock jumps."""

import json
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.core.batches import STORE
from pbtwist.journal.journal import Journal
from pbtwist.ops.expiry import RejectExpiry
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.request import parse_query
from pbtwist.runtime.component import Component, Context
from pbtwist.series.compactor import Compactor
from pbtwist.series.views import SeriesStore
from pbtwist.sinks.rows import RowSink
from pbtwist.sinks.runner import Runner
from pbtwist.sources.inlet import Feed, Inlet
from pbtwist.sources.senders import Senders
from pbtwist.stores.embedded.store import EmbeddedStore
from pbtwist.tap import DIALECTS


class Site:
    """When the clock jumps, each task that has come due runs once, however many of its turns have passed."""

    def __init__(self, config: Config, now: float, scratch: Path) -> None:
        self.clock = Clock()
        self.clock.advance(now)
        self._calls: deque[tuple[Callable[[], Any], Deferred[Any]]] = deque()
        context = Context(self.clock, config, self.clock.seconds, lambda *_: self._later)
        self.journal, self.store = Journal(context), EmbeddedStore(context)
        senders, series = Senders(context, self.journal), SeriesStore(self.store, steady=self.clock.seconds)
        rows = RowSink(self.journal, self.store, DIALECTS)
        compactor = Compactor(series, self.journal, rows.is_adopting)
        rows.watchers.append(compactor.saw)
        self._inlet, self._feed = Inlet(self.journal, senders, "envelope"), Feed()
        self._engine = Engine(series, scratch, Limits(threads=1))
        parts = self.journal, senders, RejectExpiry(self.journal), Runner(self.journal, rows), compactor, self._inlet
        self._root = Component(context, *parts)
        self._root.title = "the collector"
        for component in self._root.walk():
            component.configure()
            component.claim()
        self._root.startService()
        self._inlet.attach(self._feed)
        self.go_to(now)

    @property
    def now(self) -> int:
        """It is in microseconds."""
        return int(self.clock.seconds() * 1e6)

    def go_to(self, seconds: float) -> None:
        self.clock.advance(seconds - self.clock.seconds())
        while self._calls:
            call, result = self._calls.popleft()
            maybeDeferred(call).chainDeferred(result)

    def receive(self, messages: Iterable[tuple[str, bytes]]) -> None:
        """Take each message from its address, and return when all are stored or set aside."""
        for address, message in messages:
            self._inlet.add(self._feed, [message], len(message), address)
        self._inlet.flush()
        self._until(lambda: not self.journal.expects(STORE))

    def query(self, table: str, *select: str, **more: object) -> list[dict[str, Any]]:
        body = {"table": table, "select_fields": select, "start_time": 0, "end_time": 2**57, **more}
        plan = self._engine.plan(parse_query(json.dumps(body).encode(), self.now))
        with self._engine.answer(plan, layouts.contrail(plan), Job()) as file:
            file.seek(0)
            return json.load(file)["value"]

    def stop(self) -> None:
        stopped = []
        self._root.stopService().addBoth(stopped.append)
        self._until(lambda: stopped)

    def _until(self, condition: Callable[[], object]) -> None:
        for _ in range(1000):
            self.go_to(self.clock.seconds() + 0.1)
            if condition():
                return
        raise RuntimeError(f"the collector is stuck, with {list(self._root.problems())}")

    def _later(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Deferred[Any]:
        self._calls.append((partial(function, *args, **kwargs), result := Deferred()))
        return result
