"""Runs our statements on a cluster, a bounded number at a time. Everything here blocks."""

import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, TypeVar

from cassandra.cluster import ResponseFuture, Session
from cassandra.query import PreparedStatement, Statement

from pbtwist.stores.cassandra import schema
from pbtwist.stores.cassandra.driver import REQUEST_TIMEOUT

PATIENCE = REQUEST_TIMEOUT + 3
"""No wait lasts longer than this many seconds. The driver's own timers stop when its last connection closes."""

_READ_AHEAD = 4

Label = TypeVar("Label")
CqlRow = tuple[Any, ...]


class ClusterConnection:
    def __init__(self, session: Session, keyspace: str) -> None:
        self.session = session
        self.cql = schema.prepare(session, keyspace)
        self.id = -1 - secrets.randbits(62)
        """Changes to blocks are announced under this. Writers of rows have ids that are not negative."""

    def close(self) -> None:
        self.session.cluster.shutdown()

    def timestamp(self, after: int = 0) -> int:
        """Return a write time. It and all that follow are later than `after`, even if another clock gave that."""
        return self.session.cluster.timestamp_generator.after(after)

    def rows(self, prepared: PreparedStatement, *values: object) -> list[CqlRow]:
        return [row for _, page in self.pages([(None, prepared.bind(values))]) for row in page]

    def run(self, statements: Iterable[Statement], at_once: int = _READ_AHEAD) -> None:
        deque(self.pages(((None, statement) for statement in statements), at_once), maxlen=0)

    def answers(self, queries: Iterable[tuple[Label, Statement]]) -> Iterator[tuple[Label, list[CqlRow]]]:
        """Yield each statement's label with all of its rows. Neighbours must have different labels."""
        for label, pages in groupby(self.pages(queries), itemgetter(0)):
            yield label, [row for _, page in pages for row in page]

    def pages(
        self, queries: Iterable[tuple[Label, Statement]], at_once: int = _READ_AHEAD
    ) -> Iterator[tuple[Label, list[CqlRow]]]:
        """Yield each page of each statement in order, with the statement's label, while the next few are fetched.

        After a failure nothing more is sent, and what is in flight ends before the failure is raised.
        """
        send = self.session.execute_async
        started = ((label, statement, send(statement)) for label, statement in queries)
        ahead = deque(islice(started, at_once))
        while ahead:
            label, statement, future = ahead.popleft()
            try:
                result = _ended(future).result()
            except Exception:
                for *_, other in ahead:
                    _ended(other)
                raise
            if result.paging_state:
                ahead.appendleft((label, statement, send(statement, paging_state=result.paging_state)))
            else:
                ahead.extend(islice(started, 1))
            yield label, result.current_rows


def _ended(future: ResponseFuture) -> ResponseFuture:
    done = threading.Event()
    future.add_callbacks(lambda _: done.set(), lambda _: done.set())
    if not done.wait(PATIENCE):
        raise TimeoutError
    return future
