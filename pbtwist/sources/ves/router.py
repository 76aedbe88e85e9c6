"""Validating a batch of events, and journalling each for the sinks of its route."""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

from pbtwist.config.routes import Route
from pbtwist.decoding.ves_headers import read_headers
from pbtwist.hv_ves.metrics import Metrics
from pbtwist.journal.journal import STORE, Batch, Journal, Reject
from pbtwist.sinks.kafka.sink import PREFIX
from pbtwist.sources.ves.listener import UNROUTED, Reads, VesConnection
from pbtwist.sources.ves.quota import Quotas

Places = npt.NDArray[np.intp]


class Router:
    """`routes` may be set at any time."""

    routes: Mapping[str, Route]

    def __init__(self, journal: Journal, quotas: Quotas, metrics: Metrics) -> None:
        self._journal = journal
        self._quotas = quotas
        self._metrics = metrics

    def route(self, batch: Batch, reads: Reads) -> None:
        headers = read_headers(batch.frames["data"])
        self._metrics.validated(headers.stamped, batch.frames["arrived"].to_numpy()[headers.places])
        self._set_aside(batch, "invalid", headers.faults)

        names = headers.routes.dictionary.to_pylist()
        codes = headers.routes.indices.to_numpy()
        known = np.array([name in self.routes for name in names], bool)
        lost = ~known[codes]
        why = [f"there is no route for {names[code][:100]!r}" for code in codes[lost].tolist()]
        self._set_aside(batch, "routing", dict(zip(headers.places[lost].tolist(), why, strict=True)), retry=UNROUTED)

        groups = {names[code]: headers.places[codes == code] for code in np.flatnonzero(known)}
        senders = {name: _senders(reads, places) for name, places in groups.items()}
        for name, connections in senders.items():
            for connection in connections:
                connection.routes.add(name)
        for name, places in groups.items():
            frames = batch.frames if len(places) == len(batch) else batch.frames.take(places)
            self._append(self.routes[name], Batch(self.routes[name].kind, frames), senders[name])

    async def reroute(self) -> None:
        """Route the events that an operator has retried, having added their route."""
        while True:
            batches = await self._journal.read(UNROUTED)
            for batch in batches:
                self.route(batch, [])
            await self._journal.confirm(UNROUTED, batches)

    def _append(self, route: Route, batch: Batch, senders: list[VesConnection]) -> None:
        sinks = [STORE] if route.rows else []
        if route.topic and self._quotas.admit(route.name, senders):
            sinks.append(PREFIX + route.name)
        elif route.topic:
            why = f"Kafka refuses the topic {route.topic}, and its route has filled its share of the journal"
            self._set_aside(batch, "kafka", dict.fromkeys(range(len(batch)), why), retry=PREFIX + route.name)
        if sinks:
            self._journal.append(batch, sinks)

    def _set_aside(self, batch: Batch, cause: str, details: Mapping[int, str], retry: str = "") -> None:
        if details:
            self._metrics.dropped[cause] += len(details)
            data, senders, arrivals = batch.frames.take(list(details)).columns
            frames = zip(data.to_pylist(), senders.dictionary_decode().to_pylist(), arrivals.to_pylist(), strict=True)
            self._journal.reject(
                [
                    Reject(cause, detail, sender, arrived, batch.kind, frame, retry)
                    for detail, (frame, sender, arrived) in zip(details.values(), frames, strict=True)
                ]
            )


def _senders(reads: Reads, places: Places) -> list[VesConnection]:
    ends = np.cumsum([count for _, count in reads])
    before = np.searchsorted(places, ends)  # how many of the places come before each read's end
    return [reads[index][0] for index in np.flatnonzero(np.diff(before, prepend=0)).tolist()]
