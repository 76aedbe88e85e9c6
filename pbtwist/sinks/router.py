"""Checking the headers of VES events, and choosing the sinks of each.

Events are routed on their way in, so that the journal writes them only once. Those that wait in the journal unrouted
are routed by the same code, as a sink: an operator has retried them, or routing on the way in has failed.
"""

from collections.abc import Generator
from contextlib import suppress

import numpy as np

from pbtwist.config.routes import Route, plan_routes
from pbtwist.config.settings import Config
from pbtwist.core.batches import Additions, Batch, Reject, Routing
from pbtwist.core.errors import Refusal
from pbtwist.decoding.dialects.ves_topics import OTHER_NAMES
from pbtwist.decoding.ves_headers import read_headers
from pbtwist.hv_ves.metrics import HvVesMetrics
from pbtwist.runtime.component import Apply, Context
from pbtwist.sinks.quarantine import FailureCount, MessagesFailed
from pbtwist.sinks.sink import Round, Sink

UNROUTED = "ves"
"""This is the name of the sink, and the kind of a batch whose headers are yet to be read."""

CAUTION = 600
"""After the process has died while routing on the way in, all events go by the journal for this many seconds."""


class Router(Sink):
    title = "the VES router"
    sink_name = UNROUTED
    _routes: dict[str, Route]

    def __init__(self, context: Context, metrics: HvVesMetrics) -> None:
        super().__init__(context)
        self._metrics = metrics
        self._deaths: FailureCount | None = None

    def prepare(self, config: Config) -> Apply:
        routes = plan_routes(config)
        return lambda: setattr(self, "_routes", routes)

    def start(self) -> None:
        for name, route in self._routes.items():
            targets = [f"the topic {route.topic}"] * bool(route.topic) + ["rows"] * route.rows
            self.log.info("VES events for {route} go to {targets}", route=name, targets=" and ".join(targets))
        self._cautious_until = self.reactor.seconds() + CAUTION

    async def open(self) -> None:
        self._deaths = self._deaths or FailureCount(self.context.config.data_dir, "routing on the way in")

    def route_at_once(self, batch: Batch) -> Routing | None:
        """Route a batch that is not yet in the journal, unless it is safer to do that afterwards."""
        if self._deaths and not (self._deaths.count and self.reactor.seconds() < self._cautious_until):
            try:
                with suppress(MessagesFailed), self._deaths.guard("crash"):
                    return self._route(batch)
            finally:
                self._deaths.set(0, 0)
        return None

    async def deliver(self, round: Round) -> Additions:
        def route_all() -> Generator[None, None, Additions]:
            batches, rejects = [], list[Reject]()
            for batch in round.batches:
                routing = self._route(batch)
                batches += [(batch.select(places, kind), sinks) for kind, sinks, places in routing.parts]
                rejects += routing.rejects
                yield
            return Additions(batches, rejects)

        return await round.compute(route_all())

    def _route(self, batch: Batch) -> Routing:
        headers = read_headers(batch.frames["data"])
        self._metrics.validated(headers.stamped, batch.frames["arrived"].to_numpy()[headers.places])
        rejects = batch.rejects({batch.start + place: Refusal("invalid", why) for place, why in headers.faults.items()})
        names, codes = headers.routes.dictionary.to_pylist(), headers.routes.indices.to_numpy()
        names = [name if name in self._routes else OTHER_NAMES.get(name, name) for name in names]
        known = np.array([name in self._routes for name in names], bool)
        lost = ~known[codes]
        unrouted = {
            batch.start + place: Refusal("routing", f"there is no route for {names[code][:100]!r}")
            for place, code in zip(headers.places[lost].tolist(), codes[lost].tolist(), strict=True)
        }
        routes = {code: self._routes[names[code]] for code in np.flatnonzero(known).tolist()}
        parts = [(route.kind, route.sinks, headers.places[codes == code]) for code, route in routes.items()]
        return Routing(parts, rejects + batch.rejects(unrouted, UNROUTED))
