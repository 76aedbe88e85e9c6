"""Rows, the commands and the examples, as the manual's page shows them."""

import json
import math
import shlex
import signal
import subprocess
import sys

import pytest
from confluent_kafka import Producer

from pbtwist import ves
from pbtwist.wire.protofiles import load_pool, message_class
from testbed.collector import Collector, free_port, wait_for
from tests.support import ROOT, samples
from tests.ves.support import documented, reach, send, values, wire

TAGS = ["sourceName", "eventName", "measuredEntityDn", "measInfoId", "measObjInstId", "measType"]


class Manual(Collector):
    """Runs the page's commands, with its port swapped for a free one."""

    def __init__(self, folder, *flags, config=""):
        self.ves_port = free_port()
        super().__init__(folder, "--ves-port", self.ves_port, *flags, config=config)

    def run(self, line, input=None):
        program, *arguments = shlex.split(line.replace("localhost:6061", f"127.0.0.1:{self.ves_port}"))
        assert program == "pbtwist"
        return self.cli(*arguments, input=input)

    def results(self, source, count):
        """The source's perf3gpp rows, in order, once there are that many."""

        def rows():
            found = self.query("perf3gpp.perf3gpp", "T", "UUID", *TAGS, "value", "suspectFlag")
            return [row for row in sorted(found, key=lambda row: row["UUID"]) if row["sourceName"] == source]

        wait_for(
            lambda: self.metric("pbtwist_rows_written_total") and len(rows()) >= count, lambda: self.log, every=0.2
        )
        return rows()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """`--ves-port` and nothing else."""
    with Manual(tmp_path_factory.mktemp("alone")) as collector:
        yield collector


def test_results_become_rows_with_exact_values(alone):
    results = {"cell=1": {"big": 2**63 - 1, "real": 0.1, "none": None}, "cell=2": {"real": -math.inf}}
    event = ves.perf3gpp("exact", results, group="RRC", entity="ME=1", eventName="pm", lastEpochMicrosec=10**15)
    with ves.Sender(f"127.0.0.1:{alone.ves_port}") as sender:
        sender.send(ves.event("perf3gpp", "exact"), ves.event("perf3gpp", "exact", b"\xff"), event)
    rows = alone.results("exact", 4)
    assert {(row["T"], *(row[tag] for tag in TAGS[1:4]), row["suspectFlag"]) for row in rows} == {
        (10**15, "pm", "ME=1", "RRC", False)
    }
    assert [(row["measObjInstId"], row["measType"], row.get("value")) for row in rows] == [
        ("cell=1", "big", 2**63 - 1),
        ("cell=1", "real", 0.1),
        ("cell=1", "none", None),
        ("cell=2", "real", "-Infinity"),
    ]
    reach(alone, 1, "pbtwist_messages_rejected_total", reason="malformed")


def test_a_long_name_that_many_results_point_at_is_refused_and_its_neighbour_stored(alone):
    fields = ves.Perf3gppFields(measDataCollection={"measObjInstIdList": ["x" * 400_000]})
    fields.measDataCollection.measInfo.add(measValues=[{"measObjInstIdListIdx": 1, "measResults": [{}]}] * 90_000)
    neighbour = ves.perf3gpp("neighbour", {"cell": {"users": 1}})
    send(alone, wire([ves.event("perf3gpp", "swollen", fields), neighbour]), alone.ves_port)
    assert len(alone.results("neighbour", 1)) == 1
    reach(alone, 1, "pbtwist_messages_rejected_total", reason="too_large")
    assert alone.peak_memory() < 1e9


def test_onaps_measurement_from_its_wtp_file(alone):
    result = alone.run(f"pbtwist send --ves --to localhost:6061 {samples('hvves') / 'perf3gpp.wtp'}")
    assert "Sent 1 message" in result.stderr
    (row,) = alone.results("sampleSourceName", 1)
    assert (row["measType"], row["value"]) == ("1", 63888)


def test_the_demo_and_its_query(alone):
    demo, query = documented("sh", "demo --ves").splitlines()
    hint = alone.run(demo).stderr.splitlines()[-1]
    assert len(alone.results("sin-gnb1", 301 * 15)) == 301 * 15
    for line in (query, hint):
        assert "RRC.ConnMean" in alone.run(line).stdout


def test_the_python_example(alone):
    code = documented("python", "ves.Sender").replace("localhost:6061", f"127.0.0.1:{alone.ves_port}")
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output == "gnb-1\nNRCellCU=1 RRC.ConnMean 12\nNRCellCU=1 RRU.PrbTotDl 41.5\n"
    assert [row["value"] for row in alone.results("gnb-1", 2)] == [12, 41.5]


def test_send_takes_a_payload_or_a_whole_event(alone):
    payload = {"measDataCollection": {"measInfo": [{"measValues": [{"measResults": [{"iValue": 7}]}]}]}}
    alone.run(
        "pbtwist send --ves --to localhost:6061 --domain perf3gpp --source cli --header eventName=e",
        json.dumps(payload),
    )
    alone.run("pbtwist send --ves --to localhost:6061", str(ves.perf3gpp("cli", {"cell": {"users": 8}})))
    assert [(row["eventName"], row["value"]) for row in alone.results("cli", 2)] == [("e", 7), ("perf3gpp", 8)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("""--ves '{"commonEventHeader": {"domain": "d"}}'""", "header lacks version, priority, eventId"),
        ("--ves --domain perf3gpp --header colour=red '{}'", 'no field named "colour"'),
        ("--ves --domain perf3gpp --header vesEventListenerVersion=5.4 '{}'", 'should be "7."'),
        ("--ves --domain perf3gpp --to udp://localhost:6061 '{}'", "VES events go over TCP"),
        ("--domain perf3gpp '{}'", "are for --ves"),
    ],
)
def test_send_names_a_mistake(alone, arguments, message):
    result = alone.run(f"pbtwist send --to localhost:6061 {arguments}")
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_protos_compile_and_overwrite_nothing_unasked(alone, tmp_path):
    folder = tmp_path / "new" / "protos"
    assert alone.run(f"pbtwist protos {folder}").returncode == 0
    event = ves.perf3gpp("gnb-1", {"cell": {"users": 3}})
    theirs = message_class(load_pool([folder]), "org.onap.ves.VesEvent").FromString(event.SerializeToString())
    assert theirs.commonEventHeader.sourceName == "gnb-1"
    (folder / "VesEvent.proto").write_text("// edited")
    assert "--force" in alone.run(f"pbtwist protos {folder}").stderr
    assert (folder / "VesEvent.proto").read_text() == "// edited"


def test_a_new_domain_gets_a_topic_and_rows_and_a_bad_payload_is_still_published(kafka, tmp_path):
    topic = kafka.create_topic()
    (tmp_path / "power.proto").write_text(documented("proto", "message Power"))
    config = documented("toml", "ves.domains.power").replace("kafka:9092", kafka.address).replace("POWER", topic)
    with Manual(tmp_path, config=config) as collector:
        assert collector.run(documented("sh", "--domain power")).returncode == 0
        bad = ves.event("power", "rack-8", b"\xff").SerializeToString()
        send(collector, wire([bad]), collector.ves_port)
        collector.settle(2)
        reach(collector, 2, "hvves_messages_sent_total")
        (good,) = set(values(kafka, topic)) - {bad}
        assert collector.query("acme.Power.acme.Power", "T", "sourceName", "supply", "watts") == [
            {
                "T": ves.decode(good).commonEventHeader.lastEpochMicrosec,
                "sourceName": "rack-7",
                "supply": "A",
                "watts": 412.5,
            }
        ]
        assert collector.metric("pbtwist_messages_rejected_total", reason="malformed") == 1

        collector.reload(config.replace("acme.Power", "Power"))
        assert "the VES domain 'power' takes Power, which is not in `schemas`" in collector.log


def test_the_allow_list_the_payload_limit_and_the_idle_timeout_follow_a_reload(tmp_path):
    with Manual(tmp_path) as collector, collector.connect(collector.ves_port) as early:
        sender = ves.Sender(f"127.0.0.1:{collector.ves_port}")
        reach(collector, 2, "hvves_connections_active")
        collector.reload("ves = {allow = ['127.0.0.1'], max_payload = '1KB', idle_timeout = '2s'}")
        send(collector, b"", collector.ves_port)
        with collector.connect(collector.ves_port, source="127.0.0.2"):
            reach(collector, 1, "pbtwist_connections_refused_total", reason="not_allowed")
        reach(collector, 2, "hvves_connections_active")
        early.sendall(ves.frame(bytes(1001)))
        reach(collector, 1, "hvves_clients_rejected_cause_total", cause="too_big_payload")
        reach(collector, 0, "hvves_messages_received_total")
        wait_for(lambda: not collector.metric("hvves_connections_active"), "the idle connection to be closed")
        with sender:
            sender.send(ves.perf3gpp("back", {"cell": {"users": 1}}))
        assert len(collector.results("back", 1)) == 1


def test_the_example_consumer_prints_each_measurement_once(kafka, tmp_path):
    topic = kafka.create_topic(partitions=1)
    producer = Producer({"bootstrap.servers": kafka.address})
    for number, id in ((1, "a"), (1, "a"), (None, "b"), (2, None), (3, None)):
        event = (
            ves.perf3gpp("gnb-1", {"cell": {"users": number}}) if number else ves.event("perf3gpp", "gnb-1", b"\xff")
        )
        producer.produce(topic, event.SerializeToString(), headers={"pbtwist-id": id} if id else {})
    producer.flush()
    command = [sys.executable, ROOT / "examples" / "perf3gpp_consumer.py", kafka.address, "--topic", topic]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as consumer:
        try:
            lines = [json.loads(consumer.stdout.readline()) for _ in range(3)]
        finally:
            consumer.send_signal(signal.SIGINT)
        assert "a bad Perf3gppFields" in consumer.stderr.read()
    assert [(line["measType"], line["value"]) for line in lines] == [("users", 1), ("users", 2), ("users", 3)]
    assert consumer.returncode == 0
