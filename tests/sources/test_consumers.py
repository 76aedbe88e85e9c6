"""`[[consume]]` on a real Kafka. Most tests share one collector, and give it their topic by SIGHUP."""

import json
import os
import shutil
import signal
import time
import uuid
from functools import partial

import pyarrow as pa
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from pbtwist import ves
from pbtwist.config.settings import load_config
from pbtwist.core.batches import FRAMES, Batch
from pbtwist.core.errors import SetupError
from pbtwist.decoding.restating import RESTATE_RECORDS, Restater
from pbtwist.runtime.component import Context
from pbtwist.sources.consumers import Consumers
from pbtwist.wire.cisco_headers import xr_frame
from pbtwist.wire.envelope import Envelope
from testbed.collector import Collector, free_port, http, wait_for
from testbed.devices import GnmiTarget, gnmi_leaf
from testbed.kafka import PASSWORD, USER
from testbed.vendor_messages import cisco
from tests.support import proto
from tests.ves.support import send

SOURCE = """syntax = "proto3"; package other;
message Reading {
  string name = 1; uint64 n = 2; bytes filler = 3;
  string system_id = 4; string sensor_name = 5; uint32 sequence_number = 6;
}
message Order { map<string, int32> prices = 1; message Line { string name = 1; uint64 n = 2; } }"""


def reading(name, n, filler=b""):
    return proto(SOURCE)["other.Reading"](name=name, n=n, filler=filler, sequence_number=n).SerializeToString()


def settings(kafka, topic, more='type = "other.Reading"', login=False):
    secure = f'user = "{USER}"\npassword_file = "password"\ntls.ca = "{kafka.authority.cert}"'
    return f"""schemas = ["other.proto"]
        journal.max_size = "2MB"
        [kafka]
        brokers = ["{kafka.sasl_tls if login else kafka.address}"]
        {secure * login}
        [[consume]]
        topic = "{topic}"
        group = "of-{topic}"
        {more}"""


@pytest.fixture(scope="module")
def collector(kafka, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("consumer")).joinpath("other.proto").write_text(SOURCE)
    (folder / "password").write_text(PASSWORD)
    with Collector(folder, config=settings(kafka, "missing")) as running:
        yield running


def produce(kafka, topic, values, **options):
    producer = Producer({"bootstrap.servers": kafka.address, "message.max.bytes": 1 << 25})
    for value in values:
        producer.produce(topic, **options | (value if isinstance(value, dict) else {"value": value}))
    assert not producer.flush(30)


def rows(collector, name, *columns, table="other.Reading.other.Reading"):
    try:
        return [row for row in collector.query(table, "name", "n", *columns) if row["name"] == name]
    except RuntimeError:  # The table has yet to be made.
        return []


def expect(collector, name, numbers, **table):
    def stored():
        """A query gives equal rows as one, so only their count shows a repeat."""
        found = rows(collector, name, "COUNT(*)", **table)
        return sorted(row["n"] for row in found for _ in range(row["COUNT(*)"]))

    wait_for(
        lambda: len(stored()) >= len(numbers), lambda: f"{name}, with {len(stored())}:\n{collector.log}", every=0.1
    )
    assert stored() == list(numbers)


def published_by(collector):
    accepted = partial(collector.metric, "pbtwist_sink_accepted_total")
    return accepted() - accepted(sink="store")


def committed(kafka, topic):
    return kafka.committed(topic, f"of-{topic}")[0]


def test_a_missing_topic_is_named_by_the_log(collector):
    collector.wait_for_log("Can't consume missing: the topic missing does not exist")
    assert collector.metric("pbtwist_consumer_stalled", topic="missing") == 1


def test_a_consumer_makes_the_rows_that_the_first_collector_made(collector, kafka, start):
    topic, vendor, events = kafka.create_topic(), free_port(), free_port()
    with GnmiTarget() as target:
        target.first = [gnmi_leaf("a", 1)]
        first = start(
            config=f"""publish = "{topic}"
            kafka.brokers = ["{kafka.address}"]
            ves = {{ port = {events}, domains.perf3gpp.topic = "{topic}" }}
            listen = [{{ udp = {vendor}, format = "cisco", publish = "{topic}" }}]
            [[subscribe]]
            targets = ["{target.address}"]
            paths = ["/a"]
            tls = false
            publish = "{topic}"
            """
        )
        timeless = proto('syntax = "proto3"; message Own { string name = 1; uint64 n = 2; }').envelope
        for number in range(1, 6):
            first.send_tcp(*(timeless("Own", {"name": "x", "n": n}, 0) for n in range(9)), source=f"127.0.2.{number}")
        first.send_udp(
            xr_frame(cisco("a:b", {"fields": [{"name": "content", "fields": [{"name": "n", "uint64_value": 7}]}]})),
            port=vendor,
        )
        send(first, ves.frame(ves.perf3gpp("gnb-1", {"cell": {"a": 1, "b": 2.5}})), events)
        first.settle(48)

    def everything(running):
        names = [each["name"] for each in json.loads(http(f"{running.api}/analytics/tables")[1])]
        return {name: sorted(map(str, running.query(name.removeprefix("StatTable."), "*", "UUID"))) for name in names}

    collector.reload(settings(kafka, topic, ""))
    collector.settle(48)
    assert everything(collector) == (expected := everything(first))
    assert len(expected) == 4


def test_untidy_records_of_another_team_harm_nothing_else(collector, kafka):
    topic = kafka.create_topic(partitions=1, config={"max.message.bytes": str(1 << 25)})
    header, then = b"\0\0\0\0\x2a", int(time.time() - 3600) * 1000
    damaged = [
        [("pbtwist-id", b"z" * 36), ("pbtwist-sender", b"\xff a/b"), ("pbtwist-arrived", b"9" * 16)],
        [("pbtwist-id", None), ("pbtwist-arrived", b"-" * 16), ("pbtwist-format", b"\0"), ("pbtwist-metadata", b"[")],
        [("pbtwist-id", str(uuid.UUID(int=2**100 + 1))), ("trace", b"1"), ("trace", b"2"), ("pbtwist-schema", b"x")],
        [(b"\xff\xfe", b"not UTF-8")],
    ]
    values = [
        *({"value": header + b"\0" + reading("untidy", n), "headers": each} for n, each in enumerate(damaged, 1)),
        header + b"\x02\0" + reading("untidy", 5),  # This is the long way to write the path [0].
        {"value": None, "key": b"deleted"},
        reading("unframed", 1),
        header + b"\0" + reading("huge", 1, bytes(17 << 20)),
        header + b"\0\xff",
        b"\0\0\0\0\x2b\0" + reading("untidy", 6),
    ]
    produce(kafka, topic, values, timestamp=then)
    collector.reload(settings(kafka, topic, 'type = "other.Reading"\nframing = "confluent"'))
    expect(collector, "untidy", range(1, 7))
    assert f"The records of {topic} have the schemas [42, 43]" in collector.log
    found = rows(collector, "untidy", "T", "Source", "UUID")
    assert {(row["T"], row["Source"]) for row in found} == {(then * 1000, f"kafka:{topic}")}
    assert [uuid.UUID(row["UUID"]).int >> 20 & 255 for row in sorted(found, key=lambda row: row["n"])] == [*range(5), 9]
    rejected = [collector.metric("pbtwist_messages_rejected_total", reason=each) for each in ("malformed", "oversize")]
    assert (rejected, collector.metric("pbtwist_consumer_tombstones_total")) == ([2, 1], 1)


def test_confluents_other_types_become_rejects_also_after_a_relay(collector, kafka):
    topic, onward, line = (
        kafka.create_topic(partitions=1),
        kafka.create_topic(partitions=1),
        'type = "other.Order.Line"',
    )
    paths = [b"\x04\x02\x02", b"\0", b"\x04\x02\x80\x01", b"\x04\x02\x02", b"\x04\x02\x02"]
    headers = [b"\0" + id.to_bytes(4) + path for id, path in zip([7, 7, 7, 300, 8], paths, strict=True)]
    produce(kafka, topic, [header + reading("mixed", n) for n, header in enumerate(headers, 1)])
    relay = f'framing = "confluent"\nschema_ids = [7, 300]\nrows = false\npublish = "{onward}"'
    collector.reload(settings(kafka, topic, f'{relay}\n[[consume]]\ntopic = "{onward}"\ngroup = "{onward}"\n{line}'))
    wait_for(lambda: collector.metric("pbtwist_messages_rejected_total", reason="unknown_type") == 3, "the rejects")
    expect(collector, "mixed", [1, 4], table="other.Order.Line.other.Order.Line")


def test_events_that_hv_ves_published_become_rows_and_are_not_published_again(collector, kafka):
    topic = kafka.create_topic()
    published = published_by(collector)
    unknown = collector.metric("pbtwist_messages_rejected_total", reason="unknown_type")
    events = [ves.perf3gpp("gnb-2", {"cell": {"c": 7}}), ves.event("fault", "gnb-2")]
    produce(kafka, topic, [*(each.SerializeToString() for each in events), b"\xff"])
    collector.reload(settings(kafka, topic, 'format = "ves"', login=True))
    wait_for(lambda: collector.metric("pbtwist_messages_rejected_total", reason="invalid"), "the bad event")
    wait_for(lambda: collector.metric("pbtwist_messages_rejected_total", reason="unknown_type") > unknown, "the fault")
    stored = wait_for(
        lambda: collector.query(
            "perf3gpp.perf3gpp", "value", where=[[{"name": "sourceName", "value": "gnb-2", "op": 1}]]
        ),
        "rows",
    )
    assert stored == [{"value": 7}]
    assert published_by(collector) == published


def test_aborted_records_are_left_out_and_markers_are_no_lag(collector, kafka):
    topic = kafka.create_topic(partitions=1)
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": topic})
    producer.init_transactions(60)
    for number, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2, 1):
        producer.begin_transaction()
        producer.produce(topic, reading("transaction", number))
        producer.flush()
        end()
    collector.reload(settings(kafka, topic))
    expect(collector, "transaction", [1, 3])
    wait_for(lambda: committed(kafka, topic) == 8, "the offset after the last marker")


def test_its_own_schemas_come_first_and_must_have_its_type(collector, kafka):
    topic, own = kafka.create_topic(), 'type = "other.Reading"\nschemas = ["own"]'
    (folder := collector.folder / "own").mkdir()
    (folder / "other.proto").write_text(SOURCE.replace("filler", "renamed"))
    collector.reload(settings(kafka, topic, own.replace("Reading", "Typo")))
    assert f"the consumer of {topic} takes other.Typo, which is not in `schemas`" in collector.log
    produce(kafka, topic, [reading("own", 1, b"x")])
    collector.reload(settings(kafka, topic, own))
    expect(collector, "own", [1])
    assert rows(collector, "own", "renamed")[0]["renamed"]


def test_it_starts_at_the_later_offset_and_says_what_expired_or_was_made_anew(collector, kafka):
    topic, admin = kafka.create_topic(partitions=1), kafka.admin()

    def leave():
        collector.reload(settings(kafka, "missing"))
        group = f"of-{topic}"
        wait_for(lambda: not admin.describe_consumer_groups([group])[group].result().members, "it to leave")

    def come_back(offset, numbers):
        client = Consumer({"bootstrap.servers": kafka.address, "group.id": f"of-{topic}"})
        client.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)
        client.close()
        produce(kafka, topic, [reading("later", n) for n in numbers])
        collector.reload(config)

    produce(kafka, topic, [reading("later", 99)])
    collector.reload(config := settings(kafka, topic, 'type = "other.Reading"\nstart = "latest"'))
    wait_for(lambda: committed(kafka, topic) == 1, "the first offset")
    produce(kafka, topic, [reading("later", n) for n in (1, 2)])
    expect(collector, "later", [1, 2])
    leave()
    come_back(1, [3])  # This is as if it had been killed before Kafka had its offset.
    expect(collector, "later", [1, 2, 3])
    leave()
    come_back(5, [4, 5])  # Another member has had one record.
    expect(collector, "later", [1, 2, 3, 5])
    leave()
    produce(kafka, topic, [reading("later", n) for n in (6, 7, 8)])
    (deleting,) = admin.delete_records([TopicPartition(topic, 0, 8)]).values()
    deleting.result(30)
    collector.reload(config)
    expect(collector, "later", [1, 2, 3, 5, 8])
    assert f"Lost 2 records of {topic}, partition 0: Kafka deleted the offsets 6 to 7" in collector.log
    assert collector.metric("pbtwist_consumer_lost_total", topic=topic) == 2
    produce(kafka, topic, [reading("later", 13)])
    gaps = partial(collector.metric, "pbtwist_sequence_gaps_total", source=f"kafka:{topic}")
    assert wait_for(gaps, "the numbers that were never sent") == 4

    admin.delete_topics([topic])[topic].result(30)
    kafka.create_topic(topic, partitions=1)
    produce(kafka, topic, [reading("anew", n) for n in range(1, 21)])
    expect(collector, "anew", range(1, 21))
    assert f"The topic {topic} has been made anew" in collector.log
    losses = json.loads(collector.cli("top", "--json", "-n", 1, "--interval", 0.1).stdout)["losses"]
    assert losses[f"deleted by Kafka, unread, from {topic}"] == 2
    assert losses[f"breaks in the reading of {topic}"] >= 1


def test_it_finds_schemas_that_went_by_before_its_first_record(collector, kafka):
    topic = kafka.create_topic(partitions=1)
    versions = [proto(f'syntax = "proto3"; message Late {{ string name = 1; uint64 {n} = 2; }}') for n in ("old", "n")]

    def record(n, sender, version=1, schema=False, id=None):
        data = versions[1]["Late"](name="late", n=n).SerializeToString()
        value = versions[version].envelope("Late", data, schema=schema) + Envelope(schema_id=id).SerializeToString()
        return {"value": value, "headers": [("pbtwist-sender", sender)]}

    stated = [record(1, "10.0.0.1", 0, True), record(1, "10.0.0.1", 1, True), record(1, "10.0.0.2", 1, True, id=5)]
    produce(kafka, topic, [*stated, *(record(1, "10.0.0.3", 0, True) for _ in range(1500))])
    collector.reload(settings(kafka, topic, 'start = "latest"'))
    wait_for(lambda: committed(kafka, topic) == 1503, "the first offset")
    restated = record(5, "10.0.0.4")
    restated["headers"].append(("pbtwist-schema", versions[1].files.SerializeToString()))
    produce(kafka, topic, [record(2, "10.0.0.1"), record(3, "10.0.0.2", id=5), record(4, "10.0.0.1"), restated])
    expect(collector, "late", [2, 3, 4, 5], table="Late.Late")


def test_an_older_copy_of_its_folder_loses_and_repeats_nothing(collector, kafka, tmp_path):
    """The copy is what a kill would have left, in the middle of a backlog."""
    topic, received = kafka.create_topic(), collector.metric("pbtwist_messages_received_total")
    produce(kafka, topic, [{"value": reading("copied", n), "partition": n % 3} for n in range(1, 3000)])
    collector.reload(settings(kafka, topic))
    wait_for(lambda: collector.metric("pbtwist_messages_received_total") > received, "some records", every=0)
    collector.process.send_signal(signal.SIGSTOP)
    shutil.copytree(collector.data_dir, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sock"))
    collector.process.send_signal(signal.SIGCONT)
    produce(kafka, topic, [reading("copied", 3000)])
    wait_for(lambda: sum(kafka.committed(topic, f"of-{topic}", 3)) == 3000, "every offset")
    assert "older copy" not in collector.log
    collector.kill()
    shutil.rmtree(collector.data_dir)
    shutil.move(tmp_path / "copy", collector.data_dir)
    collector.start()
    expect(collector, "copied", range(1, 3001))
    assert "its data folder is an older copy" in collector.log


def test_it_pauses_with_the_journal_and_still_answers_its_group(collector, kafka):
    topic, onward = kafka.create_topic(partitions=2), kafka.create_topic()
    collector.hold()
    produce(
        kafka, topic, [{"value": reading("paused", n, os.urandom(2000)), "partition": n % 2} for n in range(1, 2401)]
    )
    pauses, more = collector.log.count("pausing its senders"), f'type = "other.Reading"\npublish = "{onward}"'
    collector.reload(config := settings(kafka, topic, more))
    wait_for(lambda: collector.log.count("pausing its senders") > pauses, "the pause")

    other = Consumer({"bootstrap.servers": kafka.address, "group.id": f"of-{topic}", "enable.auto.commit": False})
    other.subscribe([topic])
    wait_for(lambda: other.poll(0.1) and len(other.assignment()) == 1, "the group to share the topic")
    wait_for(lambda: collector.metric("pbtwist_consumer_partitions") == 1, "its share")
    other.close()
    wait_for(lambda: collector.metric("pbtwist_consumer_partitions") == 2, "the other's share")
    wait_for(lambda: collector.metric("pbtwist_consumer_lag"), lambda: f"lag:\n{collector.log}")
    assert json.loads(collector.cli("top", "--json", "-n", 1, "--interval", 0.1).stdout)["lag"][topic] > 0
    collector.release()
    expect(collector, "paused", range(1, 2401))
    wait_for(lambda: kafka.count(onward) == 2400 and kafka.committed(topic, f"of-{topic}", 2) == [1200] * 2, "the end")
    assert collector.metric("pbtwist_consumer_lag") == 0

    collector.config_file.write_text(f'{config}\n[[consume]]\ntopic = "missing"')
    checked = collector.cli("check", *collector.flags)
    assert f"has 2 partitions, and the group of-{topic} is 0 records behind" in checked.stdout
    assert (checked.returncode, "FIX  the consumer of missing: the topic missing does" in checked.stdout) == (1, True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('consume = [{ topic = "a", publish = "a" }]', "published back into a"),
        ('consume = [{ topic = "a", publish = "b" }, { topic = "b", publish = "a" }]', "published back into"),
        ('consume = [{ topic = "a" }, { topic = "a", group = "b" }]', "two .* tables have the topic a"),
        ('publish = "a"\nconsume = [{ topic = "a" }]', "rows twice"),
        ('ves.port = 1\nconsume = [{ topic = "HV_VES_PERF3GPP" }]', "rows twice"),
        ('consume = [{ topic = "a", schema_ids = [1] }]', "need `framing"),
        ('consume = [{ topic = "a", format = "json" }]', "no format 'json'"),
    ],
)
def test_settings_that_would_loop_or_double_are_refused(text, complaint, tmp_path):
    (file := tmp_path / "pbtwist.toml").write_text(f'kafka.brokers = ["127.0.0.1:1"]\n{text}')
    with pytest.raises(SetupError, match=complaint):
        Consumers(Context(None, config := load_config(file)), None, ["envelope"]).prepare(config)


def test_a_relay_restates_a_schema_only_when_it_has_not_gone_by_of_late():
    schema = proto(SOURCE)
    stating, silent = (schema.envelope("other.Reading", b"", schema=each) for each in (True, False))
    restater, files = Restater(), schema.files.SerializeToString()

    def due(seconds, *messages):
        senders, data = zip(*messages, strict=True)
        return restater.due(Batch("envelope", pa.record_batch([data, senders, [seconds * 10**6] * len(data)], FRAMES)))

    assert due(0, ("a", stating), ("a", silent), ("b", silent), ("c", b"\xff")) == {}
    assert due(600, ("b", silent), ("a", silent), ("a", silent)) == {1: files}
    assert due(601, ("a", silent), *[("c", stating)] * RESTATE_RECORDS) == {}
    assert due(602, ("c", stating), ("a", silent)) == {1: files}
