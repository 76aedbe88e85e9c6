"""The API's port, with its token and certificates."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry
from twisted.application.service import Service
from twisted.internet.address import UNIXAddress
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.interfaces import IProtocolFactory
from twisted.internet.protocol import Factory
from twisted.logger import Logger
from twisted.protocols.tls import TLSMemoryBIOFactory

from pbtwist.config.api import ApiSettings
from pbtwist.core.errors import SetupError
from pbtwist.journal.journal import Journal
from pbtwist.query.engine import Engine, Limits
from pbtwist.runtime.ports import listen_on
from pbtwist.runtime.tasks import Reactor
from pbtwist.runtime.tls import server_options
from pbtwist.sources.senders import Senders
from pbtwist.stores.contract import Store
from pbtwist.web import access
from pbtwist.web.api import Api
from pbtwist.web.http import Site
from pbtwist.web.page import Root
from pbtwist.web.runner import Kept, Runner

IDLE_SECONDS = 60

log = Logger()


class _Front(Factory[Any]):
    """Lets a reload change the certificates of a port that stays open."""

    noisy = False
    current: IProtocolFactory

    def buildProtocol(self, address: Any) -> Any:
        return self.current.buildProtocol(address)


class ApiService(Service):
    def __init__(
        self,
        reactor: Reactor,
        settings: ApiSettings,
        store: Store,
        journal: Journal,
        senders: Senders,
        data_dir: Path,
        registry: CollectorRegistry,
    ) -> None:
        self._scratch = data_dir / "queries"
        limits = Limits(settings.query_memory, settings.query_disk, threads=settings.query_threads)
        self._runner = Runner(reactor, settings, registry)
        kept = Kept(reactor, settings.query_disk)
        self._api = Api(reactor, Engine(store, self._scratch, limits), self._runner, kept, journal, senders)
        root = Root(self._api.app.resource(), lambda request: access.check(request, self._token))
        self._site = Site(root, timeout=IDLE_SECONDS, reactor=reactor, parsePOSTFormSubmission=False)
        self._front = _Front()
        self._token: bytes | None = None
        self._listen = settings.listen
        self._port = listen_on(reactor, settings.listen, self._front, "the API")
        self._address: Any = self._port.getHost()
        try:
            self.prepare_reload(settings)()
        except SetupError:
            self._port.stopListening()
            raise

    def prepare_reload(self, settings: ApiSettings) -> Callable[[], None]:
        """Read the token and the certificates. The function that this returns puts them to use."""
        address = self._address
        token = access.read_token(settings.token_file) if settings.token_file else None
        if not (token or isinstance(address, UNIXAddress) or access.is_loopback(address.host)):
            raise SetupError(f"the API on {self._listen} would be open to other machines; set `token_file` in [api]")
        tls = settings.tls and TLSMemoryBIOFactory(server_options(settings.tls), False, self._site)

        def apply() -> None:
            self._token, self._front.current = token, tls or self._site

        return apply

    @property
    def url(self) -> str:
        address = self._address
        if isinstance(address, UNIXAddress):
            return str(self._listen)
        secure = self._front.current is not self._site or str(self._listen).startswith(("ssl:", "tls:"))
        host = "localhost" if address.host in ("0.0.0.0", "::") else address.host
        return f"http{'s' * secure}://{f'[{host}]' if ':' in host else host}:{address.port}/"

    def startService(self) -> None:
        super().startService()
        shutil.rmtree(self._scratch, ignore_errors=True)  # what a crash left behind
        self._scratch.mkdir(exist_ok=True)
        log.info("Charts and queries are at {url}", url=self.url)

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        await maybeDeferred(self._port.stopListening)
        self._api.stop_exports()
        await self._runner.stop()
