"""The API's port, with its tokens, certificates and lookups."""

import shutil

from twisted.internet.interfaces import IProtocolFactory
from twisted.protocols.tls import TLSMemoryBIOFactory

from pbtwist.config.settings import Config
from pbtwist.core.addresses import with_port
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted
from pbtwist.query.sql.lookups import read_lookups
from pbtwist.runtime.component import Apply, Component
from pbtwist.runtime.ports import service_port
from pbtwist.runtime.tls import check_certificate, server_options
from pbtwist.series.compactor import Compactor
from pbtwist.series.views import SeriesStore
from pbtwist.status.overview import Overview
from pbtwist.web import access
from pbtwist.web.api import Api
from pbtwist.web.http import Site
from pbtwist.web.page import Root

IDLE_SECONDS = 60


class ApiService(Component):
    title = "the API"
    _factory: IProtocolFactory  # A reload may change it, and with it the certificates, while the port stays open.

    def __init__(self, series: SeriesStore, compactor: Compactor, overview: Overview) -> None:
        context, settings = overview.context, overview.context.config.api
        self._port = service_port(context, settings.listen, lambda peer: self._factory.buildProtocol(peer), self.title)
        super().__init__(context, self._port)
        self._scratch = context.config.data_dir / "queries"
        self._api = Api(series, compactor, self._scratch, overview)
        self._root = Root(self._api.app.resource())
        self._site = Site(self._root, timeout=IDLE_SECONDS, reactor=self.reactor, parsePOSTFormSubmission=False)

    def prepare(self, config: Config) -> Apply:
        settings = config.api
        tokens, lookups = access.read_tokens(settings), read_lookups(config.lookups)
        if self._port.exposed and not any(tokens):
            where = self.context.config.api.listen
            raise SetupError(f"the API on {where} would be open to other machines; set `token_file` in [api]")
        tls = settings.tls and TLSMemoryBIOFactory(server_options(settings.tls), False, self._site)

        def apply() -> None:
            self._root.tokens = self._api.tokens = tokens
            self._factory, self._api.lookups = tls or self._site, lookups

        return apply

    def check(self) -> str:
        tls = self.context.config.api.tls
        found = ["it needs a token" if any(self._root.tokens) else "it is for this machine only"]
        found += [check_certificate(tls)] if tls else []
        found += [f"`{name}` has {counted(len(each.values), 'row')}" for name, each in self._api.lookups.items()]
        return "; ".join(found)

    def claim(self) -> None:
        self.prepare(self.context.config)  # Only now is the address of a socket from systemd known.

    def start(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)  # A crash may have left files there.
        self._scratch.mkdir(exist_ok=True)
        address, url = self._port.listening.getHost(), self._port.title
        if host := getattr(address, "host", None):
            secure = self._factory is not self._site or url.startswith(("ssl:", "tls:"))
            host = "localhost" if host in ("0.0.0.0", "::") else host
            url = f"http{'s' * secure}://{with_port(host, address.port)}/"
        self.log.info("Charts and queries are at {url}", url=url)

    async def stop(self) -> None:
        await self._port.close()
        await self._api.stop()
