"""The life of everything that `tap.py` wires together.

    constructor -> prepare -> claim -> (twistd forks) -> start -> prepare, at each reload -> stop -> close

`pbtwist check` runs the constructor, `prepare` and `check`. It therefore finds what a start would find, and since
none of the three takes a port or writes a file, it can run beside a collector that has the same settings.
"""

import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from twisted.application.service import MultiService, Service
from twisted.internet.defer import CancelledError, Deferred, maybeDeferred
from twisted.internet.task import deferLater
from twisted.logger import Logger

from pbtwist.config.settings import Config
from pbtwist.runtime.losses import Losses
from pbtwist.runtime.metrics import Metrics
from pbtwist.runtime.tasks import Reactor, Worker, thread_worker
from pbtwist.runtime.throttling import ThrottledLog

GRACE = 5
"""Once `drain` has passed, each step of a stop may still take this many seconds before it is given up."""

Apply = Callable[[], object]


class Severity(IntEnum):
    NOTICE = 0  # `pbtwist top` shows it.
    NOT_READY = 1  # Senders would be better off at another collector.
    NOT_ALIVE = 2  # Only a restart will help.


class Problem(NamedTuple):
    text: str
    severity: Severity = Severity.NOTICE


class Finding(NamedTuple):
    """One line of `pbtwist check`."""

    title: str
    text: str
    is_fault: bool = False


@dataclass
class Context:
    """What all components share. Tests put their own clocks and workers here."""

    reactor: Reactor
    config: Config  # These are the settings in force.
    now: Callable[[], float] = time.time  # This is the time of day, which may step.
    worker: Callable[..., Worker] = thread_worker
    metrics: Metrics = field(default_factory=Metrics)
    ports: dict[str, dict["Component", str | None]] = field(default_factory=dict)  # Each has its users' addresses.
    stop_began: float | None = None
    losses: Losses = field(init=False)

    def __post_init__(self) -> None:
        self.losses = Losses(self.now)

    def time_left(self, allowed: float) -> float:
        """Return what is left of so many seconds, which count from when the collector began to stop."""
        self.stop_began = self.stop_began or self.reactor.seconds()
        return self.stop_began + allowed - self.reactor.seconds()


class Component(MultiService):
    """A part of the collector. It may have parts of its own, which start before it, in order, and stop after it."""

    title: str
    """The log and `pbtwist check` call it by this name."""

    def __init__(self, context: Context, *parts: "Component") -> None:
        super().__init__()
        self.context = context
        self.reactor = context.reactor
        self.log = Logger(type(self).__module__)
        self.throttled = ThrottledLog(type(self).__module__, context.reactor)
        self._tasks: dict[Deferred[None], None] = {}
        self._death: str | None = None
        for part in parts:
            part.setServiceParent(self)

    # A subclass overrides those that it needs.

    def prepare(self, config: Config) -> Apply | None:
        """Read all that the settings name, and return what puts them in force, which must not fail.

        It raises SetupError, and changes nothing. It may block: at a reload it is called in a thread.
        """

    def check(self) -> str | None:
        """Look further than a start would, as by reaching a server. Say what was found, or raise SetupError."""

    def findings(self) -> Iterator[Finding]:
        """A component that has several things to check overrides this, in place of `check`."""
        if text := self.check():
            yield Finding(self.title, text)

    def claim(self) -> None:
        """Take ports and files, or raise SetupError. twistd has yet to fork, and to drop its privileges."""

    def start(self) -> None:
        """Begin the work. Threads and connections may be made from here on."""

    def status(self) -> Iterator[Problem]:
        yield from ()

    async def stop(self) -> None:
        """Finish what is under way. The component's tasks are cancelled afterwards."""

    async def close(self) -> None:
        """Let go of everything. The component's tasks have been cancelled."""

    # These serve subclasses, and the loops over all components.

    def sleep(self, seconds: float) -> Deferred[None]:
        return deferLater(self.reactor, seconds)

    def run(self, coroutine: Coroutine[Deferred[Any], Any, object]) -> Deferred[None]:
        """Start a task, which a stop cancels. If it fails, the component is no longer alive."""

        async def watched() -> None:
            try:
                await coroutine
            except CancelledError:
                return
            except Exception as error:
                self._death = f"a task of {self.title} has died of {error!r}"
                self.log.failure("A task of {title} has died", title=self.title)

        task = Deferred.fromCoroutine(watched())
        self._tasks[task] = None
        return task.addBoth(lambda _: self._tasks.pop(task))

    def every(self, seconds: float, work: Callable[[], Awaitable[object] | None]) -> Deferred[None]:
        """Do some work again and again. If it fails, that is logged, and it is done again all the same."""

        async def repeat() -> None:
            while self.running:
                await self.sleep(seconds)
                try:
                    await maybeDeferred(work)
                except CancelledError:
                    raise
                except Exception as error:
                    self.throttled.warn("A task of {title} failed: {why}", self, title=self.title, why=repr(error))

        return self.run(repeat())

    def configure(self) -> None:
        """Put the settings in force for the first time."""
        if apply := self.prepare(self.context.config):
            apply()

    def walk(self) -> Iterator["Component"]:
        """Give this component and all below it, in the order in which they start."""
        for part in list(self):
            yield from part.walk()
        yield self

    def problems(self) -> Iterator[Problem]:
        """Give all that is wrong with this component and those below it."""
        for part in self.walk():
            yield from [Problem(part._death, Severity.NOT_ALIVE)] if part._death else part.status()

    def startService(self) -> None:
        super().startService()
        self.start()

    def stopService(self) -> Deferred[None]:
        Service.stopService(self)
        return Deferred.fromCoroutine(self._stop_all())

    async def _stop_all(self) -> None:
        await self._bounded(self.stop())
        for task in list(self._tasks):
            task.cancel()
        await self._bounded(self.close())
        for part in reversed(list(self)):
            await part.stopService()

    async def _bounded(self, step: Coroutine[Deferred[Any], Any, None]) -> None:
        limit = max(0, self.context.time_left(self.context.config.journal.drain)) + GRACE
        try:
            await Deferred.fromCoroutine(step).addTimeout(limit, self.reactor)
        except Exception as error:
            self.log.error("Gave up on stopping {title}: {why}", title=self.title, why=repr(error))
