"""Waiting, retrying and threads."""

from collections.abc import Callable, Iterator
from functools import partial
from threading import Thread
from typing import ParamSpec, Protocol, TypeVar

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorCore, IReactorSocket, IReactorThreads, IReactorTime, IReactorUNIX
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

P = ParamSpec("P")
T = TypeVar("T")


class Reactor(IReactorCore, IReactorTime, IReactorThreads, IReactorSocket, IReactorUNIX):
    """All that pbtwist asks of a reactor. Its `seconds` are for timing, and are not the time of day."""


class Worker(Protocol):
    """It makes a call that blocks, away from the reactor."""

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Deferred[T]: ...


def thread_worker(reactor: Reactor, name: str, threads: int = 1) -> Worker:
    """Make a Worker whose threads start on first use, which is after twistd has forked.

    Nothing waits for them at exit. A component waits for its own calls, and for a bounded time, so a thread that
    hangs on a server can't keep the process from ending.
    """
    pool = ThreadPool(0, threads, name)
    pool.threadFactory = partial(Thread, daemon=True)  # type: ignore[assignment]
    pool.start()
    return partial(deferToThreadPool, reactor, pool)


def back_off(longest: float = 2) -> Iterator[float]:
    """Give the seconds to wait before each new try of anything that has failed."""
    delay = 0.25
    while True:
        yield delay
        delay = min(2 * delay, longest)


class Signal:
    """Coroutines wait here for some state to change."""

    def __init__(self) -> None:
        self._waiting: list[Deferred[None]] = []

    def notify(self) -> None:
        waiting, self._waiting = self._waiting, []
        for waiter in waiting:
            waiter.callback(None)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._waiting.append(waiter := Deferred[None]())
            await waiter
