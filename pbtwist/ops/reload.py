"""Reading the settings again, on SIGHUP. If anything in the new ones is bad, none of them applies."""

import signal
from collections.abc import Callable, Iterator
from functools import reduce
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import replace
from twisted.internet.defer import CancelledError, DeferredLock

from pbtwist.config.listen import Listen
from pbtwist.config.outputs import Outputs
from pbtwist.config.sections import Section
from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.runtime.component import Component, Problem

S = TypeVar("S", bound=Section)

NEED_RESTART = (
    *("port", "interface", "data_dir", "metrics", "api.listen", "manhole.ssh"),
    *("api.max_queries", "api.query_threads", "api.query_memory", "api.query_disk", "api.query_timeout"),
    *("cassandra", "ves.port", "ves.interface", "ves.rows", "ves.reread"),
)


class Reloader(Component):
    title = "the reloader"

    def __init__(self, collector: Component, load: Callable[[], Config]) -> None:
        super().__init__(collector.context)
        self.config = self._started_with = self.context.config
        self._collector, self._load = collector, load
        self._thread = self.context.worker(self.reactor, "reload")
        self._one_at_a_time = DeferredLock()
        self._error: str | None = None
        self.context.metrics.reading("pbtwist_config_ok", "Whether the last reload worked", lambda: not self._error)

    def start(self) -> None:
        signal.signal(signal.SIGHUP, lambda *_: self.reactor.callFromThread(lambda: self.run(self.reload())))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # One that came during the start was held.
        if self.config.ves.reread:
            self.every(self.config.ves.reread, lambda: self.reload(if_changed=True))

    def status(self) -> Iterator[Problem]:
        if self._error:
            yield Problem(f"the last reload failed, and the old settings stay: {self._error}")

    async def reload(self, if_changed: bool = False) -> None:
        async with self._one_at_a_time:
            try:
                written = await self._thread(self._load)
                if not if_changed or written != self.config:
                    await self._apply(written)
                self._error = None
            except CancelledError:
                raise
            except Exception as error:
                text = str(error) if isinstance(error, SetupError) else repr(error)
                if not if_changed or text != self._error:
                    self.log.error("Reload failed, and the old settings stay: {error}", error=printable(text))
                self._error = text

    async def _apply(self, written: Config) -> None:
        config, waiting = _as_far_as_it_applies(self._started_with, self.context.config, written)
        components = list(self._collector.walk())
        steps = await self._thread(lambda: [component.prepare(config) for component in components])
        if not self.running:
            return
        self.config, self.context.config = written, config
        for step in filter(None, steps):
            step()
        if waiting:
            self.log.warn("Reload done, but these settings need a restart: {names}", names=", ".join(waiting))
        else:
            self.log.info("Reload done")


def _as_far_as_it_applies(started: Config, running: Config, new: Config) -> tuple[Config, list[str]]:
    """Return the settings that can be in force without a restart, and the names of those that can't."""
    fixed = NEED_RESTART if started.uses_kafka else (*NEED_RESTART, "kafka")
    waiting = [name for name in fixed if attrgetter(name)(started) != attrgetter(name)(new)]
    config = reduce(lambda config, name: _copied(config, started, name), waiting, new)
    for name in ("subscribe", "consume"):
        if not all(_has_runners(each, started) for each in getattr(new, name)):
            config = _copied(config, running, name)
            waiting.append(name)
    sockets = tuple(_updated(socket, config.socket_like(socket)) for socket in running.sockets)
    waiting += sorted({f"the listener on port {each.number}" for each in set(sockets) ^ set(config.sockets)})
    return replace(config, port="off", listen=sockets), waiting


def _has_runners(source: Outputs, started: Config) -> bool:
    """Only a start adds the store or Kafka. Messages for a sink that is missing would pile up in the journal."""
    return (started.uses_store or not source.rows) and (started.uses_kafka or not source.publish)


def _updated(socket: Listen, new: Listen) -> Listen:
    """A socket's batches keep their kind until a restart, so it can't take schemas that would change that."""
    keeps_kind = socket.grpc or replace(socket, schemas=new.schemas).kind == socket.kind
    schemas = new.schemas if keeps_kind else socket.schemas
    return replace(socket, allow=new.allow, tls=new.tls, receive_buffer=new.receive_buffer, schemas=schemas)


def _copied(section: S, source: S, key: str) -> S:
    """Return the section with one setting, named by its dotted key, taken from `source`."""
    name, _, rest = key.partition(".")
    value = getattr(source, name)
    return replace(section, **{name: _copied(getattr(section, name), value, rest) if rest else value})
