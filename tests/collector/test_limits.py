"""Each limit in docs/guarantees.md, on one real collector whose memory and CPU time are watched."""

import random
import resource
import struct
from contextlib import ExitStack, suppress
from itertools import count

import pytest

from pbtwist.decoding import limits
from pbtwist.sources.senders import MAX_SENDERS
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.framing import MAX_FRAME, PREFIXES
from testbed.collector import Collector, len32, wait_for
from tests.examples import EXAMPLE, example
from tests.support import proto

CAP_MEMORY = 1 << 30
CAP_CPU = 20
"""Seconds, for a whole test. This catches work without bound; the benchmark shows how quick a refusal is."""

TREE = """syntax = "proto2"; import "google/protobuf/struct.proto";
message Leaf {}
message Tree { optional Tree a = 1; optional Tree b = 2; repeated Leaf leaves = 3; optional string tag = 4;
  repeated Wide wide = 5; optional google.protobuf.ListValue list = 6; repeated uint64 numbers = 7; }
message Wide { FIELDS }""".replace("FIELDS", " ".join(f"optional string f{i} = {i};" for i in range(1, 1901)))


def field(number, data):
    return bytes([number << 3 | 2]) + PREFIXES["varint"].write(len(data)) + data


def tree(data):
    return proto(TREE).envelope("Tree", data)


def chain(numbers):
    data = b""
    for number in numbers:
        data = field(number, data)
    return data


def full_tree(depth):
    return b"" if depth == 0 else field(1, below := full_tree(depth - 1)) + field(2, below)


def renamed(number):
    """The example, with a schema and type of its own."""
    return example().replace(b"TestMessage", b"Test%07d" % number)


class Bench:
    """Beside each test's sender, a well-behaved one must lose nothing."""

    def __init__(self, collector):
        self.collector = collector
        self.addresses = (f"127.0.9.{number}" for number in count(1))
        self.sent = self.good = 0

    def send(self, *frames):
        self.collector.send_tcp(*frames, source=self.source)
        self.sent += len(frames)
        self.beside()

    def beside(self):
        self.collector.send_tcp(example(self.good))
        self.good += 1
        self.collector.settle(self.sent + self.good)

    def rejected(self, reason=None):
        counted = self.collector.metric("pbtwist_messages_rejected_total", **{"reason": reason} if reason else {})
        return counted - self.before.get(reason, 0)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("limits")) as collector:
        collector.hold_compaction()  # Or on a slow machine, its memory would be added to that of whichever test runs.
        yield Bench(collector)


@pytest.fixture
def bench(shared):
    collector = shared.collector
    shared.source = next(shared.addresses)
    reasons = ("too_deep", "too_many_tables", "too_many_rows", "too_large", "too_many_columns", "too_many_schemas")
    reasons += ("bad_schema", "name_too_long", "stalled")
    shared.before = {reason: collector.metric("pbtwist_messages_rejected_total", reason=reason) for reason in reasons}
    shared.before[None] = collector.metric("pbtwist_messages_rejected_total")
    cpu = collector.cpu_seconds()
    yield shared
    assert collector.cpu_seconds() - cpu < CAP_CPU
    assert collector.peak_memory() < CAP_MEMORY
    where = [[{"name": "Source", "value": "127.0.0.1", "op": 1}]]
    found = collector.query("TestMessage.TestMessage", "UUID", "tm_counter", where=where)
    assert sorted(row["tm_counter"] for row in found) == list(range(shared.good))
    assert "Traceback" not in collector.log


def padded(size):
    source = EXAMPLE + "".join(f"message {'P' * 1000}{i} {{}}" for i in range(size // 1010))
    return proto(source).envelope("TestMessage", {"tm_name": "padded"})


def with_fields(first, number):
    fields = " ".join(f"int32 f{first + i} = {i + 1};" for i in range(number))
    return proto(f'syntax = "proto3"; message Grows {{ {fields} }}').envelope("Grows", b"")


BOMBS = {
    "deep nesting": ("too_deep", lambda: tree(chain([1] * 20_000))),
    "recursion that multiplies tables": ("too_many_tables", lambda: tree(full_tree(18))),
    "a long tag inherited by many rows": ("too_large", lambda: tree(field(4, b"t" * 500_000) + b"\x1a\0" * 200_000)),
    "millions of empty sub-messages": ("too_many_rows", lambda: tree(b"\x1a\0" * 8_000_000)),
    "empty sub-messages of a wide type": ("too_large", lambda: tree(b"\x2a\0" * 500_000)),
    "a Struct of millions of values": ("too_large", lambda: tree(field(6, b"\x0a\0" * 8_000_000))),
    "a type with too many fields": ("too_many_columns", lambda: with_fields(0, limits.MAX_COLUMNS + 1)),
    "a huge descriptor set": ("bad_schema", lambda: padded(limits.MAX_SCHEMA + 100_000)),
    "a huge type name": (
        "name_too_long",
        lambda: Envelope(type_name=b"T" * 10**6, message_data=b"").SerializeToString(),
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_message_past_a_limit(bench, name):
    reason, make = BOMBS[name]
    bench.send(make())
    assert bench.rejected(reason) == bench.rejected() == 1


def test_real_sizes_pass(bench):
    inner = field(4, field(1, b"a port's name, of some length") + b"\x10\x01\x18\x02")
    large = proto(EXAMPLE).envelope("TestMessage", field(1, b"large") + inner * 230_000)
    assert len(large) > 8_000_000
    wide = field(5, proto(TREE)["Wide"](**{f"f{i}": "v" for i in range(1, 1901)}).SerializeToString())
    bench.send(padded(1_100_000), large, tree(chain([1] * (limits.MAX_DEPTH - 1))), tree(wide))
    bench.send(tree(field(7, bytes(2_000_000))), tree(field(4, bytes(MAX_FRAME - 100_000))), tree(wide))
    sizes = (proto(EXAMPLE).envelope("TestMessage", {"tm_name": "n" * size}) for size in range(65_000, 65_507))
    bench.collector.send_udp(next(each for each in sizes if len(each) == 65_507), source=bench.source)
    bench.sent += 1
    bench.beside()
    assert bench.rejected() == 0
    where = [[{"name": "tm_name", "value": "large", "op": 1}]]
    (row,) = bench.collector.query("TestMessage.TestMessage.tm_inner", "SUM(tm_inner_counter)", where=where)
    assert row == {"SUM(tm_inner_counter)": 460_000}
    assert bench.collector.query("Tree.Tree.wide", "COUNT(f1900)") == [{"COUNT(f1900)": 2}]


def test_messages_that_are_too_much_only_together_are_written_in_parts(bench):
    bench.send(*[tree(field(4, b"t" * 50_000) + b"\x1a\0" * 2000)] * 6)
    assert bench.rejected() == 0
    assert bench.collector.query("Tree.Tree.leaves", "COUNT(Tree.leaves)") == [{"COUNT(Tree.leaves)": 12_000}]


def test_those_large_rows_are_compacted_within_the_same_bounds(bench):
    bench.send(*[tree(field(4, b"t" * 50_000) + b"\x1a\0" * 2000)] * 2)
    before = bench.collector.query("Tree.Tree.leaves", "COUNT(Tree.leaves)")
    assert bench.collector.cli("compact").returncode == 0
    assert bench.collector.metric("pbtwist_compaction_rows_total") >= 4000
    assert bench.collector.query("Tree.Tree.leaves", "COUNT(Tree.leaves)") == before


def test_columns_that_add_up(bench):
    bench.send(with_fields(0, 1500), with_fields(1000, 1500), with_fields(100, 1500))
    assert bench.rejected("too_many_columns") == bench.rejected() == 1


def test_a_new_schema_and_type_in_every_message(bench):
    bench.send(*map(renamed, range(20_000)))
    assert bench.rejected("too_many_schemas") == 20_000 - limits.SENDER_SCHEMAS
    bench.source = next(bench.addresses)
    bench.send(renamed(999_999))
    assert bench.collector.query("Test0999999.Test0999999", "tm_counter") == [{"tm_counter": 3}]


def test_a_new_table_in_every_message(bench):
    rng = random.Random(1)
    paths = (chain(rng.choices([1, 2], k=40)) for _ in range(10_000))
    bench.send(tree(b""), *(proto(TREE).envelope("Tree", path, schema=False) for path in paths))
    assert bench.rejected("too_many_tables") > 9900


def test_ever_new_sender_addresses(bench):
    for block in range(100):
        for host in range(250):
            bench.collector.send_udp(example(), source=f"127.1.{block}.{host + 1}")
        bench.sent += 250
        if block % 20 == 19:
            bench.beside()
    assert int(bench.collector.cli("shell", input="len(senders.by_address)").stdout) <= MAX_SENDERS
    assert bench.collector.metric("pbtwist_sender_last_seen_timestamp_seconds", source="127.0.0.1") > 0


def test_connections_that_start_large_frames_and_stall(bench):
    with ExitStack() as stack:
        for number in range(1100):
            sock = stack.enter_context(bench.collector.connect(source=bench.source))
            with suppress(ConnectionError):
                sock.sendall(struct.pack(">I", MAX_FRAME) + bytes(MAX_FRAME - 1 if number % 11 == 0 else 1))
        wait_for(lambda: bench.rejected("stalled") > 80, "connections to be cut off")
        bench.send(padded(1_100_000))
    assert bench.rejected("bad_schema") == 0


def test_ten_thousand_connections(bench):
    with ExitStack() as stack:
        sockets = [stack.enter_context(bench.collector.connect(source=bench.source)) for _ in range(10_000)]
        for sock in sockets:
            sock.sendall(len32([example()]))
        bench.sent += len(sockets)
        bench.beside()
        wait_for(lambda: bench.collector.metric("pbtwist_connections") == 10_000, "the count of connections")


@pytest.fixture(autouse=True, scope="module")
def many_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (12_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
