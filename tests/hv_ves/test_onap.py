"""ONAP's acceptance scenarios at full size, and its sample frames, against one collector in HV-VES mode."""

import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pbtwist import ves
from pbtwist.config.ves import DEFAULT_TOPICS
from testbed.collector import http, wait_for
from testbed.hv_ves import HvVes, stream
from tests.support import samples
from tests.ves.support import events, reach, send, values, wire

HEARTBEAT = "ves-3gpp-heartbeat"
CAUSES = [("hvves_messages_dropped_cause_total", cause) for cause in ("invalid", "routing", "kafka")] + [
    ("hvves_clients_rejected_cause_total", cause) for cause in ("invalid_marker", "too_big_payload")
]


class Site:
    """The shared collector, with new topics, and its counters as they have moved since."""

    def __init__(self, collector, kafka):
        self.collector, self.kafka = collector, kafka
        self.topics = {route: kafka.create_topic(partitions=12) for route in ("perf3gpp", HEARTBEAT)}
        reloads = collector.log.count("Reload ")
        collector.set_streams(
            {route: stream(kafka.address, self.topics.get(route, "unused")) for route in DEFAULT_TOPICS}
        )
        wait_for(lambda: collector.log.count("Reload ") > reloads, lambda: f"the routes to be reread:\n{collector.log}")
        self._before = self._causes()

    def _causes(self):
        return {cause: self.collector.metric(name, cause=cause) for name, cause in CAUSES}

    def refusals(self):
        return {cause: moved for cause, count in self._causes().items() if (moved := count - self._before[cause])}

    def records(self, count, route="perf3gpp"):
        """All of the topic, once every connection has ended and `count` events have been acknowledged."""
        if count:
            reach(self.collector, count, "hvves_messages_sent_topic_total", topic=self.topics[route])
        wait_for(lambda: not self.collector.metric("hvves_connections_active"), "the connections to end")
        wait_for(lambda: not self.collector.metric("pbtwist_journal_pending_messages"), "an empty journal")
        return list(self.kafka.records(self.topics[route]))

    def holds(self, expected, route="perf3gpp"):
        return sorted(record.value() for record in self.records(len(expected), route)) == sorted(expected)


@pytest.fixture(scope="module")
def collector(kafka, tmp_path_factory):
    with HvVes(tmp_path_factory.mktemp("onap"), {"perf3gpp": stream(kafka.address, "unused")}) as collector:
        yield collector


@pytest.fixture
def site(collector, kafka):
    return Site(collector, kafka)


def standard(count, namespace=HEARTBEAT):
    return events(count, "stndDefined", stndDefinedNamespace=namespace)


def test_25000_of_each_kind_arrive_unchanged_where_java_would_put_them(site, kafka):
    measurements = [ves.event("perf3gpp", "é" * (n % 7 + 1), sequence=n).SerializeToString() for n in range(25_000)]
    heartbeats = standard(25_000)
    send(site.collector, wire(measurements))
    send(site.collector, wire(heartbeats))
    assert site.holds(heartbeats, HEARTBEAT)
    records = site.records(25_000)
    assert sorted(record.value() for record in records) == sorted(measurements)
    assert all(each.key() == ves.decode(each.value()).commonEventHeader.SerializeToString() for each in records)
    assert len({uuid.UUID(dict(record.headers())["pbtwist-id"].decode()) for record in records}) == 25_000

    java = ["java", "-cp", kafka.classpath, Path(__file__).with_name("Partitions.java"), "12"]
    keys = "\n".join(record.key().hex() for record in records)
    chosen = subprocess.run(java, input=keys, capture_output=True, text=True, check=True).stdout.split()
    assert [record.partition() for record in records] == list(map(int, chosen))
    assert len(set(chosen)) == 12


def test_an_oversize_frame_ends_the_connection_and_loses_nothing_before_it(site):
    first = events(25_000)
    send(site.collector, wire(first, events(1, size=1 << 20) * 100, events(25_000)))
    assert site.holds(first)
    assert site.refusals() == {"too_big_payload": 1}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        pytest.param(b"\xaa\x00" + wire(events(1))[2:], "invalid", id="major version"),
        pytest.param(ves.frame(b"not protobuf at all"), "invalid", id="protobuf"),
        pytest.param(wire(events(1, "heartbeat")), "routing", id="domain"),
        pytest.param(wire(standard(1, "unheard-of")), "routing", id="namespace"),
    ],
)
def test_100_bad_frames_harm_none_of_50000(site, bad, cause):
    good = events(50_000)
    send(site.collector, wire(good[:25_000]) + bad * 100 + wire(good[25_000:]))
    assert site.holds(good)
    assert site.refusals() == {cause: 100}


def test_three_clients_of_5000(site):
    groups = [events(5000) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda group: send(site.collector, wire(group)), groups))
    assert site.holds([event for group in groups for event in group])


def test_a_reconfigured_topic_takes_over_on_a_connection_that_stays_open(collector, kafka):
    old = Site(collector, kafka)
    before, after = events(1), events(1000)
    with collector.connect() as sock:
        sock.sendall(wire(before))
        reach(collector, 1, "hvves_messages_sent_topic_total", topic=old.topics["perf3gpp"])
        new = Site(collector, kafka)
        sock.sendall(wire(after))
    assert new.holds(after)
    assert values(kafka, old.topics["perf3gpp"]) == before


def test_a_broken_yaml_file_leaves_the_routes_as_they_were(site):
    site.collector.yaml_file.write_text("streams_publishes: [unclosed")
    site.collector.wait_for_log("is not YAML")
    send(site.collector, wire(sent := events(3)))
    assert site.holds(sent)


def test_the_key_is_the_header_serialised_afresh(site):
    event = ves.event("perf3gpp", "gnb-1")
    key = event.commonEventHeader.SerializeToString()
    version = ves.CommonEventHeader(version=event.commonEventHeader.version)
    event.commonEventHeader.ClearField("version")
    # The header comes in two pieces, its first field last, with the payload between.
    value = event.SerializeToString() + b"\x12\x01x" + ves.VesEvent(commonEventHeader=version).SerializeToString()
    send(site.collector, ves.frame(value))
    assert [(record.key(), record.value()) for record in site.records(1)] == [(key, value)]


def test_every_sample_has_its_outcome(site):
    files = {file.stem: file.read_bytes() for file in samples("hvves").glob("*.wtp")}
    outcomes = {
        **dict.fromkeys(["onap-e2e", "empty-fields", "perf3gpp", "stnd-heartbeat"]),
        **dict.fromkeys(["heartbeat", "stnd-unknown"], "routing"),
        **dict.fromkeys(["major-0", "not-protobuf", "listener-1.2.3", "no-priority"], "invalid"),
        "garbage": "invalid_marker",
        "oversize": "too_big_payload",
    }
    assert outcomes.keys() == files.keys()
    expected, followers = {}, []
    for name, cause in outcomes.items():
        with site.collector.connect() as sock:
            sock.sendall(files[name])
            if name in ("garbage", "oversize"):
                with pytest.raises(ConnectionResetError):
                    sock.recv(1)
            else:
                followers += events(1)
                sock.sendall(wire(followers[-1:]))
        if cause:
            expected[cause] = expected.get(cause, 0) + 1
        wait_for(lambda: site.refusals() == expected, lambda: f"{expected}, not {site.refusals()}")

    assert site.holds([files["stnd-heartbeat"][12:]], HEARTBEAT)
    assert site.holds([files[name][12:] for name in ("onap-e2e", "empty-fields", "perf3gpp")] + followers)
    assert site.refusals() == expected
    key, value = ((samples("hvves") / f"onap-e2e.kafka-{part}").read_bytes() for part in ("key", "value"))
    assert (key, value) in [(record.key(), record.value()) for record in site.records(0)]


def test_health_and_metrics_are_where_onap_looks(site):
    collector, base = site.collector, f"http://127.0.0.1:{site.collector.metrics_port}"
    good = events(10, lastEpochMicrosec=1_000_000_000_000_000)  # in 2001
    frames = wire(good, events(1, "nowhere"), [b""])
    timers = ["processing_time", "latency"]
    timers += [f"{name}_without_routing" for name in timers] + ["to_collector_travel_time"]
    expected = {
        "data_received_bytes_total": len(frames),
        "messages_received_total": 12,
        "messages_received_payload_bytes_total": len(frames) - 12 * 12,
        "messages_sent_total": 10,
        "messages_dropped_total": 2,
        "clients_rejected_total": 0,
        "connections_total": 1,
        "disconnections_total": 1,
        "connections_active": 0,
    } | {f"messages_{name}_seconds_count": count for name, count in zip(timers, (10, 10, 11, 11, 11), strict=True)}
    before = {name: collector.metric(f"hvves_{name}") for name in expected}
    send(collector, frames)
    assert site.holds(good)

    assert {name: collector.metric(f"hvves_{name}") - before[name] for name in expected} == expected
    assert collector.metric("hvves_messages_latency_seconds_max") > 20 * 365 * 86400
    assert 0 < collector.metric("hvves_messages_processing_time_seconds_max") < 300
    assert http(f"{base}/health/ready") == (200, b"UP\nHealthy")
    text = http(f"{base}/monitoring/prometheus")[1].decode()
    assert all(f"\nhvves_{name} " in text for name in expected)
    assert all(f"\nhvves_messages_{name}_seconds_{part}" in text for name in timers for part in ("max ", "bucket{"))
