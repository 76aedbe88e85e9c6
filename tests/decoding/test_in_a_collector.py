"""What an operator sees of schemas, rejects and losses, and the vendors' demos."""

import json
import random
import re

import pytest

from pbtwist.cli.demo import _VENDORS
from pbtwist.config.settings import load_config
from pbtwist.decoding.sequences import _missing
from pbtwist.wire.cisco_headers import xr_frame
from testbed.collector import Collector, free_port, wait_for
from testbed.vendor_messages import cisco
from tests.support import ROOT, proto

JUNOS = """syntax = "proto2";
message TelemetryStream {
  required string system_id = 1; optional uint32 component_id = 2; optional string sensor_name = 4;
  optional uint32 sequence_number = 5;
}"""
CONFIG = """schemas = ["protos"]
[[listen]]
udp = {junos}
type = "TelemetryStream"
[[listen]]
format = "gnmi"
tcp = {gnmi}
[[listen]]
format = "cisco"
tcp = {cisco}
udp = {cisco}
"""
PORTS = {name: free_port() for name in ("junos", "gnmi", "cisco")}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    (protos := tmp_path_factory.mktemp("collector") / "protos").mkdir()
    (protos / "top.proto").write_text(JUNOS)
    (protos / "typo.proto").write_text("mesage A {}")
    with Collector(protos.parent, config=CONFIG.format(**PORTS)) as running:
        yield running


def test_a_file_that_is_left_out_is_named_once_in_the_log_and_by_check(collector):
    collector.reload()
    assert collector.log.count("typo.proto is left out") == 1
    checked = collector.cli("check", *collector.flags)
    assert checked.returncode == 0
    assert "typo.proto is left out: " in checked.stdout


def test_a_compact_message_is_retried_once_its_listener_has_the_schema(collector):
    collector.send_udp(xr_frame(cisco("m:a", {"content": b"\x08\x07"}, compact=True)), port=PORTS["cisco"])
    wait_for(lambda: collector.metric("pbtwist_messages_rejected_total", reason="unknown_type"), "the reject")
    (collector.folder / "xr.proto").write_text("package m.a; message x_KEYS {} message x { optional uint32 n = 1; }")
    collector.reload(CONFIG.format(**PORTS) + 'schemas = ["xr.proto"]')
    collector.cli("rejects", "--retry").check_returncode()
    wait_for(lambda: "cisco.m.a" in collector.cli("tables").stdout, "the table")
    assert collector.query("cisco.m.a", "node", "n") == [{"node": "r1", "n": 7}]


def test_gaps_in_sequence_numbers_are_counted_for_each_sender(collector):
    def report(number, card=0):
        fields = {"system_id": "mx", "component_id": card, "sensor_name": "ports", "sequence_number": number}
        return proto(JUNOS)["TelemetryStream"](**fields).SerializeToString()

    def gaps(source):
        return collector.metric("pbtwist_sequence_gaps_total", source=source)

    whole = [report(number + 500 * card, card) for number in range(30) for card in (0, 1)]
    collector.send_udp(*whole, port=PORTS["junos"], source="127.0.0.2")
    collector.send_udp(*(report(n) for n in range(30) if n % 5 != 2), port=PORTS["junos"], source="127.0.0.3")
    wait_for(lambda: gaps("127.0.0.3") == 6, "the first gaps")
    collector.send_udp(*(report(n) for n in range(30, 60) if n % 5 != 0), port=PORTS["junos"], source="127.0.0.3")
    wait_for(lambda: gaps("127.0.0.3") >= 12, "the gaps")
    assert (gaps("127.0.0.2"), gaps("127.0.0.3")) == (0, 12)


@pytest.mark.parametrize("seed", range(20))
def test_restarts_repeats_and_overtaking_are_no_gaps(seed):
    rng, numbers, lost = random.Random(seed), [], 0
    for first in (rng.randrange(2**32 - 100), 0, 0):
        run = [n for n in range(first, first + 50) if n < first + 2 or n == first + 49 or rng.random() < 0.8]
        lost += 50 - len(run)
        at = rng.randrange(2, len(run) - 2)
        run[at : at + 2] = run[at + 1], run[at], run[at]
        numbers += run
    assert _missing(None, numbers) == (lost, 49)


@pytest.mark.parametrize(("vendor", "scheme"), [("cisco", "udp"), ("gnmi", "tcp")])
def test_the_demo_gives_rates_by_the_query_that_it_suggests(collector, vendor, scheme):
    def taken():
        return collector.metric("pbtwist_sink_delivered_total", sink="store")

    before, to = taken(), f"{scheme}://127.0.0.1:{PORTS[vendor]}"
    demo = collector.cli("demo", f"--{vendor}", "--to", to, "--routers", 2, "--history", 10, "--count", 0)
    wait_for(lambda: taken() >= before + 2 * 5 * {"cisco": 2, "gnmi": 5}[vendor], lambda: demo.stderr)
    words = demo.stderr.split("pbtwist ")[1].replace("'", "").split()
    rows = map(json.loads, collector.cli(*words, "--format", "json").stdout.splitlines())
    rates = [value for row in rows for name, value in row.items() if "RATE" in name]
    assert len(rates) == 8
    assert all(rate < 25e9 / 8 for rate in rates)
    assert sum(rates) > 1e8


def test_the_manuals_settings_load_and_its_queries_are_the_demos(tmp_path):
    page = (ROOT / "docs" / "vendors.md").read_text()
    (tmp_path / "all.toml").write_text("".join(re.findall(r"```toml\n(.*?)```", page, re.S)))
    config = load_config(tmp_path / "all.toml")
    for vendor, (_, port, query) in _VENDORS.items():
        assert (vendor, port) in [(listen.format, listen.tcp) for listen in config.listen]
        assert f"pbtwist query {query} --last 5m" in page
