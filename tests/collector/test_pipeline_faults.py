"""Ways in which a real collector once lost messages, or got stuck."""

import contextlib
import glob
import json
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pbtwist import ves
from pbtwist.wire.envelope import Envelope
from testbed import old_sqlite
from testbed.collector import Collector, free_port, http, len32, wait_for
from tests.examples import EXAMPLE, counters, example
from tests.support import need, proto
from tests.ves.support import events, reach, send, values, wire

PENDING = "pbtwist_journal_pending_messages"
LATE = 'syntax = "proto3"; message Late { uint32 n = 1; uint64 at = 2; }'

NEVER_CONFIRM = """
from twisted.internet.defer import Deferred
from pbtwist.journal.journal import Journal
Journal.confirm = lambda *_: Deferred()
"""


@pytest.fixture(params=["embedded", "cassandra"])
def store_flags(request):
    return request.getfixturevalue("cassandra").flags() if request.param == "cassandra" else []


def sabotage(folder, code):
    (folder / "sabotage").mkdir()
    (folder / "sabotage" / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder / "sabotage"), *sys.path])}


def rejects(collector):
    return [json.loads(line) for line in collector.cli("rejects", "--json", "-n", 10**6).stdout.splitlines()]


def trouble(collector):
    return "\n".join(json.loads(collector.cli("top", "--json", "-n", 1, "--interval", 0.1).stdout)["trouble"])


def test_a_replay_decides_as_the_first_pass_did(start, tmp_path, store_flags):
    """The store has the rows, and the journal doesn't know. Then one schema comes, and a type's time moves."""
    for name, text in (("example", EXAMPLE), ("late", LATE)):
        (tmp_path / f"{name}.proto").write_text(text)
    bare = f'[[listen]]\ntcp = {(port := free_port())}\ntype = "Late"\n'
    collector = start(*store_flags, config=f'schemas = ["late.proto"]\njournal.drain = "1s"\n{bare}')
    collector.hold()
    collector.send_tcp(*(example(n, schema=False) for n in range(39)))
    collector.send_tcp(*(proto(LATE)["Late"](n=n, at=1_700_000_000).SerializeToString() for n in range(661)), port=port)
    reach(collector, 700, PENDING)
    collector.stop()
    collector.env = sabotage(tmp_path, NEVER_CONFIRM)
    reach(collector.start(), 661, "pbtwist_rows_written_total")
    first_pass = collector.query("Late.Late", "UUID", "T", "n")
    collector.stop()

    collector.env = {}
    changed = 'types.Late = { time = "at", keys = ["n"] }'
    collector.config_file.write_text(f'schemas = ["late.proto", "example.proto"]\n{changed}\n{bare}')
    collector.start().settle(700)
    assert collector.query("Late.Late", "UUID", "T", "n") == first_pass
    assert collector.cli("rejects", "--retry").stdout.startswith("Fed 39 ")
    collector.settle(739)
    assert (counters(collector), rejects(collector)) == (list(range(39)), [])


def test_a_long_tag_above_many_children_is_stored(start, store_flags):
    collector = start(*store_flags)
    name = random.Random(1).randbytes(50_000).hex()
    heavy = {"tm_name": name, "tm_counter": 100, "tm_inner": [{"tm_inner_name": "x"}] * 1000}
    collector.send_tcp(*map(example, range(100)), proto(EXAMPLE).envelope("TestMessage", heavy))
    collector.settle(101)
    assert (counters(collector), rejects(collector)) == (list(range(101)), [])
    assert collector.query("TestMessage.TestMessage.tm_inner", "COUNT(T)") == [{"COUNT(T)": 1200}]
    assert "went wrong" not in collector.log


BAD_FOR_THE_STORE = """
import os
from pbtwist.stores.embedded import chunks
from_rows = chunks.from_rows
def sabotaged(entry, parts):
    if any("poison" in values.to_pylist() for part in parts for values in part.columns.values()):
        {}
    return from_rows(entry, parts)
chunks.from_rows = sabotaged
"""


@pytest.mark.parametrize(("harm", "deaths", "reason"), [("raise MemoryError", 0, "store"), ("os.abort()", 5, "crash")])
def test_a_message_that_breaks_the_store_is_set_aside(start, tmp_path, harm, deaths, reason):
    collector = start(env=sabotage(tmp_path, BAD_FOR_THE_STORE.format(harm)))
    poison = proto(EXAMPLE).envelope("TestMessage", {"tm_name": "poison"})
    collector.send_tcp(*map(example, range(50)), poison, *map(example, range(50, 100)))
    for _ in range(deaths):
        assert collector.process.wait(60) == -signal.SIGABRT
        collector.spawn()
    collector.wait_for_log(f"({reason})")
    wait_for(lambda: not collector.metric(PENDING), "the backlog")
    assert (counters(collector), [each["reason"] for each in rejects(collector)]) == (list(range(100)), [reason])


def test_a_store_that_fails_every_write_has_no_message_blamed(start, tmp_path):
    broken = f"""
import os
from pbtwist.stores.embedded.writing import EmbeddedDatabase
transaction = EmbeddedDatabase._transaction
EmbeddedDatabase._transaction = lambda self: 1 / 0 if os.path.exists("{tmp_path}/broken") else transaction(self)
"""
    (tmp_path / "broken").touch()
    collector = start(env=sabotage(tmp_path, broken))
    collector.send_tcp(example(1))
    collector.wait_for_log("the store is held up")
    (tmp_path / "broken").unlink()
    collector.settle(1)
    assert (counters(collector), rejects(collector)) == ([1], [])


def test_a_damaged_store_has_no_message_blamed(start):
    collector = start()
    collector.send_tcp(proto(EXAMPLE).envelope("TestMessage", {"tm_name": random.Random(1).randbytes(300_000).hex()}))
    collector.settle(1)
    collector.stop()
    data = (file := collector.data_dir / "rows.duckdb").read_bytes()
    # The packed rows look like noise, and nothing else in the file does.
    noisy = [at for at in range(0, len(data), 1000) if len(set(data[at : at + 1000])) > 200]
    at = noisy[len(noisy) // 2]
    file.write_bytes(data[:at] + b"damage" + data[at + 6 :])
    collector.start().send_tcp(*map(example, range(110_000)))  # So many make it move the damaged rows to a file.
    collector.wait_for_log("the store is held up")
    assert "Corrupt" in trouble(collector)
    assert collector.metric("pbtwist_messages_rejected_total") == collector.metric("pbtwist_store_up") == 0


def test_the_time_of_day_steps_back(start, tmp_path):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")  # noqa: PTH207
    need(libraries, "libfaketime")
    (offset := tmp_path / "offset").write_text("+0")
    fake = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    collector = start(env={"LD_PRELOAD": libraries[0], "FAKETIME_FORCE_MONOTONIC_FIX": "0", **fake})
    for number in range(3):
        collector.send_udp(example(number, time=0))
        (draft := tmp_path / "draft").write_text(f"-{600 * number}")
        draft.replace(offset)
        collector.settle(number + 1)
    collector.send_udp(example(3, time=0))
    collector.settle(4)
    times = {row["tm_counter"]: row["T"] for row in collector.query("TestMessage.TestMessage", "T", "tm_counter")}
    assert 1100e6 < times[0] - times[3] < 1200e6  # Rows do go by the time of day.


def test_the_sqlite_of_rhel_9(start, tmp_path):
    need(old_sqlite.available(), "micromamba, to fetch an old SQLite")
    collector = start(env={"LD_PRELOAD": old_sqlite.preload()})
    assert collector.cli("shell", input="import sqlite3; sqlite3.sqlite_version").stdout == "'3.34.0'\n"
    collector.send_tcp(example(1, schema=False), with_id(example(2, schema=False), 7))
    collector.settle(2)
    collector.send_tcp(with_id(example(3), 7))
    collector.settle(4)
    assert collector.cli("rejects", "--retry").stdout.startswith("Fed 1 ")
    collector.send_tcp(*[bytes(4 << 20)] * 34)
    collector.settle(39)
    assert counters(collector) == [1, 2, 3]
    assert 30 <= len(rejects(collector)) <= 32


def test_each_setting_of_a_reload_applies_if_it_can(start):
    port, other = free_port(), free_port()
    collector = start(config=f'[[listen]]\nudp = {port}\nreceive_buffer = "100KB"')
    before = collector.metric("pbtwist_udp_receive_buffer_bytes", port=str(port))
    collector.reload(f'[[listen]]\nudp = {port}\ntcp = {other}\nallow = ["127.0.1.0/24"]\nreceive_buffer = "150KB"')
    assert f"need a restart: the listener on port {other}\n" in collector.log
    assert collector.metric("pbtwist_udp_receive_buffer_bytes", port=str(port)) == before * 1.5
    collector.send_udp(example(1), port=port)
    collector.send_udp(example(2), port=port, source="127.0.1.1")
    collector.settle(1)
    assert (counters(collector), collector.metric("pbtwist_udp_dropped_total", reason="not_allowed")) == ([2], 1)


def test_a_listener_that_a_reload_would_move_keeps_its_allow_list(start):
    collector = start(config=f'[[listen]]\nudp = "{(port := free_port())}"\nallow = ["127.0.1.1"]')
    collector.reload(f'[[listen]]\nudp = {port}\ninterface = "127.0.0.5"')
    assert f"need a restart: the listener on port {port}\n" in collector.log
    collector.send_udp(example(), port=port)
    reach(collector, 1, "pbtwist_udp_dropped_total", reason="not_allowed")


def test_a_burst_leaves_the_other_sinks_their_room(start):
    flags = "--cassandra", f"127.0.0.1:{free_port()}", "--kafka", f"127.0.0.1:{free_port()}"
    collector = start(*flags, "--ves-port", port := free_port(), config='journal = { max_size = "16MB", drain = "1s" }')
    with collector.connect() as sock, contextlib.suppress(TimeoutError):
        sock.settimeout(2)
        sock.sendall(len32([random.Random(n).randbytes(4000) for n in range(20_000)]))
    send(collector, wire(events(100)), port)
    reach(collector, 100, PENDING, sink="kafka:perf3gpp")
    assert 10e6 < collector.metric("pbtwist_journal_bytes") < 14e6
    collector.stop()
    collector.flags[-6:] = []
    collector.start().wait_for_log(
        "that were waiting for Cassandra's keyspace pbtwist go to the embedded store instead"
    )


def test_sighup_during_the_start_is_held(tmp_path):
    collector = Collector(tmp_path)
    collector.spawn()
    try:
        maps = Path(f"/proc/{collector.process.pid}/maps")
        wait_for(lambda: "msgspec" in maps.read_text() or "numpy" in maps.read_text(), "the first import", every=0.002)
        collector.process.send_signal(signal.SIGHUP)
        collector.wait_for_log("Reload done")
        assert collector.health("ready") == 200
    finally:
        collector.kill()


def with_id(frame, id):
    envelope = Envelope.FromString(frame)
    envelope.schema_id = id
    return envelope.SerializeToString()


def stats(field, n, id, schema):
    source = f'syntax = "proto3"; message Stats {{ uint32 {field} = 1; }}'
    return with_id(proto(source).envelope("Stats", {field: n}, schema=schema), id)


def test_a_message_waits_for_the_schema_with_its_id(start):
    collector = start()
    collector.send_tcp(stats("errors", 1, 1, True), stats("requests", 2, 2, False), stats("errors", 3, 1, False))
    collector.settle(3)
    assert [each["reason"] for each in rejects(collector)] == ["unknown_type"]
    collector.kill()
    collector.start().send_tcp(stats("requests", 4, 2, True))
    collector.settle(2)
    rows = collector.query("Stats.Stats", "UUID", "errors", "requests")
    found = {(name, value) for row in rows for name, value in row.items() if name != "UUID" and value}
    assert (found, rejects(collector)) == ({("errors", 1), ("requests", 2), ("errors", 3), ("requests", 4)}, [])


def test_kafka_goes_on_while_cassandra_is_away_and_has_filled_its_share(start, kafka):
    topic, port = kafka.create_topic(), free_port()
    flags = "--cassandra", f"127.0.0.1:{free_port()}", "--kafka", kafka.address, "--ves-port", port
    collector = start(*flags, config=f'journal.max_size = "8MB"\nves.domains.perf3gpp.topic = "{topic}"')
    noise = random.Random(1).randbytes

    def flood():
        for _ in range(200):
            collector.send_udp(noise(60_000))
            if stop.wait(0.01):
                return

    stop = threading.Event()
    (thread := threading.Thread(target=flood)).start()
    wait_for(lambda: collector.metric("pbtwist_udp_dropped_total", reason="journal_full"), "the store's share to fill")
    stop.set()
    thread.join()
    sent = []
    for _ in range(40):
        sent += (some := events(10, size=30_000))
        send(collector, wire(some), port)
        reach(collector, len(sent), "hvves_messages_sent_total")
    assert values(kafka, topic) == sorted(sent)
    assert "the store has filled its share" in trouble(collector)
    assert {each["reason"] for each in rejects(collector)} == {"backlog"}


BAD_HEADER = """
import os
from pbtwist.decoding import ves_headers
read = ves_headers.read_headers
def sabotaged(events):
    if any(b"poison" in each for each in events.to_pylist()):
        {}
    return read(events)
ves_headers.read_headers = sabotaged
"""


@pytest.mark.parametrize(("harm", "deaths"), [("raise BaseException('a panic')", 0), ("os.abort()", 4)])
def test_a_header_that_breaks_the_router_is_set_aside(start, tmp_path, harm, deaths):
    collector = start("--ves-port", port := free_port(), env=sabotage(tmp_path, BAD_HEADER.format(harm)))
    data = wire([ves.perf3gpp(source, {"cell": {"a": 1}}) for source in ("first", "poison", "last")])
    if deaths:  # The first death comes before the events are accepted, so their sender sends them again.
        send(collector, data, port)
        assert collector.process.wait(60) == -signal.SIGABRT
        collector.start()
    send(collector, data, port)
    for _ in range(deaths):
        assert collector.process.wait(60) == -signal.SIGABRT
        collector.spawn()
    collector.wait_for_log("(crash)")
    wait_for(lambda: not collector.metric(PENDING), "the backlog")
    assert sorted(row["sourceName"] for row in collector.query("perf3gpp.perf3gpp", "UUID", "sourceName")) == [
        "first",
        "last",
    ]


def test_what_is_stranded_is_named_and_can_be_discarded(start):
    nowhere, port = f"127.0.0.1:{free_port()}", free_port()
    collector = start("--ves-port", port, "--kafka", nowhere, config='journal.drain = "1s"')
    send(collector, wire([ves.perf3gpp("nf", {"cell": {"a": 1}})] * 3), port)
    collector.settle(3)
    collector.stop()
    collector.flags[-4:] = ["--cassandra", nowhere]
    collector.start().wait_for_log("embedded store are stranded")
    for text in (collector.log, trouble(collector)):
        assert "3 messages for kafka:perf3gpp are stranded" in text
        assert "pbtwist discard kafka:perf3gpp" in text
        assert "The rows of the embedded store are stranded" in text
    assert "no messages for 'store' are stranded" in collector.cli("discard", "store", "-y").stderr
    assert collector.cli("discard", "kafka:perf3gpp", input="n\n").returncode == 1
    assert collector.cli("discard", "kafka:perf3gpp", input="y\n").stdout.endswith("Discarded 3 messages\n")
    assert "kafka:perf3gpp" not in trouble(collector)
    assert collector.metric("pbtwist_journal_bytes") == 0


@pytest.mark.parametrize(
    ("flag", "where", "works"),
    [
        ("--api", "127.0.0.1:{}", True),
        ("--api", "localhost:{}", True),
        ("--api", "tcp:{}:interface=127.0.0.1", True),
        ("--api", "OFF", True),
        ("--metrics", "OFF", True),
        ("--metrics", "127.0.0.1:{}", True),
        ("--api", "tcp:{}", False),
        ("--api", "127.0.0.1:99999", False),
        ("--api", "http://127.0.0.1:{}", True),
        ("--metrics", "tcp:many", False),
        ("--metrics", "ssl:{}:privateKey=missing.pem", False),
        ("--api", "unix:api.sock", True),
        ("--api", "unix:missing/api.sock", False),
        ("--schemas", "~nobody-has-this-name/x", False),
        ("--interface", "192.0.2.1", False),
        ("--data-dir", "pbtwist.toml", False),
    ],
)
def test_check_and_the_start_agree(tmp_path, flag, where, works):
    collector = Collector(tmp_path, flag, where.format(port := free_port()))
    assert (collector.cli("check", *collector.flags).returncode == 0) == works
    assert not collector.data_dir.exists()
    collector.spawn()
    try:
        wait_for(lambda: "Taking self" in collector.log or collector.process.poll(), "the start")
        assert (collector.process.poll() is None) == works, collector.log
        if works and "{}" in where:
            assert http(f"http://127.0.0.1:{port}/{'metrics' if flag == '--metrics' else ''}")[0] == 200
    finally:
        collector.kill()


HOST_APPLICATION = """
import os, resource, signal, sys
import pyarrow as pa

def state():
    limit, held = resource.getrlimit(resource.RLIMIT_NOFILE), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return limit, held, os.umask(0o022), pa.default_memory_pool().backend_name

resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
os.umask(0o022)
before = state()
from pbtwist.tap import Options, makeService
assert "twisted.internet.reactor" not in sys.modules
options = Options()
options.parseOptions(sys.argv[1:])
makeService(options)
import pyarrow._s3fs
assert state() == before
"""


def test_a_host_application_is_not_tuned(tmp_path):
    flags = map(str, Collector(tmp_path).flags)
    subprocess.run([sys.executable, "-c", HOST_APPLICATION, *flags], cwd=tmp_path, check=True)
