"""This runs queries in threads, a few at a time, and stops those that are late or no longer wanted."""

import secrets
from collections.abc import Callable
from typing import IO, NamedTuple, TypeVar

from twisted.internet.defer import CancelledError, Deferred, DeferredSemaphore
from twisted.python.failure import Failure

from pbtwist.query.engine import Job
from pbtwist.query.errors import Abandoned, Busy, CannotStart, Gone, QueryError, QueryTooLarge, TooSlow
from pbtwist.runtime.component import Context
from pbtwist.runtime.tasks import Reactor
from pbtwist.stores.contract import StoreAway

T = TypeVar("T")

MAX_WAITING = 64
MAX_KEPT = 256
KEEP_SECONDS = 300
"""The answer to an asynchronous query lasts this long."""
_AGAIN_SECONDS = 0.2

_OUTCOMES: dict[type[Exception], str] = {
    QueryTooLarge: "too_large",
    TooSlow: "too_slow",
    Abandoned: "abandoned",
    CancelledError: "abandoned",
    Busy: "busy",
    StoreAway: "store_away",
    CannotStart: "error",
    QueryError: "invalid",
    Exception: "error",
}


class QueryRunner:
    def __init__(self, context: Context) -> None:
        settings, metrics, self._reactor = context.config.api, context.metrics, context.reactor
        self._timeout = settings.query_timeout
        self._turns = DeferredSemaphore(settings.max_queries)
        self._threads = context.worker(context.reactor, "queries", settings.max_queries)
        self._jobs: dict[Job, Deferred[None]] = {}
        self._outcomes = metrics.counter("pbtwist_queries", "Queries that have ended", "outcome")
        self._outcomes.update({(outcome,): 0 for outcome in ("answered", *_OUTCOMES.values())})
        self._seconds = metrics.histogram("pbtwist_query_seconds", "How long answered queries took")
        self._rows = metrics.counter("pbtwist_query_rows_read", "Rows that queries have read")
        metrics.reading("pbtwist_queries_in_progress", "Queries that run or wait their turn", lambda: len(self._jobs))

    def run(self, work: Callable[[Job], T], timed: bool = True) -> Deferred[T]:
        """Cancelling the result stops the work."""
        job = Job()
        result: Deferred[T] = Deferred(lambda _: self._stop(job, Abandoned("the client has gone")))
        if len(self._jobs) >= self._turns.limit + MAX_WAITING:
            self.count(error := Busy(f"{len(self._jobs)} queries are under way; try again shortly"))
            raise error
        began = self._reactor.seconds()

        def late() -> None:
            # The thread may be stuck in the store, and the client need not wait for that.
            self._stop(job, error := TooSlow(f"the query took more than {self._timeout:g} s; narrow it"))
            settle(Failure(error))

        def settle(outcome: T | Failure) -> None:
            if not result.called:
                result.errback(outcome) if isinstance(outcome, Failure) else result.callback(outcome)

        def ended(outcome: T | Failure) -> None:
            if deadline and deadline.active():
                deadline.cancel()
            self._rows.inc(by=job.rows_read)
            self.count(outcome.value if isinstance(outcome, Failure) else None)
            if not isinstance(outcome, Failure):
                self._seconds.observe([self._reactor.seconds() - began])
            self._jobs.pop(job).callback(None)
            settle(outcome)

        deadline = self._reactor.callLater(self._timeout, late) if timed else None
        self._jobs[job] = Deferred()
        self._turns.run(self._threads, work, job).addBoth(ended)
        return result

    def _stop(self, job: Job, reason: Exception) -> None:
        if job in self._jobs:
            job.stop(reason)
            self._reactor.callLater(_AGAIN_SECONDS, self._stop, job, reason)

    def count(self, error: BaseException | None) -> None:
        outcomes = (outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind))
        self._outcomes.inc(next(outcomes, "error" if error else "answered"))

    async def stop(self) -> None:
        for job in self._jobs:
            self._stop(job, Busy("the collector is stopping"))
        for ended in list(self._jobs.values()):
            await ended


class Answer(NamedTuple):
    file: IO[bytes]
    warnings: list[str]


class _Kept(NamedTuple):
    outcome: Answer | Failure | None = None  # This is None while the query runs.
    size: int = 0


class KeptAnswers:
    """Asynchronous queries, by id. When they take too much room, the oldest answers go early."""

    def __init__(self, reactor: Reactor, room: int) -> None:
        self._reactor = reactor
        self._room = room
        self._queries: dict[str, _Kept] = {}

    def add(self, answer: Deferred[Answer]) -> str:
        name = secrets.token_hex(16)
        self._queries[name] = _Kept()

        def ended(outcome: Answer | Failure) -> None:
            self._queries[name] = _Kept(outcome, 0 if isinstance(outcome, Failure) else outcome.file.tell())
            self._reactor.callLater(KEEP_SECONDS, self._queries.pop, name, None)
            done = [other for other, each in self._queries.items() if each.outcome and other != name]
            while done and (len(done) >= MAX_KEPT or sum(each.size for each in self._queries.values()) > self._room):
                del self._queries[done.pop(0)]

        answer.addBoth(ended)
        return name

    def answer(self, name: str) -> Answer | None:
        """Return None while the query runs, and raise its error if it has failed."""
        if not (kept := self._queries.get(name)):
            raise Gone(f"there is no query {name!r}; an answer lasts {KEEP_SECONDS} s")
        if isinstance(kept.outcome, Failure):
            kept.outcome.raiseException()
        return kept.outcome
