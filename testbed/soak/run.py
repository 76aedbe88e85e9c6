"""Episodes of traffic, each with a fault in its midst."""

import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pbtwist.journal.database import JournalDatabase
from pbtwist.journal.journal import STORE, Batch
from pbtwist.journal.packing import unpack
from testbed import disks
from testbed.cassandra import Cassandra
from testbed.collector import Collector, free_port, http, wait_for
from testbed.kafka import Kafka
from testbed.soak.audit import Record, audit
from testbed.soak.traffic import DOMAIN, Id, Stream, Traffic


class Outcome(NamedTuple):
    messages: int
    repeated_events: int
    faults: Counter[str]
    complaints: list[str]


class Soak:
    def __init__(
        self,
        folder: Path,
        seed: int,
        cassandra: Cassandra | None = None,
        kafka: Kafka | None = None,
        disk: Path | None = None,
        env: dict[str, str] | None = None,
    ) -> None:
        """`disk` is a small file system for the data folder, which the run may fill."""
        self._random = random.Random(seed)
        self._kafka, self._disk = kafka, disk
        self._servers = {name: server for name, server in (("Cassandra", cassandra), ("Kafka", kafka)) if server}
        self._topic = kafka.create_topic() if kafka else None
        self._ves_port = free_port()
        flags = [*(cassandra.flags() if cassandra else ()), *(["--kafka", kafka.address] if kafka else ())]
        config = f"""schemas = ["numbered.proto"]
            journal.drain = "1s"
            [ves]
            port = {self._ves_port}
            default_routes = false
            domains.{DOMAIN} = {{ type = "Numbered"{f', topic = "{self._topic}"' if kafka else ""} }}"""
        self._data_dir = (disk or folder) / "pbtwist-data"
        self._collector = Collector(folder, *flags, "--data-dir", self._data_dir, config=config, env=env)
        self._traffic = Traffic(folder / "numbered.proto")
        self._record = Record()
        self._life = 0
        self._pending_at_start: dict[str, int] = {}

    def plan(self, kills: int) -> list[str]:
        """That many kills among other faults, with each that can be made here at least once."""
        others = ["reload", "cut", "restart", *(["fill the disk"] if self._disk else [])]
        outages = [f"{how} {name}" for name in self._servers for how in ("kill", "stop")]
        faults = ["kill"] * kills + others * max(1, kills // 10) + outages * max(1, kills // 50)
        self._random.shuffle(faults)
        return faults

    def run(self, faults: Sequence[str], say: Callable[[str], object] = lambda _: None) -> Outcome:
        try:
            with self._collector:
                for episode, fault in enumerate(faults):
                    say(f"{episode + 1}/{len(faults)}: {fault}")
                    self._episode(fault)
                    if self._random.random() < 0.4:  # so that an outage spans a few episodes
                        self._start_servers()
                self._start_servers()
                return self._finish()
        finally:
            self._start_servers()

    def _episode(self, fault: str) -> None:
        collector, record = self._collector, self._record
        record.faults[fault] += 1
        before = self._taken()
        streams = [Stream(len(record.streams) + n, way, self._life) for n, way in enumerate(("tcp", "udp", "ves"))]
        record.streams += streams
        with ThreadPoolExecutor(3) as pool:
            ports = (collector.port, collector.port, self._ves_port)
            sending = [
                pool.submit(self._traffic.send, stream, port, 70, fault == "cut")
                for stream, port in zip(streams, ports, strict=True)
            ]
            time.sleep(self._random.uniform(0, 1.1))
            self._cause(fault)
        for each in sending:
            each.result()
        if fault in ("kill", "restart"):
            self._revive()
            return
        sent = sum(stream.sent for stream in streams)
        wait_for(lambda: sum(self._taken()) >= sum(before) + sent, lambda: f"all to be taken in:\n{collector.log}", 60)
        for stream in streams:
            stream.whole = stream.way != "udp" or self._taken()[1] == before[1]
        self._check_counters()

    def _cause(self, fault: str) -> None:
        collector = self._collector
        how, _, name = fault.partition(" ")
        if fault in ("kill", "restart"):
            self._record.accepted[self._life] = self._taken()[0]
            collector.kill() if fault == "kill" else collector.stop()
        elif fault == "reload":
            collector.reload()
        elif fault == "fill the disk" and self._disk:
            ballast = disks.fill(self._disk)
            time.sleep(1.5)
            ballast.unlink()
        elif name in self._servers and self._servers[name].running:
            getattr(self._servers[name], how)()

    def _taken(self) -> tuple[float, float]:
        """Messages accepted, and datagrams dropped, since the collector started."""
        metric = self._collector.metric
        dropped = metric("pbtwist_udp_dropped_total") + metric("pbtwist_udp_kernel_drops_total")
        return metric("pbtwist_sink_accepted_total", sink=STORE), dropped

    def _revive(self) -> None:
        """Note what the journal holds, from a copy, so that the collector does its own recovery."""
        copy = self._collector.folder / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(self._data_dir, copy, ignore=shutil.ignore_patterns("rows*", "*.sock", "queries"))
        journal = JournalDatabase(copy / "journal.sqlite")
        self._pending_at_start = {sink: backlog.messages for sink, backlog in journal.backlogs.items()}
        for stored in journal.read(STORE, 0, 1 << 40):
            self._record.journalled |= self._traffic.ids(Batch(stored.kind, unpack(stored.frames)))
        journal.close()
        self._life += 1
        self._collector.start()

    def _start_servers(self) -> None:
        for server in self._servers.values():
            if not server.running:
                server.start()

    def _check_counters(self) -> None:
        """Metrics are read one by one while the sinks work, so the sum may need a few tries."""
        for sink in [STORE, *([f"kafka:{DOMAIN}"] if self._kafka else [])]:

            def balanced(sink: str = sink) -> bool:
                names = (
                    "sink_accepted_total",
                    "sink_delivered_total",
                    "sink_rejected_total",
                    "journal_pending_messages",
                )
                accepted, *rest = (self._collector.metric(f"pbtwist_{name}", sink=sink) for name in names)
                return self._pending_at_start.get(sink, 0) + accepted == sum(rest)

            try:
                wait_for(balanced, "the counters", 20)
            except TimeoutError:
                self._record.complaints.append(f"the counters of {sink} don't add up, in start {self._life}")

    def _finish(self) -> Outcome:
        collector = self._collector
        try:
            wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "the backlog", 180)
        except TimeoutError:
            self._record.complaints.append("the backlog never cleared")
        self._check_counters()
        if "Traceback" in collector.log:
            self._record.complaints.append(
                f"the log has a traceback:\n{collector.log.partition('Traceback')[2][:3000]}"
            )
        wait_for(lambda: http(f"{collector.api}/analytics/tables")[0] == 200, "the store")
        rows = self._count("Numbered")
        listed = collector.cli("rejects", "--data-dir", self._data_dir, "--reason=malformed", "--json", "-n", 10**6)
        published = None
        if self._kafka and self._topic:
            published = Counter(
                self._traffic.event_id(each.value() or b"") for each in self._kafka.records(self._topic)
            )
        complaints = audit(self._record, rows, self._count("Numbered.parts"), listed.stdout.count("\n"), published)
        repeats = published.total() - len(published) if published else 0
        return Outcome(len(rows), repeats, self._record.faults, list(complaints))

    def _count(self, attr: str) -> Counter[Id]:
        """A few streams at a time, as an answer may take only a share of a small disk."""
        stream, number, count = f"{attr}.stream", f"{attr}.number", f"COUNT({attr})"
        counts: Counter[Id] = Counter()
        for first in range(0, len(self._record.streams), 20):
            where = [[{"name": stream, "op": 3, "value": first, "value2": first + 19}]]
            for row in self._collector.query(f"Numbered.{attr}", stream, number, count, where=where):
                counts[row[stream], row[number]] = row[count]
        return counts
