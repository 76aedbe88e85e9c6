"""Episodes of traffic, each with a fault in its midst."""

import random
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import psutil

from pbtwist.client import Sender, SendError
from pbtwist.sinks.router import UNROUTED
from testbed import disks
from testbed.cassandra import Cassandra
from testbed.collector import Collector, free_port, http, wait_for
from testbed.kafka import Kafka
from testbed.soak.audit import Record, audit, audit_kafka, audit_last_rejects, given_to_sender, whole_messages
from testbed.soak.rows import read_rows
from testbed.soak.schemas import write_schemas
from testbed.soak.settings import Settings
from testbed.soak.snapshot import Reject, Snapshot, take_snapshot
from testbed.soak.streams import (
    BAD_EVERY,
    BARE,
    DESCRIBING,
    DOMAIN,
    LATE,
    NEIGHBOUR,
    QUEUED,
    QUEUED_LARGE,
    SURGE,
    TCP,
    UDP,
    UNDESCRIBED,
    VES,
    Id,
    Kind,
    Stream,
)
from testbed.soak.traffic import Traffic, identify

STOP_MARGIN = 5
"""A stop may take this many seconds longer than `drain`."""

_BURSTS = 70
_WITH_A_SURGE = ("reload", "stop under a backlog")
_MOMENTS = {"none": (0, 0), "reload": (0.1, 0.4), "stop under a backlog": (0, 0), "stop on a full disk": (0, 0.3)}
"""Most faults come at any moment of an episode. These come between so many seconds into it."""
_WITH_NEW_SETTINGS = ("kill and change", "restart", "stop under a backlog")


class Outcome(NamedTuple):
    messages: int
    rejects: int
    repeated_events: int
    reasons: set[str]  # of all the rejects that were seen along the way
    backlogs: list[int]  # how many messages each stop left for the store
    given: int  # how many messages the Sender was given
    outstanding: int  # how many of those it held unacknowledged when a collector ended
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
        bin: Path | None = None,
    ) -> None:
        """`disk` is a small file system for the data folder, which the run may fill. `bin` holds another `twistd`."""
        self._random = random.Random(seed)
        self._kafka, self._disk = kafka, disk
        self._servers = {name: server for name, server in (("Cassandra", cassandra), ("Kafka", kafka)) if server}
        self._settings = Settings(free_port(), free_port(), kafka.create_topic() if kafka else None)
        flags = [*(cassandra.flags() if cassandra else ()), *(["--kafka", kafka.address] if kafka else ())]
        self._data_dir = (disk or folder) / "pbtwist-data"
        self._collector = Collector(folder, *flags, "--data-dir", self._data_dir, config=self._settings.toml(), env=env)
        self._collector.bin = bin or self._collector.bin
        write_schemas(folder)
        self._traffic = Traffic(folder)
        self._surge = SURGE._replace(parts=SURGE.parts // 10) if cassandra else SURGE  # Cassandra falls behind sooner
        self._record = Record()
        self._life = 0
        self._at_start = Snapshot(Counter(), [], [])
        self._drain = self._settings.drain  # the longest of this life, since a reload need not apply a new one
        self._counted = 0.0
        self._undescribed_programs: list[int] = []

    def plan(self, kills: int) -> list[str]:
        """Return that many kills among other faults, with each that can be made here at least once."""
        endings = ("kill and change", "kill", "retry and kill", "kill and change", "kill")
        others = ["reload", "cut", "restart", "retry", *["stop under a backlog"] * 2]
        others += ["fill the disk", "stop on a full disk"] if self._disk else []
        outages = [f"{how} {name}" for name in self._servers for how in ("kill", "stop")]
        faults = [endings[count % len(endings)] for count in range(kills)]
        faults += others * max(1, kills // 10) + outages * max(1, kills // 50)
        self._random.shuffle(faults)
        return faults

    def run(self, faults: Sequence[str], say: Callable[[str], object] = lambda _: None) -> Outcome:
        try:
            with self._collector, Sender(f"127.0.0.1:{self._collector.port}") as self._sender:
                for episode, fault in enumerate(faults, 1):
                    say(f"{episode}/{len(faults)}: {fault}")
                    self._episode(episode, fault)
                    if self._random.random() < 0.4:  # so that an outage spans a few episodes
                        self._start_servers()
                self._start_servers()
                return self._finish(len(faults) + 1)
        finally:
            self._start_servers()

    # Traffic.

    def _episode(self, episode: int, fault: str) -> None:
        self._record.faults[fault] += 1
        kinds = [TCP, UDP, VES, UNDESCRIBED, QUEUED, QUEUED_LARGE, *[BARE] * self._settings.bare_listener]
        streams = [self._new_stream(episode, kind) for kind in kinds]
        if self._undescribed_programs and self._random.random() < 0.5:
            streams.append(self._new_stream(episode, DESCRIBING, self._undescribed_programs))
            self._undescribed_programs = []
        self._undescribed_programs.append(program := _schema_id(episode))
        streams += [self._new_stream(episode, NEIGHBOUR, [1]), self._new_stream(episode, LATE, [program])]
        for stream in streams:
            stream.cut = fault == "cut" and stream.kind not in (UDP, QUEUED, QUEUED_LARGE)
        if fault in _WITH_A_SURGE:
            streams.append(self._new_stream(episode, self._surge))
        # Filling a disk takes a while, and messages must still come once it is full.
        if self._send(streams, _BURSTS * (2 if fault == "stop on a full disk" else 1), fault):
            self._check_counters()
        else:
            self._revive(fault)

    def _new_stream(self, episode: int, kind: Kind, programs: Sequence[int] = ()) -> Stream:
        streams = self._record.streams
        streams.append(Stream(len(streams), kind, episode, self._life, tuple(programs)))
        return streams[-1]

    def _send(self, streams: Sequence[Stream], bursts: int, fault: str = "none") -> bool:
        """Cause the fault meanwhile. If the collector outlives it, wait until it has read all, and return True."""
        collector = self._collector
        if self._outstanding(3):  # What the Sender held must not be counted as this episode's.
            self._start_servers()
            self._sender.flush(100)
        before = self._taken()
        with ThreadPoolExecutor(len(streams)) as pool:
            sending = [pool.submit(self._send_one, each, bursts) for each in streams if each.kind is not self._surge]

            if self._random.random() < 0.5:  # The fault then falls in a compaction, which may fail in any way.
                threading.Thread(target=self._compact, daemon=True).start()

            def finished() -> bool:
                if not all(each.done() for each in sending):
                    return False
                return sum(self._taken()) >= sum(before) + sum(stream.sent + stream.cut for stream in streams)

            time.sleep(self._random.uniform(*_MOMENTS.get(fault, (0, 1.1))))
            if fault == "stop under a backlog":  # a stop reads on while senders write, and the store would catch up
                wait(sending, timeout=2)
            if fault in _WITH_A_SURGE:
                sending.append(pool.submit(self._traffic.send, streams[-1], collector.port, 1))
                wait(sending[-1:], timeout=2)
            self._cause(fault)
            if alive := collector.process.poll() is None:
                try:
                    wait_for(finished, "all to be read", 3)
                except TimeoutError:  # an outage may have filled the journal, which pauses the senders
                    self._start_servers()
                    wait_for(finished, lambda: f"all to be read:\n{collector.log[-5000:]}", 100)
        for each in sending:
            each.result()
        if alive:
            for stream in streams:
                stream.read = stream.kind is not UDP or self._taken()[1] == before[1]
        return alive

    def _send_one(self, stream: Stream, bursts: int) -> None:
        ports = {"bare": self._settings.bare_port, "ves": self._settings.ves_port}
        if stream.kind.listener == "acknowledged":
            self._traffic.queue(stream, self._sender, bursts)
        else:
            self._traffic.send(stream, ports.get(stream.kind.listener, self._collector.port), bursts)

    def _outstanding(self, timeout: float) -> int:
        try:
            self._sender.flush(timeout)
        except SendError as error:
            return error.unacknowledged
        return 0

    def _compact(self) -> None:
        with suppress(OSError, HTTPException):
            http(f"{self._collector.api}/analytics/compact", method="POST")

    def _taken(self) -> tuple[float, float]:
        """Return how many frames the collector has read since it started, and how many datagrams it has dropped."""
        metric = self._collector.metric
        dropped = metric("pbtwist_udp_dropped_total") + metric("pbtwist_udp_kernel_drops_total")
        return metric("pbtwist_messages_received_total"), dropped

    # Faults.

    def _cause(self, fault: str) -> None:
        how, _, name = fault.partition(" ")
        if fault in ("kill", "kill and change"):
            self._kill()
        elif fault in ("restart", "stop under a backlog"):
            if self._stop(fault):
                self._record.synced.add(self._life)
        elif fault == "reload":
            self._reload(self._settings.changed(self._random, restart=False))
        elif fault == "retry":
            self._retry()
        elif fault == "retry and kill":
            self._retry()
            self._kill()
        elif fault in ("fill the disk", "stop on a full disk") and self._disk:
            ballast = disks.fill(self._disk)
            time.sleep(1.5)
            if fault == "stop on a full disk":
                self._stop(fault)
            ballast.unlink()
        elif name in self._servers:
            if self._servers[name].running:
                getattr(self._servers[name], how)()
        elif fault not in ("cut", "none"):
            raise ValueError(f"this run can't cause the fault {fault!r}")

    def _kill(self) -> None:
        self._count_accepted()
        self._collector.kill()

    def _stop(self, fault: str) -> bool:
        """Send SIGTERM, and return whether the collector ended in time."""
        self._count_accepted()
        self._collector.process.terminate()
        try:
            self._collector.process.wait(self._drain + STOP_MARGIN)
        except subprocess.TimeoutExpired:
            self._record.complaints.append(
                f"start {self._life} was still running {STOP_MARGIN} s after its `drain` had passed ({fault})"
            )
            self._collector.kill()
            return False
        return True

    def _reload(self, settings: Settings) -> None:
        self._settings, self._drain = settings, max(self._drain, settings.drain)
        self._collector.reload(settings.toml())
        if not self._collector.metric("pbtwist_config_ok"):
            self._record.complaints.append(f"a reload failed:\n{self._collector.log[-1000:]}")

    def _retry(self) -> None:
        done = self._collector.cli("rejects", "--data-dir", self._data_dir, "--retry")
        # A journal that is full may turn a retry down.
        if done.returncode and "stopped after" not in done.stderr:
            self._record.complaints.append(f"a retry failed: {done.stderr}")

    def _count_accepted(self) -> None:
        """A message that is retried counts as accepted again, so leave out all that this life could have retried."""
        metric = self._collector.metric
        accepted = metric("pbtwist_sink_accepted_total", sink="store")
        self._counted = accepted - metric("pbtwist_sink_rejected_total", sink="store")

    def _revive(self, fault: str) -> None:
        """Note what the dead collector left in its journal, and start the next one."""
        record, left = self._record, self._snapshot()
        retried = {each.id for each in self._at_start.rejects} - {each.id for each in left.rejects}
        routed = self._at_start.pending[UNROUTED]  # An earlier life accepted these, and this one passes them on.
        record.accepted[self._life] = self._counted - len(retried) - routed - record.outstanding.get(self._life, 0)
        record.outstanding[self._life + 1] = self._outstanding(0)
        if fault == "stop under a backlog":
            record.backlogs.append(len(left.backlog))
        if fault in _WITH_NEW_SETTINGS:
            self._settings = self._settings.changed(self._random, restart=True)
            self._collector.config_file.write_text(self._settings.toml())
        self._life, self._at_start, self._drain = self._life + 1, left, self._settings.drain
        self._collector.start()

    def _start_servers(self) -> None:
        for server in self._servers.values():
            if not server.running:
                server.start()

    # Checks.

    def _snapshot(self) -> Snapshot:
        """Read the journal, and remember its messages. A collector that is running is suspended meanwhile."""
        process = self._collector.process
        running = psutil.Process(process.pid) if process.poll() is None else None
        try:
            if running:
                running.suspend()
                wait_for(lambda: running.status() == psutil.STATUS_STOPPED, "the collector to be suspended")
            snapshot = take_snapshot(self._data_dir)
        finally:
            if running:
                running.resume()
        self._record.seen.update(filter(None, map(identify, snapshot.backlog)), dict(whole_messages(snapshot.rejects)))
        self._record.reasons.update(each.reason for each in snapshot.rejects)
        return snapshot

    def _check_counters(self) -> None:
        """Metrics are read one by one while the sinks work, so the sum may need a few tries."""
        for sink in ["store", *([f"kafka:{DOMAIN}"] if self._kafka else [])]:

            def balanced(sink: str = sink) -> bool:
                names = (
                    "sink_accepted_total",
                    "sink_delivered_total",
                    "sink_rejected_total",
                    "journal_pending_messages",
                )
                accepted, *rest = (self._collector.metric(f"pbtwist_{name}", sink=sink) for name in names)
                return self._at_start.pending[sink] + accepted == sum(rest)

            try:
                wait_for(balanced, "the counters", 20)
            except TimeoutError:
                self._record.complaints.append(f"the counters of {sink} don't add up, in start {self._life}")

    def _settle(self, last: Id) -> list[Reject]:
        """Wait until nothing is left to deliver, and return the rejects.

        `last` is a malformed message that was sent after all others, so they are synced once it is in rejects. Every
        program has sent its schema by now, so the collector must also retry the messages that waited for one.
        """
        collector, streams = self._collector, self._record.streams
        for _ in range(40):
            wait_for(
                lambda: not collector.metric("pbtwist_journal_pending_messages"),
                lambda: f"the backlog to clear:\n{collector.log[-5000:]}",
                180,
            )
            snapshot = self._snapshot()
            reasons = {id: each.reason for id, each in whole_messages(snapshot.rejects)}
            waiting = [id for id, why in reasons.items() if streams[id[0]].kind is LATE and why == "unknown_type"]
            if last in reasons and not waiting and not snapshot.pending.total():
                break
            time.sleep(0.25)
        if waiting:
            self._record.complaints.append(f"{len(waiting)} messages were not retried when their schema came")
        return snapshot.rejects

    def _finish(self, episode: int) -> Outcome:
        """Audit what the faults left. Then give the collector every schema, retry all, and audit again."""
        collector, record = self._collector, self._record
        programs = [_schema_id(each) for each in range(1, episode)]
        stream = self._new_stream(episode, DESCRIBING._replace(burst=BAD_EVERY), programs)
        self._send([stream], bursts=1 + 2 * len(programs) // BAD_EVERY)
        last = stream.number, stream.sent - 1
        record.synced.add(self._life)
        rejects = self._settle(last)
        wait_for(lambda: http(f"{collector.api}/analytics/tables")[0] == 200, "the store")
        before = list(audit(record, self._traffic, read_rows(collector, record.streams), rejects))

        self._reload(self._settings.lenient())
        self._retry()
        rejects = self._settle(last)
        self._check_counters()
        rows = read_rows(collector, record.streams)
        after = [*audit(record, self._traffic, rows, rejects), *audit_last_rejects(record, rejects)]

        published: Counter[Id] = Counter()
        if self._kafka and self._settings.topic:
            values = (each.value() or b"" for each in self._kafka.records(self._settings.topic))
            published.update(filter(None, map(identify, values)))
            after += audit_kafka(record, rows, rejects, published)
        if "Traceback" in collector.log:
            record.complaints.append(f"the log has a traceback:\n{collector.log.partition('Traceback')[2][:3000]}")
        complaints = [
            *record.complaints,
            *before,
            *(f"after the last retry, {each}" for each in after if each not in before),
        ]
        repeats = published.total() - len(published)
        queued = len(given_to_sender(record)), sum(record.outstanding.values())
        return Outcome(
            len(rows.copies), len(rejects), repeats, record.reasons, record.backlogs, *queued, record.faults, complaints
        )


def _schema_id(episode: int) -> int:
    """Each episode has a new program that is late with its schema. Its neighbour has the id 1."""
    return 1000 + episode
