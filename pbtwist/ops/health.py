"""`/metrics` and `/health/*`. The paths and bodies are also the ones that HV-VES's probes expect."""

import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from twisted.application.service import Service
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

from pbtwist.runtime.ports import listen_on
from pbtwist.runtime.tasks import Reactor, Worker

Probe = Callable[[], str | None]
"""Says what is wrong, if anything."""

_LAG_PERIOD = 0.1


class _QuietSite(Site):
    noisy = False
    displayTracebacks = False

    def log(self, request: Any) -> None:
        """Probes and scrapes would fill the log."""


class _Pages(Resource):
    isLeaf = True

    def __init__(self, reactor: Reactor, registry: CollectorRegistry, alive: Probe, ready: Probe) -> None:
        super().__init__()
        self._registry = registry
        self._probes = {b"/health/alive": alive, b"/health/ready": ready}
        self._thread = Worker(reactor, "metrics")

    def render_GET(self, request: Any) -> bytes | int:
        if request.path in (b"/metrics", b"/monitoring/prometheus"):
            request.setHeader("Content-Type", CONTENT_TYPE_LATEST)
            page = self._thread(generate_latest, self._registry)  # 10,000 senders take 100 ms
            request.notifyFinish().addErrback(lambda _: page.cancel())
            page.addCallback(lambda text: (request.write(text), request.finish()))
            page.addErrback(lambda _: request.loseConnection())
            return NOT_DONE_YET
        request.setHeader("Content-Type", "text/plain; charset=utf-8")
        if request.path not in self._probes:
            request.setResponseCode(404)
            return b"Try /metrics, /health/ready or /health/alive\n"
        trouble = self._probes[request.path]()
        request.setResponseCode(503 if trouble else 200)
        return f"DOWN\n{trouble}".encode() if trouble else b"UP\nHealthy"


class HealthService(Service):
    def __init__(
        self, reactor: Reactor, where: int | str, registry: CollectorRegistry, alive: Probe, ready: Probe
    ) -> None:
        site = _QuietSite(_Pages(reactor, registry, alive, ready), timeout=60, reactor=reactor)
        self._port = listen_on(reactor, where, site, "metrics")
        self._lag = Histogram(
            "pbtwist_reactor_lag_seconds",
            "How late a timer fires",
            buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
            registry=registry,
        )
        self._reactor = reactor

    def startService(self) -> None:
        super().startService()
        self._timer = self._reactor.callLater(0, self._tick, None)

    def stopService(self) -> Any:
        super().stopService()
        self._timer.cancel()
        return self._port.stopListening()

    def _tick(self, due: float | None) -> None:
        now = time.monotonic()
        if due:
            self._lag.observe(max(0, now - due))
        self._timer = self._reactor.callLater(_LAG_PERIOD, self._tick, now + _LAG_PERIOD)
