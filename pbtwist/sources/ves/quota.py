"""Each route's share of the journal, so that one dead topic stops no other.

A route's share is its backlog, over its backlog plus the journal's free room. So one route can use most of the
journal in an outage, and however many are stuck, some room is left.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from twisted.logger import Logger

from pbtwist.journal.journal import Journal
from pbtwist.sinks.kafka.sink import KafkaSink
from pbtwist.sources.tcp import MAX_CONNECTIONS
from pbtwist.sources.ves.listener import VesConnection

RESUME, PAUSE, SET_ASIDE = 0.7, 0.75, 0.9

MAX_PAUSED = MAX_CONNECTIONS * 3 // 4
"""A paused connection is never seen to close, so those of a dead topic would in time crowd out all others."""

log = Logger()


class Quotas:
    """A full route pauses its senders, which loses nothing.

    But while Kafka refuses just that topic, a connection that also feeds another route must go on being read. What
    it sends for the full route takes the room between PAUSE and SET_ASIDE, and after that goes to rejects.
    """

    def __init__(self, journal: Journal, sinks: Mapping[str, KafkaSink]) -> None:
        self._journal = journal
        self._sinks = sinks
        self._paused: defaultdict[str, set[VesConnection]] = defaultdict(set)  # by full route

    @property
    def trouble(self) -> str | None:
        """Not for a refused topic: taking the collector out of service would stop the other routes."""
        stuck = [route for route in list(self._paused) if not self._refused(route)]
        return f"the VES route {stuck[0]} has filled its share of the journal" if stuck else None

    def admit(self, route: str, connections: Iterable[VesConnection]) -> bool:
        """Whether to journal the events that these connections have just sent."""
        share = self._share(route)
        if share < PAUSE:
            return True
        if route not in self._paused:
            log.warn("The VES route {route} has filled its share of the journal: pausing its senders", route=route)
        paused, refused = self._paused[route], self._refused(route)
        for connection in connections:
            spared = refused and (len(paused) >= MAX_PAUSED or not all(map(self._refused, connection.routes)))
            if not spared and connection in connection.source.connections:
                paused.add(connection)
                connection.hold(f"quota of {route}", True)
        return not refused or share < SET_ASIDE

    def review(self) -> None:
        """Resume the senders of routes that have room again, and those that a refused topic should not hold up."""
        for route, paused in list(self._paused.items()):
            if self._share(route) < RESUME:
                log.info("The VES route {route} has room again", route=route)
                self._resume(route, set(paused))
                del self._paused[route]
            elif self._refused(route):
                self._resume(route, {each for each in paused if not all(map(self._refused, each.routes))})

    def _resume(self, route: str, connections: set[VesConnection]) -> None:
        self._paused[route] -= connections
        for connection in connections:
            if connection in connection.source.connections:
                connection.hold(f"quota of {route}", False)

    def _refused(self, route: str) -> bool:
        return route in self._sinks and self._sinks[route].refused

    def _share(self, route: str) -> float:
        used = self._journal.backlogs[self._sinks[route].name].size
        return used and used / (used + max(0, self._journal.max_size - self._journal.size))
