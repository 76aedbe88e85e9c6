"""Two relays, three consumers and one Cassandra, with collectors that join, leave and are killed under load.

`python -m testbed.consumer_group` is part of `make soak`. Each device's counters rise at a rate of its own, so the
audit knows every row and every rate. Half of the devices state their schema only when they connect, and two versions
of it are in use, so a consumer that takes over a partition has to find the right one.
"""

import math
import random
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import build_pool, compile_protos, message_class
from testbed.cassandra import Cassandra, new_keyspace
from testbed.collector import Collector, len32, wait_for
from testbed.kafka import Kafka

DEVICES, PORTS, PARTITIONS = 24, 4, 6
TICKS_A_SECOND = 40
"""At each tick every device sends one report, whose time is a second later than its last."""

LAST_MOMENTS = 2 * TICKS_A_SECOND * DEVICES
"""Where a kill may repeat a collector's last moments, that is its share of the messages of these two seconds."""

Repeats = tuple[int, int]
"""So many messages were published again, and so many records consumed again. Each fault returns the most allowed."""

_SOURCE = """syntax = "proto3";
message Report {{ string device = 1; repeated Port ports = 2; uint64 {number} = 3; }}
message Port {{ string name = 1; uint64 octets = 2; }}
"""
_NUMBERS = ("even", "odd")
"""These are the two versions' names for the number of the report. A device's own number decides which it uses."""


def true_rate(device: int, port: int) -> int:
    return 1000 * (device + 1) + port


class Devices:
    """They send to the relays, each from an address of its own, until `stop`."""

    def __init__(self, relays: list[Collector], folder: Path) -> None:
        self.ticks = 0
        self.turn = threading.Lock()
        """Whoever holds this holds up the load."""
        self.sent = dict.fromkeys(relays, 0)
        """It counts the messages to each relay since that started."""
        self._relays, self._stopping = relays, threading.Event()
        self._files = [self._compiled(folder, name) for name in _NUMBERS]
        self._report = message_class(build_pool(self._files[0].file), "Report")
        self._began = (int(time.time()) // 86_400 - 1) * 86_400
        self._sockets: dict[int, socket.socket] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def hang_up(self, relay: Collector) -> None:
        self.sent[relay] = 0
        for device in [each for each in self._sockets if self._relay_of(each) is relay]:
            self._sockets.pop(device).close()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        for sock in self._sockets.values():
            sock.close()

    def _relay_of(self, device: int) -> Collector:
        return self._relays[device // 4 % len(self._relays)]

    def _run(self) -> None:
        while not self._stopping.wait(1 / TICKS_A_SECOND):
            with self.turn:
                for device in range(DEVICES):
                    self._send(device, self.ticks + 1)
                self.ticks += 1

    def _send(self, device: int, tick: int) -> None:
        relay, states_schema = self._relay_of(device), device % 4 < 2 or device not in self._sockets
        if device not in self._sockets:
            self._sockets[device] = relay.connect(source=f"127.0.3.{device + 1}")
        ports = [{"name": f"p{port}", "octets": true_rate(device, port) * tick} for port in range(PORTS)]
        envelope = Envelope(
            timestamp=(self._began + tick) * 10**6,
            proto_files=self._files[device % 2].SerializeToString() if states_schema else None,
            type_name=b"Report",
            message_data=self._report(device=str(device), ports=ports, even=tick).SerializeToString(),
        )
        self._sockets[device].sendall(len32([envelope.SerializeToString()]))
        self.sent[relay] += 1

    @staticmethod
    def _compiled(folder: Path, number: str) -> FileDescriptorSet:
        (file := folder / f"{number}.proto").write_text(_SOURCE.format(number=number))
        return compile_protos([file])


class Group:
    def __init__(self, stack: ExitStack, folder: Path, kafka: Kafka, cassandra: Cassandra, seed: int) -> None:
        self.complaints: list[str] = []
        self._kafka, self._random = kafka, random.Random(seed)
        self._topic, self._keyspace = kafka.create_topic(partitions=PARTITIONS), new_keyspace()
        self._cql = stack.enter_context(cassandra.session(schema_metadata_enabled=False))
        relaying, consuming = f'publish = "{self._topic}"\nrows = false', f'[[consume]]\ntopic = "{self._topic}"'
        flags = "--kafka", kafka.address, "--cassandra", cassandra.address, "--keyspace", self._keyspace
        self._relays = [
            stack.enter_context(Collector(folder / f"relay-{n}", *flags[:2], config=relaying)) for n in range(2)
        ]
        self._consumers = [
            stack.enter_context(Collector(folder / f"consumer-{n}", *flags, config=consuming)) for n in range(3)
        ]
        self._devices = Devices(self._relays, folder)
        stack.callback(self._devices.stop)
        self._repeats = 0, 0

    def run(self, rounds: int, say: Callable[[str], None]) -> None:
        faults = [
            ("a consumer leaves and joins", self._leave_and_join),
            ("a consumer is killed and replaced", self._kill_and_replace),
            ("a consumer is killed and starts again", lambda: self._restart([self._random.choice(self._consumers)])),
            ("all consumers are killed and start again", lambda: self._restart(self._consumers)),
            ("a relay is killed", self._kill_relay),
        ]
        for _ in range(rounds):
            for what, cause in self._random.sample(faults, len(faults)):
                self._balanced(self._consumers)
                time.sleep(self._random.uniform(1, 3))
                allowed = cause()
                self._balanced(self._consumers)
                repeats = self._new_repeats()
                say(f"{what}: {repeats[0]:,} messages were published again, and {repeats[1]:,} consumed again")
                if any(not 0 <= found <= most for found, most in zip(repeats, allowed, strict=True)):
                    self.complaints.append(f"when {what}, the repeats were {repeats}, and the most allowed {allowed}")
        self._devices.stop()
        self._new_repeats()
        self._audit("before compaction", exact=False)
        self._consumers[0].cli("compact").check_returncode()
        self._audit("after compaction", exact=True)
        say(f"{self._devices.ticks * DEVICES:,} messages, of which {sum(self._repeats):,} were stored again")

    def _leave_and_join(self) -> Repeats:
        self._replace(self._random.choice(self._consumers), Collector.stop)
        return 0, 0

    def _kill_and_replace(self) -> Repeats:
        self._replace(self._random.choice(self._consumers), Collector.kill)
        return 0, LAST_MOMENTS // 3

    def _replace(self, consumer: Collector, end: Callable[[Collector], object]) -> None:
        end(consumer)
        self._balanced([each for each in self._consumers if each is not consumer])
        consumer.start()

    def _restart(self, victims: list[Collector]) -> Repeats:
        """On a slow machine the group may give up on one before it is back. Only then may anything be repeated."""

        def shares() -> int:
            return sum(each.log.count("Reading these partitions") for each in self._consumers)

        before = shares()
        for victim in victims:
            victim.kill()
        for victim in victims:
            victim.start()
        self._balanced(self._consumers)
        return 0, 0 if shares() == before + len(victims) else LAST_MOMENTS * len(victims) // 3

    def _kill_relay(self) -> Repeats:
        """Kafka is frozen first, so that the relay dies with records that Kafka will take and can't acknowledge.

        The devices ask for no acknowledgements, so they wait here until the relay has accepted all that they sent.
        """
        relay, devices = self._random.choice(self._relays), self._devices
        self._kafka.pause()
        time.sleep(0.5)
        with devices.turn:
            wait_for(lambda: relay.metric("pbtwist_sink_accepted_total") == devices.sent[relay], "the relay's journal")
            relay.kill()
            self._kafka.resume()
            devices.hang_up(relay)
            relay.start()
        return LAST_MOMENTS // 2, 0

    def _balanced(self, members: list[Collector]) -> None:
        """Wait until they share the partitions evenly, and have nearly caught up."""

        def is_balanced() -> bool:
            shares = {each.metric("pbtwist_consumer_partitions") for each in members}
            return shares == {PARTITIONS / len(members)} and self._lag() < DEVICES * TICKS_A_SECOND

        wait_for(is_balanced, "the consumers to share the topic", 120, 0.5)

    def _lag(self) -> int:
        return self._kafka.count(self._topic) - sum(self._kafka.committed(self._topic, "pbtwist", PARTITIONS))

    @contextmanager
    def _at_rest(self) -> Iterator[None]:
        """Hold up the load until all that was sent is in Cassandra."""

        def are_empty(collectors: list[Collector]) -> bool:
            return not any(each.metric("pbtwist_journal_pending_messages") for each in collectors)

        with self._devices.turn:
            for relay, sent in self._devices.sent.items():
                wait_for(lambda: relay.metric("pbtwist_sink_accepted_total") == sent, "the relay")  # noqa: B023
            wait_for(
                lambda: are_empty(self._relays) and not self._lag() and are_empty(self._consumers), "rest", 120, 0.3
            )
            yield

    def _new_repeats(self) -> Repeats:
        """Count those of the relays and of the consumers, in the raw segments, which compaction leaves as they are."""
        with self._at_rest():
            published = self._kafka.count(self._topic)
            segments = self._cql.execute(f"SELECT stat_attr, part, rows FROM {self._keyspace}.segments")
            stored = sum(rows for table, part, rows in segments if table == "Report" and part == 0)
            before, self._repeats = self._repeats, (published - self._devices.ticks * DEVICES, stored - published)
        return self._repeats[0] - before[0], self._repeats[1] - before[1]

    def _audit(self, when: str, exact: bool) -> None:
        def expect(is_right: bool, complaint: str) -> None:
            self.complaints += [f"{when}, {complaint}"] * (not is_right)

        asked, ticks = self._random.choice(self._consumers), self._devices.ticks
        rows = asked.query("Report.Report", "UUID", "Source", "device", *_NUMBERS)
        found = {(row["Source"], row["device"], *(row.get(name) for name in _NUMBERS)) for row in rows}
        sent = {
            (f"127.0.3.{device + 1}", str(device), *((tick, None), (None, tick))[device % 2])
            for device in range(DEVICES)
            for tick in range(1, ticks + 1)
        }
        expect(found == sent, f"{len(sent - found):,} messages are lost, and {len(found - sent):,} misread")
        expect(len({row["UUID"] for row in rows}) == len(found), "messages and UUIDs don't go one to one")
        ports = "Report.ports", "device", "ports.name"
        if exact:
            (counted,) = asked.query(ports[0], "COUNT(ports.octets)")
            counts = len(rows), *counted.values()
            expect(counts == (len(sent), PORTS * len(sent)), f"the tables have {counts} rows")

        answer = asked.query(*ports, "RATE(ports.octets)", "INCREASE(ports.octets)")
        rates = {(str(d), f"p{p}"): true_rate(d, p) for d in range(DEVICES) for p in range(PORTS)}
        truth = {(*series, rate, rate * (ticks - 1)) for series, rate in rates.items()}
        wrong = truth ^ {(*series, round(rate, 6), increase) for *series, rate, increase in map(dict.values, answer)}
        expect(not wrong, f"some ports' rates are wrong: {sorted(wrong)[:4]}")
        totals = [row["RATE(ports.octets)"] for row in asked.query(ports[0], "T=10", "RATE(ports.octets)")]
        is_right = len(totals) >= ticks // 10 and all(math.isclose(each, sum(rates.values())) for each in totals)
        expect(is_right, f"the total rate, which is {sum(rates.values())}, was given as {sorted(set(totals))[:4]}")


@click.command()
@click.option("--seed", default=1, help="Chooses the order of the faults, their victims and their moments.")
@click.option("--rounds", default=5, help="How often each of the five faults happens.")
def main(seed: int, rounds: int) -> None:
    """Stop and kill relays and consumers under load, then audit every message and every rate."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kafka = stack.enter_context(Kafka(folder / "kafka"))
        cassandra = stack.enter_context(Cassandra(folder / "cassandra"))
        (group := Group(stack, folder, kafka, cassandra, seed)).run(rounds, click.echo)
    click.echo("\n".join(group.complaints) or "0 lost or misread; every rate is right; compaction kept one of each")
    sys.exit(bool(group.complaints))


if __name__ == "__main__":
    main()
