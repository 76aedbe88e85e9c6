"""What happens when Kafka is down, lacks a topic, or won't take a record."""

import threading
import time
from collections import defaultdict

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from pbtwist import ves
from testbed.collector import free_port, wait_for
from testbed.kafka import PASSWORD, USER
from tests.ves.support import events, reach, send, values, wire

PENDING = "pbtwist_journal_pending_messages"
SENT = "hvves_messages_sent_total"


def settings(brokers, more="", **topics):
    routes = "".join(f"ves.domains.{route}.topic = '{topic}'\n" for route, topic in topics.items())
    return f"kafka.brokers = ['{brokers}']\nves.default_routes = false\nves.rows = false\n{routes}{more}"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def collect(start, kafka, port):
    return lambda more="", brokers=kafka.address, **topics: start(
        "--ves-port", port, config=settings(brokers, more, **topics)
    )


def by_id(kafka, topic):
    """The topic's values without repeats, having checked that an id always stands for one event."""
    found = defaultdict(set)
    for record in kafka.records(topic):
        found[dict(record.headers())["pbtwist-id"]].add(record.value())
    assert all(len(each) == 1 for each in found.values())
    return sorted(value for each in found.values() for value in each)


def test_an_outage_past_the_producers_timeout_and_a_kill_lose_nothing(collect, kafka, port):
    topic = kafka.create_topic()
    collector = collect("kafka.timeout = '1s'", a=topic)
    before, during, later, after = (events(5000, "a") for _ in range(4))
    send(collector, wire(before), port)
    reach(collector, 5000, SENT)
    earlier = collector.log.count("is held up")  # On a busy machine, a broker that is up can miss so short a timeout.

    kafka.stop()
    try:
        send(collector, wire(during), port)
        reach(collector, 1, "pbtwist_kafka_stalled", route="a")  # The producer has timed out.
        send(collector, wire(later), port)
        reach(collector, 10_000, PENDING, sink="kafka:a")
        assert collector.health("ready") == 200
        assert collector.log.count("is held up") == earlier + 1
        assert "Connection refused" in collector.log
        collector.kill()
        collector.start()
        send(collector, wire(after), port)
        reach(collector, 1, "pbtwist_kafka_stalled", route="a")
    finally:
        kafka.start()
    reach(collector, 15_000, SENT)
    assert by_id(kafka, topic) == sorted(before + during + later + after)
    assert collector.metric("hvves_messages_dropped_total") == collector.metric("pbtwist_kafka_stalled") == 0


def test_a_frozen_broker_loses_nothing_and_what_a_kill_repeats_has_the_same_id(collect, kafka, port):
    topic = kafka.create_topic(partitions=1)
    patient, killed = events(2000, "a"), events(10, "a")
    collector = collect(a=topic)
    send(collector, wire(patient[:1]), port)
    reach(collector, 1, SENT)
    kafka.pause()
    try:
        send(collector, wire(patient[1:]), port)
        reach(collector, 1, "pbtwist_kafka_stalled", route="a")
    finally:
        kafka.resume()
    reach(collector, 2000, SENT)
    assert [record.value() for record in kafka.records(topic)] == patient

    kafka.pause()
    try:
        send(collector, wire(killed), port)
        reach(collector, 10, PENDING)
        reach(collector, 1, "pbtwist_kafka_stalled", route="a")  # The request is in the broker's socket by now.
        collector.kill()
    finally:
        kafka.resume()
    collector.start()
    reach(collector, 10, SENT)
    assert kafka.count(topic) == 2020
    assert by_id(kafka, topic) == sorted(patient + killed)


def test_a_missing_or_forbidden_topic_holds_up_only_its_own_route(collect, kafka, port, tmp_path):
    good, forbidden, missing = kafka.create_topic(), kafka.create_topic(), f"missing-{port}"
    admin = kafka.admin()

    def rule(operation, permission):
        acl = AclBinding(
            ResourceType.TOPIC, forbidden, ResourcePatternType.LITERAL, f"User:{USER}", "*", operation, permission
        )
        admin.create_acls([acl])[acl].result(30)

    rule(AclOperation.DESCRIBE, AclPermissionType.ALLOW)  # once a topic has a rule, all else is denied
    (tmp_path / "kafka.pass").write_text(PASSWORD + "\n")
    login = f"kafka.user = '{USER}'\nkafka.password_file = 'kafka.pass'"
    collector = collect(login, kafka.sasl, good=good, forbidden=forbidden, missing=missing)
    sent = {route: events(300, route) for route in ("good", "forbidden", "missing")}
    send(collector, wire(*zip(*sent.values(), strict=True)), port)
    collector.wait_for_log(f"the topic {missing} does not exist")
    collector.wait_for_log(f"the topic {forbidden} is forbidden")
    send(collector, wire(more := events(1, "good")), port)
    reach(collector, 301, SENT)
    assert values(kafka, good) == sorted(sent["good"] + more)

    kafka.create_topic(missing)
    rule(AclOperation.WRITE, AclPermissionType.ALLOW)
    reach(collector, 901, SENT)
    assert values(kafka, missing) == sorted(sent["missing"])
    assert values(kafka, forbidden) == sorted(sent["forbidden"])
    assert PASSWORD not in collector.log


def test_a_record_that_the_broker_never_takes_is_set_aside_and_its_neighbours_arrive(collect, kafka, port):
    usual, strict = (
        kafka.create_topic(partitions=1),
        kafka.create_topic(partitions=1, config={"max.message.bytes": "50000"}),
    )
    collector = collect(usual=usual, strict=strict)
    overhead = len(events(1, "usual", 1 << 19)[0]) - (1 << 19)
    (full,) = events(1, "usual", (1 << 20) - overhead)  # with its key, over a default broker's limit
    assert len(full) == 1 << 20
    small, twins = events(200, "usual"), events(1, "strict", 1000) * 500  # which would fill a batch of 500 KB
    send(collector, wire(small[:100], [full], small[100:], twins[:250], events(2, "strict", 55_000), twins[250:]), port)
    reach(collector, 700, SENT)
    assert values(kafka, usual) == sorted(small)
    assert values(kafka, strict) == twins
    reach(collector, 3, "pbtwist_messages_rejected_total", reason="kafka")
    assert collector.metric("hvves_messages_dropped_cause_total", cause="kafka") == 3
    assert collector.metric(PENDING) == 0


def flood(collector, port, data):
    """Send in a thread, no faster than the journal takes it in, so that little is under way when a limit is met."""

    def run():
        with collector.connect(port) as sock:
            for at in range(0, len(data), 1 << 18):
                sock.sendall(data[at : at + (1 << 18)])
                time.sleep(0.01)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread


def test_a_dead_topic_at_its_quota_pauses_its_own_senders_and_no_others(collect, kafka, port):
    good, dead = kafka.create_topic(), f"dead-{port}"
    collector = collect("journal.max_size = '24MB'", good=good, dead=dead)
    held = events(400, "dead", 100_000)
    send(collector, wire(held[:1]), port)
    collector.wait_for_log("does not exist")
    sender = flood(collector, port, wire(held[1:]))
    collector.wait_for_log("has filled its share")

    # A connection that feeds both routes is read on. Its events for the dead one fill the slack, then are set aside.
    live, extra = events(100, "good"), events(100, "dead", 100_000)
    flood(collector, port, wire(*zip(live, extra, strict=True))).join(60)
    reach(collector, 100, SENT)
    assert sender.is_alive()
    assert collector.health("ready") == 200

    kafka.create_topic(dead)
    sender.join(60)
    reach(collector, 600, "hvves_messages_received_total")
    dropped = collector.metric("hvves_messages_dropped_cause_total", cause="kafka")
    reach(collector, 600 - dropped, SENT)
    assert 0 < dropped == collector.metric("pbtwist_messages_rejected_total", reason="kafka") < 100
    assert set(held) < set(values(kafka, dead))


def test_an_outage_that_fills_the_quota_pauses_senders_and_fails_readiness(collect, kafka, port):
    topic = kafka.create_topic()
    limit = "journal.max_size = '24MB'\nkafka.timeout = '1s'"
    collector = collect(limit, f"127.0.0.1:{free_port()}", a=topic)
    sent = events(400, "a", 100_000)
    sender = flood(collector, port, wire(sent))
    wait_for(lambda: collector.health("ready") == 503, "readiness to fail")
    assert collector.health("alive") == 200
    assert sender.is_alive()

    collector.reload(settings(kafka.address, limit, a=topic))
    reach(collector, 400, SENT)
    assert values(kafka, topic) == sorted(sent)
    wait_for(lambda: collector.health("ready") == 200, "readiness to return")


def test_sigterm_delivers_what_was_just_sent_and_waits_only_so_long_for_a_dead_route(collect, kafka, port):
    topic = kafka.create_topic()
    elsewhere = f"journal.drain = '2s'\nves.domains.b.kafka.brokers = ['127.0.0.1:{free_port()}']"
    collector = collect(elsewhere, a=topic, b=topic)
    here, there = events(20_000, "a"), events(5, "b")
    send(collector, wire(there, here), port)
    assert collector.stop() in (0, -15)
    assert values(kafka, topic) == sorted(here)
    assert "Traceback" not in collector.log

    collector.config_file.write_text(settings(kafka.address, a=topic))
    collector.start()
    collector.wait_for_log(
        "5 messages for kafka:b are stranded in the journal. To deliver them, give the VES route b a"
    )
    collector.reload(settings(kafka.address, a=topic, b=topic))
    reach(collector, 5, SENT)
    assert values(kafka, topic) == sorted(here + there)


def test_an_event_with_no_route_can_be_retried_once_it_has_one(collect, kafka, port):
    topic = kafka.create_topic()
    collector = collect(a=topic)
    event = ves.event("new\ndomain", "gnb-1").SerializeToString()
    send(collector, wire([event]), port)
    collector.wait_for_log("there is no route for 'new\\ndomain'")
    collector.reload(settings(kafka.address, **{"a": topic, '"new\\ndomain"': topic}))
    assert collector.cli("rejects", "--retry").returncode == 0
    reach(collector, 1, SENT)
    assert values(kafka, topic) == [event]
