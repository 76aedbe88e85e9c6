import socket
from datetime import UTC, datetime

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.client import Sender, SendError, TooLarge
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import load_pool, message_class
from testbed.collector import wait_for
from tests.examples import EXAMPLE
from tests.support import proto

FILES = {
    "base": "message Base { optional string name = 1; extensions 100 to 200; }",
    "top": """import "base.proto"; import "google/protobuf/any.proto";
        message Top { map<int32, Base> bases = 1; optional google.protobuf.Any any = 2;
            optional int32 ListFields = 3; }""",
    "used": 'import "base.proto"; extend Base { optional int32 level = 100; }',
    "unused": 'import "base.proto"; extend Base { optional int32 other = 101; }',
    "boxed": "message Boxed { optional int32 inside = 1; }",
}
LARGE = EXAMPLE + "".join(f"message Padding{i} {{ optional int32 a_long_field_name = 1; }}" for i in range(100))


@pytest.fixture
def udp():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.settimeout(10)
        with Sender(f"udp://localhost:{sock.getsockname()[1]}") as sender:
            yield sender, lambda: Envelope.FromString(sock.recv(65536))


@pytest.fixture
def pool(tmp_path):
    for name, text in FILES.items():
        (tmp_path / f"{name}.proto").write_text(f'syntax = "proto2"; {text}')
    return load_pool([tmp_path])


def full_message(pool):
    message = message_class(pool, "Top")()
    message.bases[1].Extensions[pool.FindExtensionByName("level")] = 7
    message.any.Pack(message_class(pool, "Boxed")(inside=8))
    return message


def settled(collector):
    """Return a function that waits until the collector has stored some more messages."""
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "earlier rows")
    before = sum(collector.metric(f"pbtwist_sink_{end}_total", sink="store") for end in ("delivered", "rejected"))
    return lambda count: collector.settle(before + count)


def test_imports_extensions_and_anys_reach_the_rows(collector, pool):
    settle = settled(collector)
    for scheme in ("", "udp://"):
        with Sender(scheme + collector.address) as sender:
            sender.send(full_message(pool), datetime(2026, 1, 1, 0, 0, 0, 5, UTC))
    settle(2)
    row = {"T": 1767225600_000005, "key": 1, "level": 7, "COUNT(level)": 2}
    assert collector.query("Top.Top.bases.value", *row) == [row]
    assert collector.query("Top.Top.any", "inside", "COUNT(inside)") == [{"inside": 8, "COUNT(inside)": 2}]


def test_the_schema_holds_only_what_messages_have_used(udp, pool):
    sender, receive = udp
    names = []
    for message in (message_class(pool, "Top")(), full_message(pool)):
        sender.send(message)
        names.append(
            {file.name.removesuffix(".proto") for file in FileDescriptorSet.FromString(receive().proto_files).file}
        )
    assert names == [{"base", "top"}, {"base", "top", "used", "boxed"}]


@pytest.mark.parametrize(("source", "longest_gap"), [(EXAMPLE, 0), (LARGE, 15)], ids=["small", "large"])
def test_a_small_schema_goes_with_every_message_and_a_large_one_often(udp, source, longest_gap):
    sender, receive = udp
    carried = ""
    for _ in range(100):
        sender.send(proto(source)["TestMessage"](tm_name="n"))
        carried += "S" if receive().proto_files else "-"
    assert carried.startswith("SSS")
    assert max(map(len, carried.split("S"))) == longest_gap


def test_a_message_too_large_for_a_datagram(udp):
    sender, receive = udp
    with pytest.raises(TooLarge, match="use TCP"):
        sender.send(proto(EXAMPLE)["TestMessage"](tm_name="n" * 65_400))
    sender.send(proto(EXAMPLE)["TestMessage"](tm_name="n" * 65_000))
    assert len(receive().message_data) > 65_000


def test_a_sender_outlives_its_collector(collector):
    kind = proto(LARGE.replace("TestMessage", "Outlived"))["Outlived"]
    with Sender(f"tcp://{collector.address}") as tcp, Sender(f"udp://{collector.address}") as udp:
        for first in (1, 3):
            if first > 1:
                collector.stop()
                collector.start()
            settle = settled(collector)
            tcp.send(kind(tm_name="n", tm_counter=first))
            udp.send(kind(tm_name="n", tm_counter=first + 1))
            settle(2)
    assert sorted(row["tm_counter"] for row in collector.query("Outlived.Outlived", "UUID", "tm_counter")) == [
        1,
        2,
        3,
        4,
    ]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("localhost:port", "not an address"),
        ("http://localhost", "not an address"),
    ],
    ids=["port", "scheme"],
)
def test_a_bad_address(address, cause):
    with pytest.raises(SendError, match=cause):
        Sender(address)


def test_two_programs_at_one_address_keep_their_own_schemas(collector):
    settle, address, source = settled(collector), collector.address, LARGE.replace("TestMessage", "Versioned")
    versions = [proto(each)["Versioned"] for each in (source, source.replace("tm_counter", "renamed"))]
    with Sender(address) as old, Sender(address) as new:
        for number in range(10):
            old.send(versions[0](tm_name="n", tm_counter=1))
            new.send(versions[1](tm_name="n", renamed=1))
            if number == 4:
                settle(10)
    settle(20)
    (row,) = collector.query("Versioned.Versioned", "SUM(tm_counter)", "SUM(renamed)")
    assert list(row.values()) == [10, 10]
