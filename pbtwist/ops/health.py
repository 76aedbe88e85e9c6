"""`/metrics` and `/health/*`. The paths and bodies are also the ones that HV-VES's probes expect."""

import os
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import cast

from klein import Klein
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from twisted.python.failure import Failure
from twisted.web.server import Request
from werkzeug.exceptions import NotFound

from pbtwist.runtime.component import Component, Context, Problem, Severity
from pbtwist.runtime.ports import service_port
from pbtwist.web.http import Site, as_text

_LAG_PERIOD = 0.25
_LAGS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Health(Component):
    title = "metrics and health"
    app = Klein()

    def __init__(self, context: Context, problems: Callable[[], Iterable[Problem]]) -> None:
        site = Site(self.app.resource(), timeout=60, reactor=context.reactor, parsePOSTFormSubmission=False)
        super().__init__(context, service_port(context, context.config.metrics, site.buildProtocol, "metrics"))
        self._problems = problems
        self._process = ProcessCollector(pid=os.getpid, registry=None)
        self._thread = context.worker(self.reactor, "metrics")
        self._lag = context.metrics.histogram("pbtwist_reactor_lag_seconds", "How late a timer fires", _LAGS)

    def start(self) -> None:
        self._last_tick = self.reactor.seconds()
        self.every(_LAG_PERIOD, self._tick)

    @app.route("/metrics", methods=["GET"])
    @app.route("/monitoring/prometheus", methods=["GET"])
    async def metrics(self, request: Request) -> bytes:
        """The figures are all of one moment. Their text is made in a thread, as that of 10,000 senders takes 100 ms."""
        request.setHeader("Content-Type", CONTENT_TYPE_LATEST)
        families = list(self.context.metrics.collect())
        page = SimpleNamespace(collect=lambda: [*self._process.collect(), *families])
        return await self._thread(generate_latest, cast(Collector, page))

    @app.route("/health/<any(alive, ready):probe>", methods=["GET"])
    def health(self, request: Request, probe: str) -> bytes:
        least = Severity.NOT_ALIVE if probe == "alive" else Severity.NOT_READY
        trouble = next((problem.text for problem in self._problems() if problem.severity >= least), None)
        return as_text(request, 503, f"DOWN\n{trouble}") if trouble else as_text(request, 200, "UP\nHealthy")

    @app.handle_errors(NotFound)  # type: ignore[arg-type]
    def not_found(self, request: Request, _: Failure) -> bytes:
        return as_text(request, 404, "Try /metrics, /health/ready or /health/alive\n")

    def _tick(self) -> None:
        before, self._last_tick = self._last_tick, self.reactor.seconds()
        self._lag.observe([max(0, self._last_tick - before - _LAG_PERIOD)])
