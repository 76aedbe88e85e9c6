"""Frames from listeners and subscriptions, on their way to a real Kafka."""

import json
import random
import time

from pbtwist.wire.dialout import CISCO_PATH, CiscoRequest
from testbed.collector import free_port, wait_for
from testbed.devices import GnmiTarget, dial, dial_out, gnmi_leaf
from tests.examples import counters, example


def test_each_kind_of_source_publishes_its_frames_with_all_that_rows_need(start, kafka):
    own, relayed, dialled = (kafka.create_topic() for _ in range(3))
    bare, grpc, began = free_port(), free_port(), time.time() * 1e6
    listeners = f"""
        publish = "{own}"
        kafka.brokers = ["{kafka.address}"]
        [[listen]]
        udp = {bare}
        grpc = {grpc}
        type = "acme.Unknown"
        publish = "{relayed}"
        rows = false
    """
    collector = start(config=listeners)
    senders = [f"127.0.1.{number}" for number in range(1, 9)]
    for sender in senders:
        collector.send_tcp(*map(example, range(20)), source=sender)
    collector.send_udp(b"", b"\xff not decoded", port=bare)
    collector.settle(2, f"topic:{relayed}")
    with dial(grpc) as channel:
        dial_out(channel, CISCO_PATH, [CiscoRequest(data=b"unwrapped").SerializeToString()])
    with GnmiTarget() as target:
        target.first = [gnmi_leaf("a", 1)]
        subscription = f'targets = ["{target.address}"]\npaths = ["/a"]\nmode = "on_change"\ntls = false'
        collector.reload(f'{listeners}[[subscribe]]\n{subscription}\npublish = "{dialled}"\nrows = false')
        for sink, count in {"store": 160, f"topic:{own}": 160, f"topic:{relayed}": 3, f"topic:{dialled}": 1}.items():
            collector.settle(count, sink)
        check = collector.cli("check", *collector.flags)
    assert (check.returncode, dialled in check.stdout) == (0, True), check.stdout
    assert collector.metric("pbtwist_sink_accepted_total", sink="store") == 160

    records = [(each, {name: value.decode() for name, value in each.headers()}) for each in kafka.records(own)]
    for sender in senders:
        assert [each.value() for each, _ in records if each.key() == sender.encode()] == list(map(example, range(20)))
    rows = collector.query("TestMessage.TestMessage", "UUID", "Source")
    assert {(row["UUID"], row["Source"]) for row in rows} == {
        (h["pbtwist-id"], h["pbtwist-sender"]) for _, h in records
    }
    assert all(began < int(headers["pbtwist-arrived"]) < time.time() * 1e6 for _, headers in records)
    assert [(each.value(), dict(each.headers())["pbtwist-format"]) for each in kafka.records(relayed)] == [
        *((b"", b"bare:acme.Unknown"), (b"\xff not decoded", b"bare:acme.Unknown"), (b"unwrapped", b"cisco"))
    ]
    (record,) = kafka.records(dialled)
    assert record.value() == target.first[0]
    assert json.loads(dict(record.headers())["pbtwist-metadata"]) == {"target": target.address, "on_change": True}

    collector.hold(f"topic:{own}")
    collector.send_tcp(example(1))
    collector.settle(161)
    collector.kill()
    collector.config_file.write_text("")
    collector.start().wait_for_log(f'start with Kafka brokers, and with `publish = "{own}"` again')


def test_a_missing_topic_never_stops_the_rows(start, kafka):
    topic = f"missing-{random.randbytes(4).hex()}"
    collector = start("--kafka", kafka.address, config=f'publish = "{topic}"\njournal.max_size = "100KB"')
    collector.send_tcp(*map(example, range(total := 5000)))
    wait_for(lambda: collector.metric("pbtwist_kafka_stalled", route=f"topic:{topic}"), "the outage")
    while not collector.metric("pbtwist_messages_rejected_total", reason="kafka"):  # The topic's share overflows.
        collector.send_tcp(*map(example, range(total, total := total + 400)))
        collector.settle(total)
    assert sorted(counters(collector)) == list(range(total))
    kafka.create_topic(topic)
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "the backlog to go")
    collector.reload(f'publish = "{topic}"')  # The retried messages need more room.
    collector.cli("rejects", "--reason", "kafka", "--retry").check_returncode()
    wait_for(lambda: kafka.count(topic) == total, "every record")
    assert len(counters(collector)) == total
