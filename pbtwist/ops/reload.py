"""Reading the settings again, on SIGHUP. Either all of a new config applies, or none of it."""

import signal
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Gauge
from twisted.application.service import Service
from twisted.internet.defer import Deferred, DeferredLock
from twisted.logger import Logger

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.core.text import printable
from pbtwist.decoding.library import Library
from pbtwist.runtime.tasks import Reactor, Worker, background, sleep
from pbtwist.sources.listeners import socket_settings

NEED_RESTART = (
    *("port", "interface", "data_dir", "retention", "metrics", "journal.drain", "api.listen", "manhole.ssh"),
    *("api.max_queries", "api.query_threads", "api.query_memory", "api.query_disk", "api.query_timeout"),
    *("cassandra", "ves.port", "ves.interface", "ves.rows", "ves.reread"),
)

Prepare = Callable[[Config, Library], list[Callable[[], None]]]

log = Logger()


class Reloader(Service):
    def __init__(
        self,
        reactor: Reactor,
        config: Config,
        load: Callable[[], Config],
        prepare: Prepare,
        registry: CollectorRegistry,
    ) -> None:
        self._reactor = reactor
        self._started_with = self.config = config
        self._load = load
        self._prepare = prepare
        self._thread = Worker(reactor, "reload")
        self._one_at_a_time = DeferredLock()
        self._watcher: Deferred[None] | None = None
        self._error: str | None = None
        Gauge("pbtwist_config_ok", "Whether the last reload worked", registry=registry).set_function(
            lambda: self._error is None
        )

    def startService(self) -> None:
        super().startService()
        signal.signal(signal.SIGHUP, lambda *_: self._reactor.callFromThread(self.reload))
        if self.config.ves.reread:
            self._watcher = background(self._watch(self.config.ves.reread), "Rereading the settings")

    def stopService(self) -> None:
        super().stopService()
        if self._watcher:
            self._watcher.cancel()

    def reload(self, if_changed: bool = False) -> Deferred[None]:
        return self._one_at_a_time.run(lambda: background(self._reload(if_changed), "The reload"))

    async def _watch(self, period: float) -> None:
        while self.running:
            await sleep(self._reactor, period)
            await self.reload(if_changed=True)

    async def _reload(self, if_changed: bool) -> None:
        try:
            config = await self._thread(self._load)
            if if_changed and config == self.config:
                self._error = None
                return
            # The listeners that are running need their types, whatever the file now says.
            library = await self._thread(
                Library.load, replace(config, listen=config.listen + self._started_with.listen)
            )
            steps = self._prepare(config, library)
        except SetupError as error:
            if not if_changed or str(error) != self._error:
                log.error("Reload failed, and the old settings stay: {error}", error=printable(str(error)))
            self._error = str(error)
            return
        if not self.running:
            return
        for step in steps:
            step()
        self.config, self._error = config, None
        if waiting := _need_restart(self._started_with, config):
            log.warn("Reload done, but these settings need a restart: {names}", names=", ".join(waiting))
        else:
            log.info("Reload done")


def _need_restart(old: Config, new: Config) -> list[str]:
    names = [name for name in NEED_RESTART if attrgetter(name)(old) != attrgetter(name)(new)]
    if set(map(socket_settings, old.listen)) != set(map(socket_settings, new.listen)):
        names.append("listen (all but `allow` and `tls`)")
    return names
