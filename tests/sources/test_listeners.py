"""From real sockets to real queries."""

import json
import signal
import socket
import struct

import pytest

from pbtwist.wire.framing import MAX_FRAME, PREFIXES
from testbed.collector import Collector, free_port, len32, wait_for
from tests.examples import EXAMPLE, check_defining_example, check_junos_samples, counters, example, junos_config
from tests.support import proto


def rejects(collector, *flags):
    return [json.loads(line) for line in collector.cli("rejects", "--json", *flags).stdout.splitlines()]


def test_the_defining_example(start):
    check_defining_example(start())


def test_the_junos_samples(start):
    port = free_port()
    check_junos_samples(start(config=junos_config(port)), port)


def test_bad_input_is_counted_and_kept_and_its_neighbours_are_stored(start):
    collector = start()
    collector.send_udp(example(1), b"garbage", example()[:-5], example(2))
    with collector.connect() as sock:
        sock.sendall(len32([example(3), b"\xff\xff", bytes(MAX_FRAME + 1), example(4), example()])[:-9])
    with collector.connect() as sock:
        sock.sendall(len32([example(5)]) + b"GET / HTTP/1.1\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    collector.settle(8)
    wait_for(lambda: len(rejects(collector)) == 6, "the rejects")

    assert sorted(counters(collector)) == [1, 2, 3, 4, 5]
    counts = {"malformed": 3, "oversize": 2, "truncated": 1}
    assert {reason: collector.metric("pbtwist_messages_rejected_total", reason=reason) for reason in counts} == counts
    assert collector.metric("pbtwist_messages_received_total") == 11
    assert collector.metric("pbtwist_rows_written_total") == 15
    kept = rejects(collector)
    assert {each["sender"] for each in kept} == {"127.0.0.1"}
    garbage = next(each for each in kept if each["size"] == 7)
    assert collector.cli("rejects", "--dump", garbage["id"]).stdout == "garbage"


def test_bare_listeners_with_every_framing(tmp_path, start):
    (tmp_path / "example.proto").write_text(EXAMPLE)
    ports = {framing: free_port() for framing in PREFIXES}
    config = "".join(
        f'[[listen]]\ntcp = {port}\nframing = "{name}"\ntype = "TestMessage"\n' for name, port in ports.items()
    )
    collector = start("--schemas", "example.proto", config=config)
    for number, (framing, port) in enumerate(ports.items()):
        data = proto(EXAMPLE)["TestMessage"](tm_name="n" * 300, tm_counter=number).SerializeToString()
        with collector.connect(port) as sock:
            sock.sendall((PREFIXES[framing].write(len(data)) + data) * 2)
    collector.settle(6)
    assert sorted(counters(collector)) == [0, 0, 1, 1, 2, 2]


def test_one_port_takes_ipv4_and_ipv6(tmp_path):
    collector = Collector(tmp_path)
    collector.flags = [flag for flag in collector.flags if flag not in ("--interface", "127.0.0.1")]
    with collector:
        for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            with (
                socket.socket(family, socket.SOCK_DGRAM) as udp,
                socket.create_connection((host, collector.port)) as tcp,
            ):
                udp.sendto(example(), (host, collector.port))
                tcp.sendall(len32([example()]))
        collector.settle(4)
        rows = collector.query("TestMessage.TestMessage", "Source", "COUNT(TestMessage)")
    assert {row["Source"]: row["COUNT(TestMessage)"] for row in rows} == {"127.0.0.1": 2, "::1": 2}


def test_allow_lists(start):
    port = free_port()
    collector = start(config=f'[[listen]]\nudp = {port}\ntcp = {port}\nallow = ["127.0.1.0/24"]')
    collector.send_udp(example(1), port=port)
    with collector.connect(port) as sock:
        assert sock.recv(1) == b""
    collector.send_udp(example(2), port=port, source="127.0.1.9")
    collector.send_tcp(example(3), port=port, source="127.0.1.9")
    collector.settle(2)
    assert sorted(counters(collector)) == [2, 3]
    assert collector.metric("pbtwist_udp_dropped_total", reason="not_allowed") == 1
    assert collector.metric("pbtwist_connections_refused_total", reason="not_allowed") == 1


def test_schemas_senders_and_rejects_survive_a_restart(start):
    collector = start()
    collector.send_tcp(example(1), b"garbage")
    collector.settle(2)
    seen = collector.metric("pbtwist_sender_last_seen_timestamp_seconds", source="127.0.0.1")
    collector.stop()
    collector.start()
    assert collector.metric("pbtwist_sender_last_seen_timestamp_seconds", source="127.0.0.1") == seen > 0
    collector.send_udp(example(2, schema=False))
    collector.settle(1)
    assert sorted(counters(collector)) == [1, 2]
    assert [each["reason"] for each in rejects(collector)] == ["malformed"]


def test_a_time_in_the_wrong_unit_is_named_once(start):
    collector = start()
    collector.send_tcp(*[example(time=1_800_000_000_000)] * 50)
    collector.settle(50)
    assert collector.log.count("this looks like milliseconds") == 1


def test_a_senders_text_stays_on_its_own_log_line(start):
    collector = start()
    name = b"\x1b[2J\nforged line {x}"
    collector.send_udp(b"\x1a" + bytes([len(name)]) + name + b"\x22\0")
    collector.wait_for_log("forged line {x}")
    assert "\x1b" not in collector.log + collector.cli("rejects").stdout
    assert "\nforged" not in collector.log


def test_the_kernels_drops_are_reported(start):
    port, sent = free_port(), 2000
    collector = start(config=f'[[listen]]\nudp = {port}\nreceive_buffer = "64KB"')
    collector.process.send_signal(signal.SIGSTOP)
    collector.send_udp(*[example()] * sent, port=port)
    collector.process.send_signal(signal.SIGCONT)
    drops = wait_for(lambda: collector.metric("pbtwist_udp_kernel_drops_total"), "drops")
    collector.settle(sent - drops)
    assert collector.metric("pbtwist_messages_received_total") + drops == sent
    assert collector.metric("pbtwist_udp_receive_buffer_bytes", port=str(port)) == 128_000


def test_rows_and_then_their_table_expire(start):
    collector = start(config='retention = "3s"')
    collector.send_udp(example(1, time=2**55))  # retention counts from arrival, not from T
    collector.settle(1)
    assert counters(collector) == [1]
    wait_for(lambda: "TestMessage" not in collector.cli("tables").stdout, "expiry", every=0.5)
    collector.send_udp(example(2))
    collector.settle(2)
    assert counters(collector) == [2]


def test_stopping_reads_the_connections_that_were_not_yet_accepted(start):
    collector = start()
    collector.send_tcp(example(0))
    collector.settle(1)
    collector.process.send_signal(signal.SIGSTOP)
    for number in range(1, 100):
        collector.send_tcp(example(number))
    collector.process.terminate()
    collector.process.send_signal(signal.SIGCONT)
    collector.process.wait(30)
    collector.start().settle(0)
    assert sorted(counters(collector)) == list(range(100))


def test_stopping_stores_all_that_was_sent(start):
    collector = start()
    with collector.connect() as sock:
        sock.sendall(len32(example(i) for i in range(5000)) + struct.pack(">I", 50))
        collector.send_udp(example(5000))
        collector.stop()
    assert "stay in the journal" not in collector.log
    assert "Traceback" not in collector.log
    collector.start()
    assert collector.metric("pbtwist_journal_pending_messages") == 0
    assert sorted(counters(collector)) == list(range(5001))
    assert [each["reason"] for each in rejects(collector)] == ["truncated"]
