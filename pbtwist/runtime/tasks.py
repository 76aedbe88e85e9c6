"""Small pieces that the collector's services share."""

from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from twisted.application.service import MultiService, Service
from twisted.internet.defer import CancelledError, Deferred, maybeDeferred
from twisted.internet.task import deferLater
from twisted.internet.threads import deferToThreadPool
from twisted.logger import Logger
from twisted.python.threadpool import ThreadPool

P = ParamSpec("P")
T = TypeVar("T")

Reactor = Any
"""The reactor provides a dozen interfaces, and no one type names them all."""

log = Logger()


def sleep(reactor: Reactor, seconds: float) -> Deferred[None]:
    return deferLater(reactor, seconds)


class OrderedServices(MultiService):
    """Stops its children last to first, each after the one before has finished."""

    def stopService(self) -> Deferred[None]:
        Service.stopService(self)
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        for child in reversed(list(self)):
            with log.failuresHandled("Stopping {child} failed", child=type(child).__name__):
                await maybeDeferred(child.stopService)


class Worker:
    """Threads for blocking calls. They start on first use, which is after twistd has forked."""

    def __init__(self, reactor: Reactor, name: str, threads: int = 1) -> None:
        self._reactor = reactor
        self._pool = ThreadPool(0, threads, name)

    def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
        if not self._pool.started:
            self._pool.start()
            self._reactor.addSystemEventTrigger("during", "shutdown", self._pool.stop)
        return deferToThreadPool(self._reactor, self._pool, function, *args, **kwargs)


def background(coroutine: Coroutine[Deferred[Any], Any, None], what: str) -> Deferred[None]:
    """Run a coroutine that nobody waits for. Cancelling it is quiet; any other failure is logged."""

    async def run() -> None:
        with log.failuresHandled("{what} stopped on an error", what=what):
            try:
                await coroutine
            except CancelledError:
                return

    return Deferred.fromCoroutine(run())
