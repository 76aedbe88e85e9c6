"""Devices that dial out to a real collector: grpcio over gRPC, and Cisco's headers on TCP and UDP."""

import json
import queue
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from pbtwist.wire import dialout
from pbtwist.wire.cisco_headers import xr_frame
from pbtwist.wire.framing import MAX_FRAME
from pbtwist.wire.vendors import CiscoTelemetry
from testbed import grpc_sender as raw
from testbed.certificates import Authority
from testbed.collector import Collector, free_port, wait_for
from testbed.devices import dial, dial_out, gnmi_leaf, wait_for_numbers

REFUSED, REJECTED = "pbtwist_connections_refused_total", "pbtwist_messages_rejected_total"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialout")
    site = SimpleNamespace(authority=Authority(folder), folder=folder)
    site.plain, site.tls, site.closed, site.cisco = (free_port() for _ in range(4))
    site.authority.issue("server")
    config = f"""
        journal.max_size = "3MB"
        [[listen]]
        grpc = {site.tls}
        tls = {{ cert = "server.pem", key = "server.key", client_ca = "authority.pem" }}
        [[listen]]
        grpc = {site.closed}
        allow = ["192.0.2.0/24"]
        [[listen]]
        format = "cisco"
        tcp = {site.cisco}
        udp = {site.cisco}
    """
    with Collector(folder, "--grpc-port", site.plain, config=config) as site.collector:
        yield site
        assert "Traceback" not in site.collector.log


@pytest.fixture(params=["plain", "tls"])
def channel(site, request):
    tls = (site.authority.cert, site.authority.issue("device")) if request.param == "tls" else ()
    with dial(getattr(site, request.param), *tls) as channel:
        channel.name = request.param
        yield channel


def cisco(path, number, text=""):
    content = [{"name": "n", "uint64_value": number}, {"name": "text", "string_value": text}]
    row = {"fields": [{"name": "keys"}, {"name": "content", "fields": content}]}
    message = CiscoTelemetry(node_id_str="r1", encoding_path=path, msg_timestamp=1_800_000_000_000, data_gpbkv=[row])
    return message.SerializeToString()


def test_gnmi_services_at_once_on_one_connection(site, channel):
    table, paths = f"services_{channel.name}", (dialout.NOKIA_PATH, dialout.ARISTA_PATH, dialout.JUNOS_PATH)

    def call(place):
        messages = [gnmi_leaf(table, number) for number in range(place, 600, 3)]
        return dial_out(channel, paths[place], messages, metadata=[("system-name", "pe1")] * (place == 0))

    assert list(ThreadPoolExecutor().map(call, range(3))) == [[b""] * 200, [b""], []]
    wait_for_numbers(site.collector, f"gnmi.{table}", range(600))
    rows = site.collector.query(f"gnmi.{table}", "n", "target")
    assert sorted(row["n"] for row in rows if row.get("target") == "pe1") == list(range(0, 600, 3))


@pytest.mark.parametrize(
    ("channel", "compression"),
    [("plain", grpc.Compression.Gzip), ("tls", grpc.Compression.NoCompression)],
    indirect=["channel"],
)
def test_large_cisco_messages_whole_and_in_chunks(site, channel, compression):
    table, text = f"large_{channel.name}_{compression.value}", "0123456789" * 500_000
    whole, cut = cisco(table, 0, text), cisco(table, 1, text)
    requests = [dialout.CiscoRequest(data=whole)]
    requests += [
        dialout.CiscoRequest(data=cut[at:][: 1 << 20], total_size=len(cut)) for at in range(0, len(cut), 1 << 20)
    ]
    dial_out(channel, dialout.CISCO_PATH, [each.SerializeToString() for each in requests], compression=compression)
    wait_for_numbers(site.collector, f"cisco.{table}", range(2))
    assert [row["text"] == text for row in site.collector.query(f"cisco.{table}", "n", "text")] == [True, True]


def test_huaweis_json_reaches_its_dialect(site):
    with dial(site.plain) as channel:
        dial_out(channel, dialout.HUAWEI_PATH, [dialout.HuaweiRequest(data_json=b'{"a": 1}').SerializeToString()])
    site.collector.wait_for_log("JSON")
    rejects = [json.loads(line) for line in site.collector.cli("rejects", "--json").stdout.splitlines()]
    assert [each["size"] for each in rejects if "JSON" in each["detail"]] == [8]


def test_ciscos_headers_on_tcp_and_udp(site):
    messages = [cisco("headers", number) for number in range(4)]
    with site.collector.connect(site.cisco) as sock:
        sock.sendall(xr_frame(messages[0]) + struct.pack(">HHHHI", 2, 1, 1, 0, 0) + xr_frame(messages[1]))
    nx_os = struct.pack(">BBHH", 1, 1, len(messages[3]), 0) + messages[3]
    site.collector.send_udp(xr_frame(messages[2]), nx_os, cisco("headers", 9), port=site.cisco)
    wait_for_numbers(site.collector, "cisco.headers", range(4))
    site.collector.wait_for_log("the header of neither IOS XR nor NX-OS")


def test_a_cancelled_call_leaves_the_connection_to_the_next(site, channel):
    table, requests = f"cancelled_{channel.name}", queue.SimpleQueue()
    call = channel.stream_stream(dialout.NOKIA_PATH)(iter(requests.get, None))
    requests.put(gnmi_leaf(table, 0))
    next(call)
    call.cancel()
    requests.put(None)
    dial_out(channel, dialout.NOKIA_PATH, [gnmi_leaf(table, 1)])
    wait_for_numbers(site.collector, f"gnmi.{table}", range(2))


def test_those_who_are_turned_away(site, tmp_path):
    stranger = Authority(tmp_path).issue("stranger")
    for reason, arguments, path, status in [
        ("not_allowed", [site.closed], dialout.JUNOS_PATH, "UNAVAILABLE"),
        ("tls", [site.tls, site.authority.cert], dialout.JUNOS_PATH, "UNAVAILABLE"),
        ("tls", [site.tls, site.authority.cert, stranger], dialout.JUNOS_PATH, "UNAVAILABLE"),
        ("protocol", [site.plain, site.authority.cert], dialout.JUNOS_PATH, "UNAVAILABLE"),
        ("unknown_call", [site.plain], "/acme.Telemetry/Push", "UNIMPLEMENTED"),
    ]:
        before = site.collector.metric(REFUSED, reason=reason)
        with dial(*arguments) as channel, pytest.raises(grpc.RpcError) as raised:
            dial_out(channel, path, [gnmi_leaf("turned_away", 1)])
        assert raised.value.code().name == status
        wait_for(lambda: site.collector.metric(REFUSED, reason=reason) > before, reason)  # noqa: B023
    assert "turned_away" not in site.collector.cli("tables").stdout


def test_bombs_and_oversize_messages_harm_no_other_sender(site):
    collector, bomb = site.collector, raw.gzip_bomb(32)
    data = (struct.pack(">BI", 1, len(bomb)) + bomb) * 20
    before, memory = collector.metric(REJECTED, reason="oversize"), collector.peak_memory()
    with collector.connect(site.plain) as sock, dial(site.plain) as channel:
        hostile = raw.GrpcSender(sock, dialout.JUNOS_PATH, grpc_encoding="gzip")
        pieces = [data[at : at + 16_000] for at in range(0, len(data), 16_000)]
        hostile.send((raw.frame(raw.DATA, piece, stream_id=1), len(piece)) for piece in pieces)
        dial_out(channel, dialout.JUNOS_PATH, [gnmi_leaf("beside", 0), bytes(MAX_FRAME + 1), gnmi_leaf("beside", 1)])
        hostile.send(raw.writes([gnmi_leaf("beside", 2)]))
        hostile.end()
    wait_for_numbers(collector, "gnmi.beside", range(3))
    assert collector.metric(REJECTED, reason="oversize") == before + 21
    assert collector.peak_memory() < memory + 100e6


def test_a_full_journal_holds_a_device_back_and_still_answers_its_pings(site):
    """grpcio gives a connection up if one of these pings goes unanswered for a second and a half."""
    collector, total, rng = site.collector, 1500, random.Random(1)
    messages = [gnmi_leaf("paused", number, rng.randbytes(5000).hex()) for number in range(total)]
    pings = {"keepalive_time_ms": 100, "keepalive_timeout_ms": 1500, "http2__ping_timeout_ms": 1500}
    collector.hold()
    with dial(site.plain, http2__max_pings_without_data=0, **pings) as channel, ThreadPoolExecutor() as pool:
        try:
            call = pool.submit(dial_out, channel, dialout.JUNOS_PATH, messages)
            wait_for(lambda: collector.health("ready") == 503, "the journal to fill")
            with collector.connect(site.plain) as sock:  # A new connection isn't read, so it can't add to the journal.
                late = raw.GrpcSender(sock, dialout.JUNOS_PATH)
                time.sleep(1)
                received = collector.metric("pbtwist_messages_received_total")
                late.send(raw.writes([gnmi_leaf("paused", total)]))
                time.sleep(0.7)
                assert collector.metric("pbtwist_messages_received_total") == received
                assert not call.done()
        finally:
            collector.release()
        assert call.result() == []
    wait_for_numbers(collector, "gnmi.paused", range(total + 1))


def test_a_device_comes_back_after_a_restart_and_the_stop_loses_nothing(site):
    collector = site.collector
    with collector.connect(site.plain) as sock, dial(site.plain, initial_reconnect_backoff_ms=100) as channel:
        dial_out(channel, dialout.JUNOS_PATH, [gnmi_leaf("restart", 0)])
        raw.GrpcSender(sock, dialout.JUNOS_PATH).send(raw.writes(gnmi_leaf("restart", n) for n in range(1, 3000)))
        assert collector.stop() in (0, -15)
        collector.start()
        dial_out(channel, dialout.JUNOS_PATH, [gnmi_leaf("restart", 3000)], wait_for_ready=True)
    wait_for_numbers(collector, "gnmi.restart", range(3001))
