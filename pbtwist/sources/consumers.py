"""Each `[[consume]]`: records go from a Kafka topic to the journal.

An offset commits with its batch, as a note, and goes to Kafka only after that.
"""

import hashlib
import secrets
import socket
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from confluent_kafka import KafkaException, TopicPartition
from twisted.internet import defer
from twisted.internet.defer import Deferred

from pbtwist.config.consume import Consume
from pbtwist.config.routes import plan_routes
from pbtwist.config.settings import Config
from pbtwist.core.batches import Additions
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted
from pbtwist.decoding.dialects.dialect import formats_of, require_format
from pbtwist.runtime.component import Apply, Component, Context, Finding, Problem
from pbtwist.runtime.kafka import Cluster
from pbtwist.runtime.losses import LossKind
from pbtwist.runtime.tasks import Signal, back_off
from pbtwist.sources.batch_inlet import BatchInlet
from pbtwist.sources.kafka_member import TIMEOUT, Fetched, Gap, Member, Past, connect
from pbtwist.sources.kafka_records import Unpacker
from pbtwist.sources.kafka_watch import Positions, Topic, TopicMissing, TopicWatch

_MEMBERS = "kafka member"
_LEAVING = 4
_LOOK_EVERY = 2
_PATIENCE = 2
"""After waiting so many seconds for the journal, a consumer pauses its partitions, and answers its group meanwhile."""
_MOST_UNDELIVERED = 1000


class ConsumerPlan(NamedTuple):
    cluster: Cluster
    settings: Consume
    is_embedded: bool  # The rows are in the data folder, and so share the journal's fate.


class Consumer(Component):
    """`plan` may be set at any time. With None, it leaves its group until it has one again."""

    def __init__(self, context: Context, inlet: BatchInlet, formats: Collection[str], plan: ConsumerPlan) -> None:
        super().__init__(context)
        self.topic, self.title = plan.settings.topic, f"the consumer of {plan.settings.topic}"
        self.plan: ConsumerPlan | None = plan
        self._inlet, self._formats = inlet, formats
        self._thread = context.worker(self.reactor, "consume")
        self._watch_thread = context.worker(self.reactor, "watch")
        self._seen: tuple[TopicWatch, Topic] | None = None
        self._ends: Positions = {}
        self._was_missing = False
        self._member: Member | None = None
        self._synced: Positions = {}
        self._unsynced = 0
        self._undelivered: deque[tuple[Callable[[], bool], Positions]] = deque()
        self._changed = Signal()
        inlet.flow_watchers.append(self._changed.notify)
        self._unreachable: str | None = None
        self._failure: str | None = None
        counter = context.metrics.counter
        self._lost = counter("pbtwist_consumer_lost", "Records that Kafka deleted before they were read", "topic")
        self._tombstones = counter("pbtwist_consumer_tombstones", "Records without a value, which are skipped", "topic")
        self._lost.inc(self.topic, by=0)

    @property
    def trouble(self) -> str | None:
        complaint = self._member.complaint if self._member else None
        return (self._unreachable or self._failure or complaint) if self.plan else None

    @property
    def owned(self) -> Positions:
        return self._member.owned if self._member else {}

    @property
    def lag(self) -> int:
        return sum(max(0, self._ends.get(partition, 0) - offset) for partition, offset in self.owned.items())

    def start(self) -> None:
        self.run(self._look())
        self._task = self.run(self._consume())

    def status(self) -> Iterator[Problem]:
        if trouble := self.trouble:
            yield Problem(f"{self.title} is held up: {trouble}")

    async def stop(self) -> None:
        """Brokers that don't answer must not use up the time that the store has for its backlog."""
        await defer.race([self._task, self.sleep(_LEAVING)])

    async def _look(self) -> None:
        """Follow whether the topic is there, which one it is, and where it ends."""
        watch = None
        while True:
            if plan := self.plan:
                if not watch or watch.cluster != plan.cluster:
                    watch = TopicWatch(plan.cluster, self.topic)
                try:
                    self._seen = watch, await self._watch_thread(watch.describe)
                    self._ends = await self._watch_thread(watch.ends, list(self.owned))
                    self._unreachable = None
                except SetupError as error:
                    if isinstance(error, TopicMissing):
                        self._seen, self._was_missing = None, True
                    self._unreachable = str(error)
                if trouble := self.trouble:
                    self.throttled.warn("Can't consume {topic}: {why}", trouble, topic=self.topic, why=trouble)
            await self.sleep(_LOOK_EVERY)

    async def _consume(self) -> None:
        delays = back_off(10)
        while self.running:
            if not (self.plan and self._seen and self._seen[0].cluster == self.plan.cluster):
                await self.sleep(0.1)
                continue
            try:
                await self._be_member(self.plan, *self._seen)
                delays = back_off(10)
            except (KafkaException, SetupError) as error:
                self._failure = error.args[0].str() if isinstance(error, KafkaException) else str(error)
                await self.sleep(next(delays) * self.running)

    async def _be_member(self, plan: ConsumerPlan, watch: TopicWatch, topic: Topic) -> None:
        """Read until the collector stops, the settings change, or the topic is no longer the same one."""
        settings = plan.settings

        def has_room() -> bool:
            return not self._unsynced and self._inlet.has_room(settings.sinks)

        await self._changed.until(lambda: not self._unsynced)
        noted = f"offsets {settings.topic} {settings.group}"
        notes = {int(key): value.decode().split() for key, value in (await self._inlet.notes(noted)).items()}
        self._synced = {partition: int(offset) for partition, (id, offset) in notes.items() if id == topic.id}
        if notes and not self._synced:
            text = "The topic {topic} has been made anew, and is read from its start; any unread records are lost"
            self.log.warn(text, topic=self.topic)
            self._count_break("the topic was made anew")
        is_new, saved, self._synced = bool(notes) or self._was_missing, self._synced, {}
        self._undelivered = deque([(self._inlet.delivery(settings.sinks), saved)])
        unpacker = Unpacker(settings, self._formats, topic.id, self.context.now)
        past = Past(saved, is_new, await self._name(), plan.is_embedded)
        self._member = member = Member(watch, settings, topic, past, unpacker)
        self.log.info("Consuming {topic} in the group {group}", topic=self.topic, group=settings.group)
        try:
            while self.running and self.plan == plan and self._seen and self._seen[1].id == topic.id:
                synced, self._synced, before = self._synced, {}, set(member.owned)
                schema_ids = unpacker.schema_ids
                fetched = await self._thread(member.fetch, synced, self._delivered(), has_room())
                if unpacker.schema_ids != schema_ids:
                    self._tell_schemas(settings, unpacker.schema_ids)
                for partition, (reached, resumed) in fetched.forgotten.items():
                    self._tell_forgotten(partition, reached, resumed)
                if member.owned:
                    self._failure, self._was_missing = None, False
                    if member.owned.keys() != before:
                        numbers = ", ".join(map(str, sorted(member.owned)))
                        self.log.info(
                            "Reading these partitions of {topic}: {numbers}", topic=self.topic, numbers=numbers
                        )
                if fetched.positions:
                    self._add(fetched, settings, noted, topic)
                    with suppress(defer.TimeoutError):
                        await Deferred.fromCoroutine(self._changed.until(has_room)).addTimeout(_PATIENCE, self.reactor)
        finally:
            self._member = None
            await self._thread(member.close, self._synced)

    async def _name(self) -> str:
        """It lasts through restarts. A copy of the data folder, on another host, has another."""
        if not (token := (await self._inlet.notes(_MEMBERS)).get(self.topic)):
            self._inlet.add(Additions(notes={(_MEMBERS, self.topic): (token := secrets.token_bytes(16))}))
        return "pbtwist-" + hashlib.sha256(token + socket.gethostname().encode()).hexdigest()[:24]

    def _add(self, fetched: Fetched, settings: Consume, noted: str, topic: Topic) -> None:
        def synced(_: object) -> None:
            self._synced |= fetched.positions
            self._unsynced -= 1
            # In a long outage the last entries become one, which only makes them count as delivered later.
            earlier = self._undelivered.pop()[1] if len(self._undelivered) >= _MOST_UNDELIVERED else {}
            self._undelivered.append((self._inlet.delivery(settings.sinks), earlier | fetched.positions))
            self._changed.notify()

        notes = {(noted, str(each)): f"{topic.id} {offset}".encode() for each, offset in fetched.positions.items()}
        self._unsynced += 1
        batches = [(batch, settings.sinks) for batch in fetched.batches]
        self._inlet.add(Additions(batches, fetched.rejects, notes)).addCallback(synced)
        self._tombstones.inc(self.topic, by=fetched.tombstones)
        for gap in fetched.gaps:
            self._report(gap)

    def _delivered(self) -> Positions:
        """Return the new positions up to which records have left the journal."""
        positions: Positions = {}
        while self._undelivered and self._undelivered[0][0]():
            positions |= self._undelivered.popleft()[1]
        return positions

    def _tell_schemas(self, settings: Consume, schema_ids: Collection[int]) -> None:
        if len(schema_ids) > 1 and settings.type and not settings.schema_ids:
            self.log.warn(
                "The records of {topic} have the schemas {ids}, which are all taken for versions of {type}. If some "
                "are of other types, list those of {type} in `schema_ids`",
                topic=self.topic,
                ids=sorted(schema_ids),
                type=settings.type,
            )

    def _tell_forgotten(self, partition: int, reached: int, resumed: int) -> None:
        self.log.warn(
            "This collector had read partition {partition} of {topic} up to the offset {reached}, which its journal "
            "does not know, so its data folder is an older copy. It reads on from {resumed}, so that nothing is lost",
            topic=self.topic,
            partition=partition,
            reached=reached,
            resumed=resumed,
        )

    def _count_break(self, why: str) -> None:
        self.context.losses.count(LossKind.SKIPPED, self.topic, detail=why)

    def _report(self, gap: Gap) -> None:
        where = {"topic": self.topic, "partition": gap.partition, "wanted": gap.wanted}
        if gap.wanted < gap.first:
            self._lost.inc(self.topic, by=gap.first - gap.wanted)
            self.context.losses.count(LossKind.EXPIRED, self.topic, by=gap.first - gap.wanted)
            self.log.error(
                "Lost {count} of {topic}, partition {partition}: Kafka deleted the offsets {wanted} to {last} before "
                "they were read. Give the topic a longer retention, or the group more consumers",
                count=counted(gap.first - gap.wanted, "record"),
                last=gap.first - 1,
                **where,
            )
        else:
            self._count_break(f"Kafka has lost the end of partition {gap.partition}")
            self.log.error(
                "Partition {partition} of {topic} now ends before the offset {wanted}, which had been reached, so "
                "Kafka has lost records. It is read again from its start, which may repeat rows",
                **where,
            )


class Consumers(Component):
    title = "the consumers"

    def __init__(self, context: Context, inlet: BatchInlet, dialects: Collection[str]) -> None:
        super().__init__(context)
        self._inlet, self._formats = inlet, formats_of(dialects)
        self._consumers: dict[str, Consumer] = {}

        def declare(name: str, help: str, read: Callable[[Consumer], float]) -> None:
            context.metrics.reading(
                name, help, lambda: {topic: read(each) for topic, each in self._consumers.items() if each.plan}, "topic"
            )

        declare("pbtwist_consumer_lag", "Records yet to be read in this collector's partitions", lambda each: each.lag)
        declare("pbtwist_consumer_partitions", "Partitions that this collector reads", lambda each: len(each.owned))
        declare("pbtwist_consumer_stalled", "1 while a topic can't be read", lambda each: bool(each.trouble))

    def prepare(self, config: Config) -> Apply:
        config.check_brokers()
        stored = {each.publish for each in (*config.listeners, *config.subscribe, *config.consume) if each.rows}
        if config.consume and config.ves.port != "off":
            stored |= {each.topic for each in plan_routes(config).values() if each.rows and each.kafka == config.kafka}
        for each in config.consume:
            require_format(each.format, self._formats)
            if each.rows and each.topic in stored:
                raise SetupError(
                    f"messages would become rows twice, before they are published to {each.topic} and when they are "
                    "consumed from it; set `rows = false` where they come in"
                )
        plans = {
            each.topic: ConsumerPlan(Cluster.of(config.kafka), each, each.rows and not config.cassandra.hosts)
            for each in config.consume
        }

        def apply() -> None:
            for topic, consumer in self._consumers.items():
                consumer.plan = plans.get(topic)
            for topic in [each for each in plans if each not in self._consumers]:
                self._consumers[topic] = Consumer(self.context, self._inlet, self._formats, plans[topic])
                self._consumers[topic].setServiceParent(self)

        return apply

    def findings(self) -> Iterator[Finding]:
        for consumer in self._consumers.values():
            try:
                yield from (
                    [Finding(consumer.title, _try_out(plan.cluster, plan.settings))] if (plan := consumer.plan) else ()
                )
            except SetupError as error:
                yield Finding(consumer.title, str(error), is_fault=True)


def _try_out(cluster: Cluster, settings: Consume) -> str:
    """Reach the topic and the group's offsets. Joining the group would disturb its members."""
    watch = TopicWatch(cluster, settings.topic)
    ends = watch.ends(watch.describe().partitions)
    with closing(connect(cluster, settings, {})) as client:
        try:
            found = client.committed([TopicPartition(settings.topic, each) for each in ends], TIMEOUT)
        except KafkaException as error:
            raise SetupError(f"the group {settings.group} can't be used: {error.args[0].str()}") from None
    behind = [max(0, ends[each.partition] - each.offset) for each in found if each.offset >= 0]
    state = f"is {counted(sum(behind), 'record')} behind" if behind else f"will start at the {settings.start} record"
    return f"the topic has {counted(len(ends), 'partition')}, and the group {settings.group} {state}"
