"""The collector's half of the exchange, spoken over plain sockets as the manual describes it."""

import secrets
import struct
from contextlib import suppress

import pytest

from testbed.collector import Collector, free_port, len32, wait_for
from tests.examples import EXAMPLE, counters, example
from tests.support import proto

FRAMINGS = ("len32", "len16", "varint", "cisco")


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("acknowledging"), {each: free_port() for each in FRAMINGS}
    (folder / "example.proto").write_text(EXAMPLE)
    config = "".join(f'[[listen]]\ntcp = {ports[each]}\nframing = "{each}"\ntype = "TestMessage"\n' for each in ports)
    with Collector(folder, "--schemas", ".", config=config) as running:
        running.ports = ports
        yield running


def request(sender, acknowledged=0):
    return b"\xff\xff\xff\xff\xffpb1" + sender + struct.pack(">Q", acknowledged)


def read(sock, size):
    data = b""
    with suppress(ConnectionError):
        while len(data) < size and (more := sock.recv(size - len(data))):
            data += more
    return data


def ask(sock, sender, acknowledged=0):
    sock.sendall(request(sender, acknowledged))
    assert read(sock, 8) == b"pbtwist1"
    return count(sock)


def count(sock, at_least=0):
    while (found := struct.unpack(">Q", read(sock, 8))[0]) < at_least:
        pass
    return found


def stored(collector, first, end):
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "the rows")
    return sorted(each for each in counters(collector) if first <= each < end)


def test_a_sender_goes_on_at_any_listener_whatever_its_framing(collector):
    sender = secrets.token_bytes(16)
    for number, port in enumerate(collector.ports.values()):
        with collector.connect(port) as sock:
            assert ask(sock, sender) == number
            sock.sendall(len32([proto(EXAMPLE)["TestMessage"](tm_name="n", tm_counter=number).SerializeToString()]))
            assert count(sock) == number + 1
    assert stored(collector, 0, 100) == [0, 1, 2, 3]


def test_a_new_connection_waits_for_what_the_old_one_delivered_and_ends_it(collector):
    sender, frames = secrets.token_bytes(16), [example(number) for number in range(100, 110)]
    with collector.connect() as old, collector.connect() as new:
        assert ask(old, sender) == 0
        old.sendall(len32(frames[:6])[:-1])
        reached = ask(new, sender)
        with suppress(ConnectionError):
            old.sendall(len32(frames[5:])[len(len32(frames[5:6])) - 1 :])
        new.sendall(len32(frames[reached:]))
        assert count(new, 10) == 10
        assert len(read(old, 100)) <= 8
    assert stored(collector, 100, 200) == list(range(100, 110))
    assert collector.metric("pbtwist_messages_rejected_total", reason="truncated") == 0


def test_frames_that_are_refused_count_and_counts_survive_a_kill_and_a_stop(collector):
    sender = secrets.token_bytes(16)
    with collector.connect() as sock:
        assert ask(sock, sender, 1000) == 1000  # Another collector has acknowledged these.
        sock.sendall(len32([example(200), bytes((16 << 20) + 1), b"", example(201)]))
        assert count(sock, 1004) == 1004
        sock.sendall(struct.pack(">I", 1 << 30))
        assert read(sock, 8) in (b"", struct.pack(">Q", 1005))
    with collector.connect() as sock:
        assert ask(sock, sender, 1000) == 1005
    collector.kill()
    with collector.start().connect() as sock:
        assert ask(sock, sender, 1000) == 1005
        sock.sendall(len32([example(202)]))
        wait_for(lambda: collector.metric("pbtwist_acknowledged_senders"), "a turn of the reactor")
        collector.stop()
        assert count(sock) == 1006
    assert stored(collector.start(), 200, 300) == [200, 201, 202]
    assert collector.cli("rejects").stdout.count("oversize") == 2


def test_a_sender_that_does_not_ask_is_told_nothing_and_one_that_does_not_wait_is_refused(collector):
    with collector.connect() as plain, collector.connect() as hasty:
        plain.sendall(len32([example(300)]))
        hasty.sendall(request(secrets.token_bytes(16)) + len32([example(301)]))
        assert read(hasty, 1) == b""
        assert wait_for(lambda: stored(collector, 300, 400), "the row") == [300]
        plain.shutdown(1)
        assert plain.recv(1) == b""
    assert collector.metric("pbtwist_connections_refused_total", reason="bad_request") == 1
