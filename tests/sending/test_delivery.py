"""A Sender in a real service: with threads, forks and event loops, and a collector that pauses, dies or is too old."""

import gc
import math
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from pbtwist import ves
from pbtwist.client import Sender, SendError, TooLarge
from pbtwist.wire.acknowledgements import COUNT, GREETING
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.framing import LengthFramer
from testbed.certificates import Authority
from testbed.collector import free_port, wait_for
from tests.examples import EXAMPLE
from tests.support import ROOT, proto

LARGE = EXAMPLE + "".join(f"message Padding{i} {{ optional int32 a_long_field_name = 1; }}" for i in range(100))

PROGRAM = """
import atexit, os, sys
atexit.register(lambda: last_words())
last_words = lambda: None
from google.protobuf.type_pb2 import EnumValue
from pbtwist.client import Sender
sender = Sender(sys.argv[1])
def send(first, count):
    for number in range(first, first + count):
        sender.send(EnumValue(name=sys.argv[2], number=number))
"""
SERVICES = {
    "forks": """
send(0, 1000)  # The children are made while these are in the queue.
for child in range(1, 5):
    if not os.fork():
        sys.exit(send(child * 1000, 1000))
send(5000, 1000)
assert [os.wait()[1] for _ in range(4)] == [0] * 4
""",
    "multiprocessing": """
import multiprocessing
children = [multiprocessing.get_context("fork").Process(target=send, args=(n * 1000, 1000)) for n in range(6)]
for child in children:
    child.start()
""",
    "a fork server's child with a thread": """
import multiprocessing, threading
def later():
    threading.main_thread().join()
    send(3000, 3000)
def work():
    send(0, 3000)
    threading.Thread(target=later).start()
if __name__ == "__main__":
    multiprocessing.get_context("forkserver").Process(target=work).start()
""",
    "threads": """
import threading
sys.setswitchinterval(1e-5)
for number in range(6):
    threading.Thread(target=send, args=(number * 1000, 1000)).start()
""",
    "asyncio": """
import asyncio
async def main():
    send(0, 3000)
    await asyncio.gather(asyncio.to_thread(sender.flush), asyncio.to_thread(send, 3000, 3000))
asyncio.run(main())
""",
    "twisted": """
from twisted.internet import task, threads
async def main(reactor):
    await task.deferLater(reactor, 0, send, 0, 6000)
    await threads.deferToThread(sender.close)
task.react(main)
""",
    "signals and a late exit handler": """
import itertools, signal
extra = itertools.count(5000)
signal.signal(signal.SIGALRM, lambda *_: (number := next(extra)) < 5500 and send(number, 1))
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
send(0, 5000)
signal.setitimer(signal.ITIMER_REAL, 0)
send(first := min(next(extra), 5500), 5500 - first)
last_words = lambda: send(5500, 500)
""",
}


@contextmanager
def suspended(collector):
    collector.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        collector.process.send_signal(signal.SIGCONT)


@contextmanager
def server(serve):
    """Give the address of a stand-in for a collector, which calls `serve` with each connection."""

    def accept():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as sock, suppress(ConnectionError):
                    serve(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def stored(collector, name, table="TestMessage", columns=("tm_name", "tm_counter")):
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "the rows")
    where = [[{"name": columns[0], "op": 1, "value": name}]]
    rows = collector.query(f"{table}.{table}", "UUID", *columns, where=where)  # Without UUID, repeats would merge.
    return sorted(row.get(columns[1], 0) for row in rows)


def send(sender, name, numbers, source=EXAMPLE):
    kind = proto(source)["TestMessage"]
    for number in numbers:
        sender.send(kind(tm_name=name, tm_counter=number))


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_that_never_closes_its_sender_stores_each_message_once(collector, name, tmp_path):
    (program := tmp_path / "service.py").write_text(PROGRAM + SERVICES[name])
    command = [sys.executable, program, collector.address, name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert stored(collector, name, "google.protobuf.EnumValue", ("name", "number")) == list(range(6000))


def test_threads_with_small_queues_lose_nothing_to_a_pause_and_a_kill(collector):
    cert, key = collector.authority.issue("client")
    tls = {"ca": collector.authority.cert, "cert": cert, "key": key}
    with (
        Sender(collector.address, queue_size=200_000) as plain,
        Sender(collector.tls_address, queue_size=200_000, **tls) as secure,
        ThreadPoolExecutor(4) as pool,
    ):
        sending = [
            pool.submit(send, sender, "killed", range(n * 8000, (n + 1) * 8000), LARGE)
            for n, sender in enumerate([plain, secure] * 2)
        ]
        before = collector.metric("pbtwist_messages_received_total")
        wait_for(lambda: collector.metric("pbtwist_messages_received_total") > before + 2000, "a start", every=0.01)
        with suspended(collector):
            time.sleep(0.2)  # The queues fill, and so do the kernel's buffers.
            collector.kill()
        collector.start()
        for each in sending:
            each.result()
    assert stored(collector, "killed") == list(range(32_000))
    assert not collector.metric("pbtwist_sink_rejected_total")


def test_a_full_queue_blocks_or_drops(collector):
    blocking = Sender(collector.address, queue_size=50_000, timeout=0.2)
    dropping = Sender(collector.address, queue_size=50_000, when_full="drop")
    with suspended(collector):
        send(dropping, "dropping", range(1000))
        numbers = iter(range(1000))
        with pytest.raises(SendError, match=r"the queue is still full after 0\.2 s") as caught:
            send(blocking, "blocking", numbers)
    blocking.close(30)
    dropping.close()
    assert 0 < caught.value.unacknowledged == next(numbers) - 1
    assert stored(collector, "blocking") == list(range(caught.value.unacknowledged))
    assert 0 < dropping.dropped < 1000
    assert stored(collector, "dropping") == list(range(1000 - dropping.dropped))
    with pytest.raises(SendError, match="closed"):
        send(dropping, "dropping", [0])


def test_a_message_over_the_queue_goes_alone_and_one_over_the_frame_is_refused(collector):
    with Sender(collector.address, queue_size=10, timeout=math.inf) as sender:
        with pytest.raises(TooLarge, match="over the limit"):
            sender.send_bare(bytes((16 << 20) + 1))
        send(sender, "alone", range(2))
    assert stored(collector, "alone") == [0, 1]


def test_a_sender_that_is_dropped_delivers_and_leaves_no_thread(collector):
    before = set(threading.enumerate())
    send(Sender(collector.address), "dropped", range(100))
    gc.collect()
    wait_for(lambda: before.issuperset(threading.enumerate()), "the thread to end")
    assert stored(collector, "dropped") == list(range(100))


def test_a_certificate_that_fails_raises_at_once_and_a_renewed_one_is_read(collector, tmp_path):
    stranger, authority = Authority(tmp_path, "stranger"), collector.authority
    good, bad = authority.issue("renewed"), stranger.issue("impostor")
    for tls, cause in (
        ({"ca": stranger.cert}, "verify failed"),
        ({"ca": authority.cert, "cert": bad[0], "key": bad[1]}, "unknown ca"),
    ):
        with pytest.raises(SendError, match=cause), Sender(collector.tls_address, **tls) as sender:
            sender.check()  # On a busy machine, the handshake may outlast the wait of the constructor.

    with suspended(collector):
        sender = Sender(collector.tls_address, ca=authority.cert, cert=bad[0], key=bad[1], timeout=0.1)
        send(sender, "renewed", [0])
    with pytest.raises(SendError, match=r"unknown ca.*1 message went"):
        sender.flush(200)
    with pytest.raises(SendError, match="unknown ca"):
        send(sender, "renewed", [1])
    for old, new in zip(bad, good, strict=True):
        old.write_bytes(new.read_bytes())

    def closes():
        with suppress(SendError):
            sender.flush(30)
            sender.close()
            return True

    wait_for(closes, "the new certificate")
    assert stored(collector, "renewed") == [0]


def test_a_damaged_tls_record_is_not_taken_for_a_refused_certificate(collector):
    damaged = []

    def relay(near):
        with socket.create_connection(("127.0.0.1", int(collector.tls_address.rpartition(":")[2]))) as far:
            while data := bytearray((source := select.select([far, near], [], [])[0][0]).recv(1 << 16)):
                if len(data) > 8000 and not damaged:
                    data[5000] ^= 1
                    damaged.append(True)
                (near if source is far else far).sendall(data)

    cert, key = collector.authority.issue("relayed")
    tls = {"ca": collector.authority.cert, "cert": cert, "key": key}
    with server(relay) as address, Sender(address.replace("127.0.0.1", "tls://localhost"), **tls) as sender:
        send(sender, name := "damaged" * 1500, range(2))
    assert damaged
    assert stored(collector, name) == [0, 1]


def test_without_a_collector_close_and_exit_give_up_and_say_how_many(caplog):
    address = f"127.0.0.1:{free_port()}"
    sender = Sender(address, timeout=0.1)
    send(sender, "n", range(3))
    with pytest.raises(SendError, match="refused; 3 messages went unacknowledged") as caught:
        sender.close()
    assert caught.value.unacknowledged == 3
    with pytest.raises(KeyError), Sender(address, timeout=0.1) as sender:
        send(sender, "n", [0])
        raise KeyError
    assert "1 message went unacknowledged" in caplog.text
    program = PROGRAM.replace("argv[1]", "argv[1], timeout=0.2") + "send(0, 7)"
    result = subprocess.run([sys.executable, "-c", program, address, "n"], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("7 messages went unacknowledged")) == (0, 1)


@pytest.mark.parametrize(
    ("serve", "cause"),
    [
        (lambda sock: (sock.recv(99), reset(sock)), r"closed the connection without an answer.*0\.1\.0"),
        (lambda sock: (sock.recv(99), sock.recv(99)), r"has not answered.*0\.1\.0"),
        (lambda sock: (sock.recv(99), sock.sendall(b"HTTP/1.1 400\r\n")), "not a collector's listener"),
        (lambda sock: (sock.recv(99), sock.sendall(GREETING + COUNT.pack(5))), "has counted 5 messages"),
    ],
    ids=["0.1.0", "0.1.0 with len16", "a web server", "a clone's count"],
)
def test_what_is_not_a_collector_of_today_is_named(serve, cause):
    with server(serve) as address, Sender(address, timeout=0.5) as sender, pytest.raises(SendError, match=cause):
        sender.check()


def test_what_is_sent_again_starts_at_the_collectors_count_and_restates_its_schema():
    connections = []

    def serve(sock):
        sock.recv(32)
        sock.sendall(GREETING + COUNT.pack(first := 5 * len(connections)))
        connections.append(frames := [])
        framer = LengthFramer("len32")
        while first + len(frames) < 10:
            frames += map(Envelope.FromString, framer.feed(sock.recv(1 << 16))[0])
        if first:
            sock.sendall(COUNT.pack(10))

    with server(serve) as address, Sender(address) as sender:
        send(sender, "n", range(10), LARGE)
    before, after = connections
    assert [each.message_data for each in after] == [each.message_data for each in before[5:]]
    assert all(each.proto_files == before[0].proto_files != b"" for each in after[:3])


def test_without_acknowledgements_frames_go_in_the_framing_that_is_named():
    received = []
    with (
        server(lambda sock: received.append(sock.makefile("rb").read())) as address,
        Sender(address, acknowledge=False, framing="len16") as sender,
    ):
        sender.send_bare(buffer := bytearray(b"one"))
        buffer[:] = b"two"
        sender.flush()
        sender.send_bare(buffer)
        with pytest.raises(TooLarge):
            sender.send_bare(bytes(1 << 16))
    assert received[:2] == [b"\0\3one", b"\0\3two"]


def test_a_ves_sender_notices_at_its_close_that_the_collector_died_after_reading():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        sender = ves.Sender(f"127.0.0.1:{listener.getsockname()[1]}")
        sock = listener.accept()[0]
        with sender._outboxes[os.getpid()].lock:  # This holds the writer back until the buffer has changed.
            sender.send_frames(buffer := bytearray(b"one"))
            buffer[:] = b"two"
        closing = pool.submit(sender.close)
        with sock, sock.makefile("rb") as stream:
            assert stream.read() == b"one"
            listener.close()
        with pytest.raises(SendError, match="up to 1 message may be lost"):
            closing.result()


def test_a_ves_sender_says_what_may_be_lost_and_goes_on(collector):
    def events(*numbers):
        return [ves.perf3gpp("gnb", {"cell": {"users": number}}) for number in numbers]

    with ves.Sender(collector.ves_address) as sender:
        sender.send(bytes(2 << 20))
        with pytest.raises(SendError, match="up to 1 message may be lost"):
            sender.flush()
        sender.check()
        with suspended(collector):
            sender.send(*events(1, 2))
            with pytest.raises(SendError, match="2 messages may not have arrived"):
                sender.flush(0.2)
            collector.kill()
        with pytest.raises(SendError, match="up to 2 messages may be lost"):
            sender.flush()
        sender.send(*events(3, 4))
        collector.start()
    collector.settle(2)
    assert sorted(row["value"] for row in collector.query("perf3gpp.perf3gpp", "UUID", "value")) == [3, 4]
