"""One route's events, from the journal to its Kafka topic.

It works in rounds: read some batches, publish them, and confirm them once each record is acknowledged or set aside.
Each route has a producer of its own, so nothing that befalls one touches another.
"""

from collections.abc import Sequence
from typing import NamedTuple

from confluent_kafka import KafkaError
from twisted.application.service import Service
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import LoopingCall
from twisted.logger import Logger

from pbtwist.hv_ves.metrics import Metrics
from pbtwist.journal.journal import Batch, Journal, Reject
from pbtwist.logs import ThrottledLog
from pbtwist.runtime.tasks import Reactor, Worker, background, sleep
from pbtwist.sinks.kafka.producer import TOPIC_TROUBLE, Cluster, KafkaProducer
from pbtwist.sinks.kafka.records import Records, slices

PREFIX = "kafka:"
ROUND_BYTES = 9 << 20
PATIENCE = 5
"""Seconds without an answer before the route counts as stalled."""

_BATCH_BYTES = 1_000_000
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_SLICE = 4096

log = Logger()


class Destination(NamedTuple):
    cluster: Cluster
    topic: str


class KafkaSink(Service):
    """`destination` may be set at any time. What waits in the journal then goes to the new one."""

    def __init__(
        self, reactor: Reactor, journal: Journal, route: str, destination: Destination, metrics: Metrics
    ) -> None:
        self.name: str = PREFIX + route
        self.destination = destination
        self.stalled = False
        self.refused = False
        """Stalled by the topic, on a cluster that works."""
        self._reactor = reactor
        self._journal = journal
        self._route = route
        self._metrics = metrics
        self._log = ThrottledLog(__name__, reactor)
        self._closer = Worker(reactor, self.name)
        self._link: KafkaProducer | None = None
        self._linked = destination
        self._complaint = ""
        self._batch_bytes = _BATCH_BYTES
        self._poller = LoopingCall(lambda: self._link and self._link.busy())  # errors queue up while it is idle
        self._poller.clock = reactor

    def startService(self) -> None:
        super().startService()
        self._poller.start(5, now=False)
        self._task = background(self._run(), f"The sink {self.name}")

    def stopService(self) -> Deferred[None]:
        super().stopService()
        self._poller.stop()
        self._task.cancel()
        return Deferred.fromCoroutine(self._unlink())

    async def _run(self) -> None:
        after = 0
        while True:
            try:
                after = await self._round(after)
            except CancelledError:
                raise
            except Exception as error:  # a disk or a library failed; the events are still in the journal
                self._stall(repr(error))
                await self._unlink()
                await sleep(self._reactor, PATIENCE)

    async def _round(self, after: int) -> int:
        batches = await self._journal.read(self.name, after, ROUND_BYTES)
        rejects = await self._publish(batches)
        if self.stalled:
            log.info("The VES route {route} reaches Kafka again", route=self._route)
        self.stalled = self.refused = False
        self._metrics.dropped["kafka"] += len(rejects)
        background(self._journal.confirm(self.name, batches, rejects), f"Confirming for {self.name}")
        return batches[-1].number

    async def _publish(self, batches: Sequence[Batch]) -> list[Reject]:
        records = Records()
        for some in slices(batches):
            records.extend(some)
            await sleep(self._reactor, 0)
        rejects: dict[int, Reject] = {}
        places: Sequence[int] = range(len(records))
        delay = 0.5
        while failures := await self._attempt(records, places):
            for place, error in failures.items():
                if self._is_hopeless(error, records.size(place)):
                    detail = f"{self._linked.topic} won't take a record of {records.size(place):,} bytes: {error.str()}"
                    rejects[place] = records.reject(place, detail, self.name)
            places = sorted(failures.keys() - rejects.keys())
            if not places:
                break
            await self._unlink()  # a new producer has no fatal error, and no stale word on the topic
            if any(failures[place].code() in _TOO_LARGE for place in places):
                self._batch_bytes = max(1, self._batch_bytes // 4)
            elif self.destination == self._linked:
                self._explain(failures[places[0]])
                await sleep(self._reactor, delay)
                delay = min(2 * delay, PATIENCE)
        self._metrics.published(self._linked.topic, *records.times(without=list(rejects)))
        return list(rejects.values())

    def _is_hopeless(self, error: KafkaError, size: int) -> bool:
        """A broker refuses a whole batch for its size, which convicts only a record that must have been alone."""
        return error.code() == KafkaError.INVALID_RECORD or (error.code() in _TOO_LARGE and size >= self._batch_bytes)

    async def _attempt(self, records: Records, places: Sequence[int]) -> dict[int, KafkaError]:
        """Send those records once. Returns the ones that weren't acknowledged."""
        if self._linked != self.destination:
            await self._unlink()
            self._linked, self._batch_bytes, self.refused = self.destination, _BATCH_BYTES, False
        cluster, topic = self._linked
        link = self._link = self._link or KafkaProducer(cluster, self._batch_bytes)
        for start in range(0, len(places), _SLICE):
            link.send(topic, places[start : start + _SLICE], records.values, records.keys, records.ids)
            await sleep(self._reactor, 0)
        began = self._reactor.seconds()
        while link.busy():
            waited = self._reactor.seconds() - began
            if waited > PATIENCE:
                if self.destination != self._linked:
                    return dict.fromkeys(places, KafkaError(KafkaError._PURGE_QUEUE))
                self._stall(f"Kafka at {cluster.brokers}: {link.complaint}")
            await sleep(self._reactor, min(0.25, max(0.004, waited / 4)))
        self._complaint = link.complaint
        return link.take_failures()

    def _explain(self, error: KafkaError) -> None:
        cluster, topic = self._linked
        if error.code() in TOPIC_TROUBLE:
            self._stall(f"the topic {topic} {TOPIC_TROUBLE[error.code()]} on {cluster.brokers}", refused=True)
        else:
            why = self._complaint if error.code() == KafkaError._MSG_TIMED_OUT else error.str()
            self._stall(f"Kafka at {cluster.brokers}: {why}")

    def _stall(self, why: str, *, refused: bool = False) -> None:
        self.stalled, self.refused = True, refused
        self._log.warn(
            "The VES route {route} is held up, and its events wait in the journal: {why}",
            about=refused,
            route=self._route,
            why=why,
        )

    async def _unlink(self) -> None:
        link, self._link = self._link, None
        if link:
            await self._closer(link.close)
